"""A function of one state becomes a problem."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distampi as da

DOMAIN = da.Domain(states=da.Box([0, 0], [1, 1]), actions=da.Discrete(2), gamma=0.9)
STATES, ACTIONS = np.array([[0.25, 0.5], [0.75, 1.0]]), np.array([0, 1])
BUFFER = np.empty(2)


def drift(state, action, rng):
    state += action
    BUFFER[:] = state
    return BUFFER, rng.random(), state[0] > 1


def test_it_steps_each_state_and_survives_overwritten_arrays():
    problem = pickle.loads(pickle.dumps(copy.deepcopy(da.from_function(drift, DOMAIN))))
    following, rewards, terminated = problem.step(STATES, ACTIONS, np.random.default_rng(1))
    assert following.tolist() == [[0.25, 0.5], [1.75, 2.0]]
    assert rewards.tolist() == np.random.default_rng(1).random(2).tolist()
    assert terminated.tolist() == [False, True]
    assert STATES[1].tolist() == [0.75, 1.0]
    assert problem.__module__ == __name__


@pytest.mark.parametrize(
    ("space", "kind", "shape"),
    [
        (da.Discrete(2), int, ()),
        (da.Joint(2, 2), np.ndarray, (2,)),
        (da.Box(0, 1), np.ndarray, (1,)),
    ],
)
def test_actions_arrive_in_their_plain_form(space, kind, shape):
    seen = set()

    def step(state, action, rng):
        seen.add((type(action), np.shape(action)))
        return 0.5, state, 0  # with one axis, a number for a state and an array for a number

    da.check(da.from_function(step, da.Domain(da.Box(0, 1), space, 0.9)))
    assert seen == {(kind, shape)}


@pytest.mark.parametrize(
    "answer",
    [
        None,
        (0.5, 0, False),
        ([0.5], 0, False),
        ([0, 0, 0], 0, False),
        ([0, 0], None, False),
        ([0, 0], [1, 2], False),
        ([0, 0], 0, None),
        ([0, 0], 0, 0.5),
        ([0, 0], 0, {}),
        ([0, 0], 0, False, False, {}),
    ],
)
def test_a_bad_answer_names_the_state(answer):
    problem = da.from_function(lambda s, a, rng: answer if a else (s, 0, False), DOMAIN)
    with pytest.raises(da.ProblemError, match=r"the state \[0.75, 1.0\] and action 1"):
        problem.step(STATES, ACTIONS, None)


def test_the_functions_own_error_passes_through_with_the_state():
    with pytest.raises(ZeroDivisionError) as caught:
        da.from_function(lambda s, a, rng: (s, 1 / a, False), DOMAIN).step(STATES, ACTIONS, None)
    assert "[0.25, 0.5] and action 0" in caught.value.__notes__[0]


def test_the_optional_methods_take_one_state():
    problem = da.from_function(
        drift,
        DOMAIN,
        sample_state=lambda rng: rng.random(2) / 2,
        initial_state=lambda rng: (0, 1),
        feasible=lambda state: [True, state[0] > 0.5],
    )
    assert da.check(problem).repeatable
    assert problem.sample_states(50, np.random.default_rng(0)).max() < 0.5
    assert problem.initial_states(2, None).tolist() == [[0, 1], [0, 1]]
    assert problem.feasible(STATES).tolist() == [[True, False], [True, True]]
    assert not hasattr(da.from_function(drift, DOMAIN), "sample_states")


def test_copies_never_enter_one_closure_together():
    held = {}

    def step(state, action, rng):
        held["state"] = state
        time.sleep(0.002)
        return held["state"], 0, False

    problem = da.from_function(step, DOMAIN)
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda k: copy.deepcopy(problem).step(STATES + k, ACTIONS, None), (0, 1))
    assert [answer[0].tolist() for answer in answers] == [STATES.tolist(), (STATES + 1).tolist()]


def test_swapped_arguments_are_refused():
    with pytest.raises(da.SettingsError, match="takes the function, then"):
        da.from_function(DOMAIN, drift)
