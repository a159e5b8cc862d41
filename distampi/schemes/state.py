"""All that the default's next iteration depends on."""

from dataclasses import dataclass, field, replace
from typing import Any

from distampi.bellman.policy import Policy
from distampi.core.spaces import Array
from distampi.method import Settings
from distampi.rkhs.function import QFunction
from distampi.rkhs.kernels import Kernel
from distampi.schemes.base import Run
from distampi.schemes.check import Check
from distampi.schemes.stages import Score
from distampi.solutions.solution import Status
from distampi.tuning.building import zero_q


@dataclass
class Answer:
    """A policy and the settings that gave it, without the user's code. At first it is empty."""

    q: QFunction | None = None
    earlier: QFunction | None = None
    limits: tuple[float, float] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    #: On a log with rarely tried actions, where the policy may take those.
    admitted: Array | None = None
    gain: float | None = None

    @staticmethod
    def of(policy: Policy, used: Settings) -> "Answer":
        assert isinstance(policy.q, QFunction)
        chosen = {"n", "quasi_random", "evaluation", "kernel", "ridge", "basis"}
        settings = used.model_dump(mode="json", include=chosen, exclude_none=True)
        admitted = policy.support.admitted if policy.support else None
        return Answer(policy.q, policy.earlier, policy.limits, settings, admitted, policy.gain)

    def shifted(self, shift: float) -> "Answer":
        """With a constant added to Q, and room for that in the limits."""
        assert self.q
        assert self.limits
        low, high = self.limits
        q = replace(self.q, offset=self.q.offset + shift)
        return replace(self, q=q, limits=(low + min(shift, 0), high + max(shift, 0)))

    def policy(self, run: Run, t: int | None = None) -> Policy:
        q = self.q or run.initial_q(zero_q(run.method, run.fitted.domain))
        limits = self.limits and (self.limits[0], self.limits[1])  # a checkpoint has a list
        policy = replace(run.policy(q, self.earlier, t), limits=limits, gain=self.gain)
        if not (common := run.common):
            return policy
        return replace(policy, support=replace(common, admitted=self.admitted))

    def used(self, run: Run) -> Settings:
        kernel = Kernel.restored(self.settings["kernel"], run.method.kernel)
        return Settings.of(run.method, run.source.domain, **self.settings | {"kernel": kernel})


@dataclass
class DefaultState:
    iteration: int = 0
    status: Status = "unfinished"
    #: Whether the simulator has noise, and the lowest and the highest reward seen.
    noisy: bool = False
    rewards: list[float] = field(default_factory=list)
    #: The stage, which is negative in the warm-up; why it begins; its iterations so far; and its m.
    stage: int = 0
    reason: str | None = "start"
    count: int = 0
    steps: int = 1
    #: The statistical error of its fits, as a share of that of independent samples.
    share: float = 1.0
    #: The mean of the stage's iterations, and the best of all the means that were checked.
    current: Answer = field(default_factory=Answer)
    score: Score | None = None
    best: Answer | None = None
    best_score: Score | None = None
    #: A full-size iteration's samples, and the answer before they last grew.
    n: int = 0
    earlier: Answer | None = None
    #: Whether the stage has gained on those before it.
    gained: bool = False
    #: The episodes of each check, their most steps, and the return of random actions.
    episodes: int = 0
    longest: int = 0
    random: Check | None = None
    #: Whether samples follow the policy, and states that it visited: half of them under the last.
    follows: bool = False
    visited: Array | None = None

    @property
    def on_policy(self) -> bool:
        return self.follows and self.stage > 0

    def begin_stage(self, reason: str) -> None:
        self.stage, self.reason, self.count = self.stage + 1, reason, 0
        self.score, self.gained = None, False
