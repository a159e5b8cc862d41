"""Backups: each turns rows of Q values into a policy π, a bonus Ω and a value v = Σ π·Q + Ω.

`q` is (n, A). `log_weights` is (n, A) or None: −∞ rules an action out, and for continuous actions
it holds the logarithm of each node's share of the integral.
"""

import math
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from distampi.bellman import given, reference
from distampi.bellman.matrix_games import solve_games
from distampi.bellman.quadrature import Nodes
from distampi.bellman.support import dominated
from distampi.core.batch import Decision
from distampi.core.errors import SettingsError
from distampi.core.extending import Extensible
from distampi.core.spaces import Actions, Array, Box, Discrete, Domain, Joint
from distampi.core.spec import FROM_NUMPY, Function
from distampi.problems.answers import checked
from distampi.problems.hints import Hints
from distampi.system.compiling import FLOAT, compiled, reads, writes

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


def soften(q: Array, log_weights: Array | None, temperature: float) -> Decision:
    """v = η·log Σ weights·exp(Q/η), and π in proportion to the terms."""
    out = Decision(np.empty(q.shape), np.empty(len(q)), np.empty(len(q)))
    weights = _NO_WEIGHTS if log_weights is None else np.ascontiguousarray(log_weights)
    _soft_maximum(q, weights, temperature, *out)
    return out


class Situation(NamedTuple):
    """Where a choice among finite actions is made. Rows of Q leave out its `offset`."""

    space: Discrete | Joint
    states: Array
    mask: Array | None
    t: int | None
    offset: float

    def allowing(self, log_weights: Array | None) -> Array | None:
        if self.mask is None:
            return log_weights
        return np.where(self.mask, 0.0 if log_weights is None else log_weights, -np.inf)


