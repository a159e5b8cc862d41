"""Q at some states, as a function of the action. All that the hints change in a policy is here."""

from functools import cached_property
from typing import Any

import numpy as np

from distampi.bellman.quadrature import Nodes
from distampi.core.spaces import Array, Box
from distampi.problems.hints import Hints, shares
from distampi.rkhs.actions import ActionKernel, classes, contract
from distampi.rkhs.function import GivenQ, QFunction


def q_at(q: QFunction | GivenQ, hints: Hints | None, states: Array, actions: Array) -> Array:
    """Q at one action per state."""
    if not hints:
        return q(states, actions)
    return q(*hints.view(states, actions)) + q.known * hints.known(states, actions)


class ActionValues:
    """The values leave out Q's offset."""

    def __init__(self, q: QFunction | GivenQ, hints: Hints | None, states: Array) -> None:
        self._q, self._hints, self._states = q, hints, states
        self._points = hints.coordinates(states) if hints else states

    def _has(self, hint: str) -> bool:
        return self._hints is not None and self._hints.has(hint)

    def _by_pairs(self, states: Array, actions: Array) -> Array:
        """The parts of Q that the problem has to be asked for, pair by pair."""
        assert self._hints
        values = self._q.known * self._hints.known(states, actions)
        if self._has("afterstate"):
            values += self._q.rows(self._hints.afterstates(states, actions))[:, 0]
        return values

    def finite(self, mask: Array | None) -> Array:
        """(n, A). The problem is not asked about actions that `mask` rules out."""
        if not (self._has("afterstate") or self._has("known_reward")):
            return self._q.rows(self._points)
        assert self._hints
        space, n = self._hints.domain.actions, len(self._states)
        assert not isinstance(space, Box)
        values = np.zeros((n, space.n)) if self._has("afterstate") else self._q.rows(self._points)
        if mask is None:
            pairs = self._states.repeat(space.n, axis=0), space.action(np.tile(range(space.n), n))
            return values + self._by_pairs(*pairs).reshape(n, space.n)
        rows, columns = np.nonzero(mask)
        values[mask] += self._by_pairs(self._states.take(rows, axis=0), space.action(columns))
        return values

    def on(self, nodes: Nodes, rows: Any) -> Array:
        """(n, nodes): at the continuous actions of these rows of the states."""
        values = 0.0 if self._has("afterstate") else self._by_kernel(nodes, rows)
        if not (self._has("afterstate") or self._has("known_reward")):
            return np.asarray(values)
        states, points = self._states[rows], nodes.points()
        actions = np.broadcast_to(points, (len(states), *points.shape[1:]))
        pairs = states.repeat(points.shape[1], axis=0), actions.reshape(-1, points.shape[2])
        return values + self._by_pairs(*pairs).reshape(actions.shape[:2])

    @cached_property
    def _rows(self) -> Array:
        return self._q.rows(self._points)

    @cached_property
    def _limited(self) -> Array:
        """One flag per state: does the limiter bound any of its actions?"""
        flags = np.zeros(len(self._points), bool)
        flags[self._q.limiter.binds(self._points) if self._q.limiter else []] = True
        return flags

    def _by_kernel(self, nodes: Nodes, rows: Any) -> Array:
        features, axes, bounded = self._q.actions, nodes.axes(), self._has("action_bounds")
        assert isinstance(features, ActionKernel)
        for k in range(-nodes.box.dim, 0) if bounded else ():
            ends = nodes.floor[:, None, [k]], nodes.ceiling[:, None, [k]]
            axes[k] = shares(axes[k][..., None], *ends)[..., 0]
        values = contract(self._rows[rows], features.on_nodes(axes))
        if (limiter := self._q.limiter) and len(bound := np.flatnonzero(self._limited[rows])):
            own = nodes.of(bound)
            moves = own.points()
            if bounded:
                moves = shares(moves, own.floor[:, None], own.ceiling[:, None])
            points = self._points[rows][bound]
            values[bound] = limiter(values[bound], points, classes(features.space, moves))
        return values
