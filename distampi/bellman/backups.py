"""Backups: each turns rows of Q values into a policy π, a bonus Ω and a value v = Σ π·Q + Ω.

All but `Given` take the same arguments. `q` is (n, A). `log_weights` is (n, A) or None: −∞ rules an
action out, and for continuous actions it holds the logarithm of each node's share of the integral.
"""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from distampi.batch import Decision
from distampi.bellman.matrix_games import solve_games
from distampi.compiling import FLOAT, compiled, reads, writes
from distampi.spaces import Array
from distampi.spec import FROM_NUMPY, Function, Spec

_NO_WEIGHTS = np.empty((0, 0))
_Probabilities = Annotated[tuple[float, ...], Field(min_length=1)]


@compiled(reads("f8", 2), writes("f8", 2), writes("f8", 1))
def _hard_maximum(q: Array, probs: Array, value: Array) -> None:
    for i in range(len(q)):
        best, top = 0, q[i, 0]
        for a in range(1, q.shape[1]):
            best += (a - best) * (q[i, a] > top)  # no branch: it would be mispredicted
            top = max(top, q[i, a])
        probs[i, best], value[i] = 1.0, top


@compiled(reads("f8", 2), reads("f8", 2), FLOAT, writes("f8", 2), writes("f8", 1), writes("f8", 1))
def _soft_maximum(
    q: Array, log_weights: Array, temperature: float, probs: Array, bonus: Array, value: Array
) -> None:
    for i in range(len(q)):
        top = -np.inf
        for a in range(q.shape[1]):
            probs[i, a] = q[i, a] + (temperature * log_weights[i, a] if len(log_weights) else 0.0)
            top = max(top, probs[i, a])
        total = mean = 0.0
        for a in range(q.shape[1]):
            exponent = (probs[i, a] - top) / temperature
            probs[i, a] = math.exp(exponent) if exponent > -700 else 0.0
            total += probs[i, a]
        for a in range(q.shape[1]):
            probs[i, a] /= total
            mean += probs[i, a] * q[i, a]
        value[i] = top + temperature * math.log(total)
        bonus[i] = value[i] - mean


def _soften(q: Array, log_weights: Array | None, temperature: float) -> Decision:
    """v = η·log Σ weights·exp(Q/η), and π in proportion to the terms."""
    out = Decision(np.empty(q.shape), np.empty(len(q)), np.empty(len(q)))
    weights = _NO_WEIGHTS if log_weights is None else np.ascontiguousarray(log_weights)
    _soft_maximum(q, weights, temperature, *out)
    return out


class Greedy(Spec):
    """The paper's backup: v = max Q, and the policy takes the first best action (equation 6)."""

    kind: Literal["greedy"] = "greedy"

    def __call__(self, q: Array, log_weights: Array | None = None) -> Decision:
        if log_weights is not None:
            q = np.where(log_weights > -np.inf, q, -np.inf)
        out = Decision(np.zeros(q.shape), np.zeros(len(q)), np.empty(len(q)))
        _hard_maximum(q, out.probs, out.value)
        return out


class Minimax(Spec):
    """A zero-sum game's backup: v = max_p min_q pᵀQq, and both players' equilibrium mixtures."""

    kind: Literal["minimax"] = "minimax"

    def __call__(self, q: Array, log_weights: Array | None = None) -> Decision:
        """Here `q` is (n, A, B). The probabilities are those of the A·B pairs."""
        rows, columns, value = solve_games(q)
        pairs = np.einsum("na,nb->nab", rows, columns).reshape(len(q), math.prod(q.shape[1:]))
        return Decision(pairs, np.zeros(len(q)), value)


class Entropy(Spec):
    """Soft backup: the value is η·log Σ exp(Q/η), and the policy is the softmax.

    `temperature` is η. With continuous actions the sum is an integral, in the actions' own units.
    """

    kind: Literal["entropy"] = "entropy"
    temperature: PositiveFloat

    def __call__(self, q: Array, log_weights: Array | None = None) -> Decision:
        return _soften(q, log_weights, self.temperature)


class _Relative(Spec):
    """A soft backup against a policy ρ, which the caller supplies."""

    temperature: PositiveFloat

    def __call__(self, q: Array, log_weights: Array | None = None) -> Decision:
        """`log_weights` includes log ρ. It is normalised here, over the allowed actions."""
        if log_weights is None:
            log_weights = np.zeros(q.shape)
        total = _soften(np.zeros(q.shape), log_weights, 1.0).value
        return _soften(q, log_weights - total[:, None], self.temperature)


class KL(_Relative):
    """Stay near a reference policy ρ: the value is η·log Σ ρ·exp(Q/η). `temperature` is η.

    `reference(states)` returns (n, A) probabilities; a list of A probabilities serves all states.
    With continuous actions, `reference(states, actions)` returns (n,) densities. It is uniform
    by default.
    """

    kind: Literal["kl"] = "kl"
    reference: Annotated[_Probabilities | Function | None, FROM_NUMPY] = None


class MirrorDescent(_Relative):
    """KL against the previous policy, so π ∝ exp(Σₖ Qₖ/η). It tends to the unregularised Q*."""

    kind: Literal["mirror_descent"] = "mirror_descent"


class Given(Spec):
    """No improvement at all: v = Σ π·Q for the policy `reference`, so Q tends to that policy's.

    `reference(states)` returns one action per state, or (n, A) probabilities; in a game, a pair of
    the players' probabilities.
    """

    kind: Literal["given"] = "given"
    reference: Function

    def __call__(self, q: Array, probs: Array) -> Decision:
        return Decision(probs, np.zeros(len(q)), np.einsum("na,na->n", q, probs))


Backup = Annotated[
    Greedy | Minimax | Entropy | KL | MirrorDescent | Given, Field(discriminator="kind")
]
