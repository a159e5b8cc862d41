"""From what the user passed to the parts of a log."""

import io
import json
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
from pyarrow import fs

from distampi.core.errors import LogError, StorageError
from distampi.data.folder import Folder
from distampi.logs import described, kept, minari
from distampi.logs.delimited import Csv, Workbook
from distampi.logs.parts import Arrow, Columns, Parquet, Part, explained, unpacked
from distampi.logs.settings import Reading

_TEXT = r"(\.(gz|bz2|zst|lz4|xz))?$"
_JSON = r"\.(jsonl|ndjson)" + _TEXT
_DATA = rf"\.(parquet|parq|pq|arrows?|feather|ipc|npz|xlsx)$|\.[ct]sv{_TEXT}|{_JSON}"
_NOTES = r"(\.(json|md|toml|ya?ml|crc)|readme.*|licen[cs]e.*)$"
_ENDINGS = ".parquet, .arrow, .feather, .csv, .jsonl, .npz or .xlsx"
#: Archives, old workbooks, single arrays, HDF5, pickles and the first version of Feather.
_FOREIGN = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x93NUMPY", b"\x89HDF", b"\x80", b"FEA1")


def open_log(source: Any, settings: Reading) -> tuple[str, Sequence[Part], Reading]:
    """The log's name, its parts in order, and the settings with what the source adds to them."""
    if minari.is_dataset(source):
        return minari.from_dataset(source, settings)
    if not isinstance(source, str | os.PathLike | Folder):
        part = Columns(source, f"the {type(source).__name__}")
        return part.name, [part], described.settings_for(part, settings)
    place = Folder.at(source)
    if (kind := place.kind()) == fs.FileType.NotFound:
        raise StorageError(f"There is no file or folder {place}. Check the path of the log.")
    if kind == fs.FileType.Directory and (data := minari.data_folder(place)):
        return minari.from_folder(data, settings)
    if kind == fs.FileType.File:
        parts = [_open(place, settings)]
    else:
        parts = _files(kept.rollouts_of(place), settings)
    return str(place), parts, kept.settings_for(parts, described.settings_for(parts[0], settings))


def _natural(path: str) -> list[Any]:
    """Puts part-2 before part-10."""
    return [int(s) if i % 2 else s for i, s in enumerate(re.split(r"(\d+)", path))]


def _files(place: Folder, settings: Reading) -> list[Part]:
    parts: list[Part] = []
    paths = sorted((p for p in place.files() if not re.search(r"(^|/)([._]|~\$)", p)), key=_natural)
    for path in filter(re.compile(_DATA, re.I).search, paths):
        part = _open(place / path, settings)
        pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
        given = {k: unquote(v).replace("__HIVE_DEFAULT_PARTITION__", "") for k, v in pairs}
        part.constants = {
            k: v for k, v in [("file", len(parts)), *given.items()] if k not in part.names
        }
        part.names = [*part.names, *part.constants]
        parts.append(part)
    if not parts:
        raise LogError(f"{place} holds no file that ends in {_ENDINGS}.")
    if odd := next((part for part in parts if type(part) is not type(parts[0])), None):
        raise LogError(
            f"{place} holds both {parts[0]} and {odd}, which may be the same rows twice. Give one "
            "file, or a folder with files of one format."
        )
    if others := [path for path in paths if not re.search(f"{_DATA}|{_NOTES}", path, re.I)]:
        warnings.warn(
            f"{len(others)} of the files in {place}, such as {others[0]}, are not read: their "
            f"names do not end in {_ENDINGS}.",
            stacklevel=5,
        )
    return parts


def _open(place: Folder, settings: Reading) -> Part:
    name = place.path.lower()
    with explained(str(place)):
        with place.system.open_input_file(place.path) as stream:
            head = stream.read(8)
        if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            return Parquet(place) if head.startswith(b"PAR1") else Arrow(place)
    if head.startswith(b"PK") and name.endswith((".npz", ".xlsx")):
        return _Arrays(place) if name.endswith(".npz") else Workbook(place, settings)
    if name.endswith((".parquet", ".arrow", ".feather", ".npz", ".xlsx")):
        raise LogError(f"{place} is empty, damaged, or not what its name says. Write it again.")
    if head.startswith(_FOREIGN):
        raise LogError(f"{place} is in no format that is read. Save it as {_ENDINGS}.")
    return _JsonLines(place, settings) if re.search(_JSON, name) else Csv(place, settings)


class _Arrays(Columns):
    """NumPy's archive. Its pickled arrays are never loaded."""

    def __init__(self, place: Folder) -> None:
        with unpacked(place) as stream:
            super().__init__(np.load(io.BytesIO(stream.read()), allow_pickle=False), str(place))


class _JsonLines(Columns):
    """Not by Arrow's reader, which refuses a file over a field of mixed types, used or not."""

    def __init__(self, place: Folder, settings: Reading) -> None:
        rows, self._lines = [], []
        with unpacked(place) as stream:
            try:
                for number, line in enumerate(io.TextIOWrapper(stream, settings.encoding), 1):
                    if line := line.lstrip("\ufeff").strip():
                        self._lines.append(number)
                        rows.append({**json.loads(line)})
            except UnicodeError as error:
                raise LogError(f"Cannot read {place}: {error}. Name its `encoding`.") from None
            except (ValueError, TypeError) as error:
                raise LogError(f"{place}, line {number} is not one JSON object: {error}.") from None
        if not (names := dict.fromkeys(name for row in rows for name in row)):
            raise LogError(f"{place} is empty. A log needs at least one row.")
        super().__init__({name: [row.get(name) for row in rows] for name in names}, str(place))

    def where(self, row: int) -> str:
        return f"{self}, line {self._lines[row]}"
