"""The result of a run: Q, its policy, and how it was reached."""

import math
import numbers
import posixpath
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import pyarrow as pa

from distampi.bellman.policy import Choice, Policy, draw
from distampi.bellman.rollouts import Feasible, consult, unmasked
from distampi.core.errors import SettingsError
from distampi.core.spaces import Array, Box, Discrete, Domain, Joint
from distampi.core.spec import plain
from distampi.data.folder import Folder, Location
from distampi.data.scale import scale_of, unscaled
from distampi.method import Settings
from distampi.problems.hints import NAMES
from distampi.rkhs import devices
from distampi.rkhs.function import QFunction
from distampi.storage import checkpoints, snapshot
from distampi.system import machine
from distampi.text import naming, showing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Status = Literal["converged", "inaccurate", "iteration_limit", "time_limit", "unfinished"]
#: Fewer states than this are not worth a second thread.
_PER_THREAD = 2048


@dataclass(frozen=True, repr=False, eq=False)
class Solution:
    """Q and its policy, at states in the problem's own units.

    Each method takes (n, d) states. It also takes one state as (d,), and then drops the first
    axis of its answer; with d = 1, a flat array is n states. Outside the box, Q is read at the
    box's nearest point. A solution from a log takes a frame's columns by their names.

    With a finite horizon each takes the period `t`. For `q` and `value` it is 0 unless given.
    """

    domain: Domain
    policy: Policy
    #: One row per iteration.
    history: pa.Table
    #: "converged", "inaccurate" if the run's own check failed, "iteration_limit" or "time_limit".
    #: A run that goes on, or that its callback stopped, is "unfinished".
    status: Status
    #: Every setting as it was used, in the form of a config file's [method] table.
    settings: dict[str, Any]
    feasible: Feasible = field(default=unmasked)
    #: Where its methods compute. It is not stored.
    device: devices.Device = "cpu"
    #: From a log: the column of each axis of the state, and what it holds for each action.
    names: tuple[str, ...] | None = None
    labels: tuple[str | int | float, ...] | None = None
    #: With a finite horizon, each period's policy. `policy` is the first. A log's has none: its one
    #: policy takes the period as a last axis.
    periods: tuple[Policy, ...] = ()
    #: Some states that its policy visited, or that its log holds. A last axis has their period.
    visited: Array | None = None
    #: By its run's check: the claim at the starts, the return, and that one's standard error.
    checked: tuple[float, float, float] | None = None
    #: The fingerprint of the log that it was learnt from.
    log: tuple[float, ...] | None = None
    #: In the solution of one period, that period.
    _t: int | None = None

    def facts(self) -> dict[str, str]:
        """The main figures of the run, in words."""
        history, domain = self.history.to_pydict(), self.domain
        box, space = domain.states, domain.actions
        axes = zip(naming.state_axes(domain, self.names), box.low, box.high, strict=True)
        facts = {
            "status": f"{self.status} after {self.history.num_rows} iterations",
            "states": naming.listing([f"{name} in [{a:.4g}, {b:.4g}]" for name, a, b in axes], 4),
            "actions": naming.space(space, self.labels),
            "criterion": domain.criterion.words,
        }
        if self.policy.gain is not None:
            facts["gain"] = f"{self.gain:.6g} a step"
        elif self.checked:
            claimed, earned, error = self.checked
            found = showing.give_or_take(earned, 2 * error)
            facts["at the starts"] = f"Q claims {claimed:.6g}, and its check found {found}"
        if self.status in ("inaccurate", "time_limit") and history["reason"][-1]:
            facts["why"] = history["reason"][-1]
        facts["time"] = f"{sum(history['seconds']):.2f} s"
        if self.simulator_steps:
            facts["simulator steps"] = f"{self.simulator_steps:,}"
        facts["steps (m)"] = f"{self.steps:g}"
        facts["basis"] = f"{self.settings['basis']['kind']} of size {self.basis_size:,}"
        return facts | ({"needs": ", ".join(self.needs)} if self.needs else {})

    def __repr__(self) -> str:
        return showing.as_text(
            [("Solution", ""), *(("  " + k, v) for k, v in self.facts().items())]
        )

    def _repr_html_(self) -> str:
        return showing.as_html(self.facts().items())

    @property
    def simulator_steps(self) -> int:
        """The sampling complexity: all the steps that the run simulated."""
        return sum(self.history["simulator_steps"].to_pylist())

    @property
    def gain(self) -> float:
        """The long-run mean reward of a step."""
        if self.policy.gain is None:
            raise SettingsError("Only a solution for Domain(average=True) has a gain. Use value.")
        return self.policy.gain

    @property
    def needs(self) -> list[str]:
        """The user's code that the policy depends on. It is not stored."""
        policy, hints = self.policy, self.policy.hints
        kernel = getattr(getattr(unscaled(policy.q), "features", None), "kernel", None)
        others = {
            "feasible": self.feasible is not unmasked,
            "reference": callable(policy.reference),
            "kernel": kernel and kernel.is_users,
            "backup": policy.backup.is_users,
        }
        hinted = [name for name in NAMES if hints and hints.has(name)]
        return [name for name, needed in others.items() if needed] + hinted

    def _in(self, t: Any) -> "Solution":
        """One period's solution, whose methods need no `t`."""
        if not (horizon := self.domain.horizon):
            raise SettingsError(f"Got t={t!r}, but the domain has no horizon. Leave it out.")
        if not (isinstance(t, numbers.Integral) and 0 <= int(t) < horizon):
            raise SettingsError(
                f"t must be a period, a whole number from 0 to {horizon - 1}; got {t!r}."
            )
        return replace(
            self, policy=self.periods[int(t)] if self.periods else self.policy, _t=int(t)
        )

    def _needs_period(self, t: int | None) -> bool:
        return t is not None or bool(self.domain.horizon and self._t is None)

    @property
    def steps(self) -> float:
        """The answer's m, which is infinite for `LSTD` and `BRM`."""
        return float(self.settings["evaluation"].get("steps", math.inf))

    @property
    def basis_size(self) -> int:
        """The functions of the state that Q is built from."""
        assert isinstance(self.policy.q, QFunction)
        return self.policy.q.weights.shape[1]

    def q(self, states: Any, actions: Any = None, *, t: int | None = None) -> Array:
        """Q at every action, as (n, A) or (n, A, B); or at one action per state, as (n,).

        The entries of infeasible actions mean nothing.
        """
        if t is not None:
            return self._in(t).q(states, actions)
        (batch, single), policy, space = self._states(states), self.policy, self.domain.actions
        if actions is not None:
            taken = self._actions(actions, len(batch))
            (values,) = _spread(self._on_device(lambda s, a: (policy.at(s, a),)), batch, taken)
        elif not isinstance(space, Box):
            mask = self._mask(batch) if policy.hints else None
            arrays = (batch,) if mask is None else (batch, mask)
            (values,) = _spread(self._on_device(lambda *own: (policy.rows(*own),)), *arrays)
            values = values.reshape(len(batch), *space.shape)
        else:
            raise SettingsError("The actions are continuous, so call q(states, actions).")
        return values[0] if single else values

    def value(self, states: Any, *, t: int | None = None) -> Array:
        """(n,): the backup's value of Q, such as its maximum over the feasible actions."""
        own = self if t is None else self._in(t)
        return own._consult(states, lambda choice: choice.decision.value)

    def probabilities(self, states: Any, *, t: int | None = None) -> Array | tuple[Array, Array]:
        """The policy, as (n, A). For a game, the maximiser's (n, A) and the minimiser's (n, B)."""
        if self._needs_period(t):
            return self._in(t).probabilities(states)
        space = self.domain.actions
        if isinstance(space, Box):
            raise SettingsError("Continuous actions have no probabilities. Draw them with act.")
        probs = self._consult(states, lambda choice: choice.decision.probs)
        if isinstance(space, Joint):
            pairs = probs.reshape(*probs.shape[:-1], *space.shape)
            return pairs.sum(axis=-1), pairs.sum(axis=-2)
        return probs

    def act(
        self, states: Any, rng: np.random.Generator | int | None = None, *, t: int | None = None
    ) -> Array:
        """One action per state, drawn from the policy with `rng`.

        Without `rng` it is the policy's most likely action; but a game's players always mix,
        because a player who does not can be exploited.
        """
        if self._needs_period(t):
            return self._in(t).act(states, rng)
        if self._takes_the_largest and (rng is None or not self.policy.temperature):
            batch, single = self._states(states)
            if single:  # as in a control loop, where the general way's overhead would show
                return cast(Array, self.policy.q.rows(batch).argmax())
        backup = self.policy.backup
        if backup.plays_both_sides or (rng is not None and not backup.maximises):
            random = np.random.default_rng(rng)
            return self._consult(
                states,
                lambda choice: choice.actions(draw(choice.decision.probs, random), random),
                detail=2,
                threads=False,  # they would take their turns at `random` in any order
            )
        return self._consult(states, Choice.likeliest, detail=2)

    @cached_property
    def _takes_the_largest(self) -> bool:
        """Whether the likeliest action is simply that of the largest Q."""
        policy = self.policy
        plain = policy.backup.favours_the_largest and not (policy.support or policy.hints)
        finite = isinstance(self.domain.actions, Discrete) and self.feasible is unmasked
        return plain and finite and self.device == "cpu"

    def save(self, path: Location) -> None:
        """Write it to a folder or URI, as JSON and Arrow. See docs/formats.md."""
        folder = Folder.at(path)
        checkpoints.refuse_run_folder(folder)
        snapshot.write(folder.patient(), self.describe(), self.history)

    def plot(
        self,
        axes: Any = None,
        *,
        at: Mapping[Any, Any] | None = None,
        t: Any = None,
        ranges: Mapping[Any, Any] | None = None,
        visited: Any = None,
    ) -> "Figure":
        """A matplotlib figure of the policy and the value. Axes go by their names or numbers.

        axes
            One or two to draw. A finite horizon's period is the axis "t".
        at, t
            Where other axes are held, as in at={"employed": [0, 1]}. Each value is a slice.
        ranges
            The part of a drawn axis to show, as in {"cash": (0, 5)}.
        visited
            A table from `simulate`, or states, to mark in place of the run's own. False marks none.
        """
        from distampi.plots import drawing, slices  # matplotlib is slow to import

        if t is not None:
            self._in(np.ravel(t).tolist()[0] if np.size(t) else t)
            at = {**(at or {}), self.domain.states.dim: t}
        return drawing.draw(slices.survey(self, axes, at, ranges, visited))

    def export(self, path: Location) -> None:
        """Write an ONNX model with the input `states` and the outputs `q` and `action`.

        What depends on your own code is left out, and a warning says what to do in its place.
        """
        try:
            from distampi.exporting import model
        except ModuleNotFoundError as error:
            raise SettingsError(
                f"Cannot export: {error}. Run: pip install 'distampi[onnx]'"
            ) from None
        place = Folder.at(path)
        folder, name = posixpath.split(place.path)
        Folder(place.system, folder).write(name, model.model_of(self).SerializeToString())
        if words := model.shortfalls(self):
            warnings.warn(
                " ".join(["Only a part of this policy could be exported.", *words]), stacklevel=2
            )

    def describe(self) -> dict[str, Any]:
        """What a file holds of it, besides the history. The user's functions are not stored."""
        stored = self.policy.backup.model_dump(mode="json")
        if "reference" in self.needs:
            stored["reference"] = None
        return {
            "status": self.status,
            "domain": self.domain.model_dump(mode="json"),
            "backup": stored,
            "needs": self.needs,
            "names": self.names,
            "labels": self.labels,
            "scale": (scale := scale_of(self.policy.q)) and scale.knots,
            "q": unscaled(self.policy.q),
            "earlier": unscaled(self.policy.earlier),
            "visited": self.visited,
            "checked": self.checked,
            "log": self.log,
            "periods": [policy.q for policy in self.periods],
            "gain": self.policy.gain,
            "limits": self.policy.limits,
            "support": self.policy.support,
            "settings": self.settings,
        }

    def states(self, given: Any) -> Array:
        """(n, d): states in any form that the methods take, as a checked array."""
        return self._states(given)[0][:, : self.domain.states.dim]

    def _mask(self, states: Array) -> Array | None:
        t = (self._t or 0) if self.domain.horizon else None
        return self.feasible(states[:, : self.domain.states.dim], t)

    def _on_device(self, function: Callable[..., Any]) -> Callable[..., Any]:
        same = self.device == devices.active() == "cpu"
        return function if same else devices.using(self.device)(function)

    def _consult(
        self, states: Any, read: Callable[[Choice], Array], detail: int = 1, threads: bool = True
    ) -> Array:
        batch, single = self._states(states)
        mask = self._mask(batch)

        @self._on_device
        def apply(states: Array, mask: Array | None = None) -> tuple[Array, ...]:
            return consult(self.policy, states, mask, lambda choice: (read(choice),), detail)

        arrays = (batch,) if mask is None else (batch, mask)
        (answer,) = _spread(apply, *arrays) if threads else apply(*arrays)
        return answer[0] if single else answer

    def _states(self, states: Any) -> tuple[Array, bool]:
        if self.names and not isinstance(states, np.ndarray | list):
            states = _by_name(states, self.names)
        array, dim = _numbers(states, "states"), self.domain.states.dim
        single = array.shape == ((dim,) if dim > 1 else ())
        if single and math.isfinite(sum((array := array.reshape(1, dim)).tolist()[0])):
            return self._checked(array), True
        if dim == 1 and array.ndim == 1:
            array = array.reshape(-1, dim)
        if array.ndim != 2 or array.shape[1] != dim:
            raise SettingsError(
                f"states has shape {array.shape}, expected (n, {dim}): one row per state."
            )
        if not np.isfinite(array).all():
            row = np.argwhere(~np.isfinite(array))[0, 0]
            raise SettingsError(f"Row {row} of states is not finite: {array[row].tolist()}.")
        return self._checked(array), single

    def _checked(self, states: Array) -> Array:
        if fault := self.domain.states.fault(states):
            raise SettingsError(f"states holds {fault}.")
        if self.domain.horizon and not self.periods:
            return np.column_stack([states, np.full(len(states), self._t or 0)])
        return states

    def _actions(self, actions: Any, n: int) -> Array:
        if self.labels and (words := np.asarray(actions)).dtype.kind in "OU":
            if unknown := [word for word in words.ravel().tolist() if word not in self.labels]:
                raise SettingsError(f"{unknown[0]!r} is not among the actions {self.labels}.")
            actions = np.vectorize(self.labels.index, otypes=[int])(words)
        space, array = self.domain.actions, _numbers(actions, "actions")
        tail = (space.dim,) if isinstance(space, Box) else (2,) if isinstance(space, Joint) else ()
        if tail == (1,) and array.shape == (n,):
            array = array[:, None]
        if array.shape not in ((n, *tail), tail):
            raise SettingsError(f"actions has shape {array.shape}, expected {(n, *tail)}.")
        array = np.broadcast_to(array, (n, *tail))
        if isinstance(space, Box):
            valid = np.isfinite(array)
            if valid.all() and (fault := space.fault(array)):
                raise SettingsError(f"actions holds {fault}.")
        else:
            valid = (array >= 0) & (array < np.squeeze(space.shape)) & (array == np.floor(array))
        if not valid.all():
            row = np.argwhere(~valid)[0, 0]
            raise SettingsError(f"Row {row} of actions, {array[row]}, is not an action of {space}.")
        return array.astype(np.float64 if isinstance(space, Box) else np.int64)


