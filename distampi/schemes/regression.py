"""One iteration's regression in the default: its samples, weights, settings and limiter."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from distampi.batch import Batch, Samples
from distampi.bellman.backups import Greedy
from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Feasible, with_held_targets, with_targets
from distampi.data.design import SIGNS
from distampi.data.episodes import listed
from distampi.data.source import Archive, Draw, Fixed, Labelling, generator
from distampi.errors import DivergenceError, ProblemError
from distampi.evaluation import Evaluation, Rollout
from distampi.method import AMPI, Settings, needs_grid
from distampi.rkhs.basis import Basis, Fit
from distampi.rkhs.function import QFunction, blend
from distampi.rkhs.kernels import Kernel
from distampi.rkhs.nystrom import Nystrom
from distampi.schemes.base import Run
from distampi.schemes.local import Fitted, Local, fitted
from distampi.spaces import Array, Box
from distampi.tuning import rules, selection
from distampi.tuning.building import Pilot, build, spread_centers
from distampi.tuning.capacity import check_capacity, check_memory, row_bytes
from distampi.tuning.costs import action_count
from distampi.tuning.selection import Prior

#: The most rows that the head looks at itself.
_HEAD_ROWS = 2**17
#: Centres are thinned out from so many times as many states.
CANDIDATES = 4
#: λ and the basis are revised at most so often, and only by more than this factor.
REVISIONS, _WORTH_REVISING = 3, 4
#: More bytes of single steps than this are made anew for each fit, if that reads them only once.
_ALWAYS_KEPT = 2**28
#: Below this share of the error of independent samples, the likelihood misjudges the settings.
EVEN = 0.5
#: Quasi-random samples are taken to leave at least this share of the error of independent ones.
_LEAST_SHARE = 0.003
#: Rows lie alike if no mean or deviation differs by this share of a deviation.
ALIKE = 0.15
#: The rows of a preconditioner for each centre, where there is only one fit.
_PILOT = 8
MOST_REPEATS = 8
#: Where a closer solve costs passes and float64, it may be so many times less close.
_SLACK = 3
#: Sums of larger rewards would overflow float32.
_LARGEST_REWARD = 1e30


class _Tuned(NamedTuple):
    prior: Prior
    settings: Settings
    share: float
    risk: float


class Regression:
    """The workers make the samples once, and give them new targets for each fit."""

    basis: Basis
    prior: Prior
    settings: Settings

    def __init__(
        self,
        run: Run,
        draw: Draw,
        policy: Policy,
        kernel: Kernel,
        archive: Archive | None,
        share: float,
        t: int | None = None,
        *,
        once: bool = False,
    ) -> None:
        """`policy` is that of the last Q, whose residuals give the first weights.

        The samples leave this `share` of the error of independent ones, until that is measured.
        They are of the period `t`, and with `once` their targets never change.
        """
        self.share, self._once, self._hints = share, once, run.source.hints.at(t)
        self._run, self._draw, self._policy, domain = run, draw, policy, run.fitted.domain
        self._start, self._fits = policy.q, 0
        self._bytes = draw.n * row_bytes(domain, relabelled=True)
        self._kept = self._bytes <= _ALWAYS_KEPT
        self.samples = run.samples(draw, keep=self._kept)
        first = self.samples.labelled(
            Labelling(policy, with_targets, archive=archive, hints=self._hints)
        )
        if archive:
            first.sum(_count)
        blocks = first.head(_HEAD_ROWS).sum(listed)
        with run.setting_up():
            self.rows = rows = _shuffled(blocks, generator(run.seed, "head's rows"))
            _refuse_overflow(rows, run.source.name)
            lengths = kernel.lengthscales(rules.kernel_axes(domain))[: domain.states.dim]
            self.local = Local(domain, rows, lengths)
            q = replace(policy.q, limiter=None) if policy.q.limiter else policy.q
            self.local.reweigh(Fitted(self.local.index, rows.targets, q(*rows[:2])))
            if once:  # a period's Q may differ from the next one's by far more than a jump
                self.local.unweigh()

    def choose(
        self,
        evaluation: Evaluation,
        *,
        first: bool = False,
        full: bool = True,
        on_policy: bool = False,
        prior: Prior | None = None,
    ) -> None:
        """Choose the settings that were left out, and adopt them. A `prior` spares the search.

        At `full` size the error of quasi-random rows is measured. The likelihood takes them for
        independent, so it may have missed detail that they show. A Gaussian kernel never finds
        such detail, and has to beat a rougher one.
        """
        run, domain, jumps = self._run, self._run.fitted.domain, self.local.jumps
        method = run.method.replace(
            n=run.n, evaluation=evaluation, backup=run.backup, quasi_random=run.quasi_random
        )
        with run.setting_up():
            # A smoother kernel rings more around a jump, and strays further where rows are few.
            smoothest = 1.5 if jumps else 2.5 if on_policy or run.source.steerable else math.inf
            rows = self.rows._replace(weights=self.local.cells.weights.take(self.local.index))
            prior = prior or selection.chosen(method, domain, rows, smoothest, first=first)
        # A grid is even, and a fine one costs the head more than a few rows cost the workers.
        fine = rows.n == self._draw.n and (jumps or prior.unsure or first)
        read_often = self._hints.has("afterstate") and domain.states.dim <= 2
        if (on_policy or fine) and not (method.basis or needs_grid(method) or read_often):
            method = method.replace(basis=Nystrom())
        tune = partial(self._tuned, method, measured=full and run.quasi_random, on_policy=on_policy)
        best = tune(prior)
        if self._even and not method.kernel and prior.kernel.smoothness == math.inf:
            rival = tune(best.prior.rougher(domain))
            if rival.risk < best.risk:
                best = rival
            else:
                self.share = best.share
                self.adopt(best.settings, on_policy=on_policy)
        self.prior, self.settings = best.prior, best.settings

    def solve_anew(self, policy: Policy, prior: Prior | None) -> Fit:
        """Choose and solve. If that shows a jump, the search is repeated with its weights."""
        self.local.unweigh()
        self.choose(Rollout(steps=1), prior=prior)
        fit = self.solve(policy)
        if self.local.jumps and not prior:
            self.choose(Rollout(steps=1))
            fit = self.solve(policy)
        return fit

    def follow(self, last: "Regression") -> None:
        """Adopt another period's settings, and its very basis if the rows lie about as there."""
        self.prior, self.settings = last.prior, last.settings
        moved = np.abs(_whereabouts(self.rows) - last._built_for)
        if (moved > ALIKE * last._built_for[1] + 1e-12).any():
            self.adopt(self.settings, on_policy=False)
        else:
            self._use(last.settings, last.basis, last._built_for, last._tolerance)

    def _tuned(self, method: AMPI, prior: Prior, *, measured: bool, on_policy: bool) -> _Tuned:
        """Adopt the prior's kernel, with λ and the basis's size revised by whole fits."""
        source, risk = self._run.fitted, math.inf
        density = rules.peak_density(source)
        # Where the basis limits the error, float32 resolves all that it can show. It may leave
        # a fit unfinished, so another has to follow.
        rough = (self.local.jumps or on_policy or self._run.source.steerable) and not self._once
        reads = self._policy.reads

        def completed(prior: Prior) -> Settings:
            found = prior.settings(method, source.domain, self._draw.n, density, reads)
            if rough and isinstance(found.basis, Nystrom) and not found.basis.precision:
                return found.replace(basis=found.basis.replace(precision="float32"))
            return found

        self.adopt(settings := completed(prior), on_policy=on_policy)
        for _ in range(REVISIONS * (prior.unsure or measured)):
            fit = self._limited(self._policy, Rollout())
            if measured:
                fit, risk = self._measured(fit)
            if not (prior.unsure or self._even):
                break
            revised = completed(prior := prior.revised(self.basis, fit))
            more = getattr(revised.basis, "count", 0) / getattr(settings.basis, "count", math.inf)
            ratio = revised.ridge / settings.ridge
            if max(ratio, 1 / ratio, more**2) < _WORTH_REVISING:
                break
            self.adopt(settings := revised, on_policy=on_policy)
        return _Tuned(prior, settings, self.share, risk)

    def adopt(self, settings: Settings, *, on_policy: bool, centers: Array | None = None) -> None:
        """Build the basis. Left out, its centres follow the rows unless those are uniform."""
        run, rows, domain = self._run, self.rows, self._run.fitted.domain
        count = getattr(settings.basis, "centers", None)
        check_memory(settings, run.fitted, run.pool.device)
        # The preconditioner ignores the weights, which only makes it cautious where they are small.
        pairs, shared, exact = Batch(*rows[:2]), run.fitted.shared, False
        if not isinstance(domain.actions, Box):
            paired = self._draw.paired > 1 or domain.actions.n == 1
            if paired:  # one action has all the states
                pairs = pairs.at(domain.actions.index(pairs.actions) == 0)
            exact = rows.n == self._draw.n and (paired or not shared)
        if self._once and isinstance(count, int):  # a larger pilot would cost more than it saves
            actions = 1 if shared else action_count(domain)
            pairs, exact = pairs.at(slice(max(_PILOT * count, 2048) * actions)), False
        with run.setting_up():
            if centers is None and isinstance(count, int) and (on_policy or not run.fitted.uniform):
                states = rows.states[: CANDIDATES * count]
                centers = spread_centers(domain.states, settings.kernel, states, count)
            if centers is not None:
                settings = settings.replace(basis=settings.basis.replace(centers=centers))
            pilot = Pilot(pairs, shared, exact)
            basis = build(settings, run.fitted, run.pool, run.seed, "float32", pilot)
        self._use(settings, basis, _whereabouts(rows), basis.tolerance)

    def _use(self, settings: Settings, basis: Basis, built_for: Array, tolerance: float) -> None:
        run, self._evaluation = self._run, settings.evaluation
        basis.strict = False
        self.basis, self._built_for, self._tolerance = basis, built_for, tolerance
        self._narrow = getattr(settings.basis, "precision", None) == "float32"
        check_capacity(settings, basis, run.fitted.domain, run.pool)
        long = settings.evaluation.horizon > 1 and self._bytes <= run.pool.capacity()
        if not self._kept and (long or not self.basis.one_pass):
            self.samples, self._kept = run.samples(self._draw, keep=True), True

    def fit(self, policy: Policy) -> Fit:
        """The next Q, after `repeats` fits in which the policy's actions are held."""
        if self.repeats == 1:
            return self._limited(policy, self._evaluation)
        for k in range(self.repeats):
            label = partial(with_held_targets, anew=not k)
            fit = self._limited(policy, self._evaluation, Labelling(policy, label))
            policy = replace(policy, q=fit.q)
        return fit

    @property
    def repeats(self) -> int:
        """With an afterstate, choosing the actions costs far more than a fit to them does."""
        holds = isinstance(self._policy.backup, Greedy) and isinstance(self._evaluation, Rollout)
        if self._once or not (holds and self._kept):
            return 1
        useful = 0.25 * self._run.source.domain.criterion.length / self._evaluation.horizon
        return int(np.clip(min(self._policy.reads / 3, useful), 1, MOST_REPEATS))

    def solve(self, policy: Policy) -> Fit:
        """The fit to targets that never change. If it has weights, those are revised twice."""
        for _ in range(3):
            weighed, fit = self.local.jumps, self.fit(policy)
            if not (weighed or self.local.jumps):
                break
        limiter = self.local.floored(fit.q.limiter, self.rows.targets - fit.q.offset)
        return fit._replace(q=replace(fit.q, limiter=limiter))

    def _limited(
        self, policy: Policy, evaluation: Evaluation, labelling: Labelling | None = None
    ) -> Fit:
        """The weights are revised after fits 1, 2, 4 and so on. m = ∞ has no targets to bound."""
        local, samples = self.local, self._labelled(labelling or evaluation.labelling(policy))
        start = self._start if isinstance(self._start, QFunction) else self._zero()
        arguments = self.basis, samples, start, self._run.probes
        share = min(self._precise * (1 if self.basis.one_pass else _SLACK), 1)
        fit = self._solved(partial(evaluation.fit, *arguments, centred=self._centred), share)
        fit = _scaled(fit, self._precise)
        self._start, self._fits = fit.q, self._fits + 1
        if evaluation.horizon == math.inf:
            return fit
        parts = samples.head(_HEAD_ROWS).sum(fitted, local.cells, fit.q)
        rows = Fitted(*map(np.concatenate, zip(*parts, strict=True)))
        limiter = local.limiter(rows, self.basis.freedom, wary=self._run.source.rows is not None)
        if self._fits.bit_count() == 1:
            local.reweigh(rows)
        return fit._replace(q=replace(fit.q, limiter=limiter))

    def _solved(self, solve: Callable[[], Fit], share: float) -> Fit:
        """To this share of the tolerance or, if rounding is in the way, to the tolerance itself."""
        self.basis.tolerance = self._tolerance * share
        try:
            return solve()
        except DivergenceError:
            if share == 1:
                raise
            return self._solved(solve, 1)

    @cached_property
    def _centred(self) -> bool:
        """With no constant, an action that is worth just its known reward is fitted exactly."""
        space, rows = self._run.fitted.domain.actions, self.rows
        if not self._once or isinstance(space, Box):
            return True
        taken = space.index(rows.actions)
        return bool(np.bincount(taken, rows.targets != 0)[np.unique(taken)].all())

    @property
    def _even(self) -> bool:
        """Whether λ and the kernel follow the measured error.

        Not with continuous actions, which follow Q's slope: that wants more smoothing than Q does.
        """
        return self.share < EVEN and not isinstance(self._run.source.domain.actions, Box)

    @property
    def _precise(self) -> float:
        """The share that fits are solved to. Where the basis limits the error, less is no use."""
        return 1.0 if self.local.jumps or self._narrow else self.share

    def _labelled(self, labelling: Labelling) -> Samples:
        weighs = self.local.jumps and isinstance(self._evaluation, Rollout)
        weigh = self.local.cells.weigh if weighs else None
        return self.samples.labelled(
            replace(labelling, columns=Batch._fields, weigh=weigh, hints=self._hints)
        )

    def _zero(self) -> QFunction:
        return self.basis.function(np.zeros((self.basis.actions.size, self.basis.features.size)), 0)

    def noise(self, policy: Policy, q: QFunction, signs: Array, share: float = 1) -> Fit:
        """A fit to Q's residuals with these signs, row by row: a draw of the noise in Q."""
        samples = self._labelled(Labelling(policy, partial(_signed, q=q, signs=signs)))
        return self._solved(partial(self.basis.regress, samples, self._zero(), centred=True), share)

    def _measured(self, fit: Fit) -> tuple[Fit, float]:
        """With the error that the difference between the two scrambles shows, and its risk.

        That is Mallows's Cₚ, for the mean of `POOLED` such fits.
        """
        noise = self.noise(self._policy, fit.q, SIGNS, max(self.share / 10, _LEAST_SHARE))
        fit = _scaled(fit, 1 / self._precise)
        weights = self.local.cells.weights.take(self.local.index[:4096])
        variance = float(np.mean(weights * noise.q(*self.rows.at(slice(4096))[:2]) ** 2))
        share = math.sqrt(variance) / (noise.statistical_error or math.inf)
        self.share = float(np.clip(share, _LEAST_SHARE, 1))
        covariance = variance + self.basis.ridge * noise.energy
        risk = fit.noise**2 + 2 * covariance - variance * (1 - 1 / selection.POOLED)
        return _scaled(fit, self.share), risk

    def carried(self, q: QFunction) -> QFunction:
        """A function of an earlier basis, fitted in this one."""
        finite = not isinstance(q.actions.space, Box)
        if finite and self.basis.features.spans(q.features):
            return q
        pairs = self.rows[:2]
        targets = Batch(*pairs, targets=replace(q, limiter=None)(*pairs))
        return replace(
            self.basis.regress(self._run.samples(Fixed(targets)), q, centred=True).q, known=q.known
        )

    def start_at(self, q: QFunction) -> QFunction:
        """Q, carried into this basis. The next fit starts there."""
        self._start = start = self.carried(q)
        return start

    def averaged(self, new: QFunction, old: QFunction, count: int) -> QFunction:
        """The mean of `count` functions, where `old` is that of the rest. It has new's limiter."""
        mean, pairs = blend(new, old, 1 / count), self.rows.at(slice(2048))[:2]
        if not (limiter := new.limiter):
            return mean
        shift = np.median(mean(*pairs) - replace(new, limiter=None)(*pairs))
        shift += new.offset - mean.offset
        limiter = replace(limiter, low=limiter.low + shift, high=limiter.high + shift)
        return replace(mean, limiter=limiter)


