"""How far a solution is from Q*, judged with the simulator alone.

These are statistical statements, not proofs: a search can miss a narrow peak of the residual.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distampi.batch import Batch
from distampi.bellman.backups import Greedy, MirrorDescent
from distampi.bellman.policy import Policy
from distampi.data.simulated import Simulated
from distampi.data.source import generator
from distampi.diagnostics.draws import Gaps, Sampler
from distampi.diagnostics.residual import FINALISTS, search
from distampi.errors import SettingsError
from distampi.runtime.clusters import Local, Ray
from distampi.runtime.pool import open_pool
from distampi.solution import Solution
from distampi.spaces import Array, Domain

#: Standard errors that the bound adds: all the finalists are below it with probability 95%.
_SURE = 2.64
_LEAST_BUDGET = 400_000


@dataclass(frozen=True)
class Diagnosis:
    #: δ = ‖TQ − Q‖∞, its Monte Carlo standard error, and the pair at which it peaks.
    residual: float
    residual_error: float
    residual_state: list[float]
    residual_action: Any
    #: The likely size of ‖Q − Q*‖∞.
    error_estimate: float
    #: δ/(1 − γ), with δ at its upper confidence limit: a bound on ‖Q − Q*‖∞.
    error_bound: float
    #: Twice that: a bound on the value that the policy loses, from any state.
    policy_loss_bound: float
    #: The mean discounted return from `initial_states` (or τ), and its 95% confidence interval.
    #: A regularised policy's includes its bonuses, as its value does.
    policy_return: float
    return_interval: tuple[float, float]
    #: The share of the states that the policy visits where τ draws samples (Assumption 4).
    #: The bounds say nothing of the rest.
    coverage: float
    simulator_steps: int


def diagnose(
    problem: Any,
    solution: Solution,
    *,
    samples: int | None = None,
    seed: int = 0,
    cluster: Ray | Local | None = None,
) -> Diagnosis:
    """Measure a solution's Bellman residual, and what follows from it.

    `samples` is roughly the simulator steps to spend. Left out, it is a third of those that the
    solution took, and at most 3n.
    """
    source = Simulated(problem)
    source.check()
    ours, theirs = source.domain, solution.domain
    # A log's box and range of rewards are those of its rows, so they need not be the problem's.
    logged = not solution.simulator_steps
    if ours != theirs and not (logged and _alike(ours, theirs)):
        raise SettingsError(
            f"This solution is for {solution.domain}, but {source.name} has {source.domain}."
        )
    if not ours.criterion.discounted:
        raise SettingsError(
            f"A diagnosis bounds errors by the discount, and this is {ours.criterion}. "
            "da.evaluate_policy gives the policy's return."
        )
    if samples is not None and samples < 10_000:
        raise SettingsError(f"diagnose needs at least 10,000 samples; got {samples}.")
    gamma, history = source.domain.gamma, solution.history.to_pylist()
    last = max(reversed(history), key=lambda row: row["samples"])  # the last fit at full size
    budget = samples or max(_LEAST_BUDGET, min(solution.simulator_steps / 3, 3 * last["samples"]))
    # The bounds are those of the plain operator. Mirror descent aims at the greedy one's Q*.
    plain = replace(solution.policy, limits=None, support=None)
    if isinstance(plain.backup, MirrorDescent):
        plain = replace(plain, backup=Greedy(), earlier=None)
    rng = generator(seed, "diagnosis")
    code = [problem, getattr(plain.backup, "reference", None)]
    with open_pool(cluster, source, code, solution.device) as pool:
        sampler, anywhere = Sampler(pool, seed), source.pilot(1024, rng)
        first = sampler.gaps(plain, anywhere, 4)
        noise = float(first.variance.mean())
        signal = max(_beyond_noise(first, around=0.0), (2 * last["statistical_error"]) ** 2, 1e-300)
        peaks, found = search(source, sampler, plain, 0.7 * budget, noise / signal + 1, seed)
        # Along a rollout the residuals add up to Q^π − Q.
        steps = source.domain.criterion.steps(0.01, 10**9)
        repeats = 2 + noise / signal / (1 - gamma**2)
        others = int(np.clip(0.2 * budget / steps / repeats, FINALISTS, anywhere.n))
        starts = Batch.joined([peaks, anywhere.at(slice(others))])
        repeats = min(max(0.2 * budget / steps / starts.n, 4 if noise else 2), 100 * repeats)
        summed = sampler.gaps(plain, starts, repeats, steps)
        count = int(np.clip(0.1 * budget / steps, 100, 20_000))
        played = sampler.episodes(solution.policy, count, steps)
    returns, visited = played.returns, played.visited
    top = int(np.abs(found.mean).argmax())
    bound = float(np.max(np.abs(found.mean) + _SURE * found.error)) / (1 - gamma)
    mean, margin = float(returns.mean()), 1.96 * float(returns.std(ddof=1)) / math.sqrt(count)
    slack = _regret(solution, plain, source, anywhere.states) / (1 - gamma)
    return Diagnosis(
        residual=float(abs(found.mean[top])),
        residual_error=float(found.error[top]),
        residual_state=peaks.states[top].tolist(),
        residual_action=peaks.actions[top].tolist(),
        error_estimate=min(_error(found, summed, history[-1]["level_error"]), bound),
        error_bound=bound,
        policy_loss_bound=2 * bound + slack,
        policy_return=mean,
        return_interval=(mean - margin, mean + margin),
        coverage=_coverage(source, visited, rng),
        simulator_steps=sampler.steps + anywhere.n,
    )


def _alike(ours: Domain, theirs: Domain) -> bool:
    shapes = [(d.gamma, d.states.dim, getattr(d.actions, "dim", d.actions)) for d in (ours, theirs)]
    return shapes[0] == shapes[1]


def _beyond_noise(gaps: Gaps, around: float | Array) -> float:
    """The part of the means' mean square that their own noise clearly does not explain."""
    noise = float(np.mean(gaps.error**2))
    spread = float(np.mean((gaps.mean - around) ** 2))
    return max(spread - noise * (1 + 2 * math.sqrt(2 / len(gaps.mean))), 0.0)


