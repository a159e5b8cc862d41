"""Joining a Ray cluster, or starting a private one that stays on loopback."""

import logging
import os
import re
import shutil
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.utils import read_ray_address

from distampi.core.errors import ClusterError
from distampi.rkhs import devices
from distampi.runtime.clusters import Ray
from distampi.runtime.processes import WORKER_BYTES
from distampi.system import machine

logger = logging.getLogger("distampi")

CONNECT_SECONDS = 10
#: A head speaks gRPC, so it answers this with a frame of that type.
_HTTP2_GREETING, _HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"
#: A socket's path holds 107 bytes, or 103 on macOS, and Ray adds 68 to its temporary folder.
_LONGEST_FOLDER = 35


@contextmanager
def connected(settings: Ray, device: devices.Device = "cpu") -> Iterator[None]:
    """Be in a cluster for a while. A connection that was there before is left as it was."""
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if settings.address not in (None, "auto", current):
            logger.warning("already in the Ray cluster at %s; `address` is not used", current)
        yield
        return
    with ExitStack() as exits:
        if threading.current_thread() is threading.main_thread():  # Ray replaces this handler
            handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            exits.callback(signal.signal, signal.SIGTERM, handler)
        address = settings.address or os.environ.get("RAY_ADDRESS") or _running_here()
        if address == "auto" and not (address := _running_here()):
            raise ClusterError("No Ray cluster runs on this machine. Start one with `ray start`.")
        if address and address != "local":
            exits.callback(ray.shutdown)
            _join(address)
        else:
            home = exits.enter_context(tempfile.TemporaryDirectory(prefix="distampi-"))
            exits.callback(ray.shutdown)
            _start_private(settings, Path(home), device)
        yield


def unreachable(address: str) -> str | None:
    """Why no head answers at host:port, or nothing at a URL. Ray would retry for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
        if not parts.hostname or not port:
            return "it is not of the form host:port"
        with socket.create_connection((parts.hostname, port), CONNECT_SECONDS) as link:
            if not parts.scheme and not ray_constants.env_bool("RAY_USE_TLS", False):
                link.sendall(_HTTP2_GREETING)
                if link.recv(4, socket.MSG_WAITALL)[3:] != _HTTP2_SETTINGS:
                    return "something else has that port, such as the dashboard"
    except (OSError, ValueError) as error:
        return str(error)
    return None


def token_needed(address: str) -> ClusterError:
    return ClusterError(
        f"The cluster at {address} needs its token, and this process has none or another. Put it "
        "in RAY_AUTH_TOKEN, in the file that RAY_AUTH_TOKEN_PATH names, or in ~/.ray/auth_token."
    )


def _running_here() -> str | None:
    address = read_ray_address()
    return address if address and not unreachable(address) else None


def _join(address: str) -> None:
    if "://" in address:
        raise ClusterError(
            f"{address} is not a head's own address, such as 127.0.0.1:6379. To send a job to a "
            "dashboard's address, use `distampi submit`."
        )
    if reason := unreachable(address):
        raise ClusterError(
            f"No Ray cluster answers at {address}: {reason}. Check the address, and that "
            "`ray start --head` runs there."
        )
    try:
        with _constant("NUM_REDIS_GET_RETRIES", 3):  # it has answered, so more would not help
            ray.init(address, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError as error:
        raise token_needed(address) from error
    except (ConnectionError, RuntimeError) as error:
        # Ray hides the reason, such as a version mismatch, in the cause.
        reason = re.sub(r"Traceback.*\n(?=\S)", "", str(error.__cause__ or error), flags=re.DOTALL)
        raise ClusterError(
            f"Cannot join the Ray cluster at {address}: {reason.strip()}\nThe address must be the "
            "head's own (port 6379 by default), and this machine must be a node with the same Ray "
            "and Python. From anywhere else, use `distampi submit`."
        ) from error


@contextmanager
def _constant(name: str, value: object) -> Iterator[None]:
    """Change for a while a setting that Ray read from the environment when it was imported."""
    before = getattr(ray_constants, name)
    setattr(ray_constants, name, value)
    try:
        yield
    finally:
        setattr(ray_constants, name, before)


@contextmanager
def environment(**values: str) -> Iterator[None]:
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


@contextmanager
def loopback(home: Path) -> Iterator[None]:
    """A Ray started inside this block stays on 127.0.0.1, has a token, and calls nothing outside.

    A head asks the clouds' metadata services where it runs unless it finds a launcher's file in
    its home folder, so its processes get this empty `home`, which shares only the token.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    folder = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    ensure_token_if_auth_enabled()  # in the real home, where Ray keeps it between runs
    if (token := Path.home() / ".ray" / "auth_token").exists():
        (home / ".ray").mkdir(mode=0o700)
        shutil.copy(token, home / ".ray")
    with (
        _constant("ENABLE_RAY_CLUSTER", False),
        _constant("RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),  # its workers have this very Python
        environment(
            DISTAMPI_HOME=str(Path.home()),  # the actors change back to it
            HOME=str(home),
            PYTHONUSERBASE=site.getuserbase(),
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_TMPDIR=folder if len(os.fsencode(folder)) <= _LONGEST_FOLDER else "/tmp",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        ),
    ):
        yield


def _start_private(settings: Ray, home: Path, device: devices.Device) -> None:
    with devices.using(device):
        gpus = gpu.count if (gpu := devices.gpu()) else None
    workers = settings.workers or gpus or max(1, machine.cores() // settings.cpus)
    if gpus and workers > gpus:
        raise ClusterError(
            f"Each of {workers} workers needs a GPU, and this machine has {gpus}. Ask for fewer, "
            "or give the address of a cluster."
        )
    if workers * WORKER_BYTES > (free := machine.free_memory()):
        raise ClusterError(
            f"This machine cannot give {workers} workers: its {machine.size(free)} of free memory "
            f"hold {free // WORKER_BYTES}, and it has {machine.cores()} cores. Ask for fewer, or "
            "give the address of a cluster."
        )
    with loopback(home):
        cpus = workers * settings.cpus
        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
