"""What the peaks of one step imply for all steps together.

If r + γ·E h(s′) − h(s) ≤ c·(1 − d) for every pair, where d is the discount with the chance of going
on, then V* ≤ h + c (MacQueen 1966; Porteus 1971). With h = 0 that is what the rewards allow.
"""

import math
from typing import NamedTuple

import numpy as np

from distampi.core.horizon import Horizon
from distampi.core.spaces import Array
from distampi.diagnostics.residual import Peaks

#: Standard errors that a bound adds: by Student's t for 16 sets, a dozen finalists all lie below
#: it with probability 97.5%.
SURE = 3.38


class Bounds(NamedTuple):
    """They are per step for the average reward, and infinite where nothing limits them."""

    #: On V* − V, and on ‖Q − Q*‖∞.
    excess: float
    error: float
    #: The range of values that the rewards allow.
    low: float
    high: float

    def with_bonuses(self, down: float, up: float, criterion: Horizon) -> "Bounds":
        """A regulariser adds between these two to each step."""
        steps = math.inf if criterion.total else 1 if criterion.average else criterion.length
        low, high = down * steps if down < 0 else 0, up * steps if up > 0 else 0
        return self._replace(low=self.low + low, high=self.high + high)

    def on_error(self, q: Array) -> float:
        """Q* lies within the range too, wherever these values of Q lie."""
        return float(min(self.error, max(self.high - q.min(), q.max() - self.low)))


def bounds_of(periods: dict[int | None, Peaks], criterion: Horizon) -> Bounds:
    """From the peaks of some periods. Any other is taken to be like the nearest of them."""

    def bound(sign: int, base: str | None) -> float:
        """The least c, for h = 0 or for a `base` of the peaks."""

        def gaps(t: int | None, c: float | Array) -> tuple[Array, Array, Array]:
            peaks, final = periods[t], t is not None and t + 1 == criterion.periods
            later = sign * (bool(base) or final)
            mean = peaks.found.of(sign, later, 0)[0] - (sign * getattr(peaks, base) if base else 0)
            return mean, SURE * peaks.found.of(sign, later, c)[1], peaks.found.means[:, 2]

        if criterion.periods:
            c, known = 0.0, np.array(list(periods))
            for t in reversed(range(criterion.periods)):
                others = known if t + 1 == criterion.periods or len(known) == 1 else known[:-1]
                mean, margin, discounts = gaps(int(others[np.abs(others - t).argmin()]), c)
                c = float(np.max(mean + margin + discounts * c))
            return c
        mean, margin, discounts = gaps(None, 0)
        if criterion.average:
            return float(np.max(mean + margin))
        leak = 1 - discounts
        if (leaks := leak > 1e-12).any():
            mean, margin, _ = gaps(None, mean / np.where(leaks, leak, np.inf))
        if not leaks.any() or (mean + margin)[~leaks].max(initial=0) > 0:
            return math.inf
        return float(np.max((mean + margin)[leaks] / leak[leaks]))

    error = math.inf if criterion.average else max(bound(1, "q"), bound(-1, "q"), 0.0)
    return Bounds(bound(1, "ceiling"), error, -bound(-1, None), bound(1, None))
