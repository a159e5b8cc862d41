"""A scheme's state in a checkpoint: tagged, versioned, and made of plain values."""

from dataclasses import fields
from typing import Any

from distampi.schemes.base import Run, Scheme
from distampi.schemes.check import Check
from distampi.schemes.default import Default
from distampi.schemes.literal import Literal, LiteralState
from distampi.schemes.stages import Score
from distampi.schemes.state import Answer, DefaultState

#: Raise it whenever `DefaultState` or its meaning changes.
VERSION = 2


def stored(scheme: Scheme) -> dict[str, Any]:
    return {"scheme": type(scheme).__name__.lower(), "version": VERSION, **_plain(scheme.state)}


def _plain(value: Any) -> Any:
    if not isinstance(value, LiteralState | DefaultState | Answer | Score | Check):
        return value
    return {name: _plain(item) for name, item in vars(value).items()}


def scheme_for(run: Run, checkpoint: dict[str, Any] | None) -> Scheme:
    """The scheme that takes the next iteration.

    From a state of another version, the default starts afresh at the checkpoint's Q. The printed
    algorithm's state has only ever lost fields.
    """
    state = dict(checkpoint["state"]) if checkpoint else {}
    if run.method.literal:
        known = state.keys() & {entry.name for entry in fields(LiteralState)}
        return Literal(run, LiteralState(**{name: state[name] for name in known}))
    if not checkpoint:
        return Default(run, DefaultState())
    if (state.pop("scheme", None), state.pop("version", None)) != ("default", VERSION):
        start = Answer(checkpoint["q"], checkpoint["earlier"])
        return Default(run, DefaultState(state["iteration"], reason="resumed", current=start))
    for name in ("current", "best", "earlier"):
        state[name] = state[name] and Answer(**state[name])
    for name in ("score", "best_score"):
        state[name] = state[name] and Score(
            **state[name] | {"check": Check(**state[name]["check"])}
        )
    state["random"] = state["random"] and Check(**state["random"])
    return Default(run, DefaultState(**state))
