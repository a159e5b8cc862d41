"""Running a config as a job, through the job API of a Ray cluster's dashboard."""

import asyncio
import importlib.metadata
import json
import logging
import os
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

import aiohttp
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from distampi.core.errors import ClusterError, SettingsError
from distampi.data.folder import Folder
from distampi.runtime.ray import bundle, survey
from distampi.runtime.ray.connection import CONNECT_SECONDS, environment, token_needed, unreachable

logger = logging.getLogger("distampi")

#: The seconds that the dashboard may take over a request, and the cluster over the survey.
ANSWER_SECONDS, SURVEY_SECONDS = 30, 120
_POLL_SECONDS = 0.1
_SURVEY = "_distampi_survey.py"


class _Client(JobSubmissionClient):
    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        """Ray's own would wait for ever. The first limit also covers sending an upload."""
        sending = 600 if method == "PUT" else CONNECT_SECONDS
        return super()._do_request(method, endpoint, timeout=(sending, ANSWER_SECONDS), **options)


def check_out(out: str) -> None:
    """Refuse an `out` that the job could not keep, or that would put a secret in its logs."""
    if "://" in out:
        parts = urlsplit(out)
        signed = {"sig", "access_key", "secret_key", "session_token"} & set(parse_qs(parts.query))
        if ":" in parts.netloc.rpartition("@")[0] or signed:
            raise SettingsError(
                "--out holds credentials, and a job's command is shown in the cluster's logs. Give "
                "them to the nodes instead, by a role or in their environment."
            )
    elif not out.startswith(("/", "~/")):
        raise SettingsError(
            f"--out {out} is relative, so it would lie among the job's temporary files and vanish "
            "with the job. Give an absolute path on the head node, or a URI such as s3://bucket/run."
        )
    else:
        Folder.at(out).require_lasting()


def additions(report: dict[str, Any]) -> dict[str, Any]:
    """What a job's runtime environment must add to a cluster that gave this survey."""
    ours = importlib.metadata.metadata("distampi")
    if not SpecifierSet(ours["Requires-Python"]).contains(report["python"], prereleases=True):
        raise ClusterError(
            f"The cluster runs Python {report['python']}, and distampi needs Python"
            f"{ours['Requires-Python']}. Start it from another image or environment."
        )
    has = {canonicalize_name(name): version for name, version in report["packages"].items()}
    lacking = []
    for need in map(Requirement, ours.get_all("Requires-Dist", [])):
        version = has.get(canonicalize_name(need.name))
        if need.marker or (version and need.specifier.contains(version, prereleases=True)):
            continue
        if need.name == "ray":
            raise ClusterError(
                f"The cluster runs Ray {version}, and distampi needs Ray{need.specifier}. A job "
                "cannot change that: upgrade Ray on the nodes."
            )
        lacking.append(str(need))
    added: dict[str, Any] = {}
    if lacking:
        logger.info("the nodes will install %s", ", ".join(lacking))
        added["pip"] = lacking
    if report["source"] != survey.source_digest():
        logger.info("sending distampi, since the cluster has none or another version")
        added["py_modules"] = [str(Path(__file__).parents[2])]
        added["excludes"] = ["__pycache__"]
    return added


def entrypoint(config: Path, tables: dict[str, Any], out: str, **options: Any) -> str:
    """The job's command, for a shell in the folder of its files."""
    command = "study" if "study" in tables else "solve"
    words = ["python", "-m", "distampi", command, f"./{config.name}", f"--out={out}"]
    return shlex.join(words + [f"--{k}={v}" for k, v in options.items() if v is not None])


