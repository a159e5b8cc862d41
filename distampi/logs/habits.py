"""What a log's rows show of how they were logged, and whether they can be steps in order.

In a Markov chain a state and an action say most about the very next state. So the tests here
predict one row from another by least squares, on the ranks of the states, and compare the misses.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from distampi.core.batch import ABSENT
from distampi.core.errors import LogError
from distampi.core.spaces import Array
from distampi.logs import cells, order
from distampi.logs.episodes import Habits, keys, predecessors
from distampi.logs.parts import File
from distampi.logs.rows import PART, Decoder, Rows

#: The rows and the axes that are looked at, and the fewest steps from which order is judged.
_ROWS, _AXES, _FEWEST = 2**13, 8, 400


def habits_of(rows: Rows, decoder: Decoder) -> Habits:
    """From all the rows, or from the first of a large log. Raises if they cannot be in order."""
    if decoder.layout.next_state:
        rows = rows._replace(episodes=ABSENT)
        before = predecessors(rows, False)
        # Only rows that follow no other count, since whole-numbered states recur in any case.
        ours = np.sort(keys(rows.states[: 2**21].compress(before[: 2**21] < 0, axis=0)))
        loose = np.flatnonzero(np.append(before[1:] < 0, True) & ~rows.flagged)
        wanted = keys(rows.next_states[loose[:: len(loose) // 256 + 1]])
        found = np.count_nonzero(ours[np.searchsorted(ours, wanted) % len(ours)] == wanted)
        scattered = 4 * found > len(wanted) and np.count_nonzero(np.diff(ours)) > 0.4 * len(ours)
        before = predecessors(rows, True) if scattered else before
        return Habits(
            _autoreset(rows, rows.next_states, before, decoder), scattered=bool(scattered)
        )
    following = np.concatenate([rows.states[1:], rows.states[-1:]])
    autoreset = _autoreset(rows, following, np.arange(-1, rows.n - 1), decoder)
    head, times = rows.at(slice(_ROWS)), order.clock(rows, decoder)
    going = head.together & ~head.ended
    going[1:] &= ~head.flagged[:-1] | (autoreset != "next_step")
    steps = np.flatnonzero(going)
    waits = np.zeros(1) if times is None or not len(steps) else times[steps + 1] - times[steps]
    if not decoder.layout.episode and decoder.settings.episode is None:
        _check_episodes(head, steps, decoder)
    if decoder.settings.time is not False:
        timed = waits.min() > 0
        look = None if timed and decoder.layout.episode else _interleaved(head, going)
        if look := look or (None if timed else _disorder(rows, head, going, decoder)):
            raise LogError(
                f"The rows of {decoder.parts[0]} seem to be {look}. Name the column that orders "
                "them with `time`, and the one that tells episodes or machines apart with "
                "`episode`. If they are in order as they stand, pass time=False."
            )
    usual = float(np.quantile(waits, 0.5, method="lower"))
    regular = usual > 0 and np.mean(np.abs(waits - usual) < usual / 4) > 0.6
    # After an end, the same name may go on with whole episodes, but not with one more row.
    same = rows.together
    resumed = np.flatnonzero((rows.flagged & same)[:-1] & ~np.isnan(rows.rewards[1:]))
    odd = (rows.flagged | ~same)[resumed + 1] | ~same[resumed - 1]
    resumes = bool(len(odd) and odd.mean() < 0.5)
    return Habits(autoreset, usual if regular else np.inf, resumes=resumes)


def _ranks(values: Array) -> Array:
    ranked = [np.unique(c, return_inverse=True)[1] for c in values.T[:_AXES]]
    return np.column_stack([ranks / (ranks.max() + 1) - 0.5 for ranks in ranked])


def _features(states: Array, actions: Array) -> Array:
    """A constant, the ranks and their squares; and then the columns for the action."""
    kinds = np.unique(actions[:, 0])  # NaN, in a row with only a state, is never fitted
    taken = actions == kinds[1:] if actions.shape[1] == 1 and len(kinds) <= 16 else _ranks(actions)
    return np.column_stack([np.ones(len(states)), states, states**2, taken])


def _misses(features: Array, targets: Array, fitted: Array | slice = slice(None)) -> Array:
    """Squared residuals. The floor keeps an axis that is known exactly from deciding anything."""
    x, y = features[fitted], targets[fitted]
    return np.square(targets - features @ np.linalg.lstsq(x.T @ x, x.T @ y)[0]) + 1e-5


def _autoreset(rows: Rows, following: Array, before: Array, decoder: Decoder) -> str | bool:
    """A vector environment's reset shows as a jump: in the step that ends, or in a false one."""
    if (stated := decoder.settings.autoreset) is not None or not (flagged := rows.flagged).any():
        return stated or False
    known = ~(np.isnan(rows.rewards) | np.isnan(following[:, 0]))
    after = np.flatnonzero((before >= 0) & (flagged & known).take(before) & known)[:_ROWS]
    idle = (rows.rewards == 0) & ~flagged
    unpaid = len(after) > 1 and idle[after].mean() > 0.9
    cut = before[after][~rows.terminated[before[after]]] if len(rows.next_states) else after[:0]
    if not unpaid and len(cut) < 8:
        return False
    known[after] = False
    usual = np.flatnonzero(known & ~flagged)[:_ROWS]
    if len(usual) < 2:
        return False
    at = np.concatenate([usual, after, before[after], cut])
    here, there = np.split(_ranks(np.vstack([rows.states[at], following[at]])), 2)
    misses = _misses(_features(here, rows.actions[at]), there, slice(len(usual)))
    jumps = (misses / misses[: len(usual)].mean(axis=0)).max(axis=1)
    groups = np.split(
        jumps / jumps[: len(usual)].mean(), np.cumsum([len(usual), *[len(after)] * 2])
    )
    first, last, limited = (np.median(group) if len(group) else 0 for group in groups[1:])
    if len(cut) >= 8 and limited > 4 * max(first, 1):
        return "same_step"
    unusual = idle[usual].mean() ** len(after) < 1e-3
    if not unpaid or last > 4 * first or not (unusual or (first > 2 and len(after) >= 8)):
        return False
    if first > 4 * max(last, 0.5) or (unusual and len(rows.next_states)):
        return "next_step"
    raise decoder.fault(
        rows.places[after[0]],
        "the row after each ending pays nothing, like the false step that a vector environment "
        "logs as it resets. Pass autoreset='next_step' if it is one, or else autoreset=False.",
    )


