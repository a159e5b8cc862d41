"""The policy of a Q function: a backup, applied at states."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distampi.batch import Decision
from distampi.bellman import given, reference
from distampi.bellman.backups import KL, Backup, Entropy, Given, Greedy, Minimax
from distampi.bellman.quadrature import Nodes, focus, order
from distampi.bellman.support import Support, dominated, on_nodes
from distampi.compiling import compiled, reads, writes
from distampi.rkhs.actions import ActionFeatures, ActionKernel, OneHot, classes, contract
from distampi.rkhs.function import GivenQ, QFunction
from distampi.spaces import Array, Box


@compiled(reads("f8", 2), reads("f8", 1), writes("i8", 1))
def _invert(probs: Array, uniforms: Array, out: Array) -> None:
    """Draw one column per row. It is never one of probability zero, whatever the rounding."""
    for i in range(len(probs)):
        left = uniforms[i]
        for a in range(probs.shape[1]):
            if probs[i, a] > 0:
                out[i] = a
                left -= probs[i, a]
                if left < 0:
                    break


def draw(probs: Array, rng: np.random.Generator) -> Array:
    """One column of each row, with these probabilities."""
    out = np.zeros(len(probs), np.int64)
    _invert(np.ascontiguousarray(probs), rng.random(len(probs)), out)
    return out


class Choice(NamedTuple):
    """A decision, with the actions that the columns of its probabilities stand for."""

    decision: Decision
    features: ActionFeatures
    nodes: Nodes | None

    def actions(self, index: Array, jitter: np.random.Generator | None = None) -> Array:
        """The action in one column per state."""
        if isinstance(self.features, OneHot):
            return self.features.space.action(index)
        assert self.nodes is not None
        return self.nodes.pick(index, jitter)

    def likeliest(self) -> Array:
        """The action of the highest probability, or density."""
        probs = self.decision.probs
        if self.nodes is not None and self.decision.bonus.any():
            probs = probs * np.exp(-self.nodes.log_weights())
        return self.actions(probs.argmax(axis=1))

    def expected_features(self) -> Array:
        """(n, J): E ψ(a) under the policy."""
        if isinstance(self.features, OneHot):
            return self.decision.probs
        assert self.nodes is not None
        matrices = self.features.on_nodes(self.nodes.axes())
        return contract(self.decision.probs, [matrix.swapaxes(1, 2) for matrix in matrices])


@dataclass(frozen=True, eq=False)
class Policy:
    """What the coordinator broadcasts.

    `earlier` is the sum of the earlier iterates, which is mirror descent's previous policy.
    Values are held within `limits`. Actions are not: clipping Q would tie them at a limit.
    They come from the `support` of the log, if Q was fitted to one.
    """

    q: QFunction | GivenQ
    backup: Backup
    earlier: QFunction | None = None
    limits: tuple[float, float] | None = None
    support: Support | None = None

    def __reduce__(self) -> Any:  # leave the cached functions behind
        return type(self), tuple(getattr(self, entry.name) for entry in fields(self))

    @property
    def temperature(self) -> float:
        """η, which is 0 for a backup that is not regularised."""
        return getattr(self.backup, "temperature", 0.0)

    @property
    def chunk(self) -> int:
        """How many states to decide at once, so that the arrays stay small."""
        space = self.q.actions.space
        columns = (
            4 * order(space, self.temperature) ** space.dim if isinstance(space, Box) else space.n
        )
        return max(64, 2**19 // columns)

    def choose(self, states: Array, mask: Array | None = None, detail: int = 1) -> Choice:
        """The decision at each state, among the actions that `mask` allows."""
        features, nodes = self.q.actions, None
        if isinstance(features, OneHot):
            decision = self._among_finite(features, states, mask)
        else:
            decision, nodes = self._within_box(features, states, detail)
        value = decision.value
        if self.q.offset:
            value += self.q.offset
        if self.limits:
            np.clip(value, *self.limits, out=value)
        return Choice(decision, features, nodes)

    @cached_property
    def _stacked(self) -> QFunction:
        """Q and the earlier iterates' sum, so that one kernel row serves both."""
        assert isinstance(self.q, QFunction)
        assert self.earlier is not None
        return replace(self.q, weights=np.vstack([self.q.weights, self.earlier.weights]))

    def _among_finite(self, features: OneHot, states: Array, mask: Array | None) -> Decision:
        backup, log_weights = self.backup, None
        if self.earlier is not None:
            rows, logits = np.hsplit(self._stacked.unlimited(states), 2)
            rows = self.q.limiter(rows, states) if self.q.limiter else rows.copy()
            log_weights = logits / self.temperature
        else:
            rows = self.q.rows(states)
        if isinstance(backup, Given):
            return backup(rows, given.probabilities(backup, features.space, states, mask))
        if self.support:
            mask = self.support.mask(states, mask)
        if isinstance(backup, Minimax):
            payoffs = rows.reshape(len(rows), *features.space.shape)
            return backup(payoffs if mask is None else dominated(payoffs, mask))
        if isinstance(backup, KL) and backup.reference:
            log_weights = reference.log_probabilities(backup, states, features.size, mask)
        if mask is not None:
            log_weights = np.where(mask, 0.0 if log_weights is None else log_weights, -np.inf)
        return backup(rows, log_weights)

    def _within_box(
        self, features: ActionKernel, states: Array, detail: int
    ) -> tuple[Decision, Nodes]:
        backup, box, rows = self.backup, features.space, self.q.rows(states)
        temperature, limiter = self.temperature, self.q.limiter
        bound = limiter.binds(states) if limiter else np.empty(0, int)

        def q_at(nodes: Nodes) -> Array:
            values = contract(rows, features.on_nodes(nodes.axes()))
            if limiter and len(bound):
                own = nodes if len(nodes.low) == 1 else nodes.of(bound)
                values[bound] = limiter(values[bound], states[bound], classes(box, own.points()))
            return values

        if isinstance(backup, Given):  # a window of no width, around its action
            chosen = given.actions_within(backup, box, states)
            nodes = Nodes(box, chosen, np.zeros_like(chosen), 2)
            return Greedy()(q_at(nodes)), nodes
        mask = self.support.mask(states) if self.support else None

        def allowed(nodes: Nodes) -> Any:
            return 0.0 if mask is None else on_nodes(mask, nodes)

        def log_density(nodes: Nodes) -> Any:
            if not isinstance(backup, KL):
                return 0.0
            if not backup.reference:
                return -math.log(box.volume)
            return reference.log_density(backup, states, nodes)

        def score(nodes: Nodes) -> Array:
            return q_at(nodes) + (allowed(nodes) + temperature * log_density(nodes))

        nodes = focus(box, score, temperature, detail)
        if not temperature:
            return Greedy()(score(nodes)), nodes
        # The window holds only part of the reference's mass, so it must not be normalised again.
        soft = Entropy(temperature=temperature)
        return soft(q_at(nodes), nodes.log_weights() + log_density(nodes) + allowed(nodes)), nodes

    def bonus_range(self) -> tuple[float, float]:
        """How far regularisation can move the value of one step, down and up."""
        if not isinstance(self.backup, Entropy):
            return 0.0, 0.0
        space, temperature = self.q.actions.space, self.backup.temperature
        if isinstance(space, Box):
            return (temperature * math.log(space.volume),) * 2
        return 0.0, temperature * math.log(space.n)
