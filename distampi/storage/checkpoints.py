"""A run's `out` folder: whose it is, and a snapshot after every iteration."""

import json
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distampi.core.errors import StorageError
from distampi.core.spec import differences
from distampi.data.folder import Folder
from distampi.problems.contents import Digests, changes
from distampi.rkhs.kernels import Kernel
from distampi.storage import snapshot
from distampi.storage.lease import Lease

RUN, FORMAT, VERSION = "run.json", "distampi-run", 2
#: The checkpoints that are kept. The older ones are there in case the newest is damaged.
KEPT = 3

Snapshot = tuple[dict[str, Any], pa.Table]


def _numbers(folder: Folder) -> list[str]:
    return [name for name in (folder / "checkpoints").names() if name.isdigit()]


def latest(folder: Folder, kernel: Kernel | None = None) -> Snapshot | None:
    """The newest checkpoint that is whole. None if no write of one was ever finished."""
    damaged = []
    for name in reversed(_numbers(folder)):
        place = folder / "checkpoints" / name
        try:
            if not place.has(snapshot.MANIFEST):
                warnings.warn(f"{place} was never finished; using the one before.", stacklevel=4)
                continue
            return snapshot.read(place, kernel)
        except snapshot.NewerFormatError:
            raise
        except StorageError as error:
            warnings.warn(f"{error} Using the checkpoint before it.", stacklevel=4)
            damaged.append(error)
    if len(damaged) > 1:
        raise StorageError(
            f"No checkpoint in {folder} can be read: {damaged[0]} Delete its `checkpoints` "
            "folder to start again."
        )
    return None


def read_any(folder: Folder, kernel: Kernel | None = None) -> Snapshot:
    """A saved solution, or a run's latest checkpoint."""
    if folder.has(snapshot.MANIFEST):
        return snapshot.read(folder, kernel)
    if folder.has(RUN) and (found := latest(folder, kernel)):
        return found
    raise StorageError(
        f"{folder} holds no solution. Give a folder that Solution.save wrote, or the `out` of a "
        "run that has finished an iteration."
    )


def refuse_run_folder(folder: Folder) -> None:
    folder.require_lasting()
    if folder.has(RUN):
        raise StorageError(f"{folder} is a run's `out` folder. Save the solution somewhere else.")


class Identity(NamedTuple):
    """What makes two calls the same run."""

    #: The seed, the domain and the method.
    settings: dict[str, Any]
    #: Numbers from the simulator or the log, and from the functions among the settings. They are
    #: compared loosely, because machines round differently.
    source: list[float]
    answers: list[float]
    #: A digest of each piece of the user's code, and of each value that it reaches.
    code: Digests

    @property
    def record(self) -> dict[str, Any]:
        numbers = {"fingerprint": self.source + self.answers, "code": self.code}
        return json.loads(
            json.dumps({"format": FORMAT, "version": VERSION, **self.settings, **numbers})
        )


def refuse_other_code(folder: Folder, ours: Digests, theirs: Digests | None) -> None:
    """Releases before 0.4 stored no digests, and what they wrote goes by its numbers alone."""
    if theirs is not None and (found := changes(ours, theirs)):
        raise StorageError(
            f"{folder} belongs to another problem: {', '.join(found[:4])} changed since it was "
            "written. Choose another `out`. If no transition and no reward is any different, pass "
            "same_problem=True, or write same_problem = true at the top of the config, once."
        )


def _upgraded(numbers: list[float], identity: Identity) -> list[float]:
    """A fingerprint of version 1, as it would be now."""
    own = len(numbers) - len(identity.answers)
    if own == 0:  # a simulator with its own generator had none
        return identity.source + numbers
    if (own, len(identity.source)) == (14, 12):  # a log's also covered the numbers of its episodes
        return numbers[:10] + numbers[12:]
    return numbers


def check_owner(folder: Folder, identity: Identity, same_problem: bool) -> bool:
    """Whether the folder has this run's record already. Raises if it is something else's."""
    if not folder.has(RUN):
        if folder.has(snapshot.MANIFEST) or _numbers(folder):
            raise StorageError(f"{folder} holds another solution. Choose another `out`.")
        return False
    try:
        stored = json.loads(folder.read(RUN))
        numbers, version = list(map(float, stored.pop("fingerprint"))), int(stored.pop("version"))
        code = dict(stored.pop("code")) if version == VERSION else None
    except (ValueError, KeyError, AttributeError, TypeError):
        raise StorageError(f"{folder / RUN} is not a run's record. Choose another `out`.") from None
    if version > VERSION:
        raise snapshot.NewerFormatError(f"A later release wrote {folder}. Upgrade distampi.")
    ours, theirs = identity.record, _upgraded(numbers, identity) if version == 1 else numbers
    if "rescaled" in ours and "rescaled" not in stored and version == 1:
        raise StorageError(
            f"{folder} was solved before crowded axes such as {ours['rescaled']} were rescaled. "
            "Choose another `out` for a better answer, or read the log with rescale=False."
        )
    if found := differences({k: ours[k] for k in ("format", *identity.settings)}, stored):
        raise StorageError(
            f"{folder} belongs to a run with other settings or another problem: there, "
            f"{'; '.join(found[:3])}. Use those to resume, or choose another `out`."
        )
    fingerprint = ours["fingerprint"]
    if len(theirs) != len(fingerprint) or not np.allclose(theirs, fingerprint, 1e-6, 1e-300):
        raise StorageError(
            f"{folder} belongs to another problem: the simulator, the data or a function among "
            "the settings gives other numbers than it did there. Choose another `out`."
        )
    if not same_problem:
        refuse_other_code(folder, identity.code, code)
    return code is not None and not changes(identity.code, code)


class Checkpoints:
    def __init__(self, folder: Folder, lease: Lease, background: Executor) -> None:
        self.folder, self._lease, self._background = folder, lease, background
        self._tidying: Future[None] | None = None

    def write(self, content: dict[str, Any], history: pa.Table) -> None:
        """Add a checkpoint. It is flushed, and the old ones pruned, while the run goes on."""
        self.settle()
        self._lease.confirm()
        parent, name = self.folder / "checkpoints", f"{history.num_rows:06d}"
        try:
            snapshot.write(parent / name, content, history)
        except StorageError as error:
            with suppress(StorageError):
                parent.impatient().remove(name)
            raise StorageError(
                f"{error}. The checkpoints before this one are kept: mend that, and run the same "
                "command to resume."
            ) from error
        self._tidying = self._background.submit(self._tidy, name)

    def settle(self) -> None:
        """Wait for the last checkpoint's tidying, and raise if it could not be flushed."""
        if self._tidying:
            self._tidying.result()

    def _tidy(self, name: str) -> None:
        folder = self.folder.impatient()
        (folder / "checkpoints" / name).sync()  # or a power cut could take them all
        with suppress(StorageError):  # the next tidying takes what this one leaves
            for other in _numbers(folder):
                if not int(name) - KEPT < int(other) <= int(name):
                    (folder / "checkpoints").remove(other)


@contextmanager
def claim(folder: Folder, identity: Identity, same_problem: bool) -> Iterator[Checkpoints]:
    """Take a folder for a run, or refuse it and leave it untouched.

    A store that cannot be reached at first is an error at once. Later on, it is waited for.
    """
    check_owner(folder, identity, same_problem)
    with Lease(folder := folder.patient()) as lease, ThreadPoolExecutor(1) as background:
        if not check_owner(folder, identity, same_problem):
            folder.write(RUN, json.dumps(identity.record).encode())
            folder.sync(RUN)
        store = Checkpoints(folder, lease, background)
        yield store
        store.settle()
