"""The method's settings, and the one function that says which of them go together."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from distampi.bellman.backups import KL, Backup, Given, Greedy, Minimax, MirrorDescent
from distampi.errors import SettingsError
from distampi.evaluation import Evaluation, Rollout
from distampi.evaluation.falkon import Falkon
from distampi.rkhs.grid import MOST_AXES, Grid
from distampi.rkhs.kernels import CLOSED_FORMS, Kernel, Matern
from distampi.rkhs.nystrom import Nystrom
from distampi.spaces import MOST_ACTION_AXES, Box, Domain, Joint
from distampi.spec import FROM_NUMPY, Function, Spec

MOST_ACTIONS, MOST_CHOICES = 4096, 32
#: The budget of a run that has neither `n` nor `seconds`.
SECONDS = 60.0

_Size = Annotated[int, Field(ge=2, le=10**13), FROM_NUMPY]


class PaperRidge(Spec):
    """Equation 11: λ = c₀·(log n / n)^(2α/(2α + d)), with α = ν + d/2.

    For the Gaussian kernel, α is infinite and λ = c₀·log n / n.
    """

    kind: Literal["paper"] = "paper"
    c0: PositiveFloat = 0.1

    def __call__(self, n: int, nu: float, dim: int) -> float:
        return self.c0 * (math.log(n) / n) ** (1 - dim / (2 * (nu + dim)))


def _q_of(initial: Any) -> Any:
    """A solution stands for its Q."""
    return getattr(initial, "q", initial)


class AMPI(Spec):
    """Approximate modified policy iteration. A setting that is left out is chosen.

    n
        The samples in each iteration: exactly so many if `literal`, otherwise at most.
    seconds
        A budget of wall time, in which n grows. Without it and without `n`, the budget is a minute.
    iterations
        K: exactly so many if `literal`, otherwise at most.
    evaluation, backup
        How Q is fitted, and how it gives a policy.
    kernel, basis, ridge
        The RKHS, the finite span that stands in for it, and λ.
    initial_q
        Q₀: a number, a `Solution`, or a function like `Solution.q`.
    quasi_random
        Whether a simulator's states and noise are spread evenly. They are, unless it is False.
    small_blocks
        Whether samples come in many small blocks. Left out, they do if the simulator is slow.
    literal
        Run the paper's algorithm as printed, with no offset, weights, limits, averaging,
        stages or checks.
    """

    kind: Literal["ampi"] = "ampi"
    n: _Size | None = None
    seconds: PositiveFloat | None = None
    iterations: Annotated[int, Field(ge=1)] | None = None
    evaluation: Evaluation | None = None
    backup: Backup | None = None
    kernel: Kernel | None = None
    basis: Annotated[Nystrom | Grid, Field(discriminator="kind")] | None = None
    ridge: PositiveFloat | PaperRidge | None = None
    initial_q: Annotated[float | Function | None, BeforeValidator(_q_of)] = None
    quasi_random: bool | None = None
    small_blocks: bool | None = None
    literal: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.literal and (self.n is None or self.quasi_random):
            raise SettingsError(
                "literal=True draws n independent samples in each iteration, so it needs `n`, and "
                "cannot be `quasi_random`."
            )
        return self

    @property
    def size(self) -> int:
        """`n`, where it cannot be left out."""
        if self.n is None:
            raise SettingsError("A study needs n. Give it in the method, or sweep over it.")
        return self.n

    @property
    def budget(self) -> float | None:
        """In seconds."""
        return self.seconds or (None if self.n else SECONDS)

    def backup_for(self, domain: Domain) -> Backup:
        return self.backup or (Minimax() if isinstance(domain.actions, Joint) else Greedy())

    def functions(self) -> list[Any]:
        """The user's own code among the settings."""
        return [f for f in (self.initial_q, getattr(self.backup, "reference", None)) if callable(f)]


class Settings(AMPI):
    """A method with every setting of the regression filled in."""

    n: _Size
    evaluation: Evaluation
    backup: Backup
    kernel: Kernel
    basis: Annotated[Nystrom | Grid, Field(discriminator="kind")]
    ridge: PositiveFloat

    @staticmethod
    def of(method: AMPI, domain: Domain, **chosen: Any) -> "Settings":
        return Settings(**dict(method) | chosen | dict[str, Any](backup=method.backup_for(domain)))


def needs_grid(method: AMPI) -> bool:
    """Whether the kernel has no closed form for the fused loops."""
    return isinstance(method.kernel, Matern) and method.kernel.nu not in (None, *CLOSED_FORMS)


