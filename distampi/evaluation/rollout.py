"""Policy evaluation for finite m: regress on m-step rollouts (Algorithm 1)."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import with_targets
from distampi.core.batch import Batch, Samples
from distampi.core.spec import FROM_NUMPY, Spec
from distampi.data.source import Labelling
from distampi.rkhs.basis import Basis, Fit
from distampi.rkhs.function import QFunction

Steps = Annotated[int, Field(ge=1, le=100_000), FROM_NUMPY]


class Regression(Spec):
    """What the evaluations for finite m share."""

    steps: Steps | None = None
    one_pass: ClassVar[bool] = True

    @property
    def horizon(self) -> float:
        """The paper's m."""
        return self.steps or 1

    @property
    def rollout_steps(self) -> int:
        return self.steps or 1

    def labelling(self, policy: Policy) -> Labelling:
        return Labelling(policy, with_targets, ("states", "actions", "targets"))


class Rollout(Regression):
    """Fit equation 8 to the targets of equation 7. `steps` is m; 1 is fitted value iteration."""

    kind: Literal["rollout"] = "rollout"

    def fit(
        self, basis: Basis, samples: Samples, start: QFunction, probes: Batch, *, centred: bool
    ) -> Fit:
        return basis.regress(samples, start, centred=centred)
