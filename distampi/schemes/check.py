"""The run's own check: what a policy earns from the starts, beside what its Q claims there."""

import math
from dataclasses import dataclass

import numpy as np

from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Policies, act, values, with_targets
from distampi.core.batch import Batch
from distampi.core.spaces import Array
from distampi.data import episodes
from distampi.data.source import generator
from distampi.data.stitching import Stitcher
from distampi.rkhs.actions import class_count, classes
from distampi.schemes.base import Run

#: An episode is cut off where the rest has this weight.
_LEFT = 0.05
_FEWEST_EPISODES, _NOTES, _KEPT = 128, 16384, 1024
#: The held-out rows that may follow one another.
_BRANCHES = 4


@dataclass
class Check:
    """The means are over the starts."""

    claimed: float
    #: What the policy earns beyond the claim, and the standard error of that.
    gap: float
    error: float
    #: The discounted sum of the rewards' sizes.
    stakes: float
    #: The part of the gap that arises outside the box.
    outside: float = 0.0
    #: Each episode's return, to compare policies by. A log has none.
    returns: Array | None = None
    #: The variance of one episode's gap.
    variance: float = 0.0
    #: The mean weight of what was cut off.
    left: float = 0.0
    #: A few of the states that the episodes visited.
    visited: Array | None = None

    @property
    def earned(self) -> float:
        return self.claimed + self.gap

    def needs(self, error: float, least: int, most: int) -> int:
        """The episodes for this standard error.

        They go in coarse steps, so that rounding on another cluster draws the same ones.
        """
        wanted = self.variance / error**2 if error**2 else 0.0
        return int(
            np.clip(2 ** (math.ceil(2 * math.log2(max(wanted, 1))) / 2), least, max(least, most))
        )


def standard_error(sample: Array) -> float:
    return float(sample.std()) / math.sqrt(len(sample))


def _length(run: Run) -> int:
    return run.source.domain.criterion.steps(_LEFT, run.longest)


def episodes_for(run: Run, steps: float) -> int:
    """The episodes that take up to so many steps."""
    return max(_FEWEST_EPISODES, int(steps / _length(run)))


def by_episodes(
    run: Run, policy: Policies | None, count: int, *, noisy: bool, round: int = 0
) -> tuple[Check, Array]:
    """Also some of the states that they visited. Within a round, policies meet the same luck."""
    draw = episodes.Episodes(
        run.seed, count, policy, _length(run), _NOTES, round, noisy, small=run.small(count)
    )
    played = episodes.gather(run.samples(draw))
    left, gain, gaps = float(played.left.mean()), played.gain, played.gaps
    claimed, gap = float(played.claimed.mean()), float(gaps.mean())
    stakes, outside = (gain * float(each.mean()) for each in (played.stakes, played.outside))
    error, returns = standard_error(gaps), played.claimed + gaps
    few = played.visited[:: len(played.visited) // _KEPT + 1].copy()
    found = Check(claimed, gap, error, stakes, outside, returns, float(gaps.var()), left, few)
    return found, played.visited


def by_residuals(run: Run, policy: Policy, visited: Array, count: int, round: int) -> Check:
    """The gap of endless episodes, which is the mean Bellman residual where they go, over 1 − γ.

    Single steps can be quasi-random, so this is far more precise than the episodes' own gap. Only
    the blocks are independent, so those give the error.
    """
    draw = episodes.Episodes(
        run.seed,
        count,
        policy,
        1,
        0,
        round,
        True,
        visited,
        run.quasi_random,
        small=run.small(count),
    )
    played = episodes.gather(run.samples(draw))
    gaps = (played.returns - played.claimed) / (1 - run.source.domain.gamma)
    sums = np.add.reduceat(gaps - gaps.mean(), np.arange(0, count, draw.block_size))
    error = math.sqrt(draw.blocks * sums.var(ddof=1)) / count
    return Check(math.nan, float(gaps.mean()), error, math.nan, variance=count * error**2)


def by_held_out(run: Run, policy: Policy, rows: Batch, starts: Array) -> Check:
    """The gap is the Bellman residual of rows that Q was not fitted to, summed along the paths."""
    rng, feasible = generator(run.seed, "held-out paths"), run.source.feasible
    gaps = with_targets(rows, policy, feasible).targets - policy.q(rows.states, rows.actions)
    weights = visits(run, policy, rows, starts, rng)
    claimed, error = values(policy, starts, None).mean(), np.linalg.norm(weights * gaps)
    gap, stakes = (float(weights @ each) for each in (gaps, np.abs(rows.rewards)))
    return Check(float(claimed), gap, float(error), stakes)


def visits(
    run: Run, policy: Policy | None, rows: Batch, starts: Array, rng: np.random.Generator
) -> Array:
    """How often the policy's stitched paths take each row. No policy means random actions."""
    space, stitcher = run.source.domain.actions, Stitcher(run.source.domain, rows, _BRANCHES)

    def chances(states: Array) -> Array:
        if policy:
            wanted = classes(space, act(policy, states, None, rng)[0])
        else:
            wanted = rng.choice(stitcher.taken, len(states))
        return wanted[:, None] == np.arange(class_count(space))

    later = chances(rows.next_states)
    return stitcher.visits(starts, chances(starts), later, _length(run))
