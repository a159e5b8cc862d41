"""A policy and its value on lines or planes through the states, as plain lists.

A finite horizon's period counts as one more axis, the last.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from distampi.core.errors import SettingsError
from distampi.core.spaces import Array, Box, Hybrid, Joint
from distampi.core.spec import suggest
from distampi.problems.answers import call
from distampi.text import naming

if TYPE_CHECKING:
    from distampi.solutions.solution import Solution

#: The points on a line, and on a plane's side.
_LINE, _SIDE = 512, 96
#: The most slices, those of a categorical axis that are drawn unasked, and the visited states.
MOST_SLICES, _CATEGORIES, _DOTS = 12, 4, 1024
#: The most actions whose probabilities are drawn.
_MIXED = 3


def _layers(
    solution: "Solution", states: Array, t: int | None, exact: Callable[..., Any] | None
) -> Iterator[tuple[str, str, Array]]:
    """The title, the kind and the values of each."""
    space = solution.domain.actions
    if isinstance(space, Box):
        actions, names = solution.act(states, t=t).T, naming.action_axes(space)
        for axis, (name, column) in enumerate(zip(names, actions, strict=True)):
            if isinstance(space, Hybrid) and not axis:
                yield "choice", "choice", column
            else:
                yield name or (f"action {axis}" if space.dim > 1 else "action"), "amount", column
    elif isinstance(space, Joint):
        mixtures = zip(("maximiser", "minimiser"), solution.probabilities(states, t=t), strict=True)
        for player, probs in mixtures:
            yield f"{player}'s P(action 0)", "amount", probs[:, 0]
    elif not solution.policy.backup.maximises and space.n <= _MIXED:
        words = naming.choice_names(space, solution.labels) or [
            f"action {a}" for a in range(space.n)
        ]
        probs = np.asarray(solution.probabilities(states, t=t))
        for action in range(space.n == 2, space.n):
            yield f"P({words[action]})", "amount", probs[:, action]
    else:
        yield "action", "choice", solution.act(states, t=t)
    yield (
        "relative value" if solution.domain.average else "value",
        "value",
        solution.value(states, t=t),
    )
    if exact:
        yield "error of Q", "error", _error(solution, exact, states, t)


def _error(solution: "Solution", exact: Callable[..., Any], states: Array, t: int | None) -> Array:
    """The largest |Q − Q*| over finite actions, or that at the policy's continuous action."""
    pairs = [states]
    if isinstance(solution.domain.actions, Box):
        pairs.append(solution.act(states, t=t))
    gaps = (solution.q(*pairs, t=t) - call(exact, "optimal_q", t, *pairs)).reshape(len(states), -1)
    mask = None if pairs[1:] else solution.feasible(states, t)
    allowed = np.broadcast_to(True if mask is None else mask, gaps.shape)
    offset = np.median(gaps[allowed]) if solution.domain.average else 0.0
    return np.where(allowed, np.abs(gaps - offset), 0.0).max(axis=1)


class _View:
    """Which axes are drawn, over what range, and where the others are held."""

    def __init__(self, solution: "Solution", visited: Array) -> None:
        domain, self._visited = solution.domain, visited
        self.box = domain.clocked.states if domain.horizon else domain.states
        self.names = naming.state_axes(domain, solution.names) + ["t"] * bool(domain.horizon)
        self._clock = self.box.dim - 1 if domain.horizon else None
        self.low, self.high = np.array(self.box.low), np.array(self.box.high)
        if domain.horizon:
            self.high[-1] = domain.horizon - 1
        if len(visited) and "on paths" in solution.history.to_pydict().get("phase", ()):
            near = [k for k in range(domain.states.dim) if k not in self.box.whole]
            low, high = np.quantile(visited[:, near], [0.005, 0.995], axis=0)
            margin = np.where(high > low, (high - low) / 10, np.inf)  # Q is a guess further out
            self.low[near] = np.maximum(self.low[near], low - margin)
            self.high[near] = np.minimum(self.high[near], high + margin)

    def axis(self, key: Any) -> int:
        if isinstance(key, str) and key in self.names:
            return self.names.index(key)
        if isinstance(key, int | np.integer) and 0 <= key < len(self.names):
            return int(key)
        raise SettingsError(f"There is no axis {key!r}. {suggest(str(key), self.names)}")

    def shown(self, given: Any, held: Mapping[int, Any]) -> list[int]:
        if given is not None:
            axes = [self.axis(key) for key in ([given] if np.isscalar(given) else given)]
        else:
            free = [k for k in range(self.box.dim) if k not in held and self.high[k] > self.low[k]]
            axes = ([k for k in free if k not in self.box.categorical] or free)[:2]
            axes = axes[::-1] if self._clock in axes else axes
        if not 1 <= len(set(axes)) == len(axes) <= 2 or held.keys() & axes:
            raise SettingsError("A plot draws one or two different axes, which `at` must not hold.")
        return axes

    def ticks(self, axis: int, most: int) -> Array:
        ticks = np.linspace(self.low[axis], self.high[axis], most)
        return np.unique(np.rint(ticks)) if axis in self.box.whole else ticks

    def _usual(self, axis: int, shares: list[float]) -> list[float]:
        if len(self._visited):
            values = np.quantile(self._visited[:, axis], shares, method="nearest")
        else:
            values = self.low[axis] + np.array(shares) * (self.high[axis] - self.low[axis])
        rounded = [round(x) if axis in self.box.whole else float(f"{x:.3g}") for x in values]
        return sorted(set(np.clip(rounded, self.box.low[axis], self.box.high[axis]).tolist()))

    def held(self, shown: list[int], given: dict[int, Any]) -> dict[int, list[float]]:
        """One axis gets several values, unless one has: a category, the period or the next."""
        rest = [k for k in range(self.box.dim) if k not in shown and k not in given]
        found = {k: self._usual(k, [0.5]) for k in rest}
        if rest and all(len(values) == 1 for values in given.values()):
            k = min(rest, key=lambda k: (k not in self.box.categorical, k != self._clock))
            categories = self.ticks(k, 4 * _LINE)[:_CATEGORIES].tolist()
            found[k] = categories if k in self.box.categorical else self._usual(k, [0.25, 0.75])
        return dict(sorted((found | given).items()))


