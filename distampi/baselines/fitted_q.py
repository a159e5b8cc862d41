"""Fitted Q iteration on one set of transitions (Ernst, Geurts and Wehenkel 2005)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from distampi.baselines.averagers import Averager, held_out_size
from distampi.core.batch import Batch
from distampi.core.errors import SettingsError
from distampi.core.spaces import Array, Discrete
from distampi.data.source import generator
from distampi.logs.subsample import some_rows
from distampi.logs.transitions import Transitions
from distampi.problems.protocol import Simulator

#: The size before held-out rows choose one, and the most entries of all readers together.
_FIRST_SIZE, _ENTRIES = 8, 2**25


@dataclass(frozen=True, eq=False)
class FittedQ:
    averagers: list[Averager]
    tables: list[Array]
    #: The rows that one estimate averages.
    size: int
    simulator_steps: int

    def q(self, states: Array) -> Array:
        """(n, A)"""
        parts = np.array_split(states, len(states) * self.averagers[0].width // _ENTRIES * 8 + 1)
        pairs = list(zip(self.averagers, self.tables, strict=True))
        return np.vstack(
            [np.column_stack([a.reader(part) @ t for a, t in pairs]) for part in parts]
        )


def _transitions(problem: Any, n: int, seed: int) -> tuple[Batch, Array | None]:
    """Also the feasible actions at the next states."""
    if isinstance(problem, Transitions):
        return some_rows(problem, n, seed), None
    simulator = Simulator(problem)
    rows = simulator.transitions(n, generator(seed, "baseline"))
    return rows, simulator.feasible(rows.next_states)


def fitted_q(kind: type[Averager], problem: Any, n: int, seed: int, size: int | None) -> FittedQ:
    """Regressors are built anew after 1, 2, 4, … iterations, and their weights held in between."""
    domain = problem.domain
    if not isinstance(domain.actions, Discrete) or domain.horizon or domain.average:
        raise SettingsError(
            f"This baseline needs Discrete actions, and a discounted or total reward; got {domain}."
        )
    (rows, mask), box = _transitions(problem, n, seed), domain.states
    owners = [np.flatnonzero(rows.actions == action) for action in range(domain.actions.n)]
    if not all(map(len, owners)):
        raise SettingsError(f"Some action has none of these {rows.n:,} rows. Use a larger n.")
    rounds, most = math.ceil(math.log2(6 * domain.criterion.length)), max(owners, key=len)
    targets, used, averagers = rows.rewards, size or _FIRST_SIZE, list[Averager]()
    for turn in range(rounds):
        before = used
        if not size and turn in (rounds // 2, rounds - 1):
            used = held_out_size(kind, box, rows.states[most], targets[most], seed)
        if not averagers or kind.adapts or used != before:
            averagers = [kind(box, rows.states[own], targets[own], used, seed) for own in owners]
            sites, nearest = _sites(box, rows.next_states, averagers)
            readers = [averager.reader(sites) for averager in averagers]
        for _ in range(2 ** (turn + (turn == rounds - 1))):
            tables = [each.table(targets[own]) for each, own in zip(averagers, owners, strict=True)]
            q = np.stack([reader @ table for reader, table in zip(readers, tables, strict=True)])
            q = q[:, nearest] if mask is None else np.where(mask.T, q[:, nearest], -np.inf)
            targets, last = rows.rewards + rows.discounts * q.max(axis=0), targets
            if np.abs(targets - last).max() <= 1e-6 * np.abs(targets).mean():
                break
    return FittedQ(averagers, tables, used, 0 if isinstance(problem, Transitions) else rows.n)


def _sites(box: Any, states: Array, averagers: list[Averager]) -> tuple[Array, Any]:
    """The states at which Q is read, and which stands for each. Wide averages need only some."""
    count = _ENTRIES // sum(averager.width for averager in averagers)
    if count >= len(states) or averagers[0].width == 1:
        return states, slice(None)
    unit = box.to_unit(states)
    return states[:count], KDTree(unit[:count]).query(unit)[1]
