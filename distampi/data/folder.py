"""A folder on any of pyarrow's file systems: a local path, or a URI such as s3://bucket/run."""

import logging
import os
import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar, Union

import pyarrow as pa
from pyarrow import fs

from distampi.core.errors import StorageError

Location: TypeAlias = Union[str, os.PathLike[str], "Folder"]

#: Where Ray unpacks a job's files, and so where a relative path leads in a job.
_JOB_FILES = re.compile(r"/session_[^/]+/runtime_resources/")
#: How long a run bears with an object store's errors, and the errors that no wait will mend.
PATIENCE_SECONDS = 600.0
_LASTING = re.compile(
    r"ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY|PERMISSION_DENIED|NOT_FOUND"
)

logger = logging.getLogger("distampi")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Folder:
    system: fs.FileSystem
    path: str
    #: For so many seconds, a call that fails is tried again. Its subfolders inherit that.
    patience: float = 0.0

    @staticmethod
    def at(location: Location) -> "Folder":
        if isinstance(location, Folder):
            return location
        text = os.fspath(location)
        if "://" not in text:
            return Folder(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))
        try:
            system, path = fs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError) as error:
            shown = f"{text.split('://')[0]}://…"  # the rest may hold credentials
            raise StorageError(f"Cannot open {shown}: {str(error).replace(text, shown)}") from None
        return Folder(system, path.rstrip("/"))

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, path=f"{self.path}/{name}")

    def patient(self) -> "Folder":
        """For results, which an object store's passing errors must not lose."""
        return self if self.is_local else replace(self, patience=PATIENCE_SECONDS)

    def impatient(self) -> "Folder":
        return replace(self, patience=0.0)

    def __str__(self) -> str:
        """Without the URI's query and user, which may hold credentials."""
        return self.path if self.is_local else f"{self.system.type_name}://{self.path}"

    @property
    def is_local(self) -> bool:
        return self.system.type_name == "local"

    def require_lasting(self) -> None:
        """Refuse a place for results that Ray will delete."""
        if self.is_local and _JOB_FILES.search(f"{os.path.realpath(self.path)}/"):
            raise StorageError(
                f"{self} is among the job's temporary files, and would vanish with the job. Give "
                "an absolute path on a disk that lasts, or a URI such as s3://bucket/run."
            )

    def _call(self, verb: str, name: str, action: Callable[[str], _T]) -> _T:
        """Apply an action to the path of `name`, or to its own."""
        target, pause = self / name if name else self, 0.25
        deadline = time.monotonic() + self.patience
        while True:
            try:
                return action(target.path)
            except OSError as error:
                lasting = isinstance(error, FileNotFoundError) or _LASTING.search(str(error))
                if lasting or time.monotonic() + pause > deadline:
                    raise StorageError(f"Cannot {verb} {target}: {error}") from error
                logger.warning(
                    "cannot %s %s; trying again in %g s (%s)", verb, target, pause, error
                )
            time.sleep(pause)
            pause = min(2 * pause, 30)

    def kind(self) -> fs.FileType:
        """Whether this path itself is a file, a folder or nothing."""
        return self._call("look for", "", self.system.get_file_info).type

    def has(self, name: str) -> bool:
        return (self / name).kind() != fs.FileType.NotFound

    def _list(self, recursive: bool) -> dict[str, fs.FileType]:
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        found = self._call("list", "", lambda _: self.system.get_file_info(selector))
        return {info.path.removeprefix(self.path).strip("/"): info.type for info in found}

    def names(self) -> list[str]:
        """What it holds, in order. Nothing if it does not exist."""
        # On GCS, Arrow lists a folder only if it has a marker, so it must show by its files.
        return sorted({path.split("/")[0] for path in self._list(not self.is_local)} - {""})

    def files(self) -> list[str]:
        """The paths of the files in it and in its folders."""
        return [path for path, kind in self._list(True).items() if kind == fs.FileType.File]

    def read(self, name: str) -> bytes:
        def read(path: str) -> bytes:
            with self.system.open_input_file(path) as file:
                return file.read()

        return self._call("read", name, read)

    def write(self, name: str, data: bytes | pa.Buffer) -> None:
        """Write a whole file. A reader sees the old one or the new one, never a part."""

        def upload(path: str) -> None:  # an object appears whole, and a move would not be atomic
            with self.system.open_output_stream(path, compression=None) as stream:
                stream.write(data)

        def swap(path: str) -> None:
            os.makedirs(self.path, exist_ok=True)
            draft = f"{self.path}/.{uuid.uuid4().hex}.draft"
            try:
                with open(draft, "wb") as file:
                    file.write(data)
                os.replace(draft, path)
            finally:
                with suppress(FileNotFoundError):
                    os.remove(draft)

        self._call("write", name, swap if self.is_local else upload)

    def sync(self, *names: str) -> None:
        """Wait until these files, or all that it holds, would outlive a power cut."""

        def flush(path: str) -> None:
            with open(path, "r+b") as file:
                os.fsync(file.fileno())

        for name in (names or self.names()) if self.is_local else ():  # an object already would
            self._call("write", name, flush)

    def remove(self, name: str) -> None:
        """Delete a file, or a folder with all that it holds, if it is there."""

        def delete(path: str) -> None:
            with suppress(FileNotFoundError):
                if self.system.get_file_info(path).type == fs.FileType.Directory:
                    self.system.delete_dir(path)
                else:
                    self.system.delete_file(path)

        self._call("delete", name, delete)