def grid_obstacle(method: AMPI, domain: Domain) -> str | None:
    """Why the grid basis cannot be used, if it cannot."""
    if domain.states.dim > MOST_AXES:
        return f"takes up to {MOST_AXES} axes of states, not {domain.states.dim}"
    if isinstance(domain.actions, Box):
        return "takes finite actions only"
    if domain.states.categories.any():
        return "takes no categorical axis of more than two values"
    if isinstance(method.evaluation, Falkon):
        return "has no centres for Falkon to fit"
    return None


def check_supported(
    method: AMPI, domain: Domain, logged: bool = False, fitted: Domain | None = None
) -> None:
    """Refuse a combination that cannot be solved, and say what can.

    With hints, `fitted` is the domain of the regression.
    """
    actions, backup, criterion = domain.actions, method.backup_for(domain), domain.criterion
    continuous, evaluation = isinstance(actions, Box), method.evaluation or Rollout()
    name, obstacle = type(backup).__name__, grid_obstacle(method, fitted or domain)
    refusals = [
        (
            method.literal and not criterion.discounted,
            f"The printed algorithm needs a discount and no last period, and this is {criterion}. "
            "Leave out literal=True.",
        ),
        (
            bool(criterion.periods) and (evaluation.horizon > 1 or isinstance(evaluation, Falkon)),
            "Backward induction fits single steps by its own solver. Leave evaluation out.",
        ),
        (
            bool(criterion.periods) and method.initial_q is not None,
            "Backward induction starts from the problem's final_value. Leave initial_q out.",
        ),
        (
            bool(criterion.periods) and isinstance(backup, MirrorDescent),
            "With a finite horizon, Greedy gives MirrorDescent's limit in one sweep. Use that.",
        ),
        (
            criterion.gamma == 1 and evaluation.horizon == math.inf,
            f"LSTD and BRM need a discount, and this is {criterion}. Leave evaluation out.",
        ),
        (
            fitted is not None and callable(method.initial_q),
            "With hints, only the rest of Q is fitted, so initial_q can only be a number.",
        ),
        (
            isinstance(actions, Box) and bool(actions.integer) and hasattr(backup, "temperature"),
            f"{name} cannot integrate over an integer axis of actions. Use Discrete or Hybrid.",
        ),
        (
            logged and (getattr(method.evaluation, "steps", None) or 1) > 1,
            "A log holds no rollouts of the policy, so `steps` must be 1. For longer steps use "
            "LSTD or BRM, or leave evaluation out.",
        ),
        (
            isinstance(actions, Joint) and not isinstance(backup, Minimax | Given),
            f"{name} does not solve games. With Joint actions use Minimax, or leave backup out.",
        ),
        (
            isinstance(backup, Minimax) and not isinstance(actions, Joint),
            "Minimax needs two players. Give the domain Joint actions, or leave backup out.",
        ),
        (
            continuous and isinstance(backup, MirrorDescent),
            "MirrorDescent needs Discrete actions. With a Box use Greedy, Entropy or KL.",
        ),
        (
            continuous and isinstance(backup, KL) and isinstance(backup.reference, tuple),
            "With a Box of actions, KL.reference must be a function (states, actions) → densities.",
        ),
        (
            isinstance((fitted or domain).actions, Box) and isinstance(evaluation, Falkon),
            "Falkon fits one function per action, so it cannot do a Box of actions. Use Rollout.",
        ),
        (
            isinstance(backup, MirrorDescent) and callable(method.initial_q),
            "MirrorDescent sums its iterates in the basis, so initial_q can only be a number.",
        ),
        (
            actions.quantity.dim > MOST_ACTION_AXES or len(actions.choices) > MOST_CHOICES
            if isinstance(actions, Box)
            else actions.n > MOST_ACTIONS,
            f"Actions are limited to {MOST_ACTIONS} finite ones, or a Box of {MOST_ACTION_AXES} "
            f"axes after up to {MOST_CHOICES} choices; got {actions}. Choose them in several "
            "steps.",
        ),
        (
            isinstance(method.basis, Grid) and obstacle is not None,
            f"Grid {obstacle}. Use Nystrom, or leave basis out.",
        ),
        (
            needs_grid(method) and (isinstance(method.basis, Nystrom) or obstacle is not None),
            "With Nystrom, Matern.nu must be 0.5, 1.5 or 2.5. Other values need Grid"
            + (f", which {obstacle}." if obstacle else "."),
        ),
    ]
    for refused, message in refusals:
        if refused:
            raise SettingsError(message)
    if isinstance(method.evaluation, Falkon):
        method.evaluation.require()
