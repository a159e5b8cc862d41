"""Joining a Ray cluster, or starting a private one that stays on loopback."""

import logging
import os
import shutil
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.utils import read_ray_address

from distampi import machine
from distampi.errors import ClusterError
from distampi.runtime.clusters import Ray

CONNECT_SECONDS = 10
#: What an idle worker process needs, with its libraries and compiled loops.
_WORKER_BYTES = 300 * 2**20


@contextmanager
def connected(settings: Ray) -> Iterator[None]:
    """Be in a cluster for a while. A connection that was there before is left as it was."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as exits:
        address = settings.address or os.environ.get("RAY_ADDRESS") or _running_here()
        if address == "auto" and not (address := _running_here()):
            raise ClusterError("No Ray cluster runs on this machine. Start one with `ray start`.")
        if address and address != "local":
            exits.callback(ray.shutdown)
            _join(address)
        else:
            home = exits.enter_context(tempfile.TemporaryDirectory(prefix="distampi-"))
            exits.callback(ray.shutdown)
            _start_private(settings, Path(home))
        yield


def unreachable(address: str) -> str | None:
    """Why nothing answers at host:port, if nothing does. Ray itself would retry for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
        if not parts.hostname or not port:
            return "it is not of the form host:port"
        socket.create_connection((parts.hostname, port), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        return str(error)
    return None


def _running_here() -> str | None:
    address = read_ray_address()
    return address if address and not unreachable(address) else None


def _join(address: str) -> None:
    if address.startswith("http"):
        raise ClusterError(
            f"{address} is a dashboard's address. Send a job there with `distampi submit`, or "
            "give the head's own address, such as 127.0.0.1:6379."
        )
    if reason := unreachable(address):
        raise ClusterError(
            f"No Ray cluster answers at {address}: {reason}. Check the address, and that "
            "`ray start --head` runs there."
        )
    try:
        ray.init(address, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError as error:
        raise ClusterError(
            f"The cluster at {address} needs its token. Put it in RAY_AUTH_TOKEN, in the file "
            "that RAY_AUTH_TOKEN_PATH names, or in ~/.ray/auth_token."
        ) from error
    except (ConnectionError, RuntimeError) as error:  # a version mismatch, most often
        raise ClusterError(f"Cannot join the Ray cluster at {address}: {error}") from error


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _start_private(settings: Ray, home: Path) -> None:
    """Start Ray on 127.0.0.1 with its token, and with no calls to the outside.

    A head asks the clouds' metadata services where it runs unless it finds a launcher's file in
    its home folder, so its processes get a home of their own that shares only the token.
    """
    workers = settings.workers or max(1, machine.cores() // settings.cpus)
    if workers * _WORKER_BYTES > (free := machine.free_memory()):
        raise ClusterError(
            f"This machine cannot give {workers} workers: its {machine.size(free)} of free memory "
            f"hold {free // _WORKER_BYTES}, and it has {machine.cores()} cores. Ask for fewer, or "
            "give the address of a cluster."
        )
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    ensure_token_if_auth_enabled()  # in the real home, where Ray keeps it between runs
    if (token := Path.home() / ".ray" / "auth_token").exists():
        (home / ".ray").mkdir(mode=0o700)
        shutil.copy(token, home / ".ray")
    multi_node, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        with _environment(
            DISTAMPI_HOME=str(Path.home()),  # the actors change back to it
            HOME=str(home),
            PYTHONUSERBASE=site.getuserbase(),
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        ):
            ray.init(
                "local",
                num_cpus=workers * settings.cpus,
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = multi_node
