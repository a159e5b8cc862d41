"""A run's `out` folder: whose it is, and a snapshot after every iteration."""

import json
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa

from distampi.data.folder import Folder
from distampi.errors import StorageError
from distampi.spec import differences
from distampi.storage import snapshot
from distampi.storage.lease import Lease

RUN, FORMAT, VERSION = "run.json", "distampi-run", 1
#: The checkpoints that are kept. The older ones are there in case the newest is damaged.
KEPT = 3

Snapshot = tuple[dict[str, Any], pa.Table]


def _numbers(folder: Folder) -> list[str]:
    return [name for name in (folder / "checkpoints").names() if name.isdigit()]


def latest(folder: Folder) -> Snapshot | None:
    """The newest checkpoint that is whole. None if no write of one was ever finished."""
    damaged = []
    for name in reversed(_numbers(folder)):
        place = folder / "checkpoints" / name
        try:
            if not place.has(snapshot.MANIFEST):
                warnings.warn(f"{place} was never finished; using the one before.", stacklevel=4)
                continue
            return snapshot.read(place)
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


def read_any(folder: Folder) -> Snapshot:
    """A saved solution, or a run's latest checkpoint."""
    if folder.has(snapshot.MANIFEST):
        return snapshot.read(folder)
    if folder.has(RUN) and (found := latest(folder)):
        return found
    raise StorageError(
        f"{folder} holds no solution. Give a folder that Solution.save wrote, or the `out` of a "
        "run that has finished an iteration."
    )


def refuse_run_folder(folder: Folder) -> None:
    folder.require_lasting()
    if folder.has(RUN):
        raise StorageError(f"{folder} is a run's `out` folder. Save the solution somewhere else.")


def check_owner(folder: Folder, identity: dict[str, Any]) -> bool:
    """Whether the folder is this run's already. Raises if it is something else's.

    `identity` holds the settings, and under "fingerprint" numbers that the user's code returned.
    Those are compared loosely, because machines round differently.
    """
    if not folder.has(RUN):
        if folder.has(snapshot.MANIFEST) or _numbers(folder):
            raise StorageError(f"{folder} holds another solution. Choose another `out`.")
        return False
    try:
        stored = json.loads(folder.read(RUN))
        theirs = np.array(stored.pop("fingerprint"), dtype=float)
    except (ValueError, KeyError, AttributeError, TypeError):
        raise StorageError(f"{folder / RUN} is not a run's record. Choose another `out`.") from None
    ours = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **identity}))
    fingerprint = np.array(ours.pop("fingerprint"), dtype=float)
    if found := differences(ours, stored):
        raise StorageError(
            f"{folder} belongs to a run with other settings or another problem: there, "
            f"{'; '.join(found[:3])}. Use those to resume, or choose another `out`."
        )
    if theirs.shape != fingerprint.shape or not np.allclose(theirs, fingerprint, 1e-6, 1e-300):
        raise StorageError(
            f"{folder} belongs to another problem: the simulator, the data or a function among "
            "the settings gives other numbers than it did there. Choose another `out`."
        )
    return True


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
                parent.remove(name)
            raise StorageError(
                f"{error}. The checkpoints before this one are kept: mend that, and run the same "
                "command to resume."
            ) from error
        self._tidying = self._background.submit(self._tidy, name)

    def settle(self) -> None:
        """Wait for the last checkpoint's tidying, and raise if that failed."""
        if self._tidying:
            self._tidying.result()

    def _tidy(self, name: str) -> None:
        parent = self.folder / "checkpoints"
        (parent / name).sync(*(parent / name).names())  # or a power cut could take them all
        for other in _numbers(self.folder):
            if not int(name) - KEPT < int(other) <= int(name):
                parent.remove(other)


@contextmanager
def claim(folder: Folder, identity: dict[str, Any]) -> Iterator[Checkpoints]:
    """Take a folder for a run, or refuse it and leave it untouched."""
    check_owner(folder, identity)
    with Lease(folder) as lease, ThreadPoolExecutor(1) as background:
        if not check_owner(folder, identity):
            record = {"format": FORMAT, "version": VERSION, **identity}
            folder.write(RUN, json.dumps(record).encode())
            folder.sync(RUN)
        store = Checkpoints(folder, lease, background)
        yield store
        store.settle()
