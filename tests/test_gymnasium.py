"""An environment's problem steps as the environment does, or is refused."""

import copy
import pickle
import subprocess
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec

import distampi as da

CLASSIC = ["CartPole-v1", "MountainCar-v0", "Acrobot-v1", "Pendulum-v1", "MountainCarContinuous-v0"]


def rng(seed=0):
    return np.random.default_rng(seed)


def pairs(problem, n=40):
    return problem.domain.states.sample(n, rng()), problem.domain.actions.sample(n, rng(1))


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-6, atol=1e-7)


def by_hand(env, states, actions):
    rows = []
    for state, action in zip(states, actions, strict=True):
        env.reset()
        env.unwrapped.state = state.copy()
        _, reward, terminated, _, _ = env.step(action.astype(env.action_space.dtype))
        rows.append((np.array(env.unwrapped.state), reward, terminated))
    return list(map(np.array, zip(*rows, strict=True)))


def pushing(problem):
    """A stand-in for a solution: it pushes the way that the last axis points."""
    space = problem.domain.actions
    if isinstance(space, da.Box):
        return SimpleNamespace(act=lambda states: np.tanh(states[:, -1:] + states[:, :1]))
    return SimpleNamespace(act=lambda states: (states[:, -1] > 0) * (space.n - 1))


class Walk(gym.Env):
    """A noisy walk with the actions −1, 0 and 1. Passing 4 ends it."""

    observation_space = spaces.Box(-5, 5, (1,))
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.clock = self.np_random.uniform(-1, 1, 1), 0
        return np.float32(self.state), {}

    def noise(self):
        return self.np_random.normal(0, 0.01)

    def ends(self):
        return bool(self.state[0] > 4), False

    def step(self, action):
        assert self.action_space.contains(action)
        self.clock += 1
        self.state = np.clip(self.state + 0.1 * np.sum(action) + self.noise(), -5, 5)
        return np.float32(self.state), float(np.sum(action)), *self.ends(), {}


def walk(**changes):
    return type("Changed", (Walk,), changes)


@pytest.mark.parametrize("name", CLASSIC)
def test_a_classic_environment_steps_as_gymnasium_does(name):
    problem = da.from_gymnasium(name)
    states, actions = pairs(problem)
    expected = by_hand(gym.make(name), states, actions)
    for version in problem, copy.deepcopy(problem), pickle.loads(pickle.dumps(problem)):
        assert_same(version.step(states, actions, rng()), expected)
    assert problem.vectorised == (name == "CartPole-v1")
    assert da.check(problem).repeatable


@pytest.mark.parametrize("name", CLASSIC)
def test_returns_are_those_of_the_policy_in_the_ordinary_environment(name):
    problem, env = da.from_gymnasium(name, max_episode_steps=90), gym.make(name, 90)
    policy, expected = problem.policy(pushing(problem)), [0, 0]
    for episode in range(2):
        (observation, _), ended = env.reset(seed=7 + episode), False
        while not ended:
            action = policy(observation)
            assert env.action_space.contains(action)
            observation, reward, *ends, _ = env.step(action)
            expected[episode] += float(reward)
            ended = any(ends)
    np.testing.assert_allclose(problem.returns(pushing(problem), 2, seed=7), expected)
    states = problem.state_of([observation, observation])
    np.testing.assert_allclose(np.sin(states), np.sin([env.unwrapped.state] * 2), atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
def test_every_fall_of_the_pole_counts_and_no_time_limit_does(wrap):
    problem = da.from_gymnasium(wrap(gym.make("CartPole-v1", max_episode_steps=1)))
    assert problem.vectorised == (wrap is not gym.Wrapper)
    states = np.tile([[0, 0, 0.2, 3], [0, 0, 0, 0]], (2100, 1))
    for n in 4200, 4200, 3:
        following, rewards, terminated = problem.step(states[:n], np.zeros(n, int), rng())
        assert (rewards == 1).all()
        assert terminated.tolist() == [row % 2 == 0 for row in range(n)]
        np.testing.assert_allclose(following[::2, 2], 0.26)


@pytest.mark.parametrize(("name", "value"), [("gravity", 3.0), ("x_threshold", 2.3999)])
def test_a_changed_parameter_takes_effect(name, value):
    env = gym.make("CartPole-v1")
    setattr(env.unwrapped, name, value)
    problem = da.from_gymnasium(env)
    assert not problem.vectorised
    assert_same(problem.step(*pairs(problem), rng()), by_hand(env, *pairs(problem)))


def test_keywords_reach_make_and_the_vector_form():
    spec = da.problems.Gymnasium(env_id="CartPole-v1", arguments={"sutton_barto_reward": True})
    for problem in spec.build(), da.from_gymnasium("CartPole-v1", sutton_barto_reward=True):
        _, rewards, terminated = problem.step(*pairs(problem), rng())
        assert problem.vectorised
        assert rewards.tolist() == (-1.0 * terminated).tolist()


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("CartPole-v1", lambda env: wrappers.TransformReward(env, lambda reward: 3 * reward)),
        ("CartPole-v1", lambda env: wrappers.TransformAction(env, lambda a: 1 - a, None)),
        ("CartPole-v1", lambda env: wrappers.RecordEpisodeStatistics(wrappers.Autoreset(env))),
        ("Pendulum-v1", lambda env: wrappers.RescaleAction(env, np.float32(0), np.float32(1))),
    ],
)
def test_wrappers_take_effect(name, wrap):
    env = wrap(gym.make(name))
    problem = copy.deepcopy(da.from_gymnasium(env))
    assert_same(problem.step(*pairs(problem), rng()), by_hand(env, *pairs(problem)))


