"""The default's samples from a simulator: each state with every action, on the same noise.

Errors that the actions of a state share then cancel in the gaps between them, which are all that
a policy depends on. The states and the noise together are the points of a scrambled Sobol sequence,
whose errors cancel far sooner than those of independent points.
"""

from dataclasses import dataclass

import numpy as np

from distampi.bellman.policy import Policy
from distampi.bellman.rollouts import act, roll_out
from distampi.core.batch import Batch, Tally
from distampi.core.spaces import Array, Box
from distampi.data.simulated import Simulated, block_size
from distampi.data.source import generator
from distampi.problems.protocol import Simulator
from distampi.sampling import curve
from distampi.sampling.generator import RowGenerator
from distampi.sampling.noise import MOST_AXES, Noise, sobol

#: The share of the states that keep the whole box covered, while the rest lie near visited ones.
ANYWHERE = 0.1
#: How far the rest lie from those: between these shares of the visited states' own spread.
_NEAREST, _FARTHEST = 0.01, 0.2
#: With an afterstate, the share of the rows that take the policy's action, where Q is then read.
LED = 0.5
#: Its continuous actions crowd towards their bounds, as if those were this share further apart.
_BEYOND = 0.01
#: Actions are paired if each then has so many states, in all and in a group of blocks.
_FEWEST_STATES, _LARGEST_GROUP = 500, 2**17
#: Rows take turns between two independent scrambles, so these signs turn a sum into its noise.
SIGNS = np.array([1.0, -1.0])
#: A scramble serves so many points. Skipping further into it would take too long.
_SPAN = 2**18
#: The axes that states and noise share. Later pairs of Sobol's axes are far less even.
JOINT_AXES = 16


def along(points: Array, axes: int, rng: np.random.Generator) -> Array:
    """(axes, n): the Sobol sequence, dealt out along a curve through the points.

    On each axis, every run of it is evenly spread, and so are the numbers of points nearby.
    """
    out = np.empty((axes, len(points)))
    for k in range(min(2, len(points))):
        places = curve.ranks(points[k::2])
        out[:, k::2] = sobol(axes, 0, len(places), rng)[:, places]
    return out


def paired_actions(simulator: Simulator, n: int) -> int:
    """How many actions are tried in each state."""
    space = simulator.domain.actions
    if simulator.hints.has("afterstate"):  # in one function, shared noise would not cancel
        return 1
    if isinstance(space, Box):
        return 4 if n >= 4 * _FEWEST_STATES else 1
    return 1 if simulator.masked or min(n, _LARGEST_GROUP) < space.n * _FEWEST_STATES else space.n