class Dashboard:
    """A cluster's job server, at an address such as http://127.0.0.1:8265."""

    def __init__(self, address: str) -> None:
        self.address = address if "://" in address else f"http://{address}"
        if "@" in address or not self.address.startswith(("http://", "https://")):
            raise SettingsError(
                "--address must be the dashboard's, such as http://127.0.0.1:8265, with no user "
                "or password in it."
            )
        if reason := unreachable(self.address):
            raise ClusterError(
                f"No Ray dashboard answers at {self.address}: {reason}. Check the address, and any "
                "tunnel or port forward that leads to it."
            )
        # Ray would let either of these override the address that it is given.
        with (
            environment(RAY_ADDRESS="", RAY_API_SERVER_ADDRESS=""),
            self._explained("Is that the dashboard's port (8265 by default)?"),
        ):
            self._client = _Client(self.address)

    @contextmanager
    def _explained(self, repair: str) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise token_needed(self.address) from None
        except ClusterError:
            raise
        except (aiohttp.ClientError, KeyError, OSError, RuntimeError) as error:
            raise ClusterError(f"A request to {self.address} failed: {error} {repair}") from None

    def submit(self, config: Path, tables: dict[str, Any], out: str, **options: Any) -> str:
        """Start a job that runs this config with these options, and return its ID."""
        with tempfile.TemporaryDirectory() as scratch:
            archive = os.path.join(scratch, "job.zip")
            named = {config.name: config, _SURVEY: Path(survey.__file__)}
            bundle.write(Path(archive), named, bundle.folders(config, tables))
            files = {"working_dir": archive}
            with self._explained("The dashboard's log on the head may say more."):
                added = additions(self._survey(files))
                # Ray would apply the .gitignore of a checkout to distampi's own files.
                with environment(RAY_RUNTIME_ENV_IGNORE_GITIGNORE="1"):
                    return self._client.submit_job(
                        entrypoint=entrypoint(config, tables, out, **options),
                        runtime_env=files | added,
                    )

    def _survey(self, files: dict[str, Any]) -> dict[str, Any]:
        job = self._client.submit_job(entrypoint=f"python {_SURVEY}", runtime_env=files)
        if not self._ends(job, SURVEY_SECONDS):
            self._client.stop_job(job)
            raise ClusterError(
                f"The cluster at {self.address} did not run a small job in {SURVEY_SECONDS} s. "
                "See `ray status`."
            )
        log = self._client.get_job_logs(job)
        why = self._client.get_job_info(job).message
        self._client.delete_job(job)
        if survey.MARK not in log:
            raise ClusterError(f"The head of the cluster cannot run `python`: {why}")
        return json.loads(log.partition(survey.MARK)[2].partition("\n")[0])

    def _ends(self, job: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._client.get_job_status(job).is_terminal():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def follow(self, job: str, show: Callable[[str], object]) -> int:
        """Show a job's log until it ends, and return its exit status."""
        repair = f"The job may still be running: see `{self.command('logs -f', job)}`."
        with self._explained(repair):
            asyncio.run(self._show_log(job, show))
            if not self._ends(job, ANSWER_SECONDS):
                raise ConnectionError("the log broke off.")
            info = self._client.get_job_info(job)
        if info.status == JobStatus.SUCCEEDED:
            return 0
        code = info.driver_exit_code
        # With no status of its own, the job left nothing in its log to say why.
        logger.error("job %s %s%s", job, info.status.lower(), "" if code else f": {info.message}")
        return 128 - code if code and code < 0 else code or 1

    async def _show_log(self, job: str, show: Callable[[str], object]) -> None:
        """Ray's stream closes some 4 s after the job ends, so the log's end is fetched instead."""
        shown, began = 0, time.monotonic()

        async def stream() -> None:
            nonlocal shown
            async for text in self._client.tail_job_logs(job):
                show(text)
                shown += len(text)

        streaming, pause = asyncio.create_task(stream()), _POLL_SECONDS
        while not (await asyncio.wait([streaming], timeout=pause))[0]:
            if (log := self._final_log(job)) is not None:
                streaming.cancel()
                show(log[shown:])
                return
            pause = max(_POLL_SECONDS, (time.monotonic() - began) / 50)  # a long job needs few
        await streaming

    def _final_log(self, job: str) -> str | None:
        """None while the job runs, or if a request fails: the stream may outlast that."""
        with suppress(OSError, RuntimeError):
            if self._client.get_job_status(job).is_terminal():
                return self._client.get_job_logs(job)
        return None

    def stop(self, job: str) -> None:
        with self._explained(f"Stop the job with `{self.command('stop', job)}`."):
            self._client.stop_job(job)
            self._ends(job, ANSWER_SECONDS)

    def command(self, verb: str, job: str) -> str:
        """Ray's own command for a job."""
        return f"ray job {verb} {shlex.join(['--address', self.address, job])}"
