"""What makes the default schemes safe: no shrinkage towards zero, and limits on values."""

import math
from dataclasses import replace

import numpy as np

from distampi.bellman.backups import Given, Minimax
from distampi.bellman.policy import Policy
from distampi.bellman.regions import Ceiling
from distampi.bellman.rollouts import values
from distampi.rkhs.basis import Fit
from distampi.rkhs.function import GivenQ, QFunction
from distampi.schemes.base import Scheme
from distampi.spaces import Array
from distampi.tuning.building import zero_q
from distampi.tuning.sketch import sketch_size
from distampi.tuning.tuner import Tuner

#: Each rung of the ladder of sample sizes has so many times the samples of the one below.
RUNG = 8
#: So many fits in a row must overshoot, each by this share of its range.
_EXCESSES, _OVERSHOOT = 3, 0.02


class Safe(Scheme):
    centred = True
    _tuner: Tuner

    @property
    def limit(self) -> int:
        return self.context.method.iterations or 100 + math.ceil(8 / (1 - self.domain.gamma))

    @property
    def _hurried(self) -> bool:
        """Whether so few iterations are left that they must all have n samples."""
        return self.limit - self.state.iteration <= max(self.limit // 3, 2)

    @property
    def _steers(self) -> bool:
        """Whether samples may follow the policy. Only a lone player's returns rank policies."""
        return self.context.source.steerable and not isinstance(self.backup, Given | Minimax)

    def _size(self, rung: int) -> int:
        """The samples so many rungs below the top."""
        return math.ceil(self.context.method.n / RUNG**rung)

    def _lowest_rung(self) -> int:
        method, source, *_ = self.context
        return int(math.log(method.n / sketch_size(source, method.n) + 1e-9, RUNG) + 0.25)

    @property
    def _limits(self) -> tuple[float, float]:
        """The values that the rewards allow. Rewards beyond those seen may exist, though.

        So each end moves out, unless the sketch met it many times: then it is a reward's level.
        """
        if self.domain.reward_range:
            return self.value_range(*self.domain.reward_range)
        state, sketch = self.state, self._tuner.sketch

        def widened(seen: list[float], rewards: Array) -> list[float]:
            reach = 0.0 if self.context.source.rows else (state.rewards[1] - state.rewards[0]) / 2
            rare = [int(np.sum(rewards == end)) < 4 for end in seen]
            return [seen[0] - reach * rare[0], seen[1] + reach * rare[1]]

        low, high = widened(state.rewards, sketch.rewards)
        floor, ceiling = self.value_range(low, high)
        if not (state.ends and state.ongoing):
            return floor, ceiling
        # A reward that ends the episode is paid only once.
        down, up = self.value_range(*widened(state.ongoing, sketch.rewards[sketch.discounts > 0]))
        least, most = Policy(self.start, self.backup).bonus_range()
        return max(floor, min(down, low + least)), min(ceiling, max(up, high + most))

    def policy_of(self, q: QFunction | GivenQ) -> Policy:
        """Q₀ is left as it is: it may lie outside the limits, and a constant does no harm."""
        if not self.state.q:
            return super().policy_of(q)
        ceiling = self._ceiling if self.state.excesses >= _EXCESSES else None
        return replace(super().policy_of(q), limits=self._limits, ceiling=ceiling)

    @property
    def _ceiling(self) -> Ceiling | None:
        bonus = Policy(self.start, self.backup).bonus_range()[1]
        return self._tuner.ceiling(bonus, self.state.rewards[1])

    def _mind_overshoot(self, fit: Fit) -> None:
        """A sample's ceiling may be too low in places, so it waits for proof that it is needed.

        That is a run of fits that rise above its highest point, and above where Q began.
        """
        state, given = self.state, self.context.method.initial_q
        if state.excesses >= _EXCESSES or not (self._may_jump and (ceiling := self._ceiling)):
            return
        began = state.start if callable(given) else float(given or 0)
        top = max(ceiling.heights.max(), min(began, self._limits[1]))
        fitted = self.at_probes(fit.q)
        over = fitted.max() > top + _OVERSHOOT * np.ptp(fitted)
        state.excesses = state.excesses + 1 if over else 0

    @property
    def _may_jump(self) -> bool:
        """Whether episodes end, or targets scatter more than rewards can: signs of cliffs in Q."""
        state = self.state
        return state.ends or state.noise > (state.rewards[1] - state.rewards[0]) / 4

    @property
    def _studied(self) -> Policy:
        """The policy that the tuner studies. For Q₀ there is no basis yet."""
        if self.state.q:
            return self.policy
        given, zero = self.context.method.initial_q, zero_q(self.context.method, self.domain)
        return self.policy_of(GivenQ(given, zero.actions) if callable(given) else zero)

    def _levelled(self, fit: Fit, steps: float) -> QFunction:
        """The fit, with its constant taken the rest of the way (MacQueen's extrapolation)."""
        if self.state.ends or steps == math.inf:
            return fit.q
        from scipy.optimize import brentq

        following, before = self._tuner.sketch.next_states[:4096], self.policy
        mask, kept = self.context.source.feasible(following), self.domain.gamma**steps
        old = values(before, following, mask).mean()
        new = values(replace(before, q=fit.q, limits=None, ceiling=None), following, mask)
        low, high = before.limits or (-math.inf, math.inf)
        top = np.minimum(high, before.ceiling(following)) if before.ceiling else high

        def excess(shift: float) -> float:
            """A constant decays exactly like γᵐ, but only as far as the limits let values move."""
            return kept * float(np.clip(new + shift, low, top).mean() - old) - shift

        shift = excess(0) / (1 - kept)
        if excess(shift) * shift < 0:
            shift = brentq(excess, 0, shift, xtol=1e-12 * abs(shift))
        return replace(fit.q, offset=fit.q.offset + shift)

    def _shape(self, values: Array) -> Array:
        """Without their mean where no episode ends, because then it is extrapolated apart."""
        return values if self.state.ends else values - values.mean()

    @staticmethod
    def _rounding(values: Array) -> float:
        return 1e-7 * float(np.ptp(values)) + 1e-10 * float(np.abs(values).max())
