"""What a policy loses: the gains of better actions, summed over the states that it visits.

This is the performance difference lemma (Kakade and Langford 2002). A state's actions meet common
random numbers. One set of single steps chooses the better action, and other samples judge it, so
that luck is not taken for a gain.

The choice rests on V, which has errors too. Say that the policy loses a, and the choice b. Where
their errors are independent, V finds the gain a + b, and long rollouts a − b. So a is their mean.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distampi.bellman.backups import Greedy
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Policies, consult, in_period
from distampi.core.batch import Batch, Decision
from distampi.core.spaces import Array, Box, Hybrid, Joint
from distampi.data.episodes import Played
from distampi.diagnostics.diagnosis import Mistake
from distampi.diagnostics.draws import Sampler
from distampi.rkhs.actions import OneHot
from distampi.rkhs.function import GivenQ

#: The most finite actions that are tried in a state, for a greedy policy.
_MOST, _MOST_REPEATS = 16, 1024
#: Continuous actions are moved both ways by these shares of their range.
_MOVES = (0.01, 0.04, 0.16)
#: The most states and periods that are tried, the steps of a long rollout, and the mistakes shown.
_STATES, _PERIODS, _STEPS, _SHOWN = 2048, 16, 64, 10
#: A smaller share of the returns' size is not worth showing.
_SLIGHT = 1e-5


class Gains(NamedTuple):
    """For each state: its policy's action, a better one, and what that gains."""

    actions: Array
    better: Array
    #: By the set that chose it, by other single steps, and by longer rollouts.
    seeming: Array
    short: Array
    long: Array
    #: The variance of the last.
    variance: Array


class Loss(NamedTuple):
    total: float
    mistakes: list[Mistake]


