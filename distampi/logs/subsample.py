"""A smaller log from a larger one, or from transitions that are already checked."""

import numpy as np

from distampi.core.batch import Batch
from distampi.core.spaces import Domain
from distampi.data.source import generator
from distampi.logs.log import read_transitions
from distampi.logs.transitions import Transitions


def some_rows(log: Transitions, n: int, seed: int) -> Batch:
    """Up to n rows, drawn without replacement and in random order."""
    rng, ends = generator(seed, "subsample"), np.cumsum([0, *log.shard_sizes])
    chosen = np.sort(rng.choice(log.n, min(n, log.n), replace=False))
    shares = enumerate(np.split(chosen, np.searchsorted(chosen, ends[1:-1])))
    rows = Batch.joined(log.read(k).at(own - ends[k]) for k, own in shares if len(own))
    return rows.at(rng.permutation(rows.n))


def as_log(rows: Batch, domain: Domain) -> Transitions:
    """Independent single steps."""
    columns = {"reward": rows.rewards, "terminated": rows.discounts == 0}
    named = {"state": rows.states, "action": rows.actions, "next_state": rows.next_states}
    for stem, array in named.items():
        numbered = (
            {f"{stem}_{k}": column for k, column in enumerate(array.T)} if array.ndim > 1 else {}
        )
        columns |= numbered or {stem: array}
    return read_transitions(columns, domain=domain)
