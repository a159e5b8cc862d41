"""Between the user's terms and a log's: its units, the order of its axes, and its labels."""

from dataclasses import replace
from typing import Any

import numpy as np

from distampi.core.errors import SettingsError
from distampi.core.spaces import Array, Discrete
from distampi.data.scale import Scale
from distampi.logs.transitions import Transitions
from distampi.method import AMPI
from distampi.solutions.solution import Solution, axis_order


class _Wrapper:
    """It goes by the function's name in stored settings, and ships the function's module."""

    def __init__(self, function: Any) -> None:
        self.function, self.__module__ = function, getattr(function, "__module__", __name__)
        self.__name__ = getattr(function, "__name__", type(function).__name__)


class _InOwnUnits(_Wrapper):
    def __init__(self, function: Any, scale: Scale) -> None:
        super().__init__(function)
        self._scale = scale

    def __call__(self, states: Array, *actions: Array) -> Any:
        return self.function(self._scale.inverse(states), *actions)


class _Matched(_Wrapper):
    """A solution's method, for a log whose axes or actions come in another order."""

    def __init__(self, function: Any, axes: list[int], labels: Any, log: Transitions) -> None:
        super().__init__(function)
        self._axes, self._labels, self._log, self._theirs = axes, labels, log.name, _labels(log)

    def __call__(self, states: Array, *actions: Array) -> Any:
        answer, ours, theirs = (
            self.function(states[:, self._axes], *actions),
            self._labels,
            self._theirs,
        )
        if ours is None:
            return answer
        places = np.array([theirs.index(label) if label in theirs else -1 for label in ours])
        known = places >= 0
        if self.__name__ == "q":  # an action that it never met starts as the worst
            matched = np.tile(answer.min(axis=1, keepdims=True), len(theirs))
        else:
            answer = np.eye(len(ours))[answer] if answer.ndim == 1 else answer
            if len(lacking := np.flatnonzero(answer.any(axis=0) & ~known)):
                raise SettingsError(
                    f"The solution chooses the action {ours[lacking[0]]!r}, but {self._log} has "
                    f"only {list(theirs)}. If they are its actions under other names, rename "
                    "them. Otherwise list it among the log's `labels`."
                )
            matched = np.zeros((len(states), len(theirs)))
        matched[:, places[known]] = answer[:, known]
        return matched


def _labels(owner: Solution | Transitions) -> tuple[Any, ...]:
    return owner.labels or tuple(range(getattr(owner.domain.actions, "n", 0)))


def _matched(function: Any, log: Transitions) -> Any:
    owner = getattr(function, "__self__", None) or getattr(function, "solution", None)
    if not isinstance(owner, Solution) or owner.domain.states.dim != log.domain.states.dim:
        return function
    axes, labels = axis_order(owner.names, log.names, log.name), _labels(owner)
    # Words and numbers have nothing to match by, so a log without words keeps its numbering.
    words = {isinstance(label, str) for label in (*labels, *_labels(log))}
    named = owner.labels and (log.labels or words == {False}) and labels != _labels(log)
    if axes is None and not (named and isinstance(log.domain.actions, Discrete)):
        return function
    return _Matched(
        function, axes or list(range(owner.domain.states.dim)), labels if named else None, log
    )


def for_log(method: AMPI, log: Transitions) -> AMPI:
    """The settings, with their functions and centres in the terms in which the log is served."""

    def adapted(function: Any) -> Any:
        function = _matched(function, log)
        return _InOwnUnits(function, log.scale) if log.scale else function

    if callable(method.initial_q):
        method = method.replace(initial_q=adapted(method.initial_q))
    if method.backup and callable(reference := getattr(method.backup, "reference", None)):
        method = method.replace(backup=method.backup.replace(reference=adapted(reference)))
    centers = np.array(method.basis and method.basis.centers)
    if log.scale and method.basis and centers.shape[1:] == (log.domain.states.dim,):
        method = method.replace(basis=method.basis.replace(centers=log.scale(centers)))
    return method


def reference_of(backup: Any) -> Any:
    """A backup's reference, as a function of the user's units."""
    reference = getattr(backup, "reference", None)
    return reference.function if isinstance(reference, _InOwnUnits) else reference


def for_user(solution: Solution, source: Any) -> Solution:
    """The inverse of `for_log`: a run's solution in the user's units, with its log's names."""
    if (log := getattr(source, "log", None)) is None:
        return solution
    policy, settings = solution.policy, solution.settings
    if log.scale:
        if callable(reference := reference_of(policy.backup)):
            policy = replace(policy, backup=policy.backup.replace(reference=reference))
        policy = log.scale.outside(policy)
        if isinstance(centers := settings.get("basis", {}).get("centers"), np.ndarray):
            basis = settings["basis"] | {"centers": log.scale.inverse(centers)}
            settings = settings | {"basis": basis}
    own = {"domain": log.own_domain, "names": log.names, "labels": log.labels}
    states = log.sample.states[:1024]
    own["visited"] = log.scale.inverse(states) if log.scale else states
    own["log"] = tuple(log.fingerprint)
    return replace(solution, policy=policy, settings=settings, **own)
