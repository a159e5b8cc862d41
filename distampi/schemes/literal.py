"""The paper's iteration as printed: n fresh samples, one fit, and that fit is the next Q."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from distampi.bellman.policy import Policy
from distampi.core.batch import Tally
from distampi.core.spaces import Array
from distampi.evaluation import Evaluation, Rollout
from distampi.method import Settings
from distampi.rkhs.basis import Fit, Precision
from distampi.rkhs.function import QFunction
from distampi.schemes.base import Iteration, Run
from distampi.schemes.guard import Guard
from distampi.schemes.settling import Settling, half_life, rms
from distampi.solutions.solution import Status
from distampi.tuning import rules
from distampi.tuning.building import build
from distampi.tuning.capacity import check_capacity, check_memory

#: A sup norm of noise is about this many times its root mean square, at most.
_PEAK = 8.0


@dataclass
class LiteralState:
    iteration: int = 0
    q: QFunction | None = None
    earlier: QFunction | None = None
    precision: Precision = "float32"
    #: The lowest and highest reward seen.
    rewards: list[float] = field(default_factory=list)
    #: The largest |Q₀| at the probes.
    start: float = 0.0
    converged: bool = False
    #: The standard deviation that noise leaves in the offset of Q.
    level_error: float = 0.0
    guard: dict[str, Any] = field(default_factory=dict)
    settling: dict[str, Any] = field(default_factory=dict)


class Literal:
    complaint = None

    def __init__(self, run: Run, state: LiteralState) -> None:
        self.run, self.state, source = run, state, run.fitted
        self._guard, self._settling = Guard(**state.guard), Settling(**state.settling)
        self._settings = used = rules.completed(
            run.method.replace(backup=run.backup), source.domain, density=rules.peak_density(source)
        )
        check_memory(used, source, run.pool.device)
        self._basis = build(used, source, run.pool, run.seed, state.precision)
        check_capacity(used, self._basis, source.domain, run.pool)

    @property
    def status(self) -> Status:
        """Given K, it runs all K iterations. Left out, K is enough for γᴷ to pass 10⁻⁸."""
        if not self.iterations_left or (self.state.converged and not self.run.method.iterations):
            return "converged" if self.state.converged else "iteration_limit"
        return "unfinished"

    @property
    def iterations_left(self) -> int:
        limit = 200 + math.ceil(20 * self.run.source.domain.criterion.length)
        return max((self.run.method.iterations or limit) - self.state.iteration, 0)

    @property
    def _start(self) -> QFunction:
        """The iterate, or before the first one the constant part of Q₀."""
        given, basis = self.run.method.initial_q, self._basis
        zeros = np.zeros((basis.actions.size, basis.features.size))
        return self.state.q or basis.function(zeros, given if isinstance(given, float) else 0.0)

    @property
    def answer(self) -> tuple[Policy, Settings]:
        q = self.state.q or self.run.initial_q(self._start)
        return self.run.policy(q, self.state.earlier), self._settings

    def iterate(self) -> Iteration:
        """One pass through Algorithm 1 or 2."""
        run, state, basis, (policy, used) = self.run, self.state, self._basis, self.answer
        evaluation = Rollout(steps=1) if self._guard.owed else used.evaluation
        k, steps = state.iteration, evaluation.rollout_steps

        # Broadcast Q_k, whose backup is the policy π_{k+1} (equation 6). The workers draw n pairs
        # from τ, follow the policy for m steps, and keep the targets (equation 7).
        draw = run.source.draw(run.seed, k, used.n, policy, steps)
        labelling = replace(
            evaluation.labelling(policy), archive=run.archive(k, steps), hints=policy.hints
        )
        keep = not (basis.one_pass and evaluation.one_pass)
        samples = run.samples(draw, keep=keep).labelled(labelling)

        # Fit Q_{k+1} to them (equation 8 or 9), from sums that the workers return.
        fit = evaluation.fit(basis, samples, self._start, run.probes, centred=False)

        before, after, tally = run.at_probes(policy.q), run.at_probes(fit.q), samples.ledger.tally
        seen = [*state.rewards, tally.lowest_reward, tally.highest_reward]
        state.iteration, state.rewards = k + 1, [min(seen), max(seen)]
        state.start = state.start if k else float(np.abs(before).max())
        state.precision = "float64" if basis.features.precision == "float64" else "float32"
        change = float(np.abs(after - before).max())
        if self._admits(change, fit, evaluation):
            rewards = run.source.domain.reward_range or state.rewards
            run.watch(after, np.add(rewards, policy.bonus_range()).tolist(), state.start, k + 1)
            self._take(fit, before, after, tally, evaluation.horizon)
        figures = {"change": change, "level_error": state.level_error, "fits": 1}
        return Iteration(samples.ledger, evaluation.horizon, basis, fit, figures)

    def _admits(self, change: float, fit: Fit, evaluation: Evaluation) -> bool:
        guard, steps = self._guard, evaluation.horizon
        if not (self.run.backup.plays_both_sides and (steps > 1 or guard.owed)):
            return True
        gamma = self.run.source.domain.gamma
        admitted = guard.admits(change, _PEAK * fit.statistical_error, gamma, steps)
        self.state.guard = asdict(guard)
        return admitted

    def _take(self, fit: Fit, before: Array, after: Array, tally: Tally, steps: float) -> None:
        """It has converged if it has settled, with steps too small to be a cycle."""
        run, state, gamma = self.run, self.state, self.run.source.domain.gamma
        noise = fit.statistical_error + 1e-8 * rms(after)
        window = 0 if tally.terminated == tally.samples else half_life(gamma, steps)
        settled = self._settling.settled(after, noise, window)
        state.converged = (state.converged or settled) and rms(after - before) <= 4 * noise
        state.level_error = self._offset_error(fit, tally, steps)
        if run.backup.accumulates and state.q:
            state.earlier = state.q + state.earlier if state.earlier else state.q
        state.q, state.settling = fit.q, vars(self._settling)

    def _offset_error(self, fit: Fit, tally: Tally, steps: float) -> float:
        """Each fit adds its own noise to what the discount leaves of the earlier ones'.

        Fresh noise adds in squares. Draws from a log share the log's, which adds up in full.
        """
        source, k, last = self.run.source, self.state.iteration, self.state.level_error
        discount = source.domain.gamma * (1 - tally.terminated / max(tally.steps, tally.samples))
        single, kept = self.run.offset_noise(fit, tally.samples), discount**steps
        single /= 1 - discount if steps == math.inf else 1
        shared = tally.samples / source.population(tally.samples)
        earlier = single * kept * (1 - kept ** (k - 1)) / (1 - kept)
        return math.sqrt(single**2 + (kept * last) ** 2 + 2 * shared * single * earlier)
