"""The benchmarks' references, against answers that are known by other means."""

import numpy as np
import pytest
from families import FAMILIES
from families.lattice import OnLattice
from families.scoring import mean_return, starts

import distampi as da
from toys import Hills


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_gives_one_sound_problem(family):
    first, again, other = (FAMILIES[family](seed) for seed in (0, 0, 3))
    da.check(first)

    def numbers(problem):
        rng = np.random.default_rng(0)
        states = starts(problem, 400, rng)
        return np.column_stack(problem.step(states, problem.domain.actions.sample(400, rng), rng))

    assert np.array_equal(numbers(first), numbers(again))
    assert not np.array_equal(numbers(first), numbers(other))


def test_the_lattice_agrees_with_value_iteration_on_states_that_lead_to_each_other():
    class Tabulated(OnLattice, Hills):
        shape, noise = (51,), 0

        def move(self, states, actions, shocks):
            return Hills.step(self, states, actions, np.random.default_rng(0))

    problem = Tabulated(0.95, cliff=0.97)
    np.testing.assert_allclose(problem.table[:45], Hills(0.95, 0.97).tabular()[1], rtol=1e-4)


def test_a_scored_return_is_the_references_own_value():
    problem = FAMILIES["lost-sales"](0)
    earned = mean_return(problem, lambda states, _: problem.reference(states))
    assert earned == pytest.approx(problem.table[0].max(), rel=0.01)
