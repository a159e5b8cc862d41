"""The files that a job needs: its config, and the folders of the code and data that it names."""

import os
import re
import sys
import zipfile
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from distampi.core.errors import SettingsError
from distampi.problems.contents import is_installed
from distampi.system import machine

#: What Ray's job server accepts.
MOST_BYTES = 100 * 2**20
_NAMED_CODE = re.compile(r"(\w+)[\w.]*:[\w.]+")
#: A folder that holds one of these is an environment or earlier results.
_LEFT_BEHIND = {"pyvenv.cfg", "conda-meta", "run.json", "study.json"}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def folders(config: Path, tables: dict[str, Any]) -> list[Path]:
    """The config's folder, then any other that it takes a module or a relative path from."""
    beside, here = config.resolve().parent, Path.cwd()
    found = [beside]
    for text in _strings(tables):
        if named := _NAMED_CODE.fullmatch(text):
            spec = PathFinder.find_spec(named[1], [str(beside), str(here), *sys.path])
            if spec and named[1] != "distampi":
                place = next(iter(spec.submodule_search_locations or ()), spec.origin)
                if place and not is_installed(Path(place).resolve()):
                    found.append(Path(place).parent.resolve())
        elif not os.path.exists(beside / text) and os.path.isfile(here / text):
            found.append(here)
    return list(dict.fromkeys(found))


def _files(folder: Path) -> Iterator[Path]:
    """All but hidden files, which often hold secrets, and what the job has no use for."""
    token = os.path.realpath(os.environ.get("RAY_AUTH_TOKEN_PATH", ""))
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = sorted(
            child
            for child in children
            if not child.startswith(".")
            and child not in ("__pycache__", "distampi")
            and not Path(parent).resolve().is_relative_to(Path(parent, child).resolve())  # a loop
            and not any(os.path.exists(Path(parent, child, name)) for name in _LEFT_BEHIND)
        )
        for name in sorted(names):
            path = Path(parent, name)
            if not name.startswith(".") and path.is_file() and os.path.realpath(path) != token:
                yield path


def write(target: Path, named: dict[str, Path], roots: list[Path]) -> None:
    """Zip some files, and some folders laid over each other. The first with a name keeps it.

    Ray would do this for one folder, but leaves out all that .gitignore names without a word.
    """
    files, size = dict(named), 0
    for root in roots:
        for path in _files(root):
            files.setdefault(path.relative_to(root).as_posix(), path)
            if (size := size + path.stat().st_size) > MOST_BYTES:
                raise SettingsError(
                    f"{root} holds more than the {machine.size(MOST_BYTES)} that a job can carry. "
                    "Give the config and the simulator a folder of their own, and name large data "
                    "by a URI or by its path on the cluster."
                )
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name, path in files.items():
            archive.write(path, name)
