"""Fitting a Q whose error comes from the basis, and not from noise.

There extrapolation overshoots, and an action's effect may be smaller than the basis can show. So
rollouts grow until they cross the distance between centres, and each is fitted for an epoch of
iterations. Epochs make up turns, each with its own samples, settings and centres.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distampi.batch import Tally
from distampi.bellman.backups import Minimax
from distampi.data.replay import Design, Guide, Replayed
from distampi.data.simulated import Simulated
from distampi.data.source import Source, generator
from distampi.rkhs.basis import Fit
from distampi.rkhs.function import QFunction
from distampi.schemes.averaging import blend
from distampi.schemes.base import Context, State
from distampi.schemes.safe import Safe
from distampi.schemes.settling import rms
from distampi.spaces import Array, Box
from distampi.tuning import coarseness
from distampi.tuning.tuner import Tuner

#: The share of the horizon that one epoch's fits cover, and the most fits in one.
_EPOCH, _MOST_FITS = 0.25, 16
#: Once the epochs' moves stop shrinking, so many times larger ones count as settled. After so many
#: more epochs a turn gives up.
_ASTIR, _PATIENCE = 4, 6
#: A fit that moves Q by less than this share of what it misses has used its rollouts up.
_STILL = 0.05
#: Where Q is flat, a turn has this share of the centres, and longer length scales than the last.
_SMOOTHED, _STRETCH = 1 / 8, 1.6


@dataclass
class TurnState(State):
    turn: int = 0
    rung: int = -1
    #: Whether the turn has yet to choose its settings.
    stale: bool = True
    choices: dict[str, Any] = field(default_factory=dict)
    #: Whether the last fits missed much of Q. A smooth kernel would ring around that.
    rough: bool = True
    least_steps: int = 1
    #: Whether Q is at its limit where episodes start. There, detail is nothing but ringing.
    flat: bool = False
    #: States that the turns' policies visited, and the centres of a turn that samples near them.
    anchors: Array | None = None
    centers: Array | None = None
    #: The Q whose policy this epoch's rollouts follow, and the fits that it has had.
    guide: QFunction | None = None
    epoch: int = 0
    fits: int = 0
    #: Q at some pairs after the last epoch, how far each moved it, and a running mean of their Qs.
    watched: Array | None = None
    moves: list[float] = field(default_factory=list)
    mean: QFunction | None = None
    #: The results of the last focused turns.
    members: list[QFunction] = field(default_factory=list)
    #: The record of the full-size turns. It is empty until one has ended.
    contest: dict[str, Any] = field(default_factory=dict)


class Turns(Safe):
    state: TurnState

    def __init__(self, context: Context, state: TurnState) -> None:
        super().__init__(context, state)
        self._built = False
        if self.state.rung < 0:
            self.state.rung = self._lowest_rung()

    def _replayed(self, guide: Guide | None) -> Source:
        state, (_, source, _, seed) = self.state, self.context
        if not isinstance(source, Simulated):
            return source
        design = Design(seed, state.turn + 1, self.n, state.anchors)
        return Replayed(source, design, guide, state.choices.get("exact", False))

    @property
    def source(self) -> Source:
        guide = self.state.guide or self.state.q
        return self._replayed(Guide(self.policy_of(guide), self.state.epoch) if guide else None)

    @property
    def n(self) -> int:
        return self._size(self.state.rung)

    @property
    def _may_jump(self) -> bool:
        return self.state.rough

    def prepare(self) -> None:
        state, (method, *_, seed) = self.state, self.context
        if self._hurried and state.rung:
            self._begin_turn(0)
        if not self._built:
            self._tuner = Tuner(method, self._replayed(None), seed, state.choices)
            self.extra_steps += self._tuner.tally.steps
            if state.stale:
                self._choose()
            focused, share = state.anchors is not None, _SMOOTHED if state.flat else 1
            self.adopt(self._tuner.detailed(self.n, focused, share), state.centers)
            self._built = True
        state.guide = state.guide or state.q

    def _choose(self) -> None:
        """m, then the kernel for targets of that length, then the centres."""
        state, tuner, (_, source, _, seed) = self.state, self._tuner, self.context
        focused, policy = state.anchors is not None, self._studied
        if self._most_steps > 1:
            count = coarseness.centers(source, self.n)
            reach = coarseness.steps_across(tuner.sketch, self.domain, count)
            least = 1 + (_EPOCH / (1 - self.domain.gamma) > _MOST_FITS)  # it halves the fits
            tuner.choices.steps = min(max(reach, least, state.least_steps), self._most_steps)
        if state.flat:
            tuner.stretch(_STRETCH)
        elif not state.members:  # which must all have one kernel
            self.extra_steps += tuner.study(policy, self._smoothest)
        state.choices, state.stale, state.centers = vars(tuner.choices), False, None
        if focused:
            basis = tuner.detailed(self.n, focused).basis
            rng = generator(seed, "centers", state.turn)
            state.centers = coarseness.where_missed(basis, tuner.sketch, policy, source, rng)

    @property
    def _smoothest(self) -> float:
        """The largest ν that the turn may choose. A smoother kernel rings more around a cliff."""
        if not self.state.rough:
            return math.inf
        if self.state.anchors is None:  # ringing that harms the policy will show in its returns
            return 2.5 if self._steers else 1.5
        # Where centres crowd, only the roughest kernel tells them apart in float32. Along
        # continuous actions it would put every maximum on a centre.
        return 1.5 if isinstance(self.domain.actions, Box) else 0.5

    def advance(self, fit: Fit, change: Array, tally: Tally) -> None:
        state, steps, logged = self.state, self.evaluation.horizon, self.context.source.rows
        state.q, state.fits = self._levelled(fit, steps), state.fits + 1
        self._mind_overshoot(fit)
        wanted = _EPOCH / (1 - self.domain.gamma) / steps - 1e-6
        moving = logged or np.abs(change).max() > _STILL * fit.noise
        if moving and state.fits < min(wanted, _MOST_FITS):
            return
        state.guide, state.epoch, state.fits = None, state.epoch + 1, 0
        state.mean = blend(state.mean, state.q, 2 / 3)
        now = state.q(*self._tuner.sketch.at(slice(2048))[:2])
        slack = fit.statistical_error if logged else fit.noise / 2
        if not state.turn:  # it only gives Q the shape that the next kernel is chosen for
            slack = max(slack, 0.1 * float(now.std()))
        watched, before = now if logged else self._shape(now), state.watched
        share = min(_MOST_FITS / wanted, 1)  # a shorter epoch shows less of the way that is left
        state.watched, slack = watched, share * slack + self._rounding(now)
        if before is None:
            return
        state.moves = [*state.moves, rms(watched - before)]
        # Changes of policy keep Q astir. It has settled if that is all that is left.
        astir = len(state.moves) - 1 - int(np.argmin(state.moves))
        settled = state.moves[-1] <= slack * (_ASTIR if astir else 1)
        if settled or astir * share >= _PATIENCE:
            state.q = state.mean
            was_rough, state.rough = state.rough, coarseness.misses_much(fit.noise, now)
            # A Q that turns out to be smooth gets another turn, with any kernel.
            if state.rung or not state.turn or (was_rough > state.rough and not state.contest):
                self._begin_turn(max(state.rung - 1, 0))
            else:
                self._enter(settled)

    @abstractmethod
    def _enter(self, settled: bool) -> None:
        """Offer a full-size turn's result as the answer."""

    @property
    def _most_steps(self) -> int:
        if self.context.source.rows or isinstance(self.backup, Minimax):  # frozen players can cycle
            return 1
        return int(np.clip(0.5 / (1 - self.domain.gamma), 1, 128))

    def _begin_turn(self, rung: int) -> None:
        state = self.state
        state.turn, state.rung, state.stale, self._built = state.turn + 1, rung, True, False
        state.guide, state.epoch, state.fits = None, state.epoch + 1, 0
        state.mean, state.watched, state.moves = None, None, []
