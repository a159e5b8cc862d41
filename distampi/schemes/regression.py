"""One iteration's regression in the default: its samples, weights, settings and limiter."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import Feasible, with_held_targets, with_targets
from distampi.core.batch import Batch, Samples
from distampi.core.errors import DivergenceError, ProblemError
from distampi.core.spaces import Array, Box
from distampi.data.design import SIGNS
from distampi.data.episodes import listed
from distampi.data.source import Archive, Draw, Fixed, Labelling, generator
from distampi.evaluation import Evaluation, Rollout
from distampi.method import Settings
from distampi.rkhs.actions import action_count
from distampi.rkhs.basis import Basis, Fit
from distampi.rkhs.function import QFunction, blend
from distampi.rkhs.kernels import Kernel
from distampi.schemes.base import Run
from distampi.schemes.local import Fitted, Local, fitted
from distampi.tuning import rules, selection
from distampi.tuning.building import Pilot, build, spread_centers
from distampi.tuning.capacity import check_capacity, check_memory, row_bytes

#: The most rows that the head looks at itself.
_HEAD_ROWS = 2**17
#: Centres are thinned out from so many times as many states.
CANDIDATES = 4
#: More bytes of single steps than this are made anew for each fit, if that reads them only once.
_ALWAYS_KEPT = 2**28
#: Quasi-random samples are taken to leave at least this share of the error of independent ones.
_LEAST_SHARE = 0.003
#: Rows lie alike if no mean or deviation differs by this share of a deviation.
ALIKE = 0.15
#: The rows of a preconditioner for each centre, where there is only one fit.
_PILOT = 8
#: The most fits between two choices of the next actions.
MOST_REPEATS = 8
#: Where a closer solve costs passes and float64, it may be so many times less close.
_SLACK = 3
#: A regression that fails with a larger λ than this has some other fault.
_SAFE_RIDGE = 1e-6
#: Sums of larger rewards would overflow float32.
_LARGEST_REWARD = 1e30


class Regression:
    """The workers make the samples once, and give them new targets for each fit."""

    basis: Basis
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
        self.share, self.once, self._hints = share, once, run.source.hints.at(t)
        self._run, self._draw, self.policy, domain = run, draw, policy, run.fitted.domain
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

    def follow(self, last: "Regression") -> None:
        """Adopt another period's settings, and its very basis if the rows lie about as there."""
        moved = np.abs(_whereabouts(self.rows) - last._built_for)
        if (moved > ALIKE * last._built_for[1] + 1e-12).any():
            self.adopt(last.settings, on_policy=False)
        else:
            self._use(last.settings, last.basis, last._built_for, last._tolerance)

    def adopt(self, settings: Settings, *, on_policy: bool, centers: Array | None = None) -> None:
        """Build the basis. Left out, its centres follow the rows unless those are uniform."""
        run, rows, domain = self._run, self.rows, self._run.fitted.domain
        count = settings.basis.centers
        check_memory(settings, run.fitted, run.pool.device)
        # The preconditioner ignores the weights, which only makes it cautious where they are small.
        pairs, shared, exact = Batch(*rows[:2]), run.fitted.shared, False
        if not isinstance(domain.actions, Box):
            paired = self._draw.paired > 1 or domain.actions.n == 1
            if paired:  # one action has all the states
                pairs = pairs.at(domain.actions.index(pairs.actions) == 0)
            exact = rows.n == self._draw.n and (paired or not shared)
        if self.once and isinstance(count, int):  # a larger pilot would cost more than it saves
            actions = 1 if shared else action_count(domain)
            pairs, exact = pairs.at(slice(max(_PILOT * count, 2048) * actions)), False
        with run.setting_up():
            if centers is None and isinstance(count, int) and (on_policy or not run.fitted.uniform):
                states = rows.states[: CANDIDATES * count]
                centers = spread_centers(domain.states, settings.kernel, states, count)
            listed = settings
            if centers is not None:
                listed = settings.replace(basis=settings.basis.replace(centers=centers))
            pilot = Pilot(pairs, shared, exact)
            basis = build(listed, run.fitted, run.pool, run.seed, "float32", pilot)
        self._use(settings, basis, _whereabouts(rows), basis.tolerance)

    def _use(self, settings: Settings, basis: Basis, built_for: Array, tolerance: float) -> None:
        run, self.settings, self._evaluation = self._run, settings, settings.evaluation
        basis.strict = False
        self.basis, self._built_for, self._tolerance = basis, built_for, tolerance
        self._narrow = settings.basis.precision == "float32"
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
        holds = self.policy.backup.maximises and isinstance(self._evaluation, Rollout)
        if self.once or not (holds and self._kept):
            return 1
        useful = 0.25 * self._run.source.domain.criterion.length / self._evaluation.horizon
        return int(np.clip(min(self.policy.reads / 3, useful), 1, MOST_REPEATS))

    def solve(self) -> Fit:
        """The fit to targets that never change. If it has weights, those are revised twice."""
        for _ in range(3):
            weighed, fit = self.local.jumps, self.fit(self.policy)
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
        fit = self._solved(
            lambda: evaluation.fit(
                self.basis, samples, start, self._run.probes, centred=self._centred
            ),
            min(self._precise * (1 if self.basis.one_pass else _SLACK), 1),
        )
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
        """To this share of the tolerance. If rounding is in the way, it settles for the tolerance
        itself, and then for a larger λ if that was chosen.
        """
        self.basis.tolerance = self._tolerance * share
        try:
            return solve()
        except DivergenceError:
            if share == 1 and (self._run.method.ridge or self.settings.ridge > _SAFE_RIDGE):
                raise
        if share == 1:
            wider = self.settings.replace(ridge=100 * self.settings.ridge)
            self.adopt(
                wider, on_policy=False, centers=getattr(self.basis.features, "centers", None)
            )
        return self._solved(solve, 1)

    @cached_property
    def _centred(self) -> bool:
        """With no constant, an action that is worth just its known reward is fitted exactly."""
        space, rows = self._run.fitted.domain.actions, self.rows
        if not self.once or isinstance(space, Box):
            return True
        taken = space.index(rows.actions)
        return bool(np.bincount(taken, rows.targets != 0)[np.unique(taken)].all())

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
        return self._solved(lambda: self.basis.regress(samples, self._zero(), centred=True), share)

    def trial(self, *, measured: bool) -> tuple[Fit, float]:
        """A fit to the first targets, and its risk if its error is `measured` by the scrambles.

        The risk is Mallows's Cₚ, for the mean of `POOLED` such fits.
        """
        fit = self._limited(self.policy, Rollout())
        if not measured:
            return fit, math.inf
        noise = self.noise(self.policy, fit.q, SIGNS, max(self.share / 10, _LEAST_SHARE))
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
