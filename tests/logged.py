"""Small logs for the tests of reading."""

import numpy as np

from distampi.core.batch import Batch


def independent(n, seed=0):
    """Columns under their default names."""
    rng = np.random.default_rng(seed)
    columns = {
        f"{role}_{k}": rng.normal(size=n) for role in ("state", "next_state") for k in (0, 1)
    }
    return columns | {
        "action": rng.integers(3, size=n),
        "reward": rng.normal(size=n),
        "terminated": rng.random(n) < 0.2,
    }


ROWS, FEW = independent(20_000), independent(50)


def without(columns, *stems):
    return {name: values for name, values in columns.items() if not name.startswith(stems)}


def joined(log):
    """All the shards, in order."""
    shards = [log.read(shard) for shard in range(len(log.shard_sizes))]
    assert [shard.n for shard in shards] == log.shard_sizes.tolist()
    return Batch(*map(np.concatenate, zip(*shards, strict=True)))


def assert_same(ours, theirs):
    """Two logs give the solver the same numbers."""
    for name in ("domain", "n", "labels", "reward_bounds", "endings", "fingerprint"):
        assert getattr(ours, name) == getattr(theirs, name), name
    for read in (joined, lambda log: (log.sample, log.starts)):
        np.testing.assert_equal(read(ours), read(theirs))
