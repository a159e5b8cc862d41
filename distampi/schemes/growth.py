"""Within a budget of time, the default solves with a small n, and then again with ever more."""

import math
from dataclasses import replace

import numpy as np

from distampi.bellman.policy import candidates
from distampi.bellman.rollouts import values
from distampi.data.simulated import Simulated
from distampi.schemes.base import Run
from distampi.schemes.stages import ACCURATE, FORGETTINGS
from distampi.schemes.state import DefaultState
from distampi.tuning import capacity, selection

#: Each round has up to so many times the samples of the last.
FACTOR = 4
#: A stage is cut short while there is time for so many more of its iterations.
HURRY = 12
#: More samples would not help once a round moves the values by less than this share of the scale.
#: The first holds if the budget was left out, and the second if it was given.
ENOUGH, ENOUGH_IF_GIVEN = 0.002, 0.00001
#: The simulator may take this share of the budget for the first round's n steps.
_FIRST_SHARE = 0.005
_FEWEST = 256


def first_size(run: Run) -> int:
    """The pilot sample's, or less if the simulator is slow. A log's first round has more."""
    most = run.method.n or math.inf
    if not run.seconds:
        return int(most)
    wanted = selection.pilot_size(run.fitted.domain, 2**62)
    if run.source.hints.has("afterstate"):
        wanted //= max(1, candidates(run.source.domain.actions) // 8)
    if run.source.rows:
        return int(most if most < 4 * FACTOR * wanted else FACTOR * wanted)
    return int(min(most, wanted, affordable(run)))


def affordable(run: Run, times: float = 1) -> int:
    """The samples that a first round can simulate so many times."""
    assert isinstance(run.source, Simulated)
    each = run.source.simulator.pace.seconds * times
    steps = _FIRST_SHARE * (run.seconds or math.inf) * run.pool.threads / each
    return max(2 ** int(math.log2(max(steps, 1))), _FEWEST)


def _most(run: Run) -> float:
    room = run.pool.capacity() // (2 * capacity.row_bytes(run.fitted.domain, relabelled=True))
    return min(run.method.n or math.inf, room) if run.seconds else run.method.n or 0


def _enough(run: Run) -> float:
    return ENOUGH_IF_GIVEN if run.method.seconds else ENOUGH


def next_sweep(run: Run, seconds: float, moved: float) -> int:
    """The samples of the sweep after one that took so long, and `moved` the claim by this share.

    A sweep that is cut off is lost, so it has to fit. 0 means that more samples would not help.
    """
    if not run.seconds:
        return int(_most(run))
    if moved < _enough(run):
        return 0
    # The centres grow like √n, so the time may grow like n^1.5.
    factor = min(max(0.9 * run.budget.left / seconds, 0) ** (1 / 1.5), 2 * FACTOR)
    return int(min(factor * run.n, _most(run))) if factor > 1.25 else run.n


def may_grow(run: Run) -> bool:
    return bool(run.seconds) and run.n < _most(run)


def hurries(run: Run, seconds: float) -> bool:
    """Whether, where an iteration takes so long, the time left is better spent on a larger n."""
    return may_grow(run) and run.budget.left > HURRY * seconds


def grow(run: Run, state: DefaultState, seconds: float) -> None:
    """A round has ended. Begin the next from its answer, unless more samples would not help.

    Its last iteration took so many `seconds`.
    """
    most, answer = _most(run), state.best or state.current
    if not may_grow(run) or _settled(run, state):
        return
    state.n = int(min(state.n * (FACTOR if hurries(run, seconds) else 2), most))
    state.status, state.current, state.earlier = "unfinished", answer, answer
    state.steps = answer.settings["evaluation"].get("steps", 1)
    state.stage = min(state.best_score.stage, 1) - 1 if state.best_score else -1
    state.begin_stage("more samples")
    if state.best_score:
        state.best_score = replace(state.best_score, stage=state.stage)


def _settled(run: Run, state: DefaultState) -> bool:
    """Whether the round's answer is the last one's, where its policy goes or else on τ."""
    score, answer = state.best_score, state.best or state.current
    if not (state.earlier and score and state.status == "converged" and score.within(ACCURATE, 0)):
        return False
    if answer.settings["n"] < run.n:  # the round found no better policy
        return not run.method.seconds
    visited = state.visited if state.follows and score.stage > 0 else None
    states = run.pairs.states if visited is None else visited[:2048]
    mask = run.source.feasible(states)
    now, before = (values(each.policy(run), states, mask) for each in (answer, state.earlier))
    scale = score.scale * (run.longest / FORGETTINGS if run.source.domain.average else 1)
    return float(np.abs(now - before).mean()) <= _enough(run) * scale
