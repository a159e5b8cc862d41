"""The result of `diagnose`, and its words."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distampi.core.spaces import Domain
from distampi.text import naming, showing


class Mistake(NamedTuple):
    """A state that the policy visits, its action there, and what a better one would gain."""

    state: list[float]
    period: int | None
    action: Any
    better: Any
    gain: float


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The first six are about the starts. For the average reward, values are per step."""

    #: The mean return from `initial_states` (or τ), and its 95% confidence interval. A regularised
    #: policy's includes its bonuses, as its value does.
    policy_return: float
    return_interval: tuple[float, float]
    #: What Q claims for it.
    claimed_value: float
    #: The likely V* − V^π, and an upper limit on V* at 97.5%.
    policy_loss_estimate: float
    upper_bound: float
    #: Where most is lost, the worst first.
    mistakes: list[Mistake]
    #: δ = ‖TQ − Q‖∞, its Monte Carlo standard error, and the pair at which it peaks.
    residual: float
    residual_error: float
    residual_state: list[float]
    residual_action: Any
    #: The likely size of ‖Q − Q*‖∞, and a bound on it.
    error_estimate: float
    error_bound: float
    #: A bound on the value that the policy loses, from any state.
    policy_loss_bound: float
    #: The share of the states that the policy visits where τ draws samples (Assumption 4).
    #: The bounds say little of the rest.
    coverage: float
    simulator_steps: int
    domain: Domain = field(kw_only=True)

    def facts(self) -> dict[str, str]:
        """Its figures in words, from those that a decision rests on."""
        (low, high), names, space = (
            self.return_interval,
            self.domain.states.names,
            self.domain.actions,
        )
        unit, room = " a step" * self.domain.average, self.upper_bound - self.policy_return
        facts = {
            "return": f"{self.policy_return:.5g}{unit} (95% interval {low:.5g} to {high:.5g})",
            "Q claims": f"{self.claimed_value:.5g}",
            "likely loss": showing.rounded(self.policy_loss_estimate),
            "upper bound": _bound(
                self.upper_bound, f"{self.upper_bound:.5g}, or {showing.rounded(room)} more"
            ),
        }
        for rank, each in enumerate(self.mistakes[:3], 1):
            when = "" if each.period is None else f" in period {each.period}"
            facts[f"mistake {rank}"] = (
                f"at {naming.point(names, each.state)}{when}: {naming.action(space, each.better)} "
                f"gains {showing.rounded(each.gain)} over {naming.action(space, each.action)}"
            )
        size = showing.give_or_take(self.residual, self.residual_error)
        state = naming.point(names, self.residual_state)
        action = naming.action(space, self.residual_action)
        return facts | {
            "Bellman residual": f"{size}, at {state} with the action {action}",
            "error estimate": f"{self.error_estimate:.3g}",
            "error bound": _bound(
                self.error_bound, f"{self.error_bound:.3g} (statistical, not a proof)"
            ),
            "policy loss bound": _bound(self.policy_loss_bound, f"{self.policy_loss_bound:.3g}"),
            "coverage": f"{self.coverage:.1%} of the visited states",
        }

    def __repr__(self) -> str:
        return showing.as_text(self.facts().items())

    def _repr_html_(self) -> str:
        return showing.as_html(self.facts().items())


def _bound(value: float, words: str) -> str:
    return words if value < math.inf else "none"
