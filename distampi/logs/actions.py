"""A log's actions: numbers or labels, and the space that they belong to."""

import re
import unicodedata

import numpy as np
import pyarrow as pa

from distampi.core.errors import LogError
from distampi.core.spaces import MOST_ACTION_AXES, Actions, Array, Box, Discrete, Hybrid, Joint
from distampi.logs import cells
from distampi.logs.cells import CellError, Notation, first
from distampi.logs.settings import Label, Reading

#: More discrete actions than this are taken only on the user's word.
MOST = 1024
#: So few different numbers may be a list of choices, and not points of an interval.
_FEW = 32
_NUMERIC = r"[\[(][-+\d.,eE\s]+[\])]|[-+−]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?"


class Coder:
    """Turns a column of actions into floats. A label becomes its place in `words`."""

    def __init__(self, settings: Reading) -> None:
        self.given = settings.labels
        self.words: dict[Label, int] = {word: i for i, word in enumerate(self.given or ())}
        #: Whether the actions are text. The first one decides, unless the settings do.
        self.textual: bool | None = None
        if self.given:
            self.textual = any(isinstance(word, str) for word in self.given)
            if self.textual:
                self.words = {_composed(str(word)): i for word, i in self.words.items()}

    def __call__(self, column: pa.Array, notation: Notation) -> Array:
        column = cells.simple(column)
        word = cells.leading(column) if column.type == pa.string() else ""
        truth = word.lower() in ("true", "false")
        if self.textual is None and (word or column.type != pa.string()):
            self.textual = bool(word and not truth and not re.fullmatch(_NUMERIC, word))
        if self.textual:
            missing = tuple(set(cells.MISSING) - {str(w).lower() for w in self.given or ()})
            return self._code(cells.text(column, missing))
        try:
            values = cells.numbers(column, notation)
        except CellError as error:
            repair = " If the actions are labels, list them all with `labels`."
            raise CellError(error.row, error.fault + repair) from None
        if self.given and values.size == len(values):
            return self._code(pa.array(values.ravel() + 0.0, from_pandas=True))  # −0 is 0
        return values

    def _code(self, column: pa.Array) -> Array:
        coded = column.dictionary_encode()
        indices = coded.indices.fill_null(-1).to_numpy()
        found = coded.dictionary.to_pylist()
        found = list(map(_composed, found)) if self.textual else found
        for index, word in enumerate(found):
            if word not in self.words:
                if fault := self._objection(word):
                    raise CellError(int(np.argmax(indices == index)), f"holds {word!r}, {fault}")
                self.words[word] = len(self.words)
        return np.array([*(self.words[word] for word in found), np.nan])[indices]

    def _objection(self, word: str) -> str | None:
        if self.given:
            return f"which is not among the labels {list(self.given)}. Add it, or correct the cell."
        repair = "Correct the cell, or list all the actions with `labels`."
        for known in self.words:
            if _loosely(str(known)) == _loosely(word):
                return f"and an earlier row holds {known!r}. {repair}"
        if len(self.words) == MOST:
            return f"after {MOST} other labels. Name the right column with `action`."
        return None

    @property
    def labels(self) -> tuple[Label, ...] | None:
        return self.given or tuple(sorted(self.words, key=str)) or None

    def finish(self, values: Array, space: Actions) -> Array:
        """(n, k) floats as the actions of this space."""
        if isinstance(space, Box):
            return values
        whole = values.astype(np.int64)
        if isinstance(space, Joint):
            return whole
        if self.words and not self.given:
            return np.argsort(np.argsort([str(word) for word in self.words]))[whole[:, 0]]
        return whole[:, 0]


def _composed(label: str) -> str:
    """An accent may be part of its letter or follow it, and the label is the same."""
    return unicodedata.normalize("NFC", label)


def _loosely(label: str) -> str:
    """Labels that are equal in this form are more likely a slip than two actions."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".\0")


def check(values: Array, space: Actions | str | None) -> None:
    """Refuse (n, k) actions that do not lie in the space that the user gave."""
    if values.shape[1] - isinstance(space, Hybrid) > MOST_ACTION_AXES:
        raise CellError(
            0,
            f"gives actions of {values.shape[1]} numbers, and they are limited to "
            f"{MOST_ACTION_AXES} axes. Choose them in several steps, or number them in one column.",
        )
    if space in (None, "box"):
        return
    kind = space if isinstance(space, str) else getattr(space, "kind", None)
    width = space.dim if isinstance(space, Box) else 2 if kind == "joint" else 1
    if values.shape[1] != width:
        raise CellError(
            0,
            f"gives actions of {values.shape[1]} numbers, but those of {space} have {width}. "
            "Name the right columns with `action`.",
        )
    if isinstance(space, Box):
        slack = np.where(space.wraps, np.inf, 1e-6 * space.width)  # single precision rounds out
        wrong = (values < space.low - slack) | (values > space.high + slack)
        wrong[:, space.whole] |= values[:, space.whole] % 1 > 0
        repair = "Widen the box, or clip the actions as the system did."
    else:
        counts = space.shape if isinstance(space, Discrete | Joint) else np.inf
        wrong = (values < 0) | (values >= counts) | (values % 1 > 0)
        repair = "Actions count from 0. If the log names them otherwise, list them with `labels`."
    if (row := first(wrong)) is not None:
        shown = ", ".join(f"{value:g}" for value in values[row])
        raise CellError(row, f"holds {shown}, which is no action of {space}. {repair}")


class Seen:
    """What the scan has seen of the actions, from which their space is inferred."""

    def __init__(self) -> None:
        self.whole = True
        self.values: set[float] = set()

    def add(self, actions: Array, low: float, high: float) -> None:
        """`low` and `high` bound all the actions so far."""
        self.whole = self.whole and bool((np.rint(actions) == actions).all())
        if len(self.values) <= _FEW and not (self.whole and len(self.values) == high - low + 1):
            self.values.update(pa.array(actions.ravel()).unique()[: _FEW + 1].to_pylist())

    def kind(self, low: Array, high: Array, n: int, where: str) -> str:
        few = len(self.values) <= _FEW
        if len(low) == 1 and self.whole and low[0] >= 0 and high[0] < MOST:
            return "discrete"
        if len(low) > 1 and self.whole and (few or (len(low) == 2 and low.min() >= 0)):
            raise LogError(
                f"The actions of {where} are sets of whole numbers. Pass action_space='joint' if "
                "they are a zero-sum game's pairs, with the maximiser's first, or action_space="
                "'box' if they are continuous. Number one player's choices in one column."
            )
        if len(low) == 1 and (self.whole or (few and n > 2 * len(self.values))):
            listed = f"[{', '.join(f'{v:.15g}' for v in sorted(self.values))}]" if few else "[…]"
            raise LogError(
                f"The actions of {where} run from {low[0]:g} to {high[0]:g}, and may be choices "
                f"or amounts. Pass labels={listed} if they are the only choices, or "
                "action_space='box' if those between them are allowed too."
            )
        return "box"