def axis_order(
    ours: Sequence[str] | None, theirs: Sequence[Any] | None, whose: str
) -> list[int] | None:
    """Where a solution's axes are among other columns. None if they go by position."""
    if not ours or not theirs or not all(isinstance(name, str) for name in theirs):
        return None
    wanted, found = list(map(plain, ours)), list(map(plain, theirs))
    for pattern in ("{}", "next{}", "{}next"):
        if all(found.count(pattern.format(name)) == 1 for name in wanted):
            order = [found.index(pattern.format(name)) for name in wanted]
            return None if order == list(range(len(theirs))) else order
    # Names such as state_0 and state_1 say only where they stand.
    numbered = any(
        all(name == re.sub(r"0$", str(axis), names[0]) for axis, name in enumerate(names))
        for names in (wanted, found)
    )
    if numbered and len(ours) == len(theirs) and not set(wanted) & set(found):
        return None
    raise SettingsError(
        f"The solution's states are the columns {list(ours)}, but {whose} has {list(theirs)}. "
        "Rename them, or pass an array with the axes in the solution's order."
    )


def _by_name(states: Any, names: tuple[str, ...]) -> Any:
    """A frame, a table, a dict or a frame's row, with its columns in the order of `names`."""
    listed = (getattr(states, key, None) for key in ("column_names", "columns", "keys"))
    if (columns := next((found for found in listed if found is not None), None)) is None:
        return states
    columns = list(columns() if callable(columns) else columns)
    flat = len(names) == getattr(states, "ndim", 2) == 1  # a series of states, and not one row
    if (flat and names[0] not in columns) or not all(isinstance(name, str) for name in columns):
        return states
    order = axis_order(names, columns, f"the {type(states).__name__}") or range(len(columns))
    picked = np.stack([_numbers(states[columns[axis]], "states") for axis in order], axis=-1)
    return picked[..., 0] if len(names) == 1 else picked


