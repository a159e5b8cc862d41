"""What the two judges share: a check's score, and how a run ends."""

import math
from typing import Any, NamedTuple

from distampi.bellman.policy import Policy
from distampi.data.source import Draw
from distampi.rkhs.basis import Fit
from distampi.schemes.base import Run
from distampi.schemes.check import Check
from distampi.schemes.regression import Regression
from distampi.schemes.stages import ACCURATE, Score
from distampi.schemes.state import DefaultState

Figures = dict[str, Any]


class Outcome(NamedTuple):
    """An iteration's samples and last fit, before that is averaged with the earlier ones."""

    draw: Draw
    regression: Regression
    policy: Policy
    fit: Fit
    #: The standard deviation that noise leaves in the offset of the stage's mean.
    level_error: float
    #: Its fits, and the seconds that it has taken so far.
    fits: int
    seconds: float


def gain_over(found: Check, random: Check | None) -> float:
    """The policy's gain over random actions, if that is clear."""
    if not random:
        return math.inf
    gain, error = abs(found.earned - random.earned), math.hypot(found.error, random.error)
    return gain if gain > 3 * error + 1e-6 * found.stakes else math.inf


def scale_of(run: Run, found: Check, gain: float, fit: Fit) -> float:
    """The policy's `gain` on random actions, but at most the stakes."""
    spread = 0.0 if run.source.domain.average else float(run.at_probes(fit.q).std())
    return min(gain, found.stakes) + 1e-3 * spread + 1e-300


def scored(run: Run, stage: int, found: Check, gain: float, outcome: Outcome) -> Score:
    fit = outcome.fit
    noise = math.hypot(outcome.level_error, fit.statistical_error * (not run.source.domain.average))
    return Score(found, stage, scale_of(run, found, gain, fit), noise, fit.statistical_error)


def figures_of(found: Check) -> Figures:
    return {"claimed": found.claimed, "earned": found.earned}


def finish(run: Run, state: DefaultState, failed: Score | None) -> Figures:
    state.status = "inaccurate" if failed else "converged"
    return {"reason": complaint(run, failed)} if failed else {}


def complaint(run: Run, failed: Score) -> str:
    """The figures of a check that failed, and the likely repair."""
    where = "a step" if run.source.domain.average else "at the starts"
    found, logged = failed.check, run.source.rows is not None
    more, doubt = "Raise `seconds`." if run.seconds else "Raise n.", ""
    repair = f"{more} If only the returns matter, give `initial_states` and no `sample_states`."
    lead = "The check failed"
    if logged:
        if failed.noise > ACCURATE * failed.scale:
            lead = "The log is too noisy to confirm Q"
        doubt = f" The log's noise alone can move the claim by {failed.noise:.2g}."
        repair = "Log more rows where the policy goes; `coverage` shows what the log holds."
    elif abs(found.outside) > ACCURATE * failed.scale / 2:
        repair = (
            f"Its paths leave the box, where Q is off by {abs(found.outside):.3g} in all. Widen "
            "the box, or keep the states inside it."
        )
    elif run.source.domain.criterion.total and found.left > 0.05:
        repair = f"{found.left:.0%} of its episodes do not end. Charge for each step, or discount."
    elif run.source.hints.has("afterstate"):
        repair = (
            f"{run.source.name}.afterstate may lose something that matters: two pairs with one "
            "afterstate must have the same law of next states, and the same mean reward beyond "
            f"`known_reward`. If it does not: {more}"
        )
    elif run.source.steerable:
        repair = f"{more} A thin wall or a sharp edge may be too fine for the basis."
    return (
        f"{lead}: Q claims {found.claimed:.4g} {where}, and by "
        f"{'held-out rows' if logged else 'fresh episodes'} its policy earns {found.earned:.4g} ± "
        f"{2 * found.error:.2g}, where {ACCURATE * failed.scale:.2g} is allowed.{doubt} {repair}"
    )
