"""A policy's episodes as a table."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from distampi.assessment.players import LONGEST, playable, playing, require_count, unending
from distampi.core.errors import SettingsError, TooLargeError
from distampi.core.spaces import Array, Domain
from distampi.core.spec import plain
from distampi.data.simulated import Simulated
from distampi.data.steps import Rows, Steps, blocks_of
from distampi.logs.described import KEY
from distampi.runtime.clusters import Local, Ray
from distampi.runtime.pool import Pooled
from distampi.system import machine
from distampi.text.naming import action_axes, choice_names

#: Unless told, episodes are cut off where the rest has this weight or, without a discount, here.
_REST, _AVERAGED = 0.01, 1000
_OTHERS = ("episode", "time", "action_name", "reward", "terminated", "truncated")


def simulate(
    problem: Any,
    policy: Any,
    *,
    episodes: int,
    steps: int | None = None,
    starts: Any = None,
    seed: int = 0,
    cluster: Ray | Local | None = None,
) -> pa.Table:
    """Play a policy, and return a row for each step. `read_transitions` takes the table as it is.

    policy
        A `Solution`, or a function from (n, d) states to n actions or to (n, A) probabilities.
    steps
        The most of an episode. Left out, it runs to its end, or until its discount is 0.01; for the
        average reward, it has 1,000.
    starts
        One state, or (k, d) that the episodes take in turn. Left out, they come from the problem's
        `initial_states`, or from τ.

    >>> from distampi.problems import Replacement
    >>> simulate(Replacement(), lambda s: s[:, 0] > 5, episodes=10, steps=3).num_rows
    30
    """
    source, count = Simulated(problem), require_count("episodes", episodes, 1)
    domain, played = source.domain, playable(policy, source)
    criterion = domain.criterion
    length = criterion.steps(_REST, _AVERAGED if criterion.average else LONGEST)
    if steps is not None:
        length = min(require_count("steps", steps, 1), criterion.periods or steps)
    draw = Steps(seed, count, played, length, _starts(starts, domain))
    with playing(source, [played], cluster) as pool:
        _check_size(draw := replace(draw, small=source.blocks_for(count)), source, pool)
        blocks = blocks_of(Pooled(pool, draw))
    table = _table(blocks, domain, length)
    if criterion.total and steps is None and (cut := np.count_nonzero(table["truncated"])):
        raise unending(source, cut / count)
    return table


def _starts(given: Any, domain: Domain) -> Array | None:
    if given is None:
        return None
    try:
        starts, dim = np.array(given, dtype=np.float64), domain.states.dim
    except (TypeError, ValueError) as error:
        raise SettingsError(f"starts must be an array of numbers: {error}") from None
    if starts.ndim < 2 and (dim == 1 or starts.size == dim):
        starts = starts.reshape(-1, dim)
    if starts.shape[1:] != (dim,) or not len(starts):
        raise SettingsError(f"starts has shape {starts.shape}, expected (k, {dim}) or ({dim},).")
    if fault := domain.states.fault(starts) if np.isfinite(starts).all() else "NaN or infinity":
        raise SettingsError(f"starts holds {fault}.")
    return starts


def _check_size(draw: Steps, source: Simulated, pool: Any) -> None:
    """If the longest episodes would not fit, a few show how long they are."""
    row, free = 8 * (2 * source.domain.states.dim + 6), machine.free_memory() / 3
    if (needed := float(draw.n * draw.steps * row)) > free and not source.domain.average:
        few = Steps(draw.seed, min(draw.n, 16), draw.policy, min(draw.steps, 1000), draw.starts)
        (rows,) = blocks_of(Pooled(pool, few))
        if rows.terminated.any():
            needed = min(needed, draw.n * row * len(rows.rewards) / rows.terminated.sum())
    if needed > free:
        raise TooLargeError(
            f"{draw.n:,} episodes would make a table of {machine.size(needed)}, and there is room "
            f"for {machine.size(free)}. Ask for fewer episodes or steps; `compare` gives returns "
            "without keeping the steps."
        )


def _columns(domain: Domain) -> dict[str, list[str]]:
    """By the axes' names, unless those could be mistaken for other columns."""
    axes, width = domain.states.dim, len(named := action_axes(domain.actions))
    numbered = [f"action_{k}" for k in range(width)] if width > 1 else ["action"]
    for state, action in (
        (domain.states.names, named),
        (domain.states.names, numbered),
        ((), numbered),
    ):
        states = list(state) or [f"state_{k}" for k in range(axes)]
        actions = [name or spare for name, spare in zip(action, numbered, strict=True)]
        roles = {"state": states, "action": actions, "next_state": [f"next_{n}" for n in states]}
        every = [*_OTHERS, *(name for names in roles.values() for name in names)]
        if len(set(map(plain, every))) == len(every):
            break
    return roles


def _table(blocks: list[Rows], domain: Domain, length: int) -> pa.Table:
    roles, words, batches = _columns(domain), choice_names(domain.actions), []
    for rows in blocks:
        actions = rows.actions.reshape(len(rows.actions), -1).T
        columns = {"episode": rows.episodes, "time": rows.times}
        columns |= zip(roles["state"], rows.states.T, strict=True)
        columns |= zip(roles["action"], actions, strict=True)
        if words:
            columns["action_name"] = pa.DictionaryArray.from_arrays(actions[0].astype("i4"), words)
        columns["reward"] = rows.rewards
        columns |= zip(roles["next_state"], rows.next_states.T, strict=True)
        columns["terminated"] = rows.terminated
        columns["truncated"] = (rows.times == length - 1) & ~rows.terminated
        batches.append(pa.record_batch(columns))
    if domain.horizon:  # a log's rewards hold the final value, and it must have every period
        whole = max(rows.times.max() for rows in blocks) == domain.horizon - 1
        domain = domain.replace(reward_range=None, horizon=domain.horizon if whole else None)
    described = json.dumps(roles | {"domain": domain.model_dump(mode="json")})
    return pa.Table.from_batches(batches).replace_schema_metadata({KEY: described})
