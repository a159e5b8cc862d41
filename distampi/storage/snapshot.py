"""The one file format of solutions and checkpoints: immutable Arrow files, then a JSON manifest.

docs/formats.md describes it. Nothing in it is ever imported or run.
"""

import hashlib
import json
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from distampi.bellman.support import Support
from distampi.core.errors import StorageError
from distampi.core.spaces import Array, Domain
from distampi.data.arrow import encode
from distampi.data.folder import Folder
from distampi.rkhs.actions import class_count
from distampi.rkhs.function import QFunction
from distampi.rkhs.kernels import Kernel
from distampi.storage import functions

MANIFEST, FORMAT, VERSION = "solution.json", "distampi-solution", 4
_OUR_FILE = re.compile(r"(arrays|history)-[0-9a-f]{16}\.arrow")
#: Each array with its column's name, under its `id`.
_Arrays = dict[int, tuple[str, Array]]


class NewerFormatError(StorageError):
    """The file is sound, but a later release wrote it."""


def _digest(data: bytes | pa.Buffer) -> str:
    return hashlib.sha256(data).hexdigest()


def _canonical(body: dict[str, Any]) -> bytes:
    return json.dumps(body, sort_keys=True, allow_nan=False).encode()


def write(folder: Folder, content: dict[str, Any], history: pa.Table) -> None:
    """Store JSON-like content, which may hold arrays and Q functions anywhere.

    What was there stays readable until the new manifest replaces the old one.
    """
    arrays: _Arrays = {}
    body = {"format": FORMAT, "version": VERSION, **_flatten(content, "", arrays), "files": {}}
    row = {
        name: pa.LargeListArray.from_arrays([0, a.size], a.ravel()) for name, a in arrays.values()
    }
    for role, table in (("arrays", pa.table(row)), ("history", history)):
        data = encode(table)
        digest = _digest(data)
        body["files"][role] = {"name": f"{role}-{digest[:16]}.arrow", "sha256": digest}
        folder.write(body["files"][role]["name"], data)
    manifest = body | {"sha256": _digest(_canonical(body))}
    folder.write(MANIFEST, json.dumps(manifest, indent=1).encode())
    current = {entry["name"] for entry in body["files"].values()}
    with suppress(StorageError):  # a file that is left over does no harm
        for name in (hurried := folder.impatient()).names():
            if _OUR_FILE.fullmatch(name) and name not in current:
                hurried.remove(name)


def read(folder: Folder, kernel: Kernel | None = None) -> tuple[dict[str, Any], pa.Table]:
    """The content and the history, if every checksum holds. `kernel` is the user's own."""
    try:
        body = json.loads(folder.read(MANIFEST))
    except ValueError as error:
        raise StorageError(f"{folder / MANIFEST} is damaged: {error}") from None
    if not isinstance(body, dict) or body.get("format") != FORMAT:
        raise StorageError(f"{folder / MANIFEST} is not the manifest of a distampi solution.")
    if isinstance(version := body.get("version"), int) and version > VERSION:
        raise NewerFormatError(
            f"{folder} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade distampi."
        )
    if body.pop("sha256", None) != _digest(_canonical(body)):
        raise StorageError(f"{folder / MANIFEST} is damaged: its checksum does not match.")
    tables = {}
    for role, entry in body.pop("files").items():
        if not _OUR_FILE.fullmatch(entry["name"]):
            raise StorageError(f"{folder / MANIFEST} names the foreign file {entry['name']!r}.")
        if _digest(data := folder.read(entry["name"])) != entry["sha256"]:
            raise StorageError(f"{folder / entry['name']} is damaged: its checksum does not match.")
        tables[role] = pa.ipc.open_file(data).read_all()
    return _inflate(body, tables["arrays"], kernel), tables["history"]


def support(stored: dict[str, Any] | None, domain: Domain) -> Support | None:
    if stored is None:
        return None
    normals, cuts, allowed = stored["normals"], stored["cuts"], stored["allowed"].astype(bool)
    shaped = allowed.shape == (2 ** len(cuts).bit_length(), class_count(domain.actions))
    if (admitted := stored.get("admitted")) is not None:  # it came with format 4
        shaped &= admitted.shape[1:] == (1 + 2 * domain.states.dim,)
        shaped = shaped and bool(np.isin(admitted[:, 0], np.arange(allowed.size)).all())
    if not (
        shaped
        and normals.shape == (len(cuts), domain.states.dim)
        and len(cuts) == len(allowed) - 1
        and allowed.any(axis=1).all()
    ):
        raise StorageError("The stored support does not match its domain.")
    return Support(domain, normals, cuts, allowed, admitted=admitted)


def _flatten(value: Any, path: str, arrays: _Arrays) -> Any:
    """Replace each array by a reference to a column named after its first place in the tree."""
    if isinstance(value, QFunction):
        value = functions.describe(value)
    if isinstance(value, Support):
        value = {
            "normals": value.normals,
            "cuts": value.cuts,
            "allowed": value.allowed.astype(np.uint8),
            "admitted": value.admitted,
        }
    if isinstance(value, np.ndarray):
        name, _ = arrays.setdefault(id(value), (path, value))
        return {"array": name, "shape": value.shape}
    if isinstance(value, dict):
        return {k: _flatten(v, f"{path}.{k}".lstrip("."), arrays) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_flatten(item, f"{path}.{i}", arrays) for i, item in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def _inflate(value: Any, arrays: pa.Table, kernel: Kernel | None) -> Any:
    if isinstance(value, list):
        return [_inflate(item, arrays, kernel) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"array", "shape"}:
        # Not `to_numpy`, which takes a fifth of a second to import pandas where that is installed.
        return np.from_dlpack(arrays[value["array"]][0].values).reshape(value["shape"]).copy()
    value = {key: _inflate(item, arrays, kernel) for key, item in value.items()}
    return functions.restore(value, kernel) if {"weights", "states"} <= value.keys() else value
