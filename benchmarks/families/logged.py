"""Logs drawn from an instance, as (states, actions, next states, rewards, terminated)."""

import numpy as np

from families.scoring import starts

_EPISODE = 100


def uniform(problem, n, rng):
    """Independent rows, uniform over the states and the actions."""
    states, actions = problem.domain.states.sample(n, rng), problem.domain.actions.sample(n, rng)
    states = np.rint(states) if hasattr(problem, "chances") else states
    return states, actions, *problem.step(states, actions, rng)


def near_greedy(yardstick, epsilon):
    """The reference, but for a share of random actions."""

    def policy(states, rng):
        actions, strays = yardstick.problem.reference(states), rng.random(len(states)) < epsilon
        actions[strays] = yardstick.random_actions(states, rng)[strays]
        return actions

    return policy


def episodes(problem, policy, n, rng):
    """Episodes of the policy from the starts, one after another, each cut off after 100 steps."""
    steps, numbers, first = [], [], 0
    while sum(map(len, numbers)) < n:
        states, alive, first = starts(problem, 50, rng), first + np.arange(50), first + 50
        for _ in range(_EPISODE):
            actions = policy(states, rng)
            following, rewards, ended = problem.step(states, actions, rng)
            steps.append((states, actions, following, rewards, ended))
            numbers.append(alive)
            if not len(alive := alive[~ended]):
                break
            states = following[~ended]
    order = np.argsort(np.concatenate(numbers), kind="stable")[:n]
    return tuple(np.concatenate(column)[order] for column in zip(*steps, strict=True))
