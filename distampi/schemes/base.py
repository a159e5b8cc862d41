"""What the loop asks of a scheme, and what the two schemes share."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from distampi.bellman.backups import Backup
from distampi.bellman.policy import Policy
from distampi.bellman.support import Support
from distampi.core.batch import Batch
from distampi.core.errors import DivergenceError
from distampi.core.spaces import Array
from distampi.data.folder import Folder
from distampi.data.simulated import Simulated
from distampi.data.source import Archive, Draw, Source, generator
from distampi.data.twice import Twice, differ
from distampi.logs.source import Logged
from distampi.method import AMPI, Settings
from distampi.rkhs.actions import OneHot, action_count
from distampi.rkhs.basis import Basis, Fit
from distampi.rkhs.function import GivenQ, QFunction
from distampi.rkhs.kernels import Kernel
from distampi.runtime.pool import Ledger, Pool, Pooled
from distampi.solutions.solution import Solution, Status
from distampi.system.budget import Budget
from distampi.tuning.rules import kernel_axes

PROBES = 2048


class Iteration(NamedTuple):
    """What one did: its samples, m, basis and last fit, and other columns of the history."""

    samples: Ledger
    steps: float
    basis: Basis
    fit: Fit
    figures: dict[str, Any]


class Scheme(Protocol):
    @property
    def state(self) -> Any:
        """A dataclass of all that the next iteration depends on. A checkpoint stores it."""

    def iterate(self) -> Iteration: ...

    @property
    def status(self) -> Status: ...

    @property
    def iterations_left(self) -> int:
        """A guess, which leaves out stages that are not yet decided on."""

    @property
    def complaint(self) -> str | None:
        """Why the answer failed its check, if it has."""

    @property
    def answer(self) -> tuple[Policy | tuple[Policy, ...], Settings]:
        """What the run would return if it stopped now."""


@dataclass
class Run:
    """A run's fixed parts, and what its current iteration has spent. `method` is as given."""

    method: AMPI
    source: Source
    pool: Pool
    seed: int
    #: The run's folder, if rollouts are to be kept.
    keep_in: Folder | None = None
    budget: Budget = field(default_factory=Budget)
    #: The samples of a full-size iteration. Within a budget they grow.
    n: int = 0
    #: The most steps of an episode that checks a policy, where no discount ends it sooner.
    longest: int = 1000
    ledgers: list[Ledger] = field(default_factory=list)
    setup_seconds: float = 0.0

    def __post_init__(self) -> None:
        self.fitted = self.source.fitted

    @cached_property
    def backup(self) -> Backup:
        return self.method.backup_for(self.source.domain)

    @property
    def seconds(self) -> float | None:
        return self.method.budget

    @property
    def quasi_random(self) -> bool:
        return isinstance(self.source, Simulated) and self.method.quasi_random is not False

    @cached_property
    def pairs(self) -> Batch:
        """Fixed pairs from τ."""
        return self.source.pilot(PROBES, generator(self.seed, "probes"))

    @cached_property
    def probes(self) -> Batch:
        """The same as the regression sees them, at which changes of Q are measured."""
        return Batch(*self.source.hints.view(*self.pairs[:2]))

    def lengths(self, kernel: Kernel) -> Array:
        """The distances along the regression's axes within which rows count as neighbours."""
        box = (domain := self.fitted.domain).states
        lengths = kernel.lengthscales(kernel_axes(domain))[: box.dim].copy()
        lengths[list(box.categorical)] = lengths.min() / 16  # each has a law of its own
        return lengths * box.width

    def small(self, n: int) -> int | None:
        """The rows of a block of so many samples, if the simulator is slow."""
        return self.source.blocks_for(n) if isinstance(self.source, Simulated) else None

    def limited(self, status: Status, iteration: int) -> Status:
        """`status`, unless the run must stop unfinished at the method's `iterations`."""
        stopped = iteration >= (self.method.iterations or math.inf)
        return "iteration_limit" if stopped and status == "unfinished" else status

    def has_noise(self, t: int | None = None) -> bool:
        """Whether it is a simulator, and some pairs give two different transitions."""
        if not isinstance(self.source, Simulated):
            return False
        rows = min(self.n, PROBES) if self.seconds else PROBES
        return bool(self.samples(Twice(self.seed, rows, self.small(rows) or rows, t)).sum(differ))

    @property
    def common(self) -> Support | None:
        """A log's common actions, if it has rare ones too. A regularised policy needs them all."""
        greedy = isinstance(self.source, Logged) and self.backup.maximises
        return self.source.common if greedy else None  # type: ignore[attr-defined]

    def at_probes(self, q: QFunction | GivenQ) -> Array:
        return q(self.probes.states, self.probes.actions)

    def samples(self, draw: Draw, *, keep: bool = False) -> Pooled:
        samples = Pooled(self.pool, draw, keep=keep)
        self.ledgers.append(samples.ledger)
        return samples

    def archive(self, iteration: int, steps: int) -> Archive | None:
        scale = self.source.log.scale if isinstance(self.source, Logged) else None
        return Archive(self.keep_in, iteration, steps, scale) if self.keep_in else None

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Count the time as set-up, but for that of passes over the samples."""

        def clock() -> float:
            return time.perf_counter() - sum(ledger.seconds for ledger in self.ledgers)

        started = clock()
        yield
        self.setup_seconds += clock() - started

    def policy(
        self, q: QFunction | GivenQ, earlier: QFunction | None = None, t: int | None = None
    ) -> Policy:
        hints = self.source.hints.at(t)
        support = self.source.support if self.backup.improves else None
        return Policy(
            q,
            self.backup,
            earlier,
            support=support,
            hints=hints if hints or t is not None else None,
        )

    def initial_q(self, zero: QFunction) -> QFunction | GivenQ:
        """Q₀, with the action features of this function."""
        given = self.method.initial_q
        if not callable(given):
            return QFunction(zero.features, zero.actions, zero.weights, given or 0.0)
        owner = getattr(given, "__self__", None)
        same = isinstance(owner, Solution) and owner.domain == self.source.domain
        if same and isinstance(zero.actions, OneHot):
            return owner.policy.q  # type: ignore[union-attr]  # it needs no checks, and no threads
        return GivenQ(given, zero.actions)

    def offset_noise(self, fit: Fit, n: float) -> float:
        """The noise in the mean of one fit to n samples, where the policy goes.

        Only one action's samples count there, in part of the states.
        """
        return fit.noise / math.sqrt(n / (1.5 * max(action_count(self.fitted.domain), 2)))

    def watch(self, values: Array, rewards: list[float], start: float, iteration: int) -> None:
        """Raise if Q is far beyond both `start` and all that these rewards allow."""
        low, high = (end * self.source.domain.criterion.length for end in rewards)
        if not (reached := float(np.abs(values).max())) <= 10 * max(-low, high, start):
            repair = "leave out literal=True" if self.method.literal else "use more samples"
            raise DivergenceError(
                f"The run diverged: in iteration {iteration}, |Q| reached {reached:.3g}, though "
                f"the rewards allow only [{min(low, rewards[0]):.3g}, {max(high, rewards[1]):.3g}]"
                ". Kernel regression can expand the sup norm. Use a larger ridge, a rougher kernel "
                f"or more rollout steps, or {repair}."
            )
