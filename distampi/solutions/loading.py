"""From stored files back to a `Solution`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from distampi.bellman.backups import Backup
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Feasible, unmasked
from distampi.core.errors import SettingsError, StorageError
from distampi.core.extending import is_users
from distampi.core.spaces import Domain
from distampi.data.folder import Folder, Location
from distampi.data.scale import Scale, unscaled
from distampi.problems.hints import NAMES, Hints
from distampi.problems.protocol import Simulator
from distampi.rkhs import devices
from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.kernels import Kernel
from distampi.solutions.solution import Solution
from distampi.storage import checkpoints, snapshot


@dataclass(frozen=True)
class _Missing:
    """Stands in for a function of the user's that a stored solution needs for its policy."""

    what: str
    repair: str
    rest: str = " Q itself needs nothing more."

    def __call__(self, *_: Any) -> Any:
        raise SettingsError(
            f"This solution's policy depends on {self.what}, which is code and was not stored. "
            f"Load it with da.load(path, {self.repair}).{self.rest}"
        )


class _MissingBackup(Backup):
    """The same for a backup of the user's own class. It is stored again as it was read."""

    stored: dict[str, Any]

    @property
    def is_users(self) -> bool:
        return True

    def model_dump(self, **_: Any) -> dict[str, Any]:
        return dict(self.stored)

    def probabilities(self, q: Any) -> Any:
        return _Missing(f"the backup {self.stored['kind']}", "backup=...")()


def load(
    path: Location,
    *,
    problem: Any = None,
    reference: Callable[..., Any] | None = None,
    kernel: Kernel | None = None,
    backup: Backup | None = None,
    device: devices.Device = "cpu",
) -> Solution:
    """Read a saved solution, or the last checkpoint in a run's `out` folder. It runs no code.

    If the policy depends on the problem's `feasible` method, a `reference` function or a `backup`
    of your own class, pass those again to use `value`, `probabilities` or `act`. Q itself needs a
    problem that has hints, and a `kernel` of your own class. `Solution.needs` lists them. With
    `device="cuda"`, a Nyström solution is evaluated on the GPU, wherever it was solved.
    """
    devices.require(device)
    simulator = None if problem is None else Simulator(problem)
    feasible = simulator.feasible if simulator and simulator.masked else None
    solution = restore(
        *checkpoints.read_any(Folder.at(path), kernel),
        feasible,
        reference,
        device,
        getattr(simulator, "hints", None),
        backup,
    )
    if feasible and solution.feasible is unmasked:  # such as a log's, which knows no mask
        solution = replace(solution, feasible=feasible)
    features = getattr(unscaled(solution.policy.q), "features", None)
    if device == "cuda" and not isinstance(features, KernelFeatures):
        raise SettingsError(
            f"{path} holds a solution on a Grid, which runs on CPUs only. Use device='cpu'."
        )
    return solution


def restore(
    stored: dict[str, Any],
    history: pa.Table,
    feasible: Feasible | None,
    reference: Any,
    device: devices.Device = "cpu",
    hints: Hints | None = None,
    own_backup: Backup | None = None,
) -> Solution:
    """The inverse of `Solution.describe`."""
    if "feasible" not in stored["needs"]:
        feasible = unmasked
    feasible = feasible or _Missing("the problem's `feasible` method", "problem=...")
    if "reference" not in stored["needs"]:
        reference = None
    elif reference is None:
        reference = _Missing("the backup's reference", "reference=...")
    backup = _backup(stored["backup"], reference, own_backup)
    limits = stored["limits"] and tuple(stored["limits"])
    domain = Domain(**stored["domain"])
    fitted = domain.clocked if domain.horizon and not stored["periods"] else domain
    support = snapshot.support(stored.get("support"), fitted)  # format 1 has none
    hints = _hints(stored, fitted, hints)
    policy = Policy(
        stored["q"], backup, stored["earlier"], limits, support, hints, stored.get("gain")
    )
    periods = tuple(
        replace(policy, q=q, hints=Hints.at(hints, t) if hints is not None else None)
        for t, q in enumerate(stored.get("periods") or ())
    )
    if scale := Scale.restore(stored.get("scale"), fitted.states):  # these three came with format 3
        policy = scale.outside(policy)
    keys = "names", "labels", "checked", "log"
    names, labels, checked, log = (stored.get(key) and tuple(stored[key]) for key in keys)
    status, settings = stored["status"], stored["settings"]
    told = names, labels, periods, stored.get("visited"), checked, log
    return Solution(domain, policy, history, status, settings, feasible, device, *told)


def _backup(stored: dict[str, Any], reference: Any, own: Backup | None) -> Backup:
    if isinstance(stored.get("reference"), str):  # validating it would import that name
        raise StorageError("The stored backup names a function. Stored files never run code.")
    if is_users(stored) and own is None:
        return _MissingBackup(stored=stored)
    return Backup.restored(stored | ({"reference": reference} if reference else {}), own)


def _hints(stored: dict[str, Any], domain: Domain, given: Hints | None) -> Hints | None:
    """Those that the solution was fitted with, whatever others the problem has by now."""
    needed = [name for name in NAMES if name in stored["needs"]]
    if not (needed or domain.horizon):
        return None
    missing = _Missing(f"the problem's `{'` and `'.join(needed)}`", "problem=...", "")
    functions = {} if given is None else given.functions
    if given is not None and (lacking := set(needed) - set(functions)):
        raise SettingsError(f"This solution needs {given.name}.{min(lacking)}, which is missing.")
    functions = {name: functions.get(name, missing) for name in needed}
    name, axes = getattr(given, "name", "The problem"), stored["q"].features.box.dim
    return Hints(domain, name, functions, 0 if domain.horizon else None, axes)