def _numbers(values: Any, name: str) -> Array:
    try:
        return np.asarray(values, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise SettingsError(f"{name} must be an array of numbers: {error}") from None


def _spread(function: Callable[..., tuple[Array, ...]], *arrays: Array) -> tuple[Array, ...]:
    """Apply a function to slices of the arrays on every core, and join its answers."""
    n = len(arrays[0])
    threads = min(machine.cores(), n // _PER_THREAD)
    if threads < 2:
        return function(*arrays)
    size = min(-(-n // threads), 32 * _PER_THREAD)
    slices = [[array[start : start + size] for array in arrays] for start in range(0, n, size)]
    with ThreadPoolExecutor(threads) as pool, machine.blas_threads(1):
        parts = list(pool.map(lambda part: function(*part), slices))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def assemble(
    domain: Domain,
    answer: Policy | tuple[Policy, ...],
    history: pa.Table,
    status: Status,
    used: Settings,
    feasible: Feasible | None,
) -> Solution:
    """A run's solution. It computes in float64, whatever precision the run worked in."""
    periods = tuple(map(_widened, answer)) if isinstance(answer, tuple) else ()
    policy = periods[0] if isinstance(answer, tuple) else _widened(answer)
    listed = isinstance(used.basis.centers, tuple)
    left_out = {"kind": True, "basis": {"centers"} if listed else set()}
    settings = used.model_dump(mode="json", exclude_none=True, exclude=left_out)  # type: ignore[arg-type]
    if listed:  # as the array that Q has anyway, which a checkpoint then stores once
        settings["basis"]["centers"] = policy.q.features.centers  # type: ignore[union-attr]
    return Solution(
        domain,
        policy,
        history,
        status,
        settings,
        feasible or unmasked,
        devices.active(),
        periods=periods,
    )


def _widened(policy: Policy) -> Policy:
    assert isinstance(policy.q, QFunction)
    return replace(
        policy, q=policy.q.widened(), earlier=policy.earlier and policy.earlier.widened()
    )
