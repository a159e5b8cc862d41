"""A claim on a folder, so that two live runs never share one. It works on object stores too.

A run keeps a file of its own under `alive/`, and changes it every few seconds. Another run's file
counts as dead if its process is gone from this machine, or if it stops changing.
"""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from distampi.data.folder import Folder
from distampi.errors import StorageError

BEAT_SECONDS = 2.0
#: How long a file from another machine must stay unchanged to count as dead.
SILENCE_SECONDS = 12.0


def _machine() -> str:
    """Process numbers mean the same only within one boot of one host, and one namespace."""
    namespace = Path("/proc/self/ns/pid")
    inode = namespace.stat().st_ino if namespace.exists() else 0
    return f"{socket.gethostname()}/{round(psutil.boot_time(), -1)}/{inode}"


def _runs_here(claim: dict[str, Any]) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(claim["pid"])
        same = abs(process.create_time() - claim["started"]) < 2
        return same and process.status() != psutil.STATUS_ZOMBIE
    return False


class Lease:
    """Holds the folder inside a `with` block. If it is refused, it has written nothing."""

    def __init__(self, folder: Folder) -> None:
        self._run, self._folder = folder, folder / "alive"
        self._name = f"{uuid.uuid4().hex}.json"
        self._stop = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)
        self._claim = {
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
        }

    def _others(self) -> dict[str, dict[str, Any]]:
        claims = {}
        for name in self._folder.names():
            if name != self._name and name.endswith(".json"):
                with suppress(StorageError, ValueError):  # it has just gone
                    claims[name] = json.loads(self._folder.read(name))
        return claims

    def _refuse(self, claim: dict[str, Any]) -> StorageError:
        return StorageError(
            f"{self._run} is in use by a run that is still alive (process {claim['pid']} on "
            f"{claim['host']}). Stop that run, or choose another `out`."
        )

    def __enter__(self) -> Self:
        others = self._others()
        remote = {}
        for name, claim in others.items():
            if claim["machine"] != self._claim["machine"]:
                remote[name] = claim
            elif _runs_here(claim):
                raise self._refuse(claim)
        deadline = time.monotonic() + SILENCE_SECONDS
        while remote and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            for name, claim in self._others().items():
                if remote.get(name, claim) != claim:
                    raise self._refuse(claim)
        self._beat()
        for name, claim in self._others().items():
            if name not in others:  # it started at the same moment
                self._folder.remove(self._name)
                raise self._refuse(claim)
            self._folder.remove(name)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._heart.join()
        with suppress(StorageError):
            self._folder.remove(self._name)

    def confirm(self) -> None:
        """Raise if another run took the folder over while this one was frozen or cut off."""
        for claim in self._others().values():
            if claim["started"] > self._claim["started"] or not self._folder.has(self._name):
                raise self._refuse(claim)

    def _beat(self) -> None:
        self._folder.write(self._name, json.dumps(self._claim | {"time": time.time()}).encode())

    def _keep_beating(self) -> None:
        while not self._stop.wait(BEAT_SECONDS):
            with suppress(StorageError):  # the next checkpoint will report it
                if self._folder.has(self._name):
                    self._beat()
