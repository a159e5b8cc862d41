"""Algorithm 1's inner loop: follow the policy for m steps, and form the target of equation 7."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from distampi.bellman.policy import Choice, Policy, draw
from distampi.core.batch import Batch, Tally
from distampi.core.spaces import Array
from distampi.problems.protocol import Simulator
from distampi.sampling.noise import Noise

#: From states, and perhaps a period, to the mask of the allowed actions.
Feasible = Callable[..., Array | None]
#: A finite horizon has one for each period.
Policies = Policy | tuple[Policy, ...]


def in_period(policy: Policies, t: int | None) -> Policy:
    """After the last period, its values are the final ones."""
    if not isinstance(policy, tuple):
        return policy
    assert policy[-1].hints is not None
    over = t == len(policy)
    return replace(policy[-1], hints=policy[-1].hints.at(t)) if over else policy[t or 0]


def unmasked(states: Array, t: int | None = None) -> None:
    """The `Feasible` that allows every action."""


def consult(
    policy: Policy,
    states: Array,
    mask: Array | None,
    read: Callable[[Choice], tuple[Array, ...]],
    detail: int = 1,
) -> tuple[Array, ...]:
    """Apply the policy a chunk of states at a time, and join what `read` takes from each choice."""
    size = max(1, policy.chunk // detail**2)
    chunks = [slice(start, start + size) for start in range(0, len(states) or 1, size)]
    parts = [
        read(policy.choose(states[chunk], mask if mask is None else mask[chunk], detail))
        for chunk in chunks
    ]
    return parts[0] if len(parts) == 1 else tuple(map(np.concatenate, zip(*parts, strict=True)))


def act(
    policy: Policy, states: Array, mask: Array | None, rng: np.random.Generator, detail: int = 1
) -> tuple[Array, ...]:
    """An action drawn from the policy at each state, and the policy's bonus there."""

    def read(choice: Choice) -> tuple[Array, Array]:
        return choice.actions(draw(choice.decision.probs, rng)), choice.decision.bonus

    return consult(policy, states, mask, read, detail)


def values(policy: Policy, states: Array, mask: Array | None) -> Array:
    """The policy's value at each state."""
    return consult(policy, states, mask, lambda choice: (choice.decision.value,))[0]


def roll_out(
    simulator: Simulator,
    policy: Policies | None,
    states: Array,
    actions: Array,
    steps: int,
    rng: np.random.Generator,
    noise: Noise | None = None,
) -> tuple[Batch, Tally]:
    """Take `actions`, then follow the policy, for `steps` steps in all or to the episode's end.

    The simulator draws from `noise` if that is given, and otherwise from `rng` as the policy does.
    """
    places = np.arange(len(states))
    last, rewards, terminated, tally = in_place(simulator, states, actions, noise or rng, places)
    discounts = simulator.domain.gamma * ~terminated
    for _ in range(steps - 1):
        assert policy is not None
        alive = _alive(discounts)
        here = last[alive]
        if not len(here):
            break
        simulator = simulator.later()
        chosen, bonus = act(
            in_period(policy, simulator.hints.t), here, simulator.feasible(here), rng
        )
        last[alive], paid, terminated, more = in_place(
            simulator, here, chosen, noise or rng, places[alive]
        )
        # Without the bonus at the inner steps, a soft backup has the wrong fixed point.
        rewards[alive] += discounts[alive] * (paid + bonus)
        discounts[alive] *= simulator.domain.gamma * ~terminated
        tally += more
    return Batch(states, actions, rewards, discounts, last), tally


def in_place(
    simulator: Simulator,
    states: Array,
    actions: Array,
    noise: Noise | np.random.Generator,
    places: Array,
) -> tuple[Array, Array, Array, Tally]:
    """Step the rollouts that are at these `places` of the noise, so that each meets its own.

    If the simulator draws numbers that are not a row's own, one ending would shift those of all
    later rows. Copies of the first row then fill the gaps, until most places are empty.
    """
    if not isinstance(noise, Noise):
        return simulator.step(states, actions, noise)
    if not (noise.draws.others and len(states) < noise.n <= 3 * len(states)):
        return simulator.step(states, actions, noise.next(places))
    rows, rng = np.zeros(noise.n, np.int64), noise.next(np.arange(noise.n))
    rows[places] = np.arange(len(states))
    following, rewards, ended, tally = simulator.step(states[rows], actions[rows], rng)
    return following[places], rewards[places], ended[places], tally


def _alive(discounts: Array) -> Any:
    """An index of the rows that go on. A slice where possible, which copies nothing."""
    return slice(None) if discounts.all() else np.flatnonzero(discounts)


def _unknown(batch: Batch) -> Array:
    """The part of the rewards that is left to the regression."""
    return batch.rewards - batch.known if len(batch.known) else batch.rewards.copy()


def with_targets(batch: Batch, policy: Policy, feasible: Feasible) -> Batch:
    """Add y = rewards + discounts · v(next_states)."""
    alive, targets = _alive(batch.discounts), _unknown(batch)
    if len(following := batch.next_states[alive]):
        later = values(policy, following, feasible(following, policy.t))
        later *= batch.discounts[alive]
        targets[alive] += later
    return batch._replace(targets=targets)


def with_next_policy(batch: Batch, policy: Policy, feasible: Feasible) -> Batch:
    """Add what m = ∞ needs: the policy at the next states, and the targets less their Q."""
    if policy.hints:
        return _with_next_pair(batch, policy, feasible)
    alive, targets = _alive(batch.discounts), batch.rewards.copy()
    next_policy = np.zeros((batch.n, policy.q.actions.size))
    if len(following := batch.next_states[alive]):
        next_policy[alive], bonus = consult(
            policy,
            following,
            feasible(following),
            lambda choice: (choice.expected_features(policy.q.actions), choice.decision.bonus),
        )
        targets[alive] += batch.discounts[alive] * bonus
    return batch._replace(targets=targets, next_policy=next_policy)


def _next_pairs(batch: Batch, policy: Policy, feasible: Feasible) -> tuple[Batch, Array]:
    """Add the coordinates of one action drawn at each next state. Its other part comes with it."""
    assert policy.hints
    alive, points, moves = _alive(batch.discounts), batch.states.copy(), batch.actions.copy()
    known = np.zeros(batch.n)
    if len(following := batch.next_states[alive]):
        rng = np.random.default_rng(zlib.crc32(following[:64].tobytes()))
        actions, bonus = act(policy, following, feasible(following), rng)
        points[alive], moves[alive] = policy.hints.view(following, actions)
        known[alive] = bonus + policy.hints.known(following, actions)
    return batch._replace(next_points=points, next_known=known), moves


def _with_next_pair(batch: Batch, policy: Policy, feasible: Feasible) -> Batch:
    """With hints each action has coordinates of its own, so one drawn action stands for all."""
    (batch, moves), features = _next_pairs(batch, policy, feasible), policy.q.actions
    mix = features.mix(moves)
    return batch._replace(
        targets=_unknown(batch) + batch.discounts * batch.next_known,
        next_policy=np.column_stack([mix.column(j) for j in range(features.size)]),
    )


def with_held_targets(batch: Batch, policy: Policy, feasible: Feasible, *, anew: bool) -> Batch:
    """Targets by the next afterstates that the block holds. They are chosen `anew` if so asked."""
    if anew or not len(batch.next_known):
        batch = _next_pairs(batch, policy, feasible)[0]
    later = batch.next_known + policy.q(batch.next_points, batch.actions)
    later = later.clip(*policy.limits) if policy.limits else later
    return batch._replace(targets=_unknown(batch) + batch.discounts * later)
