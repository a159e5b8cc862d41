"""Problems built backwards from their answer, for any dimension, smoothness and backup."""

import math
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from distampi.core.errors import SettingsError
from distampi.core.spaces import Array, Box, Discount, Discrete, Domain, Joint
from distampi.core.spec import Spec
from distampi.system.compiling import compiled, reads, writes

_TABLE, _OCTAVES = 2**16, 13
_CURVATURE = 2.0
Share = Annotated[float, Field(ge=0, le=1)]


@compiled(reads("f8", 2), reads("f8", 1), reads("f8", 2), writes("f8", 2))
def _ridges(states: Array, table: Array, phases: Array, out: Array) -> None:
    """out[i, f] = Σₖ W(sₖ + ½·sₖ₊₁ + phases[f, k]), with W of period 2 read from a table."""
    active = phases.shape[1]
    for i in range(len(states)):
        for f in range(len(phases)):
            total = 0.0
            for k in range(active):
                along = states[i, k] + (0.5 * states[i, k + 1] if k + 1 < active else 0.0)
                position = (along + phases[f, k] + 2) * (_TABLE / 2)
                whole = int(position)
                cell = whole & (_TABLE - 1)
                total += table[cell] + (position - whole) * (table[cell + 1] - table[cell])
            out[i, f] = total


class Manufactured(Spec):
    """States in [0, 1]ᵈ, and the reward Q*(s, a) − γ·v*(s″) + noise, for a chosen Q*.

    s″ is an independent copy of the next state. So Q* is exactly the fixed point, and a plain
    Bellman residual is biased, as it is in real problems. Q* is built from the function
    Σⱼ 2^(−αj)·cos(2ʲπt + θⱼ), which is α-Hölder and no smoother; α is `smoothness`, and left out
    it is one cosine. Q* lies around `level`, and ignores the last `idle` axes.

    The actions are `actions` discrete ones. With `opponent` actions it is a zero-sum game. With
    `controls` they are the box [−1, 1]^controls instead. `backup`, `temperature` and `reference`
    say which fixed point Q* is.

    The next state keeps the share `inertia` of this one. The rest is the action's goal, mixed
    with the share `spread` of a uniform point. `seed` picks the phases and goals.
    """

    kind: Literal["manufactured"] = "manufactured"
    dim: PositiveInt = 2
    smoothness: PositiveFloat | None = None
    gamma: Discount = 0.9
    noise: NonNegativeFloat = 0.5
    level: float = 0.0
    idle: NonNegativeInt = 0
    actions: PositiveInt = 3
    opponent: PositiveInt | None = None
    controls: PositiveInt | None = None
    backup: Literal["greedy", "entropy", "kl"] = "greedy"
    temperature: PositiveFloat = 0.5
    reference: tuple[PositiveFloat, ...] | None = None
    inertia: Share = 0.5
    spread: Share = 0.7
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.idle >= self.dim:
            raise SettingsError(f"Manufactured.idle must be below dim = {self.dim}.")
        if self.opponent and (self.controls or self.backup != "greedy"):
            raise SettingsError("A Manufactured game takes neither `controls` nor a `backup`.")
        if self.reference and (self.controls or len(self.reference) != self.actions):
            raise SettingsError("Manufactured.reference needs one weight per discrete action.")
        return self

    @cached_property
    def domain(self) -> Domain:
        actions: Box | Discrete | Joint = Discrete(self.actions)
        if self.opponent:
            actions = Joint(self.actions, self.opponent)
        if self.controls:
            actions = Box([-1] * self.controls, [1] * self.controls)
        return Domain(states=Box([0] * self.dim, [1] * self.dim), actions=actions, gamma=self.gamma)

    @cached_property
    def _parts(self) -> tuple[Array, Array, Array]:
        """The table of W, the phases of each function of the state, and each action's goal."""
        rng = np.random.default_rng(self.seed)
        t, active = np.linspace(0, 2, _TABLE + 1), self.dim - self.idle
        table = sum(
            2.0 ** (-(self.smoothness or 0) * j) * np.cos(2**j * np.pi * t + rng.uniform(0, 7))
            for j in range(_OCTAVES if self.smoothness else 1)
        )
        count = self.controls or self.actions * (self.opponent or 1)
        phases = rng.uniform(0, 2, (count + bool(self.controls or self.opponent), active))
        return np.asarray(table) / math.sqrt(active), phases, rng.random((count, self.dim))

    def _waves(self, states: Array, which: slice = slice(None)) -> Array:
        table, phases, _ = self._parts
        out = np.empty((len(states), len(phases[which])))
        _ridges(np.ascontiguousarray(states, dtype=float), table, phases[which], out)
        return out

    def optimal_q(self, states: Array, actions: Array | None = None) -> Array:
        """(n, A), or (n, A, B) for a game. With `controls`, (n,) at the given actions."""
        waves = self._waves(states)
        if self.controls:
            gaps = np.asarray(actions) - 0.5 * np.tanh(waves[:, 1:])
            return self.level + waves[:, 0] - _CURVATURE * np.sum(gaps**2, axis=1)
        if not self.opponent:
            return self.level + waves
        # Centre the payoffs under two mixtures, which makes those an equilibrium of value zero.
        a, b = self.actions, self.opponent
        game = 0.5 * waves[:, 1:].reshape(-1, a, b) + 2 * np.eye(a, b)
        game -= np.average(game, axis=1, weights=np.arange(a) + 2)[:, None, :]
        game -= np.average(game, axis=2, weights=np.arange(b) + 1)[:, :, None]
        return self.level + waves[:, 0, None, None] + game

    def optimal_value(self, states: Array) -> Array:
        from scipy.special import erf, logsumexp

        eta = self.temperature
        if self.opponent or (self.controls and self.backup == "greedy"):
            return self.level + self._waves(states, slice(1))[:, 0]
        waves = self._waves(states)
        if self.controls:
            best, root = 0.5 * np.tanh(waves[:, 1:]), math.sqrt(_CURVATURE / eta)
            mass = (
                math.sqrt(math.pi) / (2 * root) * (erf(root * (1 - best)) + erf(root * (1 + best)))
            )
            mass /= 2 if self.backup == "kl" else 1
            return self.level + waves[:, 0] + eta * np.log(mass).sum(axis=1)
        if self.backup == "greedy":
            return self.level + np.ascontiguousarray(waves.T).max(axis=0)
        weights = np.array(self.reference or [1.0] * self.actions)
        weights = weights / weights.sum() if self.backup == "kl" else np.ones(self.actions)
        return self.level + eta * logsumexp(waves / eta, b=weights, axis=1)

    def step(
        self, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        n, goals, space = len(states), self._parts[2], self.domain.actions
        if isinstance(space, Box):
            q, goal = self.optimal_q(states, actions), (actions + 1) / 2 @ goals / space.dim
        else:
            index = space.index(actions)
            q = self.optimal_q(states).take(np.arange(n) * space.n + index)
            goal = goals.take(index, axis=0)
        centre = self.inertia * states + (1 - self.inertia) * (1 - self.spread) * goal
        following, other = centre + (1 - self.inertia) * self.spread * rng.random((2, n, self.dim))
        rewards = q - self.gamma * self.optimal_value(other) + self.noise * rng.standard_normal(n)
        return following, rewards, np.zeros(n, bool)
