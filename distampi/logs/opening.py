"""From what the user passed to the parts of a log."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from pyarrow import fs

from distampi.data.folder import Folder
from distampi.errors import LogError, StorageError
from distampi.logs import kept, minari
from distampi.logs.delimited import Csv
from distampi.logs.parts import File, Ipc, IpcStream, Memory, Parquet, Part
from distampi.logs.settings import Reading
from distampi.logs.tables import to_table

_DATA = re.compile(r"\.(parquet|parq|pq|arrows?|feather|ipc|[ct]sv(\.(gz|bz2|zst|lz4))?)$", re.I)
_NOTES = re.compile(r"(\.(json|md|toml|ya?ml|crc)|readme.*|licen[cs]e.*)$", re.I)
_MAGIC: dict[bytes, Callable[[Folder, int], File]] = {
    b"PAR1": Parquet,
    b"ARROW1": Ipc,
    b"\xff\xff\xff\xff": IpcStream,
}
#: Workbooks, NumPy's files, HDF5, pickles and the first version of Feather.
_FOREIGN = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x93NUMPY", b"\x89HDF", b"\x80", b"FEA1")


def open_log(source: Any, settings: Reading) -> tuple[str, Sequence[Part], Reading]:
    """The log's name, its parts in order, and the settings with what the source adds to them."""
    if not isinstance(source, str | os.PathLike | Folder):
        if minari.is_dataset(source):
            return minari.from_dataset(source, settings)
        name = f"the {type(source).__name__}"
        return name, [Memory(to_table(source), name)], settings
    place = Folder.at(source)
    if data := minari.data_folder(place) if _info(place).type == fs.FileType.Directory else None:
        return minari.from_folder(data, settings)
    files = _files(kept.rollouts_of(place), settings)
    if any(map(kept.is_block, files)):
        settings = kept.settings_for(files, settings)
    return str(place), files, settings


def _info(place: Folder, below: bool = False) -> Any:
    try:
        wanted = fs.FileSelector(place.path, recursive=True) if below else place.path
        return place.system.get_file_info(wanted)
    except OSError as error:
        raise StorageError(f"Cannot look for {place}: {error}") from error


def _natural(info: fs.FileInfo) -> list[Any]:
    """Puts part-2 before part-10."""
    return [int(s) if i % 2 else s for i, s in enumerate(re.split(r"(\d+)", info.path))]


def _files(place: Folder, settings: Reading) -> list[File]:
    info = _info(place)
    if info.type == fs.FileType.NotFound:
        raise StorageError(f"There is no file or folder {place}. Check the path of the log.")
    if info.type == fs.FileType.File:
        return [_open(place, info.size, "", settings)]
    files, others = [], []
    for info in sorted(_info(place, below=True), key=_natural):
        relative = info.path.removeprefix(place.path).lstrip("/")
        if info.type == fs.FileType.Directory or re.search(r"(^|/)[._]", relative):
            continue
        if _DATA.search(relative):
            files.append(_open(place / relative, info.size, relative, settings))
        elif not _NOTES.search(relative):
            others.append(relative)
    if not files:
        raise LogError(f"{place} holds no file that ends in .parquet, .arrow, .feather or .csv.")
    if odd := next((file for file in files if file.format != files[0].format), None):
        raise LogError(
            f"{place} holds both {files[0]} and {odd}, which may be the same rows twice. Give one "
            "file, or a folder with files of one format."
        )
    if others:
        warnings.warn(
            f"{len(others)} of the files in {place}, such as {others[0]}, are not read: their "
            "names do not end in .parquet, .arrow, .feather or .csv.",
            stacklevel=5,
        )
    return files


def _open(place: Folder, size: int, relative: str, settings: Reading) -> File:
    try:
        with place.system.open_input_file(place.path) as stream:
            head = stream.read(8)
    except OSError as error:
        raise StorageError(f"Cannot read {place}: {error}") from error
    if head.startswith(_FOREIGN):
        raise LogError(f"{place} is not Parquet, Arrow or CSV. Save it as one of those.")
    kind = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None)
    if kind is None and place.path.lower().endswith((".parquet", ".arrow", ".feather")):
        raise LogError(f"{place} is empty, damaged, or not what its name says. Write it again.")
    file = kind(place, size) if kind else Csv(place, size, settings)
    file.partitioned(relative)
    if isinstance(file, Csv):
        file.find_notation(settings)
    return file
