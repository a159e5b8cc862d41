"""A claim on a folder, so that two live runs never share one. It works on object stores too.

A run keeps a file of its own under `alive/`, and changes it every few seconds. Another run's file
counts as dead if its process is gone from this machine, or if it stops changing.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from distampi.core.errors import StorageError
from distampi.data.folder import Folder

logger = logging.getLogger("distampi")

BEAT_SECONDS = 2.0
#: How long a file from another machine must stay unchanged to count as dead.
SILENCE_SECONDS = 12.0
#: How long a run that started at the same moment as another may take to give way.
_YIELDING_SECONDS = 3.0
#: This process's own claims that it gave up, but that the store would not let it delete.
_ABANDONED: set[str] = set()


def _machine() -> str:
    """Process numbers mean the same only within one boot of one host, and one namespace."""
    namespace = Path("/proc/self/ns/pid")
    inode = namespace.stat().st_ino if namespace.exists() else 0
    return f"{socket.gethostname()}/{round(psutil.boot_time(), -1)}/{inode}"


class Claim(NamedTuple):
    host: str
    machine: str
    pid: int
    started: float
    #: One more than that of any claim which it replaced. Clocks cannot order claims across hosts.
    term: int = 0
    beats: int = 0

    def runs_here(self) -> bool:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            same = abs(process.create_time() - self.started) < 2
            return same and process.status() != psutil.STATUS_ZOMBIE
        return False


class Lease:
    """Holds the folder inside a `with` block. If it is refused, it has written nothing."""

    def __init__(self, folder: Folder) -> None:
        self._run, self._folder = folder, folder.impatient() / "alive"
        self._name = f"{uuid.uuid4().hex}.json"
        self._stop = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)
        started = psutil.Process().create_time()
        self._claim = Claim(socket.gethostname(), _machine(), os.getpid(), started)

    def _others(self) -> dict[str, Claim]:
        claims, folder = {}, self._run / "alive"
        for name in folder.names():
            if name != self._name and name.endswith(".json"):
                try:
                    claims[name] = Claim(**json.loads(folder.read(name)))
                except (TypeError, ValueError):
                    pass  # not a claim
                except StorageError:
                    if folder.has(name):  # otherwise its run has just ended
                        raise
        return claims

    def _refuse(self, claim: Claim) -> StorageError:
        return StorageError(
            f"{self._run} is in use by a run that is still alive (process {claim.pid} on "
            f"{claim.host}). Stop that run, or choose another `out`."
        )

    def _outlast(self, others: dict[str, Claim]) -> None:
        """Return once all these claims are known to be dead."""
        remote = {}
        for name, claim in others.items():
            if claim.machine != self._claim.machine:
                remote[name] = claim
            elif name not in _ABANDONED and claim.runs_here():
                raise self._refuse(claim)
        if remote:
            logger.info("waiting %g s to see if the last run in `out` is alive", SILENCE_SECONDS)
        deadline = time.monotonic() + SILENCE_SECONDS
        while remote and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            for name, claim in self._others().items():
                if remote.get(name, claim) != claim:
                    raise self._refuse(claim)

    def _prevail(self, dead: dict[str, Claim]) -> None:
        """Of runs that started or woke together, the first by name waits for the rest to leave."""
        deadline = time.monotonic() + _YIELDING_SECONDS
        while rivals := {k: claim for k, claim in self._others().items() if dead.get(k) != claim}:
            if min(rivals) < self._name or time.monotonic() > deadline:
                raise self._refuse(rivals[min(rivals)])
            time.sleep(0.02)

    def __enter__(self) -> Self:
        self._run.require_lasting()
        dead = self._others()
        self._outlast(dead)
        self._claim = self._claim._replace(term=1 + max((c.term for c in dead.values()), default=0))
        self._beat()
        try:
            self._prevail(dead)
            for name in dead:
                with suppress(StorageError):  # its term is lower, so it does no harm
                    self._folder.remove(name)
        except BaseException:
            self._release()
            raise
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._heart.join()
        self._release()

    def _release(self) -> None:
        try:
            self._folder.remove(self._name)
        except StorageError:
            _ABANDONED.add(self._name)

    def confirm(self) -> None:
        """Raise if another run took the folder over while this one was frozen or cut off."""
        overtaken = any(claim.term > self._claim.term for claim in self._others().values())
        if overtaken or not (self._run / "alive").has(self._name):
            raise StorageError(
                f"This run no longer holds {self._run}: another took it over, or it was deleted. "
                "Run the same command to resume from what is there."
            )

    def _beat(self) -> None:
        self._claim = self._claim._replace(beats=self._claim.beats + 1)
        self._folder.write(self._name, json.dumps(self._claim._asdict()).encode())

    def _keep_beating(self) -> None:
        while not self._stop.wait(BEAT_SECONDS):
            with suppress(StorageError):  # the next checkpoint will report it
                if self._folder.has(self._name):
                    self._beat()
