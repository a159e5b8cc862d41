"""Minari datasets. Nothing is downloaded, and the dataset's environment is never made."""

import json
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from distampi.core.errors import LogError
from distampi.core.spaces import Array, Box, Discrete
from distampi.data.folder import Folder
from distampi.logs.columns import Layout
from distampi.logs.parts import Columns, Part
from distampi.logs.settings import Reading
from distampi.problems.gym.observations import whole_axes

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
    space, counts = storage.action_space, None
    if settings.space is None and settings.labels is None:
        if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
            counts = np.ravel(getattr(space, "nvec", np.full(space.shape, 2)))
            settings = settings.replace(action_space=Discrete(counts.prod()))
        elif isinstance(space, spaces.Discrete) and space.start:
            settings = settings.replace(labels=space.start + np.arange(space.n))
        elif isinstance(space, spaces.Discrete):
            settings = settings.replace(action_space=Discrete(space.n))
        elif isinstance(space, spaces.Box):
            box = Box(space.low.ravel(), space.high.ravel()) if space.is_bounded() else "box"
            settings = settings.replace(action_space=box)
    if not (settings.domain or settings.integer or settings.categorical):
        settings = settings.replace(**whole_axes(storage.observation_space))
    return name, [_Episodes(name, storage, indices, counts)], settings.replace(autoreset=False)


def _flat(values: Any, space: Any) -> Array:
    """(n, k) numbers. The members of a Dict or a Tuple stand side by side, in the space's order."""
    if members := getattr(space, "spaces", None):
        keys = members.keys() if hasattr(members, "keys") else range(len(members))
        return np.column_stack([_flat(values[key], members[key]) for key in keys])
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or (array.ndim > 2 and array.dtype == np.uint8):
        raise ValueError("it holds text or images, and a state or an action is a few numbers")
    return array.reshape(len(array), int(np.prod(array.shape[1:]))).astype(float)


class _Episodes(Columns):
    """With `counts`, an action is so many choices on each axis, and gets one number."""

    def __init__(self, name: str, storage: Any, indices: Iterable[int], counts: Any) -> None:
        self.name, self._ids, episodes = name, list(indices), list[tuple[Array, ...]]()
        try:
            for number, episode in enumerate(storage.get_episodes(self._ids)):
                columns = self._columns(episode, storage, counts)
                episodes.append((*columns, np.full(len(columns[0]), number)))
            arrays = list(map(np.concatenate, zip(*episodes, strict=True))) or [np.empty(0)] * 7
        except LogError:
            raise
        except (OSError, KeyError, ValueError) as error:
            fault = f"Cannot read {name}, after {len(episodes)} episodes: {error}."
            raise LogError(fault) from None
        super().__init__(dict(zip(Layout._fields, arrays, strict=False)), name)

    def where(self, row: int) -> str:
        numbers = self._source["episode"]
        step = row - np.searchsorted(numbers, numbers[row])
        return f"{self}, episode {self._ids[numbers[row]]}, step {step}"

    def _columns(self, episode: dict[str, Any], storage: Any, counts: Any) -> tuple[Array, ...]:
        """In the order of `Layout`."""
        states = _flat(episode["observations"], storage.observation_space)
        actions = _flat(episode["actions"], storage.action_space)
        paid, ended, cut = (
            np.ravel(episode[k]) for k in ("rewards", "terminations", "truncations")
        )
        if {len(states) - 1, len(actions), len(ended), len(cut)} != {len(paid)}:
            raise LogError(
                f"Episode {episode['id']} of {self} has {len(states)} observations, "
                f"{len(actions)} actions and {len(paid)} rewards. T steps need T + 1 observations, "
                "and T of everything else. Record the observation after the last step too."
            )
        if counts is not None:
            digits = actions - np.ravel(getattr(storage.action_space, "start", 0))
            actions = np.asarray(np.ravel_multi_index(tuple(digits.T.astype(int)), counts))
        return states[:-1], actions, paid, states[1:], ended, cut
