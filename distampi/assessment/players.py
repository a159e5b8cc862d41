"""A user's policy in a user's simulator, as the workers play it."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distampi.bellman.backups import Given
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Policies, in_period
from distampi.core.errors import ProblemError, SettingsError
from distampi.core.spaces import Array, Box, Domain
from distampi.data.episodes import Episodes, Played, gather
from distampi.data.simulated import Simulated
from distampi.method import AMPI
from distampi.runtime.clusters import Local, Ray
from distampi.runtime.pool import Pool, Pooled
from distampi.runtime.starting import open_pool
from distampi.solutions.solution import Solution
from distampi.tuning.building import zero_q

#: The weight of what is left of an episode when it is cut off.
_REST = 1e-6
#: The steps of an episode for the average reward, and the most of one that has to end.
AVERAGED, LONGEST = 4000, 100_000


def require_count(name: str, count: Any, least: int) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < least:
        raise SettingsError(f"{name} must be a whole number from {least} up; got {count!r}.")
    return int(count)


def shape_of(domain: Domain) -> tuple[Any, ...]:
    """What a policy needs of a problem to be played in it."""
    space = domain.actions
    return domain.states.dim, space.dim if isinstance(space, Box) else space.shape, domain.horizon


def as_function(policy: Any) -> Any:
    """In the form that `Given` takes."""
    if isinstance(policy, Solution):
        return _Drawn(policy) if isinstance(policy.domain.actions, Box) else policy.probabilities
    if not callable(policy):
        raise SettingsError(f"policy must be a Solution or a function of states; got {policy!r}.")
    return policy


@dataclass(frozen=True)
class _Drawn:
    """A solution's continuous actions. The states seed them, so that a run can be repeated."""

    solution: Solution

    def __call__(self, states: Array, t: int | None = None) -> Array:
        return self.solution.act(states, zlib.crc32(states.tobytes()), t=t)


def playable(policy: Any, source: Simulated) -> Policies:
    """A solution's own policy, or one that asks the user's function."""
    if isinstance(policy, Solution):
        if shape_of(policy.domain) != shape_of(source.domain):
            raise SettingsError(
                f"This solution is for {policy.domain}, but {source.name} has {source.domain}."
            )
        bounded = source.hints.has("action_bounds") and "action_bounds" not in policy.needs
        if not (bounded or (policy.domain.horizon and not policy.periods)):
            return policy.periods or policy.policy
        policy = replace(policy, feasible=source.feasible)
    kept = source.hints.functions.keys() & {"action_bounds", "final_value"}
    hints = replace(source.hints, functions={name: source.hints.functions[name] for name in kept})
    zero = zero_q(AMPI(n=2), source.domain.replace(actions=hints.space))
    first = Policy(zero, Given(reference=as_function(policy)), hints=hints)
    periods = range(source.domain.horizon or 0)
    return tuple(replace(first, hints=hints.at(t)) for t in periods) or first


@contextmanager
def playing(
    source: Simulated, policies: Sequence[Policies], cluster: Ray | Local | None
) -> Iterator[Pool]:
    """Workers that have the problem's code, and that of these policies."""
    source.check()
    references = [in_period(each, 0).reference for each in policies]
    with open_pool(cluster, source, [source.simulator.problem, *references]) as pool:
        yield pool


def play(
    pool: Pool,
    source: Simulated,
    policy: Policies,
    episodes: int,
    seed: int,
    steps: int | None = None,
    *,
    compared: bool = False,
) -> Played:
    """Episodes whose `rewards` are their whole returns, with no help from Q and no bonuses."""
    criterion = source.domain.criterion
    whole = criterion.steps(
        _REST, AVERAGED if criterion.average else LONGEST if criterion.total else 10**9
    )
    length = min(steps or whole, criterion.periods or 10**9)
    draw = Episodes(
        seed,
        episodes,
        policy,
        length,
        0,
        compared=compared,
        bonuses=False,
        small=source.blocks_for(episodes),
    )
    played = gather(Pooled(pool, draw))
    if criterion.total and not steps and played.left.any():
        raise unending(source, float(played.left.mean()))
    return played._replace(rewards=played.returns) if length == criterion.periods else played


def unending(source: Simulated, share: float) -> ProblemError:
    return ProblemError(
        f"With gamma=1, {source.name}'s episodes must end, but under this policy {share:.1%} of "
        f"them go on for {LONGEST:,} steps."
    )
