"""The method's settings, and the one function that says which of them go together."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, SerializeAsAny, model_validator

from distampi.bellman.backups import Backup, Greedy, Minimax
from distampi.core.errors import SettingsError
from distampi.core.spaces import MOST_ACTION_AXES, Box, Domain, Joint
from distampi.core.spec import FROM_NUMPY, Function, Spec
from distampi.evaluation import Evaluation, Rollout
from distampi.evaluation.falkon import Falkon
from distampi.rkhs.grid import Grid
from distampi.rkhs.kernels import Kernel, needs_grid
from distampi.rkhs.nystrom import Nystrom

MOST_ACTIONS, MOST_CHOICES = 4096, 32
#: The budget of a run that has neither `n` nor `seconds`.
SECONDS = 60.0

_Size = Annotated[int, Field(ge=2, le=10**13), FROM_NUMPY]
_Backup = Annotated[Backup, SerializeAsAny(), BeforeValidator(Backup.named)]
_Kernel = Annotated[Kernel, SerializeAsAny(), BeforeValidator(Kernel.named)]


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
    backup: _Backup | None = None
    kernel: _Kernel | None = None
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

    def extensions(self) -> dict[str, Any]:
        """The kernel and the backup, if they are of the user's own classes."""
        both = {"kernel": self.kernel, "backup": self.backup}
        return {name: each for name, each in both.items() if each and each.is_users}

    def functions(self) -> list[Any]:
        """The user's own functions among the settings."""
        return [f for f in (self.initial_q, getattr(self.backup, "reference", None)) if callable(f)]


class Settings(AMPI):
    """A method with every setting of the regression filled in."""

    n: _Size
    evaluation: Evaluation
    backup: _Backup
    kernel: _Kernel
    basis: Annotated[Nystrom | Grid, Field(discriminator="kind")]
    ridge: PositiveFloat

    @staticmethod
    def of(method: AMPI, domain: Domain, **chosen: Any) -> "Settings":
        return Settings(**dict(method) | chosen | dict[str, Any](backup=method.backup_for(domain)))


def grid_obstacle(method: AMPI, domain: Domain) -> str | None:
    """Why the grid basis cannot be used, if it cannot."""
    if isinstance(method.evaluation, Falkon):
        return "has no centres for Falkon to fit"
    return Grid.obstacle(method.kernel, domain)


def check_supported(
    method: AMPI, domain: Domain, logged: bool = False, fitted: Domain | None = None
) -> None:
    """Refuse a combination that cannot be solved, and say what can.

    With hints, `fitted` is the domain of the regression.
    """
    actions, backup, criterion = domain.actions, method.backup_for(domain), domain.criterion
    evaluation, kernel = method.evaluation or Rollout(), method.kernel
    obstacle, regular = (
        grid_obstacle(method, fitted or domain),
        method.basis and method.basis.regular,
    )
    unsuited = backup.obstacle(domain)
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
            criterion.gamma == 1 and evaluation.horizon == math.inf,
            f"LSTD and BRM need a discount, and this is {criterion}. Leave evaluation out.",
        ),
        (
            fitted is not None and callable(method.initial_q),
            "With hints, only the rest of Q is fitted, so initial_q can only be a number.",
        ),
        (
            logged and (getattr(method.evaluation, "steps", None) or 1) > 1,
            "A log holds no rollouts of the policy, so `steps` must be 1. For longer steps use "
            "LSTD or BRM, or leave evaluation out.",
        ),
        (unsuited is not None, unsuited),
        (
            isinstance(evaluation, Falkon) and bool(kernel and kernel.is_users),
            "Falkon has only its own kernels. Use Rollout, which solves the same regression.",
        ),
        (
            isinstance((fitted or domain).actions, Box) and isinstance(evaluation, Falkon),
            "Falkon fits one function per action, so it cannot do a Box of actions. Use Rollout.",
        ),
        (
            backup.accumulates and callable(method.initial_q),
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
            bool(regular) and obstacle is not None,
            f"Grid {obstacle}. Use Nystrom, or leave basis out.",
        ),
        (
            needs_grid(kernel) and (regular is False or obstacle is not None),
            "Nystrom needs a profile that it can compile, so Matern.nu must be 0.5, 1.5 or 2.5. "
            "Other kernels need Grid" + (f", which {obstacle}." if obstacle else "."),
        ),
    ]
    for refused, message in refusals:
        if refused:
            raise SettingsError(message)
    if isinstance(method.evaluation, Falkon):
        method.evaluation.require()
    if kernel and kernel.is_users:
        box = (fitted or domain).states
        kernel.completed().check(box.dim + len(box.periodic))
        if not needs_grid(kernel):
            _ = kernel.formula  # it raises if the profile cannot be compiled
