"""The endogenous grid, enumeration for retirement, and Newton's method for Rust's model."""

import numpy as np
from scipy.special import logsumexp, softmax


def endogenous_grid(problem):
    """Carroll's (2006) method. It returns consumption as a function of states."""
    saved, incomes = np.linspace(0, 1, 400) ** 3 * problem.most, np.array([problem.benefit, 1])
    chances = np.array([[1 - problem.hiring, problem.hiring], [problem.firing, 1 - problem.firing]])
    cash = problem.interest * saved + incomes[:, None]
    knots = spent = np.tile([0, 2 * problem.most], (2, 1))

    def consumption(k, at):
        return np.minimum(at, np.interp(at, knots[k], spent[k]))

    for _ in range(int(8 / (1 - problem.gamma))):
        later = np.array([consumption(k, cash[k]) for k in (0, 1)]) ** -problem.aversion
        spent = (problem.gamma * problem.interest * chances @ later) ** (-1 / problem.aversion)
        knots = saved + spent
    return lambda states: np.where(states[:, 1], *(consumption(k, states[:, 0]) for k in (1, 0)))


def retirement_value(problem, wealth):
    """A worker's first value, by trying each date of retirement.

    Given the date, consumption falls by γ a period until the borrowing limit that binds first.
    """
    weights, values = problem.gamma ** np.arange(problem.periods), []
    for years in range(problem.periods):
        incomes, cash = problem.wage * (np.arange(problem.periods) < years), wealth
        values.append(-problem.disutility * weights[:years].sum())
        for t, weight in enumerate(weights):
            means = cash + np.cumsum([0, *incomes[t:-1]])
            spent = np.min(means / np.cumsum(weights[: len(means)]))
            values[-1] += weight * np.log(spent)
            cash += incomes[t] - spent
    return max(values)


def replacement_chances(problem):
    """For each mileage, by soft policy iteration."""
    miles, keep = np.arange(problem.bins), np.zeros((problem.bins, problem.bins))
    for driven, chance in enumerate(np.divide(problem.chances, sum(problem.chances))):
        np.add.at(keep, (miles, np.minimum(miles + driven, miles[-1])), chance)
    moves = problem.gamma * np.stack([keep, np.tile(keep[0], (problem.bins, 1))])
    rewards, value = np.stack([-problem.upkeep * miles, 0 * miles - problem.price]), 0.0 * miles
    for _ in range(20):
        q = rewards + moves @ value
        policy = softmax(q, axis=0)
        slope = np.eye(problem.bins) - np.einsum("as,ast->st", policy, moves)
        value += np.linalg.solve(slope, logsumexp(q, axis=0) - value)
    return policy[1]
