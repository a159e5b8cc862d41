"""The entry points: `read_transitions`, and the same as a table of a config file."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer

from distampi.logs.opening import open_log
from distampi.logs.scan import scan
from distampi.logs.settings import Reading
from distampi.logs.transitions import Transitions


def _shown(path: Any) -> str:
    """Without a URI's user and query, which may hold credentials."""
    if not isinstance(path, str | os.PathLike):
        return type(path).__name__
    scheme, mark, rest = str(path).partition("://")
    return scheme + mark + rest.split("?")[0].rpartition("@")[2]


class Log(Reading):
    """Logged transitions and how to read them: the arguments of `read_transitions`."""

    kind: Literal["log"] = "log"
    path: Annotated[Any, PlainSerializer(_shown, when_used="json")] = Field(repr=False)

    def __repr_args__(self) -> Any:
        return [("path", _shown(self.path)), *super().__repr_args__()]

    def beside(self, folder: str | os.PathLike[str]) -> Self:
        """A copy whose path, if it is relative, starts at this folder."""
        if not isinstance(self.path, str | os.PathLike) or "://" in str(self.path):
            return self
        return self.replace(path=str(Path(folder, os.path.expanduser(self.path))))

    def build(self) -> Transitions:
        """Check every row, and gather what the solver must know about them."""
        given = {name: getattr(self, name) for name in Reading.model_fields}
        return scan(*open_log(self.path, Reading(**given)))


def read_transitions(path: Any, gamma: float | None = None, **settings: Any) -> Transitions:
    """Logged transitions, to pass to `solve` in place of a simulator.

    `path` is a Parquet, Arrow, CSV, JSON Lines, NumPy or Excel file or a folder of them, local or
    a URI; a table, a data frame or a dict of arrays; a Minari dataset; or a run's kept rollouts.

    The columns are `state_0…`, `action`, `reward`, `next_state_0…` and `terminated`, unless the
    settings `state`, `action` and so on name others. Without next states, the rows are episodes,
    in the order of `time` if there is one. The domain is inferred unless `domain` is given. `Log`
    declares all the settings, and docs/logs-format.md explains them.

    >>> rows = {"state": [0.0, 1.0], "action": ["go", "stop"], "reward": [0.0, 1.0]}
    >>> read_transitions(rows | {"terminated": [False, True]}, gamma=0.9).labels
    ('go', 'stop')
    """
    return Log(path=path, gamma=gamma, **settings).build()
