"""The default iteration where the error comes from the basis, and not from noise.

There extrapolation overshoots, and an action's effect may be smaller than the basis can show. So
rollouts grow until they cross the distance between centres, and each is fitted many times. It goes
in turns, each with its own samples, kernel and centres. If the problem says where episodes start,
later turns sample where the policy goes, and the answer is that of the turn with the best returns.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distampi.batch import Tally
from distampi.bellman.backups import Minimax
from distampi.data import episodes
from distampi.data.replay import Design, Guide, Replayed
from distampi.data.simulated import Simulated
from distampi.data.source import Source, generator
from distampi.rkhs.basis import Fit
from distampi.rkhs.function import QFunction
from distampi.runtime.pool import Pooled
from distampi.schemes.averaging import blend
from distampi.schemes.base import Context, State
from distampi.schemes.contest import Contest
from distampi.schemes.safe import Safe
from distampi.schemes.settling import Settling, rms
from distampi.solution import Status
from distampi.spaces import Array, Box
from distampi.tuning import coarseness
from distampi.tuning.tuner import Tuner

#: The share of the horizon that one epoch's fits cover, and the most fits in one.
_EPOCH, _MOST_FITS = 0.25, 16
_MOST_EPOCHS = 24
_EPISODES, _ANCHORS = 256, 16384
_DEBUG = __import__("os").environ.get("DBG")


@dataclass
class RefiningState(State):
    turn: int = 0
    rung: int = -1
    #: Whether the turn has yet to choose its settings.
    stale: bool = True
    choices: dict[str, Any] = field(default_factory=dict)
    #: Whether the last turn's fits missed much of Q. A smooth kernel would ring around that.
    rough: bool = True
    #: States that the turns' policies visited, and the centres of a turn that samples near them.
    anchors: Array | None = None
    centers: Array | None = None
    #: The Q whose policy this epoch's rollouts follow, and the fits that it has had.
    guide: QFunction | None = None
    epoch: int = 0
    fits: int = 0
    #: The turn's finished epochs, and a running mean of their last iterates.
    epochs: int = 0
    mean: QFunction | None = None
    contest: dict[str, Any] = field(default_factory=dict)
    finished: bool = False


class Refining(Safe):
    state: RefiningState

    def __init__(self, context: Context, stored: dict[str, Any]) -> None:
        super().__init__(context, RefiningState(**stored))
        self._contest = Contest(**self.state.contest)
        self._built = False
        self._sketch()
        if self.state.rung < 0:
            self.state.rung = self._lowest_rung()

    def _sketch(self) -> None:
        method, _, _, seed = self.context
        self._tuner = Tuner(method, self._replayed(None), seed, self.state.choices)

    def _replayed(self, guide: Guide | None) -> Source:
        state, (_, source, _, seed) = self.state, self.context
        if not isinstance(source, Simulated):
            return source
        design = Design(seed, state.turn + 1, self.n, state.anchors)
        return Replayed(source, design, guide, state.choices.get("exact", False))

    @property
    def source(self) -> Source:
        guide = self.state.guide or self.state.q
        return self._replayed(guide and Guide(self.policy_of(guide), self.state.epoch))

    @property
    def n(self) -> int:
        return self._size(max(self.state.rung, 0))

    @property
    def status(self) -> Status:
        if self.state.finished or self.state.iteration >= self.limit:
            return "converged" if self._contest.settled else "iteration_limit"
        return "unfinished"

    @property
    def answer(self) -> Any:
        return self.policy_of(self._contest.q or self.state.mean or self.start)

    @property
    def reported(self) -> Any:
        return self.used.replace(**self._contest.settings)

    def prepare(self) -> None:
        state = self.state
        if self._hurried and state.rung:
            self._begin_turn(0)
        if state.stale:
            self._sketch()
            self._choose()
        if not self._built:
            focused = state.anchors is not None
            self.adopt(self._tuner.detailed(self.n, focused), state.centers)
            self._built = True
        state.guide = state.guide or state.q

    def _choose(self) -> None:
        """m, then the kernel for targets of that length, then the centres."""
        state, tuner, policy = self.state, self._tuner, self._studied
        focused, source = state.anchors is not None, self.context.source
        if not (source.rows or isinstance(self.backup, Minimax)):  # frozen players can cycle
            reach = coarseness.steps_across(
                tuner.sketch, self.domain, coarseness.centers(source, self.n)
            )
            horizon = 1 / (1 - self.domain.gamma)
            least = math.ceil(_EPOCH * horizon / _MOST_FITS)
            tuner.choices.steps = int(np.clip(min(max(reach, least), horizon / 2), 1, 64))
        # Where the centres crowd, only the roughest kernel keeps them apart in float32. Along
        # continuous actions it would put every maximum on a centre.
        roughest = focused and not isinstance(self.domain.actions, Box)
        smoothest = (0.5 if roughest else 1.5) if state.rough else math.inf
        self.extra_steps += tuner.tally.steps + tuner.study(policy, smoothest)
        state.choices, state.stale, state.centers = vars(tuner.choices), False, None
        if focused:
            rng = generator(self.context.seed, "centers", state.turn)
            basis = tuner.detailed(self.n, focused).basis
            state.centers = coarseness.where_missed(basis, tuner.sketch, policy, self.source, rng)

    def advance(self, fit: Fit, change: Array, tally: Tally) -> None:
        state, steps = self.state, self.evaluation.horizon
        state.q, state.fits = self._levelled(fit, steps), state.fits + 1
        wanted = min(math.ceil(_EPOCH / (1 - self.domain.gamma) / steps), _MOST_FITS)
        if state.fits < wanted:
            return
        state.guide, state.epoch, state.fits = None, state.epoch + 1, 0
        state.mean, state.epochs = blend(state.mean, state.q, 2 / 3), state.epochs + 1
        seen = self._tuner.sketch
        now = state.q(seen.states[:2048], seen.actions[:2048])
        if _DEBUG and self._settling.marks:
            print(
                "   epoch",
                state.epochs,
                "move",
                rms(self._shape(now) - self._settling.marks[-1]),
                "noise",
                fit.noise,
            )
        slack = fit.statistical_error if self.context.source.rows else fit.noise / 2
        # The first turn only gives Q its shape.
        slack = max(slack, 0.1 * float(now.std()) * (not state.turn))
        settled = self._settling.settled(self._shape(now), slack + self._rounding(now), 1)
        state.rough = coarseness.misses_much(fit.noise, now)
        if settled or state.epochs >= _MOST_EPOCHS:
            self._end_turn(settled)
        state.settling = vars(self._settling)

    def _end_turn(self, settled: bool) -> None:
        state, (*_, pool, seed) = self.state, self.context
        assert state.mean is not None
        state.q = state.mean
        if state.rung or not state.turn:  # the first turn chose its kernel before Q had its shape
            self._begin_turn(max(state.rung - 1, 0))
            return
        played = None
        if self._steers:
            steps = episodes.horizon(self.domain.gamma, 0.001)
            samples = Pooled(pool, episodes.Episodes(seed, _EPISODES, self.policy, steps, _ANCHORS))
            played = episodes.gather(samples)
            self.extra_steps += samples.ledger.tally.steps
            if _DEBUG:
                print(
                    "   TURN",
                    state.turn,
                    played.returns.mean(),
                    played.returns.std(),
                    len(played.visited),
                )
        state.finished = not self._contest.enter(
            state.q, self.used, settled, played and played.returns
        )
        state.contest = vars(self._contest)
        if played and not state.finished:
            kept = [] if state.anchors is None else [state.anchors]
            pooled, rng = np.vstack([*kept, played.visited]), generator(seed, "anchors", state.turn)
            state.anchors = rng.permutation(pooled)[: 2 * _ANCHORS]
            self._begin_turn(0)

    def _begin_turn(self, rung: int) -> None:
        state = self.state
        state.turn, state.rung, state.stale, self._built = state.turn + 1, rung, True, False
        state.guide, state.epoch, state.fits = None, state.epoch + 1, 0
        state.mean, state.epochs, self._settling = None, 0, Settling()
        state.settling = vars(self._settling)
