"""A policy's return J from an instance's starts, and its loss (J* − J) / (J* − J of random)."""

import math
from functools import cached_property

import numpy as np

import distampi as da

#: An episode is cut off where the rest has this weight, or after so many steps.
_LEFT, _LONGEST = 0.01, 1200
_EPISODES, _STEPS = 500, 500_000


def starts(problem, n, rng):
    return getattr(problem, "initial_states", problem.domain.states.sample)(n, rng)


def mean_return(problem, policy):
    """Every policy meets the same starts and shocks, and the rewards have no noise of their own.

    The mean reward of an episode's last third stands in for what is cut off.
    """
    gamma, rng, own = problem.domain.gamma, np.random.default_rng(1), np.random.default_rng(2)
    steps = min(math.ceil(math.log(_LEFT) / math.log(gamma)), _LONGEST)
    count = max(_STEPS // steps, _EPISODES)
    states, alive, weights, paid = starts(problem, count, rng), np.arange(count), np.ones(count), []
    for _ in range(steps):
        actions = policy(states, own)
        if hasattr(problem, "move"):
            states, rewards, ended = problem.move(states, actions, problem.draw(count, rng)[alive])
        else:
            states, rewards, ended = problem.step(states, actions, rng)
        paid.append((weights @ rewards, weights.sum()))
        weights = weights * (1.0 - ended)
        states, alive, weights = (column[weights > 0] for column in (states, alive, weights))
        if not len(alive):
            break
    (earned, present), late = np.transpose(paid), slice(-steps // 3, None)
    survival = (weights.sum() / present[late][0]) ** (1 / len(present[late]))
    rest = weights.sum() * earned[late].sum() / present[late].sum() / (1 - gamma * survival)
    return (earned @ gamma ** np.arange(len(paid)) + gamma ** len(paid) * rest) / count


class Yardstick:
    def __init__(self, problem):
        self.problem, self.game = problem, isinstance(problem.domain.actions, da.Joint)

    def random_actions(self, states, rng):
        if hasattr(self.problem, "random_actions"):
            return self.problem.random_actions(states, rng)
        return self.problem.domain.actions.sample(len(states), rng)

    @cached_property
    def ends(self):
        """The returns of the reference and of random actions."""
        problem = self.problem
        if self.game:
            best = problem.equilibrium()
            return problem.secured(best), problem.secured(0 * best + 0.5)
        best = mean_return(problem, lambda states, _: problem.reference(states))
        return best, mean_return(problem, self.random_actions)

    @property
    def scale(self):
        return self.ends[0] - self.ends[1]

    def loss(self, earned):
        return (self.ends[0] - earned) / self.scale

    def earned(self, solution):
        if self.game:
            return self.problem.secured(solution.probabilities(self.problem.nodes)[0][:, 0])
        return mean_return(self.problem, lambda states, _: solution.act(states))

    def claimed(self, solution):
        problem, rng = self.problem, np.random.default_rng(1)
        return solution.value(problem.nodes if self.game else starts(problem, 4000, rng)).mean()
