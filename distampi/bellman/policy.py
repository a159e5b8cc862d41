"""The policy of a Q function: a backup, applied at states."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distampi.bellman import given
from distampi.bellman.action_values import ActionValues, q_at
from distampi.bellman.backups import Backup, Situation, soften
from distampi.bellman.quadrature import Nodes, covering, focus, order
from distampi.bellman.support import Support, on_nodes
from distampi.core.batch import Decision
from distampi.core.spaces import Actions, Array, Box, Discrete, Joint
from distampi.problems.hints import Hints
from distampi.rkhs.actions import ActionFeatures, OneHot, contract
from distampi.rkhs.function import GivenQ, QFunction
from distampi.system.compiling import compiled, reads, writes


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


def candidates(space: Actions, temperature: float = 0.0) -> int:
    """About how many actions one decision looks at."""
    if not isinstance(space, Box):
        return space.n
    return 4 * len(space.choices) * order(space.quantity, temperature) ** space.quantity.dim


class Choice(NamedTuple):
    """A decision, with the actions that the columns of its probabilities stand for.

    Continuous actions have one window of nodes for each choice, side by side.
    """

    decision: Decision
    space: Actions
    windows: tuple[Nodes, ...] = ()

    def actions(self, index: Array, jitter: np.random.Generator | None = None) -> Array:
        """The action in one column per state."""
        if not isinstance(self.space, Box):
            return self.space.action(index)
        window, node = np.divmod(index, self.decision.probs.shape[1] // len(self.windows))
        picks = np.stack([nodes.pick(node, jitter) for nodes in self.windows])
        return picks[window, np.arange(len(index))]

    def likeliest(self) -> Array:
        """The action of the highest probability, or density."""
        probs = self.decision.probs
        if self.windows and self.decision.bonus.any():
            probs = probs * np.exp(-np.hstack([nodes.log_weights() for nodes in self.windows]))
        return self.actions(probs.argmax(axis=1))

    def expected_features(self, features: ActionFeatures) -> Array:
        """(n, J): E ψ(a) under the policy."""
        if isinstance(features, OneHot):
            return self.decision.probs
        parts = zip(np.hsplit(self.decision.probs, len(self.windows)), self.windows, strict=True)
        return np.sum(
            [
                contract(probs, [m.swapaxes(1, 2) for m in features.on_nodes(nodes.axes())])
                for probs, nodes in parts
            ],
            axis=0,
        )


@dataclass(frozen=True, eq=False)
class Policy:
    """What the coordinator broadcasts.

    `earlier` is the sum of the earlier iterates, which is mirror descent's previous policy.
    Values are held within `limits`. Actions are not: clipping Q would tie them at a limit.
    They come from the `support` of the log, if Q was fitted to one. The `hints` say how `q`
    gives Q, and in which period. For the average reward, Q is relative to a `gain` in each step.
    """

    q: QFunction | GivenQ
    backup: Backup
    earlier: QFunction | None = None
    limits: tuple[float, float] | None = None
    support: Support | None = None
    hints: Hints | None = None
    gain: float | None = None

    def __reduce__(self) -> Any:  # leave the cached functions behind
        return type(self), tuple(getattr(self, entry.name) for entry in fields(self))

    @property
    def temperature(self) -> float:
        """η, which is 0 for a backup that is not regularised."""
        return self.backup.softness

    @property
    def reference(self) -> Any:
        """The policy that the backup stays near or follows, if it has one."""
        return getattr(self.backup, "reference", None)

    @property
    def space(self) -> Actions:
        return self.q.actions.space if self.hints is None else self.hints.domain.actions

    @property
    def t(self) -> int | None:
        return None if self.hints is None else self.hints.t

    @property
    def chunk(self) -> int:
        """How many states to decide at once, so that the arrays stay small."""
        return max(
            64, 2**19 // candidates(self.space, self.temperature) // (4 if self.hints else 1)
        )

    @property
    def reads(self) -> int:
        """About how many points of the regression one decision reads."""
        after = self.hints and self.hints.has("afterstate")
        return candidates(self.space, self.temperature) if after else 1

    def at(self, states: Array, actions: Array) -> Array:
        """Q at one action per state."""
        return q_at(self.q, self.hints, states, actions)

    def rows(self, states: Array, mask: Array | None = None) -> Array:
        """(n, A): Q at the finite actions that `mask` allows."""
        return ActionValues(self.q, self.hints, states).finite(mask) + self.q.offset

    def choose(self, states: Array, mask: Array | None = None, detail: int = 1) -> Choice:
        """The decision at each state, among the actions that `mask` allows."""
        if self.hints is not None and self.hints.is_final:
            nothing = np.zeros((len(states), 1))
            return Choice(Decision(nothing, nothing[:, 0], self.hints.final(states)), self.space)
        if isinstance(space := self.space, Box):
            choice = self._within_box(space, states, mask, detail)
        else:
            choice = Choice(self._among_finite(space, states, mask), space)
        value = choice.decision.value
        if self.q.offset:
            value += self.q.offset
        if self.limits:
            np.clip(value, *self.limits, out=value)
        return choice

    @cached_property
    def _stacked(self) -> QFunction:
        """Q and the earlier iterates' sum, so that one kernel row serves both."""
        assert isinstance(self.q, QFunction)
        assert self.earlier is not None
        return replace(self.q, weights=np.vstack([self.q.weights, self.earlier.weights]))

    def _with_earlier(self, earlier: QFunction, states: Array, mask: Array | None) -> list[Array]:
        """The rows of Q, and those of the earlier iterates' sum."""
        if self.hints:
            both = self.q, replace(earlier, limiter=None)
            return [ActionValues(q, self.hints, states).finite(mask) for q in both]
        rows, logits = np.hsplit(self._stacked.unlimited(states), 2)
        return [self.q.limiter(rows, states) if self.q.limiter else rows.copy(), logits]

    def _among_finite(self, space: Discrete | Joint, states: Array, mask: Array | None) -> Decision:
        log_weights = None
        if self.earlier is not None:
            rows, logits = self._with_earlier(self.earlier, states, mask)
            log_weights = logits / self.temperature
        else:
            rows = ActionValues(self.q, self.hints, states).finite(mask)
        if self.support:
            mask = self.support.mask(states, mask)
        at = Situation(space, states, mask, self.t, self.q.offset)
        return self.backup.among(rows, at, log_weights)

    def _within_box(self, space: Box, states: Array, mask: Array | None, detail: int) -> Choice:
        backup, temperature, box = self.backup, self.temperature, space.quantity
        hints = Hints.none(space) if self.hints is None else self.hints
        if not backup.improves:  # a window of no width, around its action
            chosen = given.actions_within(self.reference, hints, states)
            value = self.at(states, chosen) - self.q.offset
            probs = np.full((len(states), 2**space.dim), 0.5**space.dim)
            decision = Decision(probs, np.zeros(len(states)), value)
            return Choice(decision, space, (covering(space, chosen, chosen, None),))
        values, (low, high) = ActionValues(self.q, self.hints, states), hints.bounds(states)
        supported = self.support.mask(states) if self.support else None

        def log_weight(nodes: Nodes, rows: Any) -> Any:
            """Of the reference's density, or −∞ where a log has no support."""
            found = 0.0 if supported is None else on_nodes(supported[rows], space, nodes)
            density = backup.log_density(states[rows], nodes, self.t) if self.reference else None
            return found if density is None else found + density

        def score(nodes: Nodes, rows: Any) -> Array:
            return values.on(nodes, rows) + (temperature or 1) * log_weight(nodes, rows)

        wholes = (covering(box, low, high, choice) for choice in space.choices)
        windows, scores = zip(*(focus(w, score, temperature, detail) for w in wholes), strict=True)
        q, size = np.hstack(scores), scores[0].shape[1]
        allowed = None if mask is None else np.where(mask, 0, -np.inf).repeat(size, axis=1)
        if not temperature:
            return Choice(backup(q, allowed), space, windows)
        weights = np.hstack([nodes.log_weights() for nodes in windows])
        if supported is not None or self.reference:  # part them again
            q = np.hstack([values.on(nodes, slice(None)) for nodes in windows])
            weights = weights + np.hstack([log_weight(nodes, slice(None)) for nodes in windows])
        if backup.relative and not self.reference:
            choices = len(windows) if mask is None else mask.sum(axis=1, keepdims=True)
            sides = np.maximum(high - low, 1e-12 * box.width)
            weights = weights - np.log(choices * sides.prod(axis=1, keepdims=True))
        # The window holds only part of the reference's mass, so it must not be normalised again.
        weights = weights if allowed is None else weights + allowed
        return Choice(soften(q, weights, temperature), space, windows)

    def bonus_range(self) -> tuple[float, float]:
        """How far regularisation can move the value of one step, down and up."""
        bounded = bool(self.hints and self.hints.has("action_bounds"))
        return self.backup.bonus_range(self.space, bounded)