def _others(rows: Rows, decoder: Decoder) -> dict[str, Array]:
    """The unused columns at these rows, as codes. Those that cannot be coded are left out."""
    used, first = decoder.layout._replace(time=()).names, decoder.parts[0]
    names, found = [name for name in dict.fromkeys(first.names) if name not in used], {}
    places, back = np.unique(rows.places, return_inverse=True)
    for group in [names] if names and isinstance(first, File) else [[name] for name in names]:
        with suppress(LogError, pa.ArrowException, KeyError, ValueError):
            table = pa.concat_tables(_at(places, group, decoder), promote_options="permissive")
            for name in group:
                with suppress(pa.ArrowException):
                    column = cells.simple(table[name].combine_chunks())
                    found[name] = column.dictionary_encode("encode").indices.to_numpy()[back]
    return found


def _at(places: Array, names: list[str], decoder: Decoder) -> Iterator[pa.Table]:
    for index in np.unique(places // PART):
        part, left = decoder.parts[index], places[places // PART == index] % PART
        columns = [*names, *decoder.layouts[index].reward]  # which shows how many rows there are
        for batch in (batch for span in part.spans for batch in part.batches(span, columns)):
            yield pa.table(batch.select(names).take(left[left < len(batch)]))
            if not len(left := left[left >= len(batch)] - len(batch)):
                break


def _check_episodes(rows: Rows, steps: Array, decoder: Decoder) -> None:
    """Refuse an unused column across whose changes the states jump."""
    if len(steps) < 20 or not (others := _others(rows, decoder)):
        return
    features = _features(states := _ranks(rows.states), rows.actions)
    for name, codes in others.items():
        across, count = steps[codes[steps] != codes[steps + 1]], int(codes.max()) + 1
        in_runs = np.count_nonzero(np.diff(codes)) < count <= rows.n / 2
        in_turn = 1 < count <= rows.n / 8 and np.mean(codes[count:] == codes[:-count]) > 0.9
        if not len(across) or not (in_runs or (in_turn and 2 * len(across) > len(steps))):
            continue
        ranked = np.argsort(codes, kind="stable")
        within = (np.diff(codes[ranked]) == 0) & np.isin(ranked[:-1], steps)
        usual = _misses(features[ranked[:-1][within]], states[ranked[1:][within]]).mean(axis=0)
        misses = _misses(features[steps], states[steps + 1])[np.isin(steps, across)]
        ratio = np.minimum(misses / usual, 25).mean(axis=0).max()
        if ratio > 3 and len(across) * (ratio - 1 - np.log(ratio)) > 30:  # a likelihood ratio test
            what = "file" if name == "file" else f"column {name!r}"
            raise decoder.fault(
                rows.places[across[0] + 1],
                f"the states jump wherever the {what} changes, as it does here. If it tells "
                f"episodes or machines apart, pass episode={name!r}. If not, pass episode=False.",
            )


def _disorder(rows: Rows, head: Rows, going: Array, decoder: Decoder) -> str | None:
    """What rows without a clock look like, if it is not steps in order."""
    layout, steps = decoder.layout, np.flatnonzero(going)
    roles = layout._replace(episode=(), time=()).names
    if split := [column for column in roles if column in decoder.parts[0].constants]:
        return f"partitioned by {split[0]!r}"
    changes = np.count_nonzero(np.diff(taken := rows.actions[~np.isnan(rows.rewards), 0]))
    if rows.n >= _FEWEST and 0 < changes < 32 and changes < len(np.unique(taken)):
        return "partitioned by action"
    # A state that really lasts two steps would sometimes last three, or meet another action.
    _, which, counts = np.unique(keys(head.states), return_inverse=True, return_counts=True)
    still = steps[which[steps] == which[steps + 1]]
    twice = still[(repeats := counts[which[still]]) == 2]
    if len(twice) >= 8 and order.copies(head)[twice].all() and not (repeats == 3).any():
        return "there twice"
    falls = np.diff(order.episode_numbers(lasts := head.at(order.last_rows(head))))
    if (falls < 0).sum() >= 8 and (falls <= 0).all() and not lasts.ended.any():
        return "newest first: the episodes count down"
    if len(inner := steps[going[steps + 1]]) < _FEWEST // 2:
        return None
    features = _features(states := _ranks(head.states), head.actions)

    def effect(here: Array, there: Array) -> float:
        """How much of the other row's state the action explains, beyond chance."""
        both = features[here], features[here, : 1 + 2 * states.shape[1]]
        with_it, without = (_misses(x, states[there]).mean(axis=0) for x in both)
        return float(np.log(without / with_it).max()) - 2 * features.shape[1] / len(here)

    forwards, backwards = effect(inner, inner + 1), effect(inner + 1, inner)
    if backwards > 2 * max(forwards, 0) + 0.1:
        return "newest first: each action explains the state above it, and not the one below"
    misses = _lagged(head, going)
    lead = misses[:, :4].mean(axis=1) - misses[:, 0]
    leads = lead.mean(axis=0) > 3 * lead.std(axis=0) / np.sqrt(len(lead))
    drifts = misses[:, 0].mean(axis=0) < 0.6 * misses[:, -1].mean(axis=0)
    if len(steps) < _FEWEST or forwards > max(backwards, 0) + 0.05 or leads.any() or drifts.any():
        return None
    return "shuffled: each says no more about the next than about later ones"


def _lagged(rows: Rows, going: Array) -> Array:
    """(n, lags, d): the misses in predicting the states 1, 2, … rows later in the same episode."""
    steps, stops = np.flatnonzero(going), np.flatnonzero(~going)
    left = stops[np.searchsorted(stops, steps)] - steps
    lags = int(np.clip(np.median(left), min(2, left.max()), 32))
    at, states = steps[left >= lags][:2048], _ranks(rows.states)
    later = states[at[:, None] + np.arange(1, lags + 1)].reshape(len(at), -1)
    return _misses(_features(states[at], rows.actions[at]), later).reshape(len(at), lags, -1)


def _interleaved(rows: Rows, going: Array) -> str | None:
    """Some later row is predicted far better than the next one, and on no axis worse."""
    if going.sum() < _FEWEST:
        return None
    gains = (misses := _lagged(rows, going).mean(axis=0))[0] / misses
    return "several runs, interleaved" if gains[gains.min(axis=1) > 0.9].max() > 2 else None
