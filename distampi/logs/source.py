"""A log as the source of a run's samples."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from distampi.bellman.policy import Policy
from distampi.core.batch import Batch, Tally
from distampi.core.spaces import Array, Discrete
from distampi.data.source import Draw, Fixed, generator
from distampi.logs.support import weigh
from distampi.logs.transitions import Transitions
from distampi.problems.hints import Hints
from distampi.problems.protocol import tally_of

#: With few actions, a factor for each is cheap, and exact where the log is small.
_FEW_ACTIONS = 4
_CROWDED = 0.01
#: The fewest rows from which some are held out, and the most rows and shards that those take.
_FEWEST_CHECKED, MOST_HELD_OUT, _MOST_SHARDS = 400, 16384, 256
_SHARDS_READ = 32


class Logged:
    """A `Source` whose τ is the log's own rows. With a `fold` (k, K), it lacks part k of K."""

    uniform = masked = steerable = False

    def __init__(self, log: Transitions) -> None:
        self.log, self.name, self.domain = log, log.name, log.domain
        self.fingerprint, self.fold = log.fingerprint, (0, 1)
        self._sample, self._seed = log.sample, 0
        self.support, even, self.common = weigh(log)
        self.shared = even and getattr(log.domain.actions, "n", 0) > _FEW_ACTIONS

    def __getstate__(self) -> dict[str, Any]:
        """Workers have no use for the sample."""
        return vars(self) | {"_sample": None}

    def without(self, k: int, count: int, seed: int) -> Self:
        """All but one of `count` random parts, which have hardly an episode in common."""
        other = type(self).__new__(type(self))
        vars(other).update(vars(self), fold=(k, count), _seed=seed)
        return other

    def _fold(self, sizes: Any) -> tuple[Any, Any]:
        """Where the part that it lacks begins and ends, in shards of these sizes."""
        k, count = self.fold
        return sizes * k // count, sizes * (k + (count > 1)) // count

    @property
    def sizes(self) -> Array:
        start, stop = self._fold(self.log.shard_sizes)
        return self.log.shard_sizes - (stop - start)

    @property
    def rows(self) -> int:
        return int(self.sizes.sum())

    def read(self, shard: int) -> Batch:
        """Its own rows of a shard."""
        if self.fold[1] == 1:
            return self.log.read(shard)
        batch, order = self._shuffled(shard)
        return batch.at(np.delete(order, slice(*self._fold(batch.n))))

    def left_out(self, most: int) -> Batch:
        """Up to so many rows of the part that it lacks, from all over the log."""
        shards = np.flatnonzero(self.log.shard_sizes)
        shards, parts = generator(self._seed, "shards").permutation(shards)[:_SHARDS_READ], []
        for batch, order in map(self._shuffled, shards.tolist()):
            parts.append(batch.at(order[slice(*self._fold(batch.n))][: most // len(shards)]))
        return Batch.joined(parts)

    def _shuffled(self, shard: int) -> tuple[Batch, Array]:
        """A shard, and an order in which rows that lead to each other stay together."""
        batch, rng = self.log.read(shard), generator(self._seed, "folds", block=shard)
        breaks = np.append(False, (batch.states[1:] != batch.next_states[:-1]).any(axis=1))
        return batch, np.argsort(rng.permutation(breaks.sum() + 1)[breaks.cumsum()], kind="stable")

    def check(self) -> None:
        """Reading checked the rows. What is left is to say what they cannot support."""
        if self.fold[1] > 1:
            return
        low, high = np.quantile(self.domain.states.to_unit(self._sample.states), [0.1, 0.9], axis=0)
        if len(crowded := np.flatnonzero((high > low) & (high - low < _CROWDED))):
            warnings.warn(
                f"On the axes {crowded.tolist()}, most states of {self.name} lie within 1% of the "
                "box, where the kernel cannot tell them apart. Take logarithms of heavy-tailed "
                "columns, or give a `domain` with a narrower box.",
                stacklevel=4,
            )
        if self.support is None or not isinstance(self.domain.actions, Discrete):
            return
        if len(missing := np.flatnonzero(~self.support.allowed.any(axis=0))):
            names = [self.log.labels[a] for a in missing] if self.log.labels else missing.tolist()
            warnings.warn(
                f"{self.name} holds too few rows, or none, with the actions {names}. Their Q "
                "means nothing, and no policy that is learnt from it chooses them.",
                stacklevel=4,
            )

    @property
    def hints(self) -> Hints:
        return Hints.of(None, self.name, self.domain)

    @property
    def fitted(self) -> Self:
        return self

    def feasible(self, states: Array, t: int | None = None) -> None:
        return None

    def pilot(self, n: int, rng: np.random.Generator) -> Batch:
        """Up to n rows of the log's sample."""
        rows = rng.choice(self._sample.n, min(n, self._sample.n), replace=False)
        return self._sample.at(rows)

    def population(self, n: int) -> float:
        """A few rows come from the sample, which is far less to read."""
        return self._sample.n if 2 * n <= self._sample.n and self.fold[1] == 1 else self.rows

    def recurring(self, most: int) -> Batch | None:
        if self._sample.n < self.log.n or self.rows > most:
            return None
        if self.fold[1] == 1:
            return Batch(*self._sample[:2])
        return Batch.joined(Batch(*self.read(shard)[:2]) for shard in range(len(self.sizes)))

    def draw(self, seed: int, iteration: int, n: int, policy: Policy, steps: int) -> Draw:
        """All rows if n allows, and otherwise another random n of them each time."""
        if self.population(n) < self.rows:
            rows = self.pilot(
                n + min(self.spare_rows, MOST_HELD_OUT), generator(seed, "rows", iteration)
            )
            return _Sampled(rows.at(slice(n)), rows.at(slice(n, None)))
        ends = np.concatenate([[0], self.sizes.cumsum()])
        counts = np.diff([int(end) * min(n, self.rows) // self.rows for end in ends])
        # In a random order, so that the first blocks do not all come from one end of the log.
        shards = generator(seed, "shards").permutation(np.flatnonzero(counts))
        return _Shards(seed, iteration, shards, counts[shards])

    @property
    def spare_rows(self) -> int:
        """How many rows to hold out of a fit that is to be checked. A tiny log has none."""
        return min(self.rows // 8, max(MOST_HELD_OUT, self.rows // 256)) * (
            self.rows >= _FEWEST_CHECKED
        )

    def held_out(self, draw: Draw) -> Batch:
        """Some of the rows that this draw left out."""
        if isinstance(draw, _Sampled):
            return draw.others
        assert isinstance(draw, _Shards)
        parts, count = [], 0
        for block, shard in enumerate(draw.shards):
            batch = self.read(shard)
            parts.append(batch.at(draw.order(batch, block)[draw.counts[block] :]))
            if (count := count + parts[-1].n) >= MOST_HELD_OUT or block == _MOST_SHARDS:
                break
        return Batch.joined(parts).at(slice(min(self.spare_rows, MOST_HELD_OUT)))

    @property
    def starts(self) -> Array:
        """First states of episodes or, if the rows are independent, their states."""
        return (self._sample.states if self.log.starts is None else self.log.starts)[:4096]

    def fork(self) -> Self:
        return self


def _tally(source: Logged, batch: Batch) -> Tally:
    tally = tally_of(source.domain.states, batch.next_states, batch.rewards, batch.discounts == 0)
    return replace(tally, steps=0)


@dataclass(frozen=True)
class _Shards:
    """Block i is `counts[i]` rows of the shard `shards[i]`, which the worker reads itself."""

    seed: int
    iteration: int
    shards: Array
    counts: Array
    simulates, paired = False, 1

    @property
    def n(self) -> int:
        return self.rows(self.blocks)

    @property
    def blocks(self) -> int:
        return len(self.shards)

    def rows(self, blocks: int) -> int:
        return int(self.counts[:blocks].sum())

    def order(self, batch: Batch, block: int) -> Array:
        """A shard's rows in random order. The block has the first of them."""
        return generator(self.seed, "rows", self.iteration, block).permutation(batch.n)

    def load(self, source: Logged, block: int) -> tuple[Batch, Tally]:
        shard = int(self.shards[block])
        batch = source.read(shard)
        if self.counts[block] < batch.n:
            batch = batch.at(self.order(batch, block)[: self.counts[block]])
        return batch, _tally(source, batch)

    def describe(self, block: int) -> str:
        return f"shard {self.shards[block]} of the log, in iteration {self.iteration + 1}"


class _Sampled(Fixed):
    """A few rows that the head drew from its sample, and `others` that are not among them."""

    def __init__(self, rows: Batch, others: Batch) -> None:
        super().__init__(rows)
        self.others = others

    def load(self, source: Logged, block: int) -> tuple[Batch, Tally]:
        batch = super().load(source, block)[0]
        return batch, _tally(source, batch)

    def describe(self, block: int) -> str:
        return f"block {block} of the log's sample"
