"""Verifying that a step from a state that was set is the step that the environment would take."""

import dataclasses
import warnings

import numpy as np

from distampi.core.errors import ProblemError
from distampi.core.spaces import Array
from distampi.problems.gym.hooks import refusal
from distampi.problems.gym.making import layers, loaded, name_of
from distampi.problems.gym.stepping import Single, Vector
from distampi.problems.gym.trial import Move, Trial
from distampi.problems.stepwise import step_each

#: How many states are drawn from the box, of which random episodes cover little.
_DRAWN = 150

Outcome = tuple[Array, Array, Array]


def verify(trial: Trial, single: Single) -> None:
    """Refuse an environment unless its copy repeats the trial's steps, in another order."""
    env, rng = single.env, trial.rng
    if env.unwrapped is trial.env.unwrapped:
        raise ProblemError(
            f"The function returns the same {name_of(env)} each time. Let it make a new one."
        )
    single.reset(rng)
    drawn = _drawn(trial)
    for state in drawn[0][:8]:
        _check_setting(trial, single, state)
    for index in rng.permutation(len(trial.moves)):
        move = trial.moves[index]
        if not trial.alike(ours := _repeat(trial, single, move), move.outcome):
            raise _mismatch(trial, single, move, ours, move.outcome)
    # Where only a good policy gets to, it may remember something too, such as a bonus once paid.
    moves = [
        trial.moves[0]._replace(state=state, action=action)
        for state, action in zip(*drawn, strict=True)
    ]
    firsts = [_repeat(trial, single, move) for move in moves]
    for move, first in zip(reversed(moves), reversed(firsts), strict=True):
        single.reset(rng)
        if np.isfinite([*first[0][0], first[1][0]]).all() and not trial.alike(
            again := _repeat(trial, single, move), first
        ):
            raise _mismatch(trial, single, move, first, again)


def _drawn(trial: Trial) -> tuple[Array, Array]:
    actions = trial.actions.space.sample(_DRAWN, trial.rng)
    return trial.box.sample(_DRAWN, trial.rng), trial.actions.convert(actions)


def _check_setting(trial: Trial, single: Single, state: Array) -> None:
    env, hooks = single.env, trial.hooks
    repair = "Pass set_state(env, state) and get_state(env) that write and read all of its state."
    try:
        hooks.set_state(env.unwrapped, state.copy())
    except AttributeError as error:
        raise refusal(env, f"setting its state failed: {error}. {repair}") from error
    if (read := hooks.read(env)).shape != state.shape or not trial.agree(read, state):
        raise refusal(
            env, f"its state was set to {state.tolist()}, but reads as {read.tolist()}. {repair}"
        )


def _repeat(trial: Trial, single: Single, move: Move) -> Outcome:
    """Take the move's step with the same random numbers."""
    trial.rng.bit_generator.state = move.luck
    pair = move.state[None], np.asarray(move.action)[None]
    return step_each(single.one, *pair, trial.rng, name_of(single.env))


def _mismatch(
    trial: Trial, single: Single, move: Move, ours: Outcome, theirs: tuple[object, ...]
) -> ProblemError:
    def afresh() -> Outcome:
        trial.rng.bit_generator.state = move.luck
        single.reset(trial.rng)
        return _repeat(trial, single, move)

    def show(outcome: tuple[object, ...]) -> tuple[object, ...]:
        return tuple(np.squeeze(np.asarray(part)).tolist() for part in outcome)

    first = afresh()
    if all(trial.alike(afresh(), first) for _ in range(20)):
        cause = (
            "Either it ignores the state that is set, or it keeps more than that state, or its "
            "copy differs from it. Pass get_state(env) and set_state(env, state) that cover all "
            "that a step depends on, report a time limit as `truncated`, and pass a function that "
            "makes the environment in place of an object."
        )
    else:
        cause = (
            "It draws random numbers from elsewhere than `self.np_random`, or it keeps something "
            "that `reset` does not clear. Change that."
        )
    if kept := [type(layer).__name__ for layer in layers(single.env)[:-1]]:
        cause += f" If one of its wrappers ({', '.join(kept)}) has a memory, take it off."
    return refusal(
        single.env,
        f"from the state {move.state.tolist()}, the action {np.asarray(move.action).tolist()} gave "
        f"(next state, reward, terminated) = {show(theirs)}, but {show(ours)} when that state was "
        f"set at another time. {cause}",
    )


def vector_form(trial: Trial, single: Single) -> Vector | None:
    """The environment's vector form, if it has one that gives the answers of single steps."""
    env = single.env
    if env is not env.unwrapped or env.spec is None or env.spec.vector_entry_point is None:
        return None
    states, actions = _drawn(trial)
    # Episodes' own states lead to the ends that the box may hold few of.
    states = np.concatenate([states, [move.state for move in trial.moves]])
    actions = np.concatenate([actions, [move.action for move in trial.moves]])
    expected = single.step(states, actions, trial.rng)
    # A parameter that was changed after `make`, such as a threshold, may show at few states.
    parameters = {
        name: value
        for name, value in vars(env).items()
        if isinstance(value, int | float | str) and name != "_np_random_seed"
    }
    for columns in (True, False):
        try:
            entry = loaded(env.spec.vector_entry_point)
            spec = dataclasses.replace(env.spec, vector_entry_point=entry)
            vector = Vector(spec, trial.hooks, columns)
            with warnings.catch_warnings(action="ignore"):
                theirs = vars(vector.env().unwrapped)
                if all(np.all(theirs.get(k, v) == v) for k, v in parameters.items()) and all(
                    trial.alike(vector.step(states, actions, trial.rng), expected) for _ in range(2)
                ):
                    return vector
        except Exception:  # hooks that are written for one state may fail on many in any way
            continue
    return None
