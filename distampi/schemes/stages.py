"""The default's stages: their samples, when one ends, and whether another is worth its cost."""

import math
from dataclasses import dataclass

import numpy as np

from distampi.core.horizon import Horizon
from distampi.schemes.check import Check, standard_error

#: Shares of the returns' scale. A claim is accurate within the first, and leaves nothing to mend
#: within the second. The third is a gain that is worth another stage.
ACCURATE, CLOSE, GAIN = 0.08, 0.01, 0.003
#: A stage that may average has at least and at most so many iterations.
FEWEST, MOST = 4, 8
#: Each stage of the warm-up has so many times the samples of the last.
MORE_SAMPLES = 8
#: Each fit carries a reward m steps back. m is long enough once Q settles in so many.
FEW_FITS = 8
#: For the average reward, an episode lasts so many times as long as a path takes to forget.
FORGETTINGS = 32
MOST_STEPS, MOST_STAGES = 64, 5


def warm_up(n: int, pilot: int) -> list[int]:
    """The samples of each stage before the first that has all n."""
    count = max(0, math.ceil(math.log(n / pilot, MORE_SAMPLES) - 0.3) - 1)
    return [pilot, pilot, *(math.ceil(n / MORE_SAMPLES**k) for k in range(count, 0, -1))]


def most_steps(criterion: Horizon) -> int:
    """Longer rollouts than half the horizon add only noise."""
    return int(np.clip(0.5 * criterion.length + 1e-6, 1, MOST_STEPS))


@dataclass
class Score:
    """A check, and what it is measured against."""

    check: Check
    stage: int
    scale: float
    #: The standard deviation that the samples' noise leaves in Q at the starts, and in one fit.
    noise: float
    statistical_error: float

    def within(self, share: float, errors: float = 2) -> bool:
        """Whether the claim is right to this share of the scale, give or take standard errors."""
        check, allowed = self.check, share * self.scale + errors * self.check.error
        return bool(
            abs(check.gap) <= allowed + errors * self.noise and abs(check.outside) <= allowed
        )

    def gain(self, other: "Score") -> tuple[float, float]:
        """How much more it earns on the same luck, and the standard error of that."""
        ours, theirs = self.check.returns, other.check.returns
        assert ours is not None
        assert theirs is not None
        gains = ours - theirs
        return float(gains.mean()), standard_error(gains)

    @property
    def sound(self) -> bool:
        """Whether the claim leaves nothing to mend, and not merely because it is noisy."""
        return self.within(CLOSE) and self.within(ACCURATE, 0)

    def beats(self, best: "Score", *, on_policy: bool, noisy: bool) -> bool:
        """By its returns. Near a tie an accurate claim wins, and then the longer average.

        A later stage's Q is less accurate over the box, so it must clearly beat a first one that is
        sound and has no noise.
        """
        gain, error = self.gain(best)
        clear = 2 * error + GAIN * self.scale
        if standing := self.within(ACCURATE) - best.within(ACCURATE):
            return gain > -standing * (CLOSE * self.scale + 2 * error)
        if self.stage == best.stage:
            return gain >= (-2 * error if on_policy else -clear)
        return gain > (0 if on_policy and (best.stage or noisy or not best.sound) else clear)
