"""A folder on any of pyarrow's file systems: a local path, or a URI such as s3://bucket/run."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeAlias, Union

import pyarrow as pa
from pyarrow import fs

from distampi.errors import StorageError

Location: TypeAlias = Union[str, os.PathLike[str], "Folder"]

#: Where Ray unpacks a job's files, and so where a relative path leads in a job.
_JOB_FILES = re.compile(r"/session_[^/]+/runtime_resources/")


@dataclass(frozen=True)
class Folder:
    system: fs.FileSystem
    path: str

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
        return Folder(self.system, f"{self.path}/{name}")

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

    @contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"Cannot {verb} {self / name}: {error}") from error

    def has(self, name: str) -> bool:
        with self._explained("look for", name):
            return self.system.get_file_info(f"{self.path}/{name}").type != fs.FileType.NotFound

    def names(self) -> list[str]:
        """What it holds, in order. Nothing if it does not exist."""
        with self._explained("list", ""):
            found = self.system.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return sorted(info.base_name for info in found)

    def read(self, name: str) -> bytes:
        with self._explained("read", name), self.system.open_input_file(f"{self.path}/{name}") as f:
            return f.read()

    def write(self, name: str, data: bytes | pa.Buffer) -> None:
        """Write a whole file. A reader sees the old one or the new one, never a part."""
        target = f"{self.path}/{name}"
        with self._explained("write", name):
            if not self.is_local:  # an object appears whole, and a move would not be atomic
                with self.system.open_output_stream(target, compression=None) as stream:
                    stream.write(data)
                return
            os.makedirs(self.path, exist_ok=True)
            draft = f"{self.path}/.{uuid.uuid4().hex}.draft"
            try:
                with open(draft, "wb") as file:
                    file.write(data)
                os.replace(draft, target)
            finally:
                with suppress(FileNotFoundError):
                    os.remove(draft)

    def sync(self, *names: str) -> None:
        """Wait until these files would outlive a power cut. An object store's already would."""
        for name in names if self.is_local else ():
            with self._explained("write", name), open(f"{self.path}/{name}", "r+b") as file:
                os.fsync(file.fileno())

    def remove(self, name: str) -> None:
        """Delete a file, or a folder with all that it holds, if it is there."""
        target = f"{self.path}/{name}"
        with self._explained("delete", name), suppress(FileNotFoundError):
            if self.system.get_file_info(target).type == fs.FileType.Directory:
                self.system.delete_dir(target)
            else:
                self.system.delete_file(target)
