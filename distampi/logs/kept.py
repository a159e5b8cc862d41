"""A run's kept rollouts as a log."""

import json
import posixpath
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from distampi.core.errors import LogError
from distampi.core.spaces import Array, Domain
from distampi.data.folder import Folder
from distampi.logs.cells import CellError, first
from distampi.logs.parts import File, Part
from distampi.logs.settings import Reading

_RUN = "run.json"
_COLUMNS = {role: f"{role}s" for role in ("state", "action", "reward", "next_state")}


def rollouts_of(place: Folder) -> Folder:
    """Where the rollouts are, if this is a run's folder. Any other place is returned as it is."""
    if not place.has(_RUN) or not (place.has("checkpoints") or place.has("rollouts")):
        return place
    if not (place / "rollouts").names():
        raise LogError(f"The run in {place} kept no rollouts. Solve with keep_rollouts=True.")
    return place / "rollouts"


def is_block(part: Part) -> bool:
    return isinstance(part, File) and b"steps" in part.metadata and "discounts" in part.names


def settings_for(parts: Sequence[Part], settings: Reading) -> Reading:
    """Add a run's columns, and its domain unless the settings describe another."""
    if not (files := [part for part in parts if isinstance(part, File) and is_block(part)]):
        return settings
    for file in files:
        if (version := file.metadata.get(b"format", b"").decode()) != "1":
            raise LogError(f"{file} is in format {version}, and not 1. Upgrade distampi.")
        if (steps := file.metadata[b"steps"].decode()) != "1":
            raise LogError(
                f"{file} holds rollouts of {steps} steps, whose rewards depend on the policy that "
                "made them. Only those kept with Rollout(steps=1), LSTD or BRM are transitions."
            )
    settings, place = settings.replace(**_COLUMNS, terminated="discounts"), files[0].place
    run = Folder(place.system, posixpath.normpath(f"{place.path}/../../.."))
    if settings.domain or not run.has(_RUN):
        return settings
    try:
        domain = Domain(**json.loads(run.read(_RUN))["domain"])
    except (ValueError, KeyError, TypeError):
        raise LogError(f"{run / _RUN} is not a run's record. Pass the `domain`.") from None
    if settings.gamma not in (None, domain.gamma):
        raise LogError(
            f"The run in {run} has gamma = {domain.gamma}, not {settings.gamma}. Pass that."
        )
    if settings.periodic or settings.action_space or settings.labels:
        return settings.replace(gamma=domain.gamma)
    return settings.replace(domain=domain)


def terminations(column: pa.Array, gamma: float) -> Array:
    """The flags that stored discounts stand for."""
    ended = (discounts := column.to_numpy(zero_copy_only=False)) == 0
    if (row := first(~ended & ~np.isclose(discounts, gamma, rtol=1e-12, atol=0))) is not None:
        raise CellError(
            row, f"holds {discounts[row]}, but gamma is {gamma}. Pass the gamma of the run."
        )
    return ended