def _visited(solution: "Solution", given: Any) -> Array:
    """With the period as a last axis, if there is one."""
    domain = solution.domain
    nothing = np.empty((0, domain.states.dim + bool(domain.horizon)))
    if given is None or isinstance(given, bool):
        return nothing if given is False or solution.visited is None else solution.visited
    if hasattr(given, "column_names"):  # as `simulate` makes it: the episode, the time, the state
        names = given.column_names
        if names[:2] == ["episode", "time"]:
            columns = [*names[2 : 2 + domain.states.dim], *["time"] * bool(domain.horizon)]
            given = np.column_stack([given[name].to_numpy() for name in columns])
    points = np.asarray(given, dtype=float) if domain.horizon else solution.states(given)
    if points.shape[1:] != nothing.shape[1:]:
        raise SettingsError(
            "`visited` takes a table from `simulate`, or states with their period as a last axis."
        )
    return np.random.default_rng(0).choice(points, min(len(points), _DOTS), replace=False)


def _numbers(values: Any, name: str) -> list[float]:
    try:
        if len(array := np.array(values, dtype=float).ravel()) and np.isfinite(array).all():
            return array.tolist()
    except (TypeError, ValueError):
        pass
    raise SettingsError(f"The axis {name!r} takes one or more numbers; got {values!r}.")


def survey(
    solution: "Solution",
    axes: Any = None,
    at: Mapping[Any, Any] | None = None,
    ranges: Mapping[Any, Any] | None = None,
    visited: Any = None,
    exact: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """Each slice lists its layers' values with the first axis running fastest."""
    dots, horizon = _visited(solution, visited), solution.domain.horizon
    view = _View(solution, dots if len(dots) else _visited(solution, None))
    given = {view.axis(key): _numbers(values, key) for key, values in (at or {}).items()}
    for key, ends in (ranges or {}).items():
        if len(ends := _numbers(ends, key)) != 2 or ends[0] >= ends[1]:
            raise SettingsError(f"The range of {key!r} is (low, high); got {ends}.")
        view.low[view.axis(key)], view.high[view.axis(key)] = ends
    shown = view.shown(axes, given)
    held, ticks = (
        view.held(shown, given),
        [view.ticks(k, _SIDE if shown[1:] else _LINE) for k in shown],
    )
    if (count := np.prod([len(values) for values in held.values()])) > MOST_SLICES:
        raise SettingsError(f"A plot has up to {MOST_SLICES} slices, and `at` makes {count}.")
    points, slices = np.empty((np.prod([len(each) for each in ticks]), view.box.dim)), []
    points[:, shown] = np.stack(np.meshgrid(*ticks), axis=-1).reshape(-1, len(shown))
    exactly = [k for k in held if k in view.box.categorical or (horizon and k == view.box.dim - 1)]
    for values in itertools.product(*held.values()):
        points[:, list(held)] = values
        layers: dict[tuple[str, str], Array] = {}
        for t in np.unique(points[:, -1]).tolist() if horizon else [None]:
            rows = slice(None) if t is None else points[:, -1] == t
            states = points[rows, : solution.domain.states.dim]
            for title, kind, found in _layers(
                solution, states, t if t is None or t % 1 else int(t), exact
            ):
                layers.setdefault((title, kind), np.empty(len(points)))[rows] = found
        own = dots[(dots[:, exactly] == points[0, exactly]).all(axis=1)]
        slices.append(
            {
                "title": naming.point([view.names[k] for k in held], values) if held else "",
                "layers": [[*key, _listed(found)] for key, found in layers.items()],
                "visited": [_listed(own[:, k]) for k in shown],
            }
        )
    return {
        "axes": [view.names[k] for k in shown],
        "ticks": [each.tolist() for each in ticks],
        "choices": naming.choice_names(solution.domain.actions, solution.labels),
        "slices": slices,
    }


def _listed(values: Array) -> list[float]:
    return [float(f"{x:.6g}") for x in values.tolist()]