def test_changed_observations_need_a_hook_to_act_on():
    def make():
        return wrappers.TransformObservation(gym.make("MountainCar-v0"), lambda x: -x, None)

    plain, blind = da.from_gymnasium("MountainCar-v0"), da.from_gymnasium(make)
    expected = plain.returns(pushing(plain), 2).tolist()
    assert min(expected) > -200
    for problem in blind, da.from_gymnasium(make, state_of=np.negative):
        assert problem.returns(pushing(plain), 2).tolist() == expected
    with pytest.raises(da.ProblemError, match=r"state_of\(observation\)"):
        blind.policy(pushing(plain))
    with pytest.warns(UserWarning, match="differs from the state"):
        da.from_gymnasium(make, state_of=abs)


def test_randomness_comes_from_the_generator_and_actions_keep_their_offset():
    problem = da.from_gymnasium(walk(ends=lambda self: (False, self.clock >= 2)))
    assert problem.domain == da.Domain(da.Box(-5, 5), da.Discrete(3), 0.99)
    states, actions = pairs(problem)
    first, again, other = (problem.step(states, actions, rng(seed)) for seed in (0, 0, 1))
    assert_same(first, again)
    assert not np.array_equal(first[0], other[0])
    assert first[1].tolist() == (actions - 1).tolist()
    assert not first[2].any()
    assert problem.initial_states(5, rng(3)).tolist() == rng(3).uniform(-1, 1, (5, 1)).tolist()
    assert problem.policy(pushing(problem))(np.float32([-2])) == -1


def test_several_discrete_actions_are_numbered_in_row_major_order():
    problem = da.from_gymnasium(walk(action_space=spaces.MultiDiscrete([2, 3], start=[0, -2])))
    assert problem.step(np.zeros((6, 1)), np.arange(6), rng())[1].tolist() == [-2, -1, 0, -1, 0, 1]


def test_a_clock_in_the_state_makes_its_end_a_true_one():
    def set_state(env, state):
        env.state, env.clock = state[:1], state[1]

    make = walk(ends=lambda self: (self.clock >= 10, False))
    hooks = {"get_state": lambda env: [*env.state, env.clock], "set_state": set_state}
    with pytest.raises(da.SettingsError, match=r"needs bounds.*observations are not its states"):
        da.from_gymnasium(make, **hooks)
    problem = da.from_gymnasium(make, bounds=da.Box([-5, 0], [5, 10]), **hooks)
    _, _, terminated = problem.step(np.array([[0, 9], [0, 8]]), np.ones(2, int), rng())
    assert terminated.tolist() == [True, False]


def test_a_registered_environment_travels_without_the_registry(monkeypatch):
    monkeypatch.setitem(gym.registry, "Walk-v0", EnvSpec("Walk-v0", f"{__name__}:Walk"))
    problem = da.from_gymnasium("Walk-v0")
    del gym.registry["Walk-v0"]
    assert da.check(pickle.loads(pickle.dumps(problem))) == da.check(problem)
    assert da.check(da.from_gymnasium(f"{__name__}:Walk")) == da.check(problem)
    assert problem.__module__ == __name__


def test_a_state_that_is_one_number_is_set_as_one():
    def reset(self, *, seed=None, options=None):
        self.state = 0.0
        return np.float32([0]), {}

    def step(self, action):
        assert np.ndim(self.state) == 0
        self.state = np.clip(self.state + action, -5, 5)
        return np.float32([self.state]), 0, False, False, {}

    problem = da.from_gymnasium(walk(reset=reset, step=step))
    assert problem.step(np.array([[0.5]]), np.array([2]), rng())[0].tolist() == [[1.5]]


class Walks(gym.vector.VectorEnv):
    """Many walks with no noise, as rows."""

    def __init__(self, num_envs):
        self.num_envs, self.metadata = (
            num_envs,
            {"autoreset_mode": gym.vector.AutoresetMode.DISABLED},
        )

    def step(self, actions):
        self.state = np.clip(self.state[:, :1] + 0.1 * actions[:, None], -5, 5)
        return self.state, actions, self.state[:, 0] > 4, np.zeros(self.num_envs, bool), {}


class Restarting(Walks):
    """It hides the last state of an episode."""

    def step(self, actions):
        answer = super().step(actions)
        self.state[answer[2]] = 0
        return answer


