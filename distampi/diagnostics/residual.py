"""The search for the largest Bellman residual, in the face of Monte Carlo noise."""

import numpy as np

from distampi.batch import Batch
from distampi.bellman.policy import Policy
from distampi.data.simulated import Simulated
from distampi.diagnostics.draws import Gaps, Sampler
from distampi.spaces import Array, Box

_ROUNDS, FINALISTS = 4, 12


def _towards_edges(box: Box, points: Array, rng: np.random.Generator) -> Array:
    """Move a quarter of the points to corners, and a quarter to faces: fits are worst there."""
    quarter = len(points) // 4
    unit = np.vstack(
        [rng.integers(2, size=(quarter, box.dim)), rng.uniform(-0.5, 1.5, (quarter, box.dim))]
    )
    corners = min(quarter, 8 * 2**box.dim)  # enough to meet each of them with several actions
    points[: corners + quarter] = box.from_unit(np.clip(unit[quarter - corners :], 0, 1))
    return points


def _limited(source: Simulated) -> bool:
    return source.masked or source.hints.has("action_bounds")


def _candidates(source: Simulated, count: int, rng: np.random.Generator) -> Batch:
    states, space = source.simulator.states(count, rng), source.domain.actions
    if source.uniform:
        states = _towards_edges(source.domain.states, states, rng)
    actions = source.simulator.actions(states, rng)
    if isinstance(space, Box) and not _limited(source):
        actions = rng.permutation(_towards_edges(space, actions, rng))
    return Batch(states, actions)


def _nudged(box: Box, points: Array, reach: float, rng: np.random.Generator) -> Array:
    steps = reach * box.width * rng.standard_normal(points.shape) * rng.random((len(points), 1))
    return box.moved(points, steps, rng)


def _neighbours(source: Simulated, pairs: Batch, reach: float, rng: np.random.Generator) -> Batch:
    """Pairs near these. The support of a custom τ is unknown, so its states stay where they are."""
    states, actions = pairs[:2]
    if source.uniform:
        states = _nudged(source.domain.states, states, reach, rng)
    if isinstance(space := source.domain.actions, Box):
        if _limited(source):
            return Batch(states, source.simulator.actions(states, rng))
        return Batch(states, _nudged(space, actions, reach, rng))
    mask = source.feasible(states)
    moved = Batch(states, actions)
    return moved if mask is None else moved.at(mask[np.arange(len(states)), actions])


def search(
    source: Simulated, sampler: Sampler, policy: Policy, budget: float, repeats: float, seed: int
) -> tuple[Batch, Gaps]:
    """The pairs of the largest residuals, each measured afresh so that no luck is left in it.

    Each round spends as much as the last on fewer pairs: the best so far, and their neighbours.
    `repeats` is how many transitions a pair needs before its residual shows through the noise.
    """
    rng, each = np.random.default_rng(seed), budget / (_ROUNDS + 2)
    count = int(np.clip(each / max(repeats, 2), 256, 16384))
    pairs = _candidates(source, count, rng)
    for turn in range(1, _ROUNDS + 1):
        sizes = np.abs(sampler.gaps(policy, pairs, min(each / pairs.n, 4**turn * repeats)).mean)
        kept = round(count * (FINALISTS / count) ** (turn / _ROUNDS))
        pairs = pairs.at(np.argsort(-sizes, kind="stable")[:kept])
        if turn < _ROUNDS:
            best = pairs.at(np.arange(kept) % (kept // 2))
            pairs = Batch.joined([pairs, _neighbours(source, best, 0.3 / 2.5**turn, rng)])
    return pairs, sampler.gaps(policy, pairs, min(2 * each / pairs.n, 400 * repeats))
