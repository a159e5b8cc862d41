"""Minari datasets. Nothing is downloaded, and the dataset's environment is never made."""

import json
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from distampi.data.folder import Folder
from distampi.errors import LogError
from distampi.logs.columns import Layout
from distampi.logs.parts import CHUNK, Part
from distampi.logs.settings import Reading
from distampi.logs.tables import to_table
from distampi.spaces import Array, Box, Discrete

_METADATA = "metadata.json"
Opened = tuple[str, list[Part], Reading]


def is_dataset(source: Any) -> bool:
    return "minari" in sys.modules and isinstance(source, sys.modules["minari"].MinariDataset)


def _metadata(folder: Folder) -> dict[str, Any]:
    try:
        return dict(json.loads(folder.read(_METADATA))) if folder.has(_METADATA) else {}
    except (ValueError, TypeError):
        return {}


def data_folder(place: Folder) -> Folder | None:
    """Where the episodes are, if this is a dataset's folder."""
    return next((f for f in (place / "data", place) if "total_episodes" in _metadata(f)), None)


def from_folder(folder: Folder, settings: Reading) -> Opened:
    name = f"the Minari dataset {folder}"
    if not folder.is_local:
        raise LogError(f"Minari reads only local folders. Copy {name} to this machine.")
    if not {"observation_space", "action_space"} <= _metadata(folder).keys():
        raise LogError(  # Minari would import and make whatever environment the dataset names
            f"Opening {name} would run its environment's code, because it does not record its "
            "spaces. If you trust it, pass the result of minari.load_dataset instead."
        )
    try:
        from minari.dataset.minari_storage import MinariStorage

        storage = MinariStorage.read(folder.path)
    except ImportError as error:
        raise LogError(f"Cannot read {name}: {error}. Run: pip install 'minari[hdf5]'") from None
    except (ValueError, KeyError, AssertionError, NotImplementedError) as error:
        raise LogError(f"Minari cannot open {name}: {error!r}. Check that it is whole.") from None
    return _open(name, storage, range(storage.total_episodes), settings)


def from_dataset(dataset: Any, settings: Reading) -> Opened:
    name = f"the Minari dataset {dataset.id}"
    return _open(name, dataset.storage, dataset.episode_indices, settings)


def _open(name: str, storage: Any, indices: Iterable[int], settings: Reading) -> Opened:
    from gymnasium import spaces

    if named := [role for role in Layout._fields if getattr(settings, role) is not None]:
        raise LogError(f"There are no columns to name in {name}. Leave out `{named[0]}`.")
    space = storage.action_space
    if settings.space is None and settings.labels is None:
        if isinstance(space, spaces.Discrete) and space.start:
            settings = settings.replace(labels=space.start + np.arange(space.n))
        elif isinstance(space, spaces.Discrete):
            settings = settings.replace(action_space=Discrete(space.n))
        elif isinstance(space, spaces.Box):
            box = Box(space.low.ravel(), space.high.ravel()) if space.is_bounded() else "box"
            settings = settings.replace(action_space=box)
    return name, [_Episodes(name, storage, indices)], settings


def _flat(values: Any) -> Array:
    """(n, k) numbers. The members of a Dict or a Tuple space stand side by side."""
    if isinstance(values, Mapping | tuple):
        members = values.values() if isinstance(values, Mapping) else values
        return np.column_stack([_flat(member) for member in members])
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or (array.ndim > 2 and array.dtype == np.uint8):
        raise ValueError("it holds text or images, and a state or an action is a few numbers")
    return array.reshape(len(array), int(np.prod(array.shape[1:]))).astype(float)


class _Episodes(Part):
    def __init__(self, name: str, storage: Any, indices: Iterable[int]) -> None:
        self.name, self.storage, self.indices = name, storage, indices
        self.names = list(Layout._fields)
        self._ids: list[int] = []
        self._starts = [0]

    def __str__(self) -> str:
        return self.name

    def where(self, row: int) -> str:
        index = bisect_right(self._starts, row) - 1
        return f"{self}, episode {self._ids[index]}, step {row - self._starts[index]}"

    def _columns(self, episode: dict[str, Any]) -> list[Array]:
        states, actions = _flat(episode["observations"]), _flat(episode["actions"])
        rewards, ended, cut = (
            np.ravel(episode[k]) for k in ("rewards", "terminations", "truncations")
        )
        steps = len(rewards)
        if {len(states) - 1, len(actions), len(ended), len(cut)} != {steps}:
            raise LogError(
                f"Episode {episode['id']} of {self} has {len(states)} observations, "
                f"{len(actions)} actions and {steps} rewards. T steps need T + 1 observations, "
                "and T of everything else. Record the observation after the last step too."
            )
        number = np.full(steps, len(self._ids))
        self._ids.append(episode["id"])
        self._starts.append(self._starts[-1] + steps)
        return [states[:-1], actions, rewards, states[1:], ended, cut, number]

    def batches(self, span: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
        held, sent = [], 0
        try:
            for episode in self.storage.get_episodes(self.indices):
                held.append(self._columns(episode))
                if self._starts[-1] - sent >= CHUNK:
                    yield from self._joined(held)
                    held, sent = [], self._starts[-1]
        except LogError:
            raise
        except (OSError, KeyError, ValueError) as error:
            raise LogError(
                f"Cannot read {self}, after {len(self._ids)} episodes: {error}."
            ) from None
        if held:
            yield from self._joined(held)

    def _joined(self, episodes: list[list[Array]]) -> list[pa.RecordBatch]:
        arrays = map(np.concatenate, zip(*episodes, strict=True))
        return to_table(dict(zip(self.names, arrays, strict=True))).to_batches()
