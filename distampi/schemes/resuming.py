"""A scheme's state in a checkpoint: tagged, versioned, and made of plain values."""

from dataclasses import fields
from typing import Any

from distampi.schemes.backward import Backward, BackwardState
from distampi.schemes.base import Run, Scheme
from distampi.schemes.check import Check
from distampi.schemes.default import Default
from distampi.schemes.literal import Literal, LiteralState
from distampi.schemes.stages import Score
from distampi.schemes.state import Answer, DefaultState

#: Raise it whenever `DefaultState` or its meaning changes.
VERSION = 3


def stored(scheme: Scheme) -> dict[str, Any]:
    return {"scheme": type(scheme).__name__.lower(), "version": VERSION, **_plain(scheme.state)}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if not isinstance(value, LiteralState | DefaultState | BackwardState | Answer | Score | Check):
        return value
    return {name: _plain(item) for name, item in vars(value).items()}


def scheme_for(run: Run, checkpoint: dict[str, Any] | None) -> Scheme:
    """The scheme that takes the next iteration.

    From a state of another version, the default starts afresh at the checkpoint's Q. The printed
    algorithm's state has only ever lost fields.
    """
    state = dict(checkpoint["state"]) if checkpoint else {}
    if run.method.literal:
        kept = state.keys() & {entry.name for entry in fields(LiteralState)}
        return Literal(run, LiteralState(**{name: state[name] for name in kept}))
    known = (state.pop("scheme", None), state.pop("version", None))
    if run.source.domain.horizon:
        return Backward(run, BackwardState(**_revived(state) if known[1] == VERSION else {}))
    if not checkpoint:
        return Default(run, DefaultState())
    if known != ("default", VERSION):
        start = Answer(checkpoint["q"], checkpoint["earlier"])
        return Default(run, DefaultState(state["iteration"], reason="resumed", current=start))
    return Default(run, DefaultState(**_revived(state)))


def _revived(state: dict[str, Any]) -> dict[str, Any]:
    for name, value in state.items():
        if value is None:
            continue
        if name in ("current", "best", "earlier"):
            state[name] = [Answer(**v) for v in value] if type(value) is list else Answer(**value)
        elif name in ("score", "best_score"):
            state[name] = Score(**value | {"check": Check(**value["check"])})
        elif name == "random":
            state[name] = Check(**value)
    return state