def _error(found: Gaps, summed: Gaps, level_noise: float) -> float:
    """‖Q − Q*‖∞, from the first residual of each rollout and the sum of the later ones.

    The first is measured well and the sum badly. So the sum's mean over the starts, and each
    start's own part of it, count only as far as they stand out from their noise. What cannot be
    seen of the mean is taken from the noise that the solver's samples are known to leave.
    """
    first = np.pad(found.mean, (0, len(summed.mean) - len(found.mean)))
    later, noise = summed.mean - first, float(np.mean(summed.error**2))
    seen, unsure = float(later.mean()), noise / len(later)
    prior = max(level_noise**2, seen**2 - 4 * unsure)
    trust = prior / (prior + unsure) if unsure else 1.0
    spread = _beyond_noise(summed, first + seen)
    own = (later - seen) * (spread / (spread + noise) if noise else 1.0)
    hidden = 0.8 * math.sqrt(trust * unsure)  # the mean size of a normal error
    return float(np.abs(first + trust * seen + own).max()) + hidden


def _regret(solution: Solution, plain: Policy, source: Simulated, states: Array) -> float:
    """How much of one step's best Q a policy gives away: mirror descent's, or one held to a log."""
    own = replace(solution.policy, limits=None)
    if plain.backup == own.backup and not own.support:
        return 0.0
    mask = source.feasible(states)
    best, taken = (policy.choose(states, mask).decision for policy in (plain, own))
    if plain.backup == own.backup:
        return float(np.abs(best.value - taken.value).max())
    return float(np.max(best.value - (taken.value - taken.bonus)))


def _coverage(source: Simulated, visited: Array, rng: np.random.Generator) -> float:
    box = source.domain.states
    if source.uniform:
        return float(box.holds(visited).mean())
    return float(box.among(visited, source.simulator.states(8192, rng)).mean())
