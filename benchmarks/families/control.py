"""Control of tanks, machines and vehicles."""

import numpy as np
from scipy.linalg import solve_discrete_are, solve_discrete_lyapunov

import distampi as da
from families.lattice import GAMMAS, OnLattice, normal_shocks


class Fines(OnLattice):
    """One or two tanks. Pumping into one that is nearly full draws a huge fine."""

    def __init__(self, seed):
        rng, dim = np.random.default_rng([seed, 9]), 1 + seed % 2
        self.fine, self.noise = 10.0 ** rng.integers(3, 7), (0.02, 0, 0.04)[seed % 3]
        self.brim, self.need = rng.uniform(0.72, 0.85), rng.uniform(0.4, 0.6, dim)
        self.shape, self.cost = [(1001,), (121, 121)][dim - 1], rng.uniform(0.05, 0.15)
        box = da.Box([0] * dim, [1] * dim)
        self.domain = da.Domain(box, da.Discrete(dim + 1), rng.choice(GAMMAS[:4]))

    def _pumped(self, actions):
        return actions[:, None] == 1 + np.arange(len(self.need))

    def _fined(self, states, actions):
        return (self._pumped(actions) & (states > self.brim)).any(axis=1)

    def move(self, states, actions, shocks):
        following = np.clip(
            0.85 * states + 0.25 * self._pumped(actions) + self.noise * shocks, 0, 1
        )
        paid = self.cost * (actions > 0) + self.fine * self._fined(states, actions)
        return following, np.minimum(states, self.need).sum(axis=1) - paid, states[:, 0] < 0

    def random_actions(self, states, rng):
        """They avoid the fine, which would make every loss look tiny."""
        actions = self.domain.actions.sample(len(states), rng)
        return np.where(self._fined(states, actions), 0, actions)


class Disasters(OnLattice):
    """Run a machine gently or hard, or repair it. Wear and load make a rare disaster likelier."""

    shape = (81, 41)

    def __init__(self, seed):
        rng = np.random.default_rng([seed, 10])
        self.hazard, self.repair = rng.choice([0.003, 0.01, 0.03]), rng.uniform(2, 5)
        self.damage, self.ends = rng.uniform(2, 5) / self.hazard, bool(seed % 2)
        self.domain = da.Domain(da.Box([0, 0], [1, 1]), da.Discrete(3), rng.choice(GAMMAS[1:5]))

    def initial_states(self, n, rng):
        return rng.uniform(0, [0.3, 1], (n, 2))

    def _risk(self, states, actions):
        return self.hazard * states[:, 0] ** 2 * np.array([0.3, 1, 0])[actions]

    def _calm(self, states, actions, shocks):
        wear = (states[:, 0] + 0.03 * (1 + actions) * np.exp(0.3 * shocks[:, 0])) * (actions < 2)
        load = 0.1 + 0.8 * states[:, 1] + 0.1 * shocks[:, 1]
        rewards = np.where(actions == 2, -self.repair, (1 + actions) * states[:, 1])
        return np.clip(np.column_stack([wear, load]), 0, 1), rewards

    def step(self, states, actions, rng):
        following, rewards = self._calm(states, actions, self.draw(len(states), rng))
        struck = rng.random(len(states)) < self._risk(states, actions)
        return following, rewards - self.damage * struck, struck & self.ends

    def move(self, states, actions, shocks):
        """For the reference, which takes the disaster's chance exactly."""
        following, rewards = self._calm(states, actions, shocks)
        risk = self._risk(states, actions)
        return following, rewards - self.damage * risk, risk * self.ends


class LinearQuadratic:
    """A random stable system in 2 to 6 dimensions, with a continuous action and Riccati's answer.

    Its box holds four standard deviations of the state under random actions.
    """

    def __init__(self, seed):
        rng, dim = np.random.default_rng([seed, 11]), 2 + 2 * seed % 5
        turn = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
        self.drift, self.push = turn * rng.uniform(0.7, 0.92, dim), rng.normal(0, 0.4, (dim, 1))
        self.noise, self.effort = (0.2, 0, 0.1)[seed % 3], rng.uniform(0.05, 0.5)
        gamma = rng.choice(GAMMAS[:5])
        shocks = self.noise**2 * np.eye(dim) + 4 / 3 * self.push @ self.push.T
        reach = 4 * np.sqrt(np.maximum(solve_discrete_lyapunov(self.drift, shocks).diagonal(), 0.3))
        self.domain = da.Domain(da.Box(-reach, reach), da.Box([-2], [2]), gamma)
        a, b = np.sqrt(gamma) * self.drift, np.sqrt(gamma) * self.push
        p = solve_discrete_are(a, b, np.eye(dim), self.effort)
        self.gain = np.linalg.solve(self.effort + b.T @ p @ b, b.T @ p @ a)

    def initial_states(self, n, rng):
        return rng.normal(0, 0.5, (n, len(self.drift)))

    def step(self, states, actions, rng):
        shocks = self.noise * rng.standard_normal(states.shape)
        cost = np.square(states).sum(axis=1) + self.effort * actions[:, 0] ** 2
        return states @ self.drift.T + actions @ self.push.T + shocks, -cost, cost < 0

    def reference(self, states):
        return np.clip(-states @ self.gain.T, -2, 2)


class Smooth(OnLattice):
    """Waves of rewards over 1 to 3 axes. Each action pulls the state towards a goal of its own."""

    def __init__(self, seed):
        rng, dim = np.random.default_rng([seed, 13]), 1 + seed % 3
        count, self.shape = rng.integers(2, 6), [(801,), (71, 71), (25, 25, 25)][dim - 1]
        self.goals, self.pull = rng.random((count, dim)), rng.uniform(0.1, 0.5)
        self.waves, self.phases = rng.normal(0, 4, (count, dim)), rng.uniform(0, 7, count)
        self.noise, self.reward_noise = rng.choice([(0, 0), (0.05, 0.3), (0.1, 1)])
        self.domain = da.Domain(
            da.Box([0] * dim, [1] * dim), da.Discrete(count), rng.choice(GAMMAS)
        )

    def move(self, states, actions, shocks):
        following = states + self.pull * (self.goals[actions] - states) + self.noise * shocks
        rewards = np.sin((states * self.waves[actions]).sum(axis=1) + self.phases[actions])
        return np.clip(following, 0, 1), rewards, rewards > 1


class Landing(OnLattice):
    """A height and a speed. Thrust costs fuel, and only a slow touchdown is paid."""

    shape = (201, 121)

    def __init__(self, seed):
        rng = np.random.default_rng([seed, 15])
        self.thrust, self.safe = rng.uniform(1.6, 2.5), rng.uniform(0.2, 0.35)
        self.noise, self.fuel = (0.02, 0, 0.04)[seed % 3], rng.uniform(0.3, 1)
        self.domain = da.Domain(da.Box([0, -2], [2, 1]), da.Discrete(3), rng.choice(GAMMAS[1:]))

    def initial_states(self, n, rng):
        return rng.uniform([1.2, -0.5], [1.8, 0], (n, 2))

    def shocks(self):
        return normal_shocks(1) if self.noise else super().shocks()

    def move(self, states, actions, shocks):
        speed = states[:, 1] + 0.1 * (self.thrust * actions / 2 - 1) + self.noise * shocks[:, 0]
        height = states[:, 0] + 0.1 * speed
        prize = (height < 0) * np.where(speed > -self.safe, 50.0, -50.0)
        following = np.clip(np.column_stack([height, speed]), [0, -2], [2, 1])
        return following, prize - 0.1 - self.fuel * actions / 2, height < 0
