"""How the rewards of many steps add up to one criterion."""

import math
from typing import NamedTuple

#: Stands in for 1/(1 − γ) where there is no discount and no last period.
_UNDISCOUNTED = 128


class Horizon(NamedTuple):
    """Discounted, over so many `periods`, in total until the episode ends, or on `average`."""

    gamma: float
    periods: int | None = None
    average: bool = False

    @property
    def discounted(self) -> bool:
        """Whether it is the paper's criterion: a discount, and no last period."""
        return self.gamma < 1 and not self.periods

    @property
    def total(self) -> bool:
        return self.gamma == 1 and not (self.periods or self.average)

    @property
    def length(self) -> float:
        """The steps over which an error adds up."""
        endless = 1 / (1 - self.gamma) if self.gamma < 1 else math.inf
        return min(endless, self.periods or (math.inf if self.gamma < 1 else _UNDISCOUNTED))

    def steps(self, weight: float, most: int) -> int:
        """All the periods; or else the steps after which the rest has this weight, up to `most`."""
        if not self.discounted:
            return self.periods or most
        return min(math.ceil(math.log(weight) / math.log(self.gamma)), most)

    @property
    def words(self) -> str:
        if self.periods:
            return f"{self.periods:,} periods, γ = {self.gamma:.6g}"
        return str(self) if self.average else f"γ = {self.gamma:.6g}"

    def __str__(self) -> str:
        if self.periods:
            return "a finite horizon"
        return "the average reward" if self.average else "γ = 1" if self.total else "a discount"