@pytest.mark.parametrize("form", [Walks, Restarting])
def test_a_vector_form_is_used_only_if_it_equals_single_steps(form, monkeypatch):
    calm = walk(noise=lambda self: 0)
    monkeypatch.setitem(gym.registry, "Walk-v0", EnvSpec("Walk-v0", calm, vector_entry_point=form))
    problem = copy.deepcopy(da.from_gymnasium("Walk-v0"))
    states, actions = pairs(problem, 100)
    assert problem.vectorised == (form is Walks)
    assert_same(problem.step(states, actions, rng()), by_hand(calm(), states, actions - 1))


class Mirrored(Walk):
    """Its `state` is only a report of where it is."""

    def step(self, action):
        self.state = self.true if self.clock else self.state
        answer = super().step(action)
        self.true = self.state
        return answer


class Bonus(Walk):
    """It pays once an episode, where random actions do not get to."""

    def step(self, action):
        self.paid = self.clock > 0 and self.paid
        observation, reward, *rest = super().step(action)
        due, self.paid = self.state[0] < -4.5 and not self.paid, self.paid or self.state[0] < -4.5
        return observation, reward + due, *rest


class Rebuilt(Walk, gym.utils.EzPickle):
    """A copy of it forgets what was changed since it was made."""

    def __init__(self):
        gym.utils.EzPickle.__init__(self)
        self.wind = 0

    def noise(self):
        return self.wind


def windy():
    env = Rebuilt()
    env.wind = 0.01
    return env


def elsewhere():
    outer = Walk()
    outer.reset()
    return {"get_state": lambda env: outer.state}


def shaped():
    """A copy of it still reads the original."""
    env = gym.make("MountainCar-v0")
    return wrappers.TransformReward(env, lambda reward: reward + env.unwrapped.state[0])


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        ("Blackjack-v1", {}, "no attribute `state`"),
        (Walk, {"set_state": lambda env, state: None}, "was set to .* but reads as"),
        (Walk, {"get_state": lambda env: {"x": 1}}, "flat list of finite numbers"),
        (Walk, elsewhere(), "never change the state"),
        (Mirrored, {}, "ignores the state that is set"),
        (lambda: wrappers.TimeLimit(Bonus(), 20), {}, "keeps more than that state"),
        (walk(ends=lambda self: (self.clock >= 1000, False)), {}, "time limit as `truncated`"),
        (walk(noise=lambda self: rng(None).normal()), {}, "random numbers from elsewhere"),
        (windy(), {}, "copy differs"),
        (shaped(), {}, "pass a function that makes"),
        (wrappers.NormalizeReward(gym.make("CartPole-v1")), {}, "NormalizeReward"),
        (wrappers.StickyAction(gym.make("CartPole-v1"), 0.3), {}, "StickyAction"),
    ],
)
def test_what_cannot_be_set_is_refused_with_the_way_to_use_its_logs(env, settings, cause):
    with pytest.raises(da.ProblemError, match=f"{cause}.*da.read_transitions"):
        da.from_gymnasium(env, **settings)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPol-v1", {}, "Did you mean: `CartPole`"),
        ("CartPole-v1", {"bound": da.Box(0, 1)}, "Did you mean 'bounds'"),
        ("CartPole-v1", {"gamma": 1.5}, "above 0, and at most 1"),
        ("CartPole-v1", {"render_mode": "human"}, "would draw every simulated step"),
        ("Pendulum-v1", {"bounds": da.Box([0] * 3, [1] * 3, [0])}, "length 2, .* have 3 axes"),
        (gym.make("Pendulum-v1"), {"g": 1}, "already made, so it takes no g"),
        (gym.make_vec("CartPole-v1", 2), {}, "one gymnasium.Env"),
        (lambda env=Walk(): env, {}, "the same Walk each time"),  # noqa: B008
        (wrappers.ClipAction(gym.make("Pendulum-v1")), {}, "finite bounds"),
        (walk(observation_space=spaces.Box(-np.inf, 5, (1,))), {}, "needs bounds.*unbounded"),
        (walk(step=lambda self, a: (self.state, 0, False, {})), {}, "returned 4 values"),
        (walk(step=lambda self, a: (self.state, np.nan, False, False, {})), {}, "the reward nan"),
    ],
)
def test_bad_input_gets_its_repair(env, settings, message):
    with pytest.raises(da.DistampiError, match=message):
        da.from_gymnasium(env, **settings)


def test_an_endless_episode_needs_a_limit(monkeypatch):
    monkeypatch.setattr("distampi.problems.gym.playing._ENDLESS", 50)
    problem = da.from_gymnasium(Walk)
    leftwards = SimpleNamespace(act=lambda states: np.zeros(len(states), int))
    assert problem.returns(leftwards, episodes=130, max_steps=3).tolist() == [-3] * 130
    with pytest.raises(da.SettingsError, match="Pass max_steps"):
        problem.returns(leftwards, episodes=1)
    with pytest.raises(da.SettingsError, match="episodes must be a whole number from 1"):
        problem.returns(leftwards, episodes=0)


def test_the_package_needs_gymnasium_only_to_build_a_problem():
    code = (
        "import sys; sys.modules['gymnasium'] = None; import distampi.problems as problems; "
        "problems.Gymnasium(env_id='CartPole-v1').build()"
    )
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "pip install 'distampi[gymnasium]'" in error.splitlines()[-1]