def estimate(
    sampler: Sampler, own: Policies, plain: Policies, played: Played, budget: float
) -> Loss:
    """What the policy `own` loses in the episodes that it `played`, by the backup of `plain`."""
    criterion, visited = sampler.source.domain.criterion, played.visited
    count = int(np.clip(budget / 512, 128, _STATES))
    groups: list[tuple[int | None, Array]] = [(None, sampler.rng.choice(visited, count))]
    if criterion.periods:
        ranks = ((np.arange(_PERIODS) + sampler.rng.random()) * len(visited) / _PERIODS).astype(int)
        dates, shares = np.unique(np.sort(visited[:, -1])[ranks], return_counts=True)
        groups = [
            (int(t), sampler.rng.choice(visited[visited[:, -1] == t, :-1], k * count // _PERIODS))
            for t, k in zip(dates, shares, strict=True)
        ]
    parts, mistakes = [], list[Mistake]()
    for t, states in groups:
        goal, left = in_period(plain, t), (criterion.periods or math.inf) - (t or 0)
        goal = goal if goal.backup.improves else replace(goal, backup=Greedy())
        steps = int(min(_STEPS, max(criterion.length / 2, 2), left))
        parts.append(
            found := _gains(sampler, own, goal, states, steps, budget * len(states) / count)
        )
        mistakes += _mistakes(found, states, t, _SLIGHT * played.stakes.mean())
    short, long, variance = (
        np.concatenate([getattr(p, name) for p in parts]) for name in Gains._fields[3:]
    )
    near, far, noise = short.mean(), long.mean(), variance.mean() / len(variance)
    trust = near**2 / (near**2 + noise / 4) if noise else 1.0
    mistakes.sort(key=lambda each: -each.gain)
    return Loss(
        float(played.length(criterion) * (near + trust * (far - near) / 2)), mistakes[:_SHOWN]
    )


def _mistakes(found: Gains, states: Array, t: int | None, slight: float) -> Iterator[Mistake]:
    """The largest gains that neither luck explains, nor longer rollouts belie."""
    tried = found.seeming > 0
    luck = 2 * math.sqrt(np.sum((found.seeming - found.short)[tried] ** 2) / max(tried.sum(), 1))
    gains = np.minimum(found.short, (found.short + found.long) / 2 + np.sqrt(found.variance))
    _, distinct = np.unique(states, axis=0, return_index=True)
    for i in distinct[np.argsort(-gains[distinct])[:_SHOWN]]:
        if min(gains[i], found.seeming[i]) > luck + slight:
            actions = found.actions[i].tolist(), found.better[i].tolist()
            yield Mistake(states[i].tolist(), t, *actions, float(gains[i]))


def _candidates(sampler: Sampler, policy: Policy, states: Array, mask: Array | None) -> Array:
    """(c, n) actions. If they are not all the finite ones in order, the first is the policy's."""
    simulator, space, rng = sampler.source.simulator.at(policy.t), policy.space, sampler.rng
    own = consult(policy, states, mask, lambda choice: (choice.likeliest(),), 2)[0]
    if isinstance(space, Box):
        (low, high), box = simulator.hints.bounds(states), space.quantity
        found, amounts = [own, simulator.actions(states, rng)], slice(-box.dim, None)
        for share in _MOVES:
            way = rng.standard_normal((len(states), box.dim))
            move = share * (high - low) * way / np.linalg.norm(way, axis=1, keepdims=True)
            for sign in 1, -1:
                found.append(own.copy())
                found[-1][:, amounts] = box.moved(own[:, amounts], sign * move, rng).clip(low, high)
        if isinstance(space, Hybrid):  # the same amount, with another choice
            found.append(np.column_stack([simulator.actions(states, rng)[:, 0], own[:, 1:]]))
        return np.stack(found)
    if _all_count(policy):
        index = np.tile(np.arange(space.n), (len(states), 1))
    else:
        rows = np.where(True if mask is None else mask, policy.rows(states, mask), -np.inf)
        rows[np.arange(len(states)), own] = np.inf
        index = np.argsort(-rows, axis=1, kind="stable")[:, :_MOST]
    if mask is not None:
        index = np.where(np.take_along_axis(mask, index, axis=1), index, own[:, None])
    return np.stack([space.action(column) for column in index.T])


def _all_count(policy: Policy) -> bool:
    """Whether the policy mixes its finite actions."""
    return not isinstance(policy.space, Box) and not policy.backup.maximises


def _gains(
    sampler: Sampler, policy: Policies, goal: Policy, states: Array, steps: int, budget: float
) -> Gains:
    """In the period of `goal`, whose backup says what is best. Long rollouts have so many steps."""
    now, mask = in_period(policy, t := goal.t), sampler.source.feasible(states, goal.t)
    actions, rows = _candidates(sampler, now, states, mask), np.arange(len(states))
    repeats = min(budget / 2 / len(actions) / len(states), _MOST_REPEATS)
    targets = sampler.trials(policy, Batch(states, actions), repeats, t=t)
    own = Decision(np.eye(len(actions))[0 * rows], 0.0 * rows, 0.0 * rows)
    if _all_count(now):
        own = now.choose(states, mask).decision
    change, bonus = _change(goal, states, mask, own, targets[0])
    seeming, short = np.sum(change * targets, axis=2) + bonus
    taken, better = (actions[mix.argmax(axis=1), rows] for mix in (-change, change))
    if isinstance(space := goal.space, Joint):  # the likeliest pair, and the two best replies
        pairs, taken = change.reshape(-1, *space.shape), actions[own.probs.argmax(axis=1), rows]
        better = np.column_stack(
            [pairs.sum(axis=2).argmax(axis=1), pairs.sum(axis=1).argmin(axis=1)]
        )
    if not _all_count(now):
        actions, change = np.stack([taken, better]), np.outer(change.max(axis=1), [-1, 1])
    long = np.zeros((2, len(states)))
    if len(some := np.flatnonzero(seeming > 0)):
        repeats = min(budget / 2 / len(actions) / len(some) / steps, _MOST_REPEATS)
        tried = Batch(states[some], actions[:, some])
        targets = sampler.trials(policy, tried, repeats, steps=steps, t=t)
        long[:, some] = np.sum(change[some] * targets, axis=2) + bonus[some]
    return Gains(taken, better, seeming, short, long.mean(axis=0), long.var(axis=0))


def _change(
    goal: Policy, states: Array, mask: Array | None, own: Decision, targets: Array
) -> tuple[Array, Array]:
    """How the best policy for these targets differs in its probabilities, and in its bonus.

    In a game it is half of what both players gain by their best replies.
    """
    space, nothing = goal.space, np.zeros(len(states))
    if isinstance(space, Joint):
        pairs, payoffs = (each.reshape(-1, *space.shape) for each in (own.probs, targets))
        ours, theirs = pairs.sum(axis=2, keepdims=True), pairs.sum(axis=1, keepdims=True)
        row = np.eye(space.a)[np.sum(payoffs * theirs, axis=2).argmax(axis=1)][:, :, None]
        column = np.eye(space.b)[np.sum(payoffs * ours, axis=1).argmin(axis=1)][:, None]
        return (row * theirs - ours * column).reshape(targets.shape) / 2, nothing
    if isinstance(space, Box) or goal.backup.maximises:
        return np.eye(targets.shape[1])[targets.argmax(axis=1)] - own.probs, nothing
    table = GivenQ(lambda _: targets, OneHot(space))
    hints = None if goal.hints is None else replace(goal.hints, functions={})
    best = replace(goal, q=table, hints=hints).choose(states, mask).decision
    return best.probs - own.probs, best.bonus - own.bonus
