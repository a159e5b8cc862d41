"""Several policies on the same random numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distampi.assessment.players import play, playable, playing, require_count
from distampi.core.errors import SettingsError
from distampi.core.spaces import Array
from distampi.core.spec import suggest
from distampi.data.simulated import Simulated
from distampi.runtime.clusters import Local, Ray
from distampi.text import showing

_PERCENTS = (5, 25, 50, 75, 95)


class Estimate(NamedTuple):
    """A mean, and the ends of its 95% interval."""

    mean: float
    low: float
    high: float

    @property
    def margin(self) -> float:
        return self.high - self.mean

    @staticmethod
    def around(mean: float, margin: float) -> "Estimate":
        return Estimate(mean, mean - margin, mean + margin)

    @staticmethod
    def of(sample: Array) -> "Estimate":
        error = float(sample.std(ddof=1)) / math.sqrt(len(sample))
        return Estimate.around(float(sample.mean()), 1.96 * error)

    def plus(self, other: "Estimate") -> "Estimate":
        """The sum with an independent one."""
        return Estimate.around(self.mean + other.mean, math.hypot(self.margin, other.margin))

    def __str__(self) -> str:
        return showing.give_or_take(self.mean, self.margin)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    #: Each policy's return in each episode. The episodes of one number had the same luck.
    returns: dict[str, Array]
    #: Each policy's mean reward of a step, without discounts.
    averages: dict[str, float]

    def difference(self, one: str, other: str) -> Estimate:
        """How much more `one` earns than `other`."""
        if unknown := [name for name in (one, other) if name not in self.returns]:
            known = list(map(str, self.returns))
            raise SettingsError(f"No policy is called {unknown[0]!r}. {suggest(unknown[0], known)}")
        return Estimate.of(self.returns[one] - self.returns[other])

    @property
    def table(self) -> pa.Table:
        """A row for each policy. Its `difference` is from the first."""
        first, rows = next(iter(self.returns)), []
        for name, returns in self.returns.items():
            row = {"policy": name, **Estimate.of(returns)._asdict()}
            ends = ("difference", "difference_low", "difference_high")
            row |= zip(ends, self.difference(name, first), strict=True)
            quantiles = zip(_PERCENTS, np.percentile(returns, _PERCENTS), strict=True)
            rows.append(
                row | {"average": self.averages[name]} | {f"q{p:02}": q for p, q in quantiles}
            )
        return pa.Table.from_pylist(rows)

    def _cells(self) -> list[list[str]]:
        first = next(iter(self.returns))
        cells = [["policy", "return", f"less {first}", "a step", "5%", "median", "95%"]]
        for name, returns in self.returns.items():
            gain = "" if name == first else str(self.difference(name, first))
            others = self.averages[name], *np.percentile(returns, [5, 50, 95])
            cells.append([name, str(Estimate.of(returns)), gain, *(f"{x:.4g}" for x in others)])
        return cells

    def __repr__(self) -> str:
        return showing.as_text(self._cells())

    def _repr_html_(self) -> str:
        return showing.as_html(self._cells(), header=True)


def compare(
    problem: Any,
    policies: Mapping[str, Any],
    *,
    episodes: int = 4096,
    steps: int | None = None,
    seed: int = 0,
    cluster: Ray | Local | None = None,
) -> Comparison:
    """Play each policy from the same starts and on the same noise, so that differences are precise.

    `policies` maps names to solutions or to functions of states. `steps` cuts episodes off. Returns
    are the problem's criterion, without a regulariser's bonuses.
    """
    if not (
        isinstance(policies, Mapping) and policies and all(isinstance(k, str) for k in policies)
    ):
        raise SettingsError(
            'compare takes the policies by name, as in {"solved": solution, "rule": function}.'
        )
    source, count = Simulated(problem), require_count("episodes", episodes, 30)
    steps = None if steps is None else require_count("steps", steps, 1)
    players = [playable(policy, source) for policy in policies.values()]
    with playing(source, players, cluster) as pool:
        played = [play(pool, source, each, count, seed, steps, compared=True) for each in players]
    named = dict(zip(policies, played, strict=True))
    return Comparison(
        {name: each.rewards for name, each in named.items()},
        {name: math.fsum(each.totals) / math.fsum(each.lengths) for name, each in named.items()},
    )
