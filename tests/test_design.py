"""The default's samples: paired actions, common noise, weights, and new targets for old blocks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distampi as da
from distampi.bellman.rollouts import with_targets
from distampi.core.batch import Batch
from distampi.data.design import Design
from distampi.data.episodes import listed
from distampi.data.simulated import Simulated
from distampi.data.source import Fixed, Labelling
from distampi.rkhs.function import blend
from distampi.rkhs.regions import partition
from distampi.runtime.pool import Pooled
from distampi.runtime.starting import open_pool
from distampi.tuning import building, rules
from toys import LINE, UNIT, Bandit, Drift, literal, log_of, probes, solve


class Dice:
    """Only luck pays, and the second action often ends the episode."""

    domain = da.Domain(UNIT, da.Discrete(2), 0.5)

    def step(self, states, actions, rng):
        luck = rng.random(len(states))
        return states, luck, (actions == 1) & (states[:, 0] < 0.3)


def test_a_states_actions_meet_the_same_luck_even_after_other_rollouts_end():
    policy = solve(Bandit([1, 0])).policy
    design = Design(0, 0, 2001, 2, policy, 4, None, True, None, np.ones(1))
    first, second = (design.load(Simulated(Dice()), block)[0] for block in range(2))
    assert (design.blocks, first.n, second.n) == (2, 1001, 1000)
    assert_array_equal(first.states[:-1], second.states)
    assert ({*first.actions}, {*second.actions}) == ({0}, {1})
    design = Design(0, 0, 2000, 2, policy, 4, None, True, None, np.ones(1))
    first, second = (design.load(Simulated(Dice()), block)[0] for block in range(2))
    goes_on = second.discounts > 0
    assert 0.6 < goes_on.mean() < 0.8
    assert_array_equal(first.rewards[goes_on], second.rewards[goes_on])


@pytest.mark.parametrize("memory", [None, 1], ids=["in memory", "spilled"])
def test_kept_blocks_get_new_targets_without_a_new_simulation(memory):
    source, cluster = Simulated(Drift()), da.Local(threads=1, memory=memory and 1e-9)
    policies = [solve(Drift(), literal(iterations=k)).policy for k in (1, 2)]
    with open_pool(cluster, source) as pool:
        samples = Pooled(pool, source.draw(0, 0, 5000, policies[0], 1), keep=True)
        for policy in policies:
            rows = Batch.joined(samples.labelled(Labelling(policy, with_targets)).sum(listed))
            assert_allclose(rows.targets, with_targets(rows, policy, source.feasible).targets)
            source.simulator = type("Spent", (), {"feasible": lambda *_: None})()
    assert samples.ledger.steps == 5000


@pytest.mark.parametrize("spec", [da.Nystrom(centers=12, precision="float64"), da.Grid(cells=8)])
def test_a_weight_counts_as_that_share_of_a_row(spec):
    """Half the weight on half the rows is the other half twice, with λ rescaled."""
    source, rng = Simulated(Bandit([0, 0])), np.random.default_rng(0)
    rows = Batch(rng.random((600, 1)), np.arange(600) % 2, targets=rng.normal(size=600))
    weighted = rows._replace(weights=np.repeat([1, 0.5], 300))
    fits = []
    for batch in weighted, Batch.joined([rows, rows.at(slice(300))]):
        ridge = 1e-3 * (1 if len(batch.weights) else 4 / 3)
        method = da.AMPI(n=600, ridge=ridge, basis=spec.replace(tolerance=1e-8))
        with open_pool(da.Local(), source) as pool:
            basis = building.build(
                rules.completed(method, source.domain), source, pool, 0, "float64"
            )
            start = building.zero_q(method, source.domain)
            q = basis.regress(Pooled(pool, Fixed(batch)), start, centred=True).q
        fits.append(q.rows(LINE) + q.offset)
    assert_allclose(*fits, atol=1e-5)


def test_a_blend_of_other_centres_is_the_weighted_mean():
    first, second = (solve(Drift(), literal(centers)).policy.q for centers in (5, 9))
    pairs = probes(Drift()), np.arange(50) % 3
    assert_allclose(blend(first, second, 0.25)(*pairs), (first(*pairs) + 3 * second(*pairs)) / 4)


def test_a_partition_is_balanced_and_cuts_the_axes_that_count():
    states = np.random.default_rng(0).random((4096, 2))
    regions = partition(da.Box([0, 0], [1, 1]), states, 4, np.array([1, 1e-3]))
    assert np.ptp(np.bincount(regions(states))) < 80
    assert (np.diff(regions(states[states[:, 0].argsort()])) >= 0).all()


def test_the_literal_level_error_on_a_log_is_the_scatter_between_logs():
    problem = da.problems.Manufactured(dim=1, gamma=0.9, noise=1)
    runs = [
        solve(log_of(problem, 1000, seed=seed), literal(6, iterations=40)) for seed in range(12)
    ]
    scatter = np.std([run.value(LINE).mean() for run in runs], ddof=1)
    assert 0.6 < runs[0].history["level_error"][-1].as_py() / scatter < 2