class Backup(Extensible):
    """v = Σ π·Q + Ω. A subclass writes `probabilities`, and `bonus` if it has a regulariser.

    >>> class Uniform(Backup):
    ...     def probabilities(self, q):
    ...         return np.isfinite(q) / np.isfinite(q).sum(axis=1, keepdims=True)
    """

    #: Whether π follows Q at all, and whether it depends on the earlier iterates too.
    improves: ClassVar[bool] = True
    accumulates: ClassVar[bool] = False
    #: Whether it plays for both sides of a game, who must then always mix.
    plays_both_sides: ClassVar[bool] = False
    #: Whether its weights on the actions add up to one.
    relative: ClassVar[bool] = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        kind = type(self)
        bare = kind.probabilities is Backup.probabilities and kind.__call__ is Backup.__call__
        if bare and self.improves:
            raise SettingsError(f"{kind.__name__} needs the method probabilities(self, q).")
        if self.is_users and hasattr(self, "reference"):
            raise SettingsError(f"{kind.__name__}.reference: only KL and Given may use that name.")
        return self

    def probabilities(self, q: Array) -> Array:
        """(n, A): the policy. `q` is −∞ at the actions that are ruled out."""
        raise NotImplementedError

    def bonus(self, probabilities: Array) -> Array:
        """(n,): the regulariser Ω of a policy."""
        return np.zeros(len(probabilities))

    def __call__(self, q: Array, log_weights: Array | None = None) -> Decision:
        name, allowed = type(self).__name__, True if log_weights is None else log_weights > -np.inf
        probs = self.probabilities(np.where(allowed, q, -np.inf))
        probs = checked(probs, q.shape, f"{name}.probabilities", "probabilities")
        bonus = checked(self.bonus(probs), q.shape[:1], f"{name}.bonus", "bonuses")
        return Decision(probs, bonus, np.einsum("na,na->n", probs, q) + bonus)

    @property
    def maximises(self) -> bool:
        """Whether v = max Q."""
        return False

    @property
    def favours_the_largest(self) -> bool:
        """Whether the likeliest action is that of the largest Q."""
        return self.maximises

    @property
    def ranks(self) -> bool:
        """Whether the policy that it tends to earns the most, bonuses included."""
        return self.maximises

    @property
    def softness(self) -> float:
        """η, if v is a soft maximum."""
        return 0.0

    @property
    def limit(self) -> "Backup":
        """The backup whose fixed point Q tends to."""
        return self

    def among(self, q: Array, at: Situation, log_weights: Array | None) -> Decision:
        """The decision at some states. A user's rule sees the whole of Q, and is checked."""
        if not self.is_users:
            return self(q, at.allowing(log_weights))
        q = q + at.offset
        probs, bonus, value = self(q, at.allowing(None))
        valid = (probs >= 0).all(axis=1) & (np.abs(probs.sum(axis=1) - 1) < 1e-6)
        if at.mask is not None:
            valid &= ~((probs > 0) & ~at.mask).any(axis=1)
        valid &= np.isclose(value, np.sum(probs * q, axis=1) + bonus, 1e-6, 1e-9 * np.abs(q).max(1))
        if not valid.all():
            row = valid.argmin()
            seen = q[row] if at.mask is None else np.where(at.mask[row], q[row], -np.inf)
            raise SettingsError(
                f"For Q = {seen.tolist()}, {type(self).__name__} gave the probabilities "
                f"{probs[row].tolist()} and the value {value[row]:.6g}. Those must add up to 1 and "
                "be 0 where Q is −∞, and the value must be Σ π·Q plus the bonus."
            )
        return Decision(probs, bonus, value - at.offset)

    def log_density(self, states: Array, nodes: Nodes, t: int | None) -> Array | None:
        """(n, nodes): log ρ at continuous actions, if it has a reference ρ that is not uniform."""
        return None

    def bonus_range(self, space: Actions, bounded: bool) -> tuple[float, float]:
        """How far v can lie below and above the range of Q. `bounded` actions have narrower boxes.

        A concave Ω is largest where the actions are tied, and least where one is far ahead.
        """
        if not self.is_users:
            return 0.0, 0.0
        assert not isinstance(space, Box)
        bonus = self(np.vstack([np.zeros(space.n), 1e6 * np.eye(space.n)])).bonus
        return min(float(bonus.min()), 0.0), max(float(bonus.max()), 0.0)

    def obstacle(self, domain: Domain) -> str | None:
        """Why it cannot solve this domain, if it cannot."""
        name, actions = type(self).__name__, domain.actions
        if isinstance(actions, Joint):
            return (
                f"{name} does not solve games. With Joint actions use Minimax, or leave backup out."
            )
        if isinstance(actions, Box) and self.is_users:
            return f"A backup of your own, such as {name}, needs Discrete actions; got {actions}."
        if isinstance(actions, Box) and actions.integer and self.softness:
            return (
                f"{name} cannot integrate over an integer axis of actions. Use Discrete or Hybrid."
            )
        return None

    def check(self, hints: Hints, states: Array, mask: Array | None) -> None:
        """Try the user's part of it at some states, before a run."""


class Greedy(Backup):
    """The paper's backup: v = max Q, and the policy takes the first best action (equation 6)."""

    kind: Literal["greedy"] = "greedy"

    @property
    def maximises(self) -> bool:
        return not self.is_users

    def probabilities(self, q: Array) -> Array:
        return 1.0 * (np.arange(q.shape[1]) == q.argmax(axis=1)[:, None])

    def __call__(self, q: Array, log_weights: Array | None = None) -> Decision:
        if self.is_users:
            return super().__call__(q, log_weights)
        if log_weights is not None:
            q = np.where(log_weights > -np.inf, q, -np.inf)
        out = Decision(np.zeros(q.shape), np.zeros(len(q)), np.empty(len(q)))
        _hard_maximum(q, out.probs, out.value)
        return out


class Minimax(Backup):
    """A zero-sum game's backup: v = max_p min_q pᵀQq, and both players' equilibrium mixtures."""

    kind: Literal["minimax"] = "minimax"
    subclassable, plays_both_sides = False, True

    def __call__(self, q: Array, log_weights: Array | None = None) -> Decision:
        """Here `q` is (n, A, B). The probabilities are those of the A·B pairs."""
        rows, columns, value = solve_games(q)
        pairs = np.einsum("na,nb->nab", rows, columns).reshape(len(q), math.prod(q.shape[1:]))
        return Decision(pairs, np.zeros(len(q)), value)

    def among(self, q: Array, at: Situation, log_weights: Array | None) -> Decision:
        payoffs = q.reshape(len(q), *at.space.shape)
        return self(payoffs if at.mask is None else dominated(payoffs, at.mask))

    def obstacle(self, domain: Domain) -> str | None:
        if isinstance(domain.actions, Joint):
            return None
        return "Minimax needs two players. Give the domain Joint actions, or leave backup out."


