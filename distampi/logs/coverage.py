"""How much of what a solution relies on its log has seen (the paper's Assumption 4)."""

from typing import Any, NamedTuple

import numpy as np

from distampi.core.errors import SettingsError
from distampi.core.spaces import Array
from distampi.logs.support import weigh
from distampi.logs.transitions import Transitions
from distampi.rkhs.actions import class_count

_ROWS = 8192


class Coverage(NamedTuple):
    #: For each action, or bin of continuous ones: the share of the logged states near which the
    #: log supports it. Elsewhere a policy never chooses it.
    actions: Array
    #: The share of the next states that lie among the logged states. Q at the rest is a guess.
    next_states: float


def coverage(log: Any) -> Coverage:
    """What a log can support, judged from a random sample of its rows."""
    if not isinstance(log, Transitions):
        raise SettingsError(
            f"coverage takes what read_transitions returns; got {type(log).__name__}. For a "
            "simulator, da.diagnose reports it."
        )
    log = log.rescaled
    sample, support, box = log.sample.at(slice(2 * _ROWS)), weigh(log).support, log.domain.states
    actions = np.ones(class_count(log.domain.actions))
    if support:
        actions = support.mask(sample.states).mean(axis=0)
    following = sample.next_states[sample.discounts > 0][-_ROWS:]
    among = box.among(following, sample.states[:_ROWS])
    return Coverage(actions, float(among.mean()) if len(among) else 1.0)