def _whereabouts(rows: Batch) -> Array:
    """The mean and the standard deviation of each axis."""
    some = np.ascontiguousarray(rows.states[:4096].T)
    return np.stack([some.mean(axis=1), some.std(axis=1)])


def _scaled(fit: Fit, share: float) -> Fit:
    return fit._replace(noise=share * fit.noise, statistical_error=share * fit.statistical_error)


def _signed(batch: Batch, policy: Policy, feasible: Feasible, q: QFunction, signs: Array) -> Batch:
    residuals = with_targets(batch, policy, feasible).targets - q(batch.states, batch.actions)
    return batch._replace(targets=np.resize(signs, batch.n) * residuals)


def _count(batches: Iterable[Batch]) -> int:
    return sum(batch.n for batch in batches)


def _shuffled(blocks: list[Batch], rng: np.random.Generator) -> Batch:
    """Their rows, in an order that does not depend on which worker had which."""
    blocks.sort(key=lambda block: [column[:256].tobytes() for column in block[:3]])
    rows = Batch.joined(blocks)
    return rows.at(rng.permutation(rows.n))


def _refuse_overflow(rows: Batch, name: str) -> None:
    worst = np.abs(rows.rewards).argmax()
    if not abs(rows.rewards[worst]) <= _LARGEST_REWARD:
        raise ProblemError(
            f"{name} pays {rows.rewards[worst]:.3g} from the state {rows.states[worst].tolist()}, "
            f"and beyond ±{_LARGEST_REWARD:g} sums of rewards overflow. Scale the rewards down. To "
            "rule an action out, give the problem a `feasible` method, or a smaller fine."
        )