class _Soft(Backup):
    """v = η·log Σ weights·exp(Q/η). `temperature` is η."""

    temperature: PositiveFloat
    subclassable = False

    @property
    def softness(self) -> float:
        return self.temperature

    @property
    def ranks(self) -> bool:
        return True

    def __call__(self, q: Array, log_weights: Array | None = None) -> Decision:
        """Relative weights are normalised here, over the allowed actions."""
        if self.relative:
            log_weights = np.zeros(q.shape) if log_weights is None else log_weights
            log_weights = log_weights - soften(np.zeros(q.shape), log_weights, 1.0).value[:, None]
        return soften(q, log_weights, self.temperature)


class Entropy(_Soft):
    """Soft backup: the value is η·log Σ exp(Q/η), and the policy is the softmax.

    `temperature` is η. With continuous actions the sum is an integral, in the actions' own units.
    """

    kind: Literal["entropy"] = "entropy"

    @property
    def favours_the_largest(self) -> bool:
        return True

    def bonus_range(self, space: Actions, bounded: bool) -> tuple[float, float]:
        if not isinstance(space, Box):
            return 0.0, self.temperature * math.log(space.n)
        volume, narrowed = math.log(space.quantity.volume), 12 * math.log(10) * space.dim * bounded
        ends = volume - narrowed, volume + math.log(len(space.choices))
        return self.temperature * ends[0], self.temperature * ends[1]


class KL(_Soft):
    """Stay near a reference policy ρ: the value is η·log Σ ρ·exp(Q/η). `temperature` is η.

    `reference(states)` returns (n, A) probabilities; a list of A probabilities serves all states.
    With continuous actions, `reference(states, actions)` returns (n,) densities. It is uniform
    by default.
    """

    kind: Literal["kl"] = "kl"
    reference: Annotated[_Probabilities | Function | None, FROM_NUMPY] = None
    relative = True

    def among(self, q: Array, at: Situation, log_weights: Array | None) -> Decision:
        if rho := self.reference:
            log_weights = reference.log_probabilities(rho, at.states, at.space.n, at.mask, at.t)
        return super().among(q, at, log_weights)

    def log_density(self, states: Array, nodes: Nodes, t: int | None) -> Array | None:
        return reference.log_density(self.reference, states, nodes, t) if self.reference else None

    def obstacle(self, domain: Domain) -> str | None:
        if isinstance(domain.actions, Box) and isinstance(self.reference, tuple):
            return "With a Box, KL.reference must be a function (states, actions) → densities."
        return super().obstacle(domain)

    def check(self, hints: Hints, states: Array, mask: Array | None) -> None:
        if self.reference:
            reference.check(self.reference, hints, states, mask)


class MirrorDescent(_Soft):
    """KL against the previous policy, so π ∝ exp(Σₖ Qₖ/η). It tends to the unregularised Q*."""

    kind: Literal["mirror_descent"] = "mirror_descent"
    relative = accumulates = True

    @property
    def limit(self) -> Backup:
        return Greedy()

    def obstacle(self, domain: Domain) -> str | None:
        if domain.horizon:
            return (
                "With a finite horizon, Greedy gives MirrorDescent's limit in one sweep. Use that."
            )
        if isinstance(domain.actions, Box):
            return "MirrorDescent needs Discrete actions. With a Box use Greedy, Entropy or KL."
        return super().obstacle(domain)


class Given(Backup):
    """No improvement at all: v = Σ π·Q for the policy `reference`, so Q tends to that policy's.

    `reference(states)` returns one action per state, or (n, A) probabilities; in a game, a pair of
    the players' probabilities.
    """

    kind: Literal["given"] = "given"
    reference: Function
    subclassable = improves = False

    def among(self, q: Array, at: Situation, log_weights: Array | None) -> Decision:
        probs = given.probabilities(self.reference, at.space, at.states, at.mask, at.t)
        return Decision(probs, np.zeros(len(q)), np.einsum("na,na->n", q, probs))

    def obstacle(self, domain: Domain) -> str | None:
        return None