@dataclass(frozen=True, eq=False)
class Design:
    """n rollouts. Every `paired` blocks in a row share their states and their random numbers."""

    seed: int
    iteration: int
    n: int
    paired: int
    policy: Policy | None
    steps: int
    visited: Array | None
    noisy: bool
    #: The earlier iterations whose points these go on from. None for independent samples.
    after: int | None
    #: The length scale of each axis of the regression, in its own units.
    lengths: Array
    #: The period of a finite horizon, in which all states lie near the visited ones.
    t: int | None = None
    #: The rows of a block, for a slow simulator.
    small: int | None = None
    simulates = True

    @property
    def _groups(self) -> int:
        return -(
            -self.n // min(self.paired * (self.small or 2 * block_size(self.n)), _LARGEST_GROUP)
        )

    @property
    def blocks(self) -> int:
        return self._groups * self.paired

    def rows(self, blocks: int) -> int:
        """The first blocks hold one row more than the rest, where n does not divide evenly."""
        size, longer = divmod(self.n, self.blocks)
        return blocks * size + min(blocks, longer)

    def _joint(self, axes: int, group: int) -> Array:
        """(axes, rows): its part of the two sequences that all of a stage's groups share."""
        half, first = -(-self.rows(1) // 2), self.iteration - (self.after or 0)
        scramble, place = divmod((self.after or 0) * self._groups + group, max(1, _SPAN // half))
        points = np.empty((axes, 2 * half))
        for k in (0, 1):
            rng = generator(self.seed, "scramble", first, 2 * scramble + k)
            points[:, k::2] = sobol(axes, place * half, half, rng)
        return points[:, : self.rows(1)]

    def _states(self, simulator: Simulator, rng: np.random.Generator) -> Array:
        states, box = simulator.states(n := self.rows(1), rng), simulator.domain.states
        if self.visited is not None:
            near = np.flatnonzero(rng.random(n) >= ANYWHERE * (self.t is None))
            radius = _NEAREST * (_FARTHEST / _NEAREST) ** rng.random((len(near), 1))
            spread = np.maximum(self.visited.std(axis=0), 0.05 * box.width)
            moves = radius * rng.normal(0, spread, (len(near), box.dim))
            moves *= not simulator.has("sample_states")  # then not every point need be a state
            if self.t is not None:  # paths are fresh, and all may start at one point
                moves *= rng.random((len(near), 1)) < 0.5
            states[near] = box.moved(rng.choice(self.visited, len(near)), moves, rng)
        return states

    def _points(
        self, simulator: Simulator, wanted: int, group: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """The states, and (wanted, n) uniform numbers that are evenly spread over them."""
        box = simulator.domain.states
        if self.after is None:
            return self._states(simulator, rng), rng.random((wanted, self.rows(1)))
        if self.visited is None:
            fits = box.dim + min(wanted, simulator.draws.width + 1) <= JOINT_AXES
            joint = self._joint(min(box.dim + wanted, JOINT_AXES) if fits else box.dim, group)
            states = self._states(simulator, RowGenerator(rng.bit_generator, joint[: box.dim]))
            numbers = joint[box.dim :]
        else:
            states, numbers = self._states(simulator, rng), np.empty((0, self.rows(1)))
        if (missing := wanted - len(numbers)) > 0:
            lengths = box.width if simulator.hints.moves else self.lengths
            numbers = np.vstack([numbers, along(states / lengths, missing, rng)])
        return states, numbers

    def load(self, source: Simulated, block: int) -> tuple[Batch, Tally]:
        simulator, space = source.simulator.at(self.t), source.domain.actions
        (group, turn), size = divmod(block, self.paired), self.rows(block + 1) - self.rows(block)
        rng, acting = (
            generator(self.seed, use, self.iteration, group) for use in ("design", "acts")
        )
        choosing = space.dim if isinstance(space, Box) else int(self.paired == 1)
        shocks = min(simulator.draws.width * self.steps, MOST_AXES) * (self.after is not None)
        viewed = bool(shocks) and simulator.hints.moves
        states, numbers = self._points(simulator, choosing + shocks * (not viewed), group, rng)

        def actions(turn: int) -> Array:
            if not (choosing or isinstance(space, Box)):
                return space.action(np.full(len(states), turn))
            turned = (numbers[:choosing] + turn / self.paired) % 1
            if isinstance(space, Box) and simulator.hints.has("afterstate"):
                own = turned[-space.quantity.dim :]  # every decision reads Q at both bounds
                own[:] = np.clip(0.5 - (0.5 + _BEYOND) * np.cos(np.pi * own), 0, 1)
            return simulator.actions(states, RowGenerator(acting.bit_generator, turned))

        taken, leading = actions(turn), numbers[choosing:]
        if self.policy and self.policy.reads > 1:
            led = np.flatnonzero(rng.random(len(states)) < LED)
            taken[led] = act(self.policy, states[led], simulator.feasible(states[led]), acting)[0]
        if viewed:
            points = simulator.hints.view(states, actions(0) if turn else taken)[0]
            leading = along(points / self.lengths, shocks, rng)
        noise = Noise(simulator.draws, len(states), rng, leading) if self.noisy else None
        pairs = states[:size], taken[:size]
        return roll_out(simulator, self.policy, *pairs, self.steps, acting, noise)

    def describe(self, block: int) -> str:
        if self.t is not None:
            return f"block {block} of period {self.t} (seed {self.seed})"
        return f"block {block} of iteration {self.iteration + 1} (seed {self.seed})"
