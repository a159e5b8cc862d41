"""Which columns of a log hold the state, the action, and the rest."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from distampi.core.errors import LogError
from distampi.core.spec import plain, suggest
from distampi.logs.settings import Reading

#: Overlooking a column with such a name would join rows that do not follow each other.
_LOOKALIKES = {
    "next_state": "next|prime|^newstate|^newobs|'",
    "truncated": "trunc|timeout|timelimit|^dones?$|^islast$",
    "episode": "^(ep|episode|traj|trajectory|run|trial)s?(id|idx|index|no|num|number)?$",
}
#: The names under which a clock is looked for, in this order.
_CLOCKS = ("time", "step", "timestamp", "timestep", "datetime", "date", "t")
_REPAIRS = {
    "terminated": " If no row ends its episode for good, pass terminated=False. A time limit is "
    "no termination: a column that marks both belongs under `truncated`.",
}


class Layout(NamedTuple):
    """The columns for each role. There are none for a role that the log lacks."""

    state: tuple[str, ...]
    action: tuple[str, ...]
    reward: tuple[str, ...]
    next_state: tuple[str, ...]
    terminated: tuple[str, ...]
    truncated: tuple[str, ...]
    episode: tuple[str, ...]
    time: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for role in self for name in role))


def _wanted(settings: Reading, role: str) -> tuple[str, ...]:
    given = getattr(settings, role)
    return given if isinstance(given, tuple) else () if given is False else (given or role,)


def stems(settings: Reading) -> re.Pattern[str]:
    """Matches the `plain` name of a column that the settings ask for."""
    wanted = [plain(name) for role in Layout._fields for name in _wanted(settings, role)]
    return re.compile(rf"({'|'.join(map(re.escape, wanted))})\d*")


class _Header:
    def __init__(self, names: Sequence[str], where: str) -> None:
        self.names, self.where = list(names), where

    def one(self, name: str) -> tuple[str, ...]:
        found = [n for n in self.names if n == name]
        found = found or [n for n in self.names if plain(n) == plain(name)]
        if len(found) > 1:
            raise LogError(
                f"{self.where} has {len(found)} columns that could be {name!r}: {found}. Rename "
                "or remove all but one."
            )
        return tuple(found)

    def numbered(self, stem: str, role: str) -> tuple[str, ...]:
        matches = [re.fullmatch(rf"{re.escape(plain(stem))}(\d+)", plain(n)) for n in self.names]
        found = sorted((int(m[1]), n) for m, n in zip(matches, self.names, strict=True) if m)
        for expected, (number, name) in enumerate(found):
            if number < expected:
                raise LogError(
                    f"{self.where} has both {found[expected - 1][1]!r} and {name!r}. Rename or "
                    "remove one."
                )
            if number > expected:
                raise LogError(
                    f"{self.where} has the column {name!r}, but no '{stem}_{expected}'. Add it, "
                    f"or list the columns, as in {role}={[name for _, name in found]}."
                )
        return tuple(name for _, name in found)

    def find(self, role: str, settings: Reading) -> tuple[str, ...]:
        given = getattr(settings, role)
        found: list[str] = []
        for name in _wanted(settings, role):
            columns = self.one(name)
            if role in ("state", "action", "next_state") and not isinstance(given, tuple):
                if columns and (others := self.numbered(name, role)):
                    raise LogError(
                        f"{self.where} has both {columns[0]!r} and {others[0]!r}. Say which is "
                        f"meant: {role}={list(columns)} or {role}={list(others)}."
                    )
                columns = columns or self.numbered(name, role)
            if not columns and (given or role not in _LOOKALIKES):
                shown = "'state_0' or 'state'" if name == role == "state" else repr(name)
                raise LogError(
                    f"{self.where} has no column {shown}. {suggest(name, self.names)} Name the "
                    f"column with the setting `{role}`.{_REPAIRS.get(role, '')}"
                )
            found += columns
        return tuple(found)

    def following(self, states: tuple[str, ...]) -> tuple[str, ...]:
        """For the state (x, v), the columns next_x and next_v, or x_next and v_next."""
        for pattern in ("next_{}", "{}_next"):
            if all(found := [self.one(pattern.format(name)) for name in states]):
                return tuple(name for (name,) in found)
        return ()


def lay_out(names: Sequence[str], settings: Reading, where: str) -> Layout:
    header = _Header(names, where)
    named = header.find("time", settings) if settings.time else ()
    found = {role: header.find(role, settings) for role in Layout._fields[:-1]}
    layout = Layout(**found, time=named)
    renamed = settings.state not in (None, "state")  # then `next_state` may follow other columns
    if settings.next_state is None and (renamed or not layout.next_state):
        layout = layout._replace(next_state=header.following(layout.state) or layout.next_state)
    ours, theirs = sorted((layout.state, layout.next_state), key=len, reverse=True)
    if len(ours) > len(theirs) > 0 and plain(theirs[0]).endswith("0"):
        raise LogError(
            f"{where} has the column {ours[len(theirs)]!r}, but no "
            f"'{theirs[0][:-1]}{len(theirs)}'. The state and the next state need the same columns."
        )
    free = [name for name in names if name not in layout.names]
    if settings.time is None and (layout.episode or not layout.next_state):
        clocks = [name for clock in _CLOCKS for name in free if plain(name) == clock]
        layout = layout._replace(time=tuple(clocks[:1]))
    if layout.next_state:
        return layout
    for role, pattern in _LOOKALIKES.items():
        settled = getattr(layout, role) or getattr(settings, role) is False
        alike = [name for name in free if re.search(pattern, plain(name))]
        if alike and not settled and not (layout.episode and role == "truncated"):
            raise LogError(
                f"{where} has no column {role!r}, but it has {alike[0]!r}. If that is what it "
                f"holds, name it with the setting `{role}`. If not, pass {role}=False."
            )
    if not (
        layout.terminated or layout.truncated or layout.episode or settings.next_state is False
    ):
        raise LogError(
            f"{where} has no column 'next_state_0', and none that marks episodes. Name one with "
            "`next_state` or `episode`; episode='file' makes one of each file of a folder. If the "
            "rows are one long episode, pass next_state=False."
        )
    return layout


def lay_out_all(parts: Sequence[Any], settings: Reading) -> list[Layout]:
    headers = {tuple(part.names): part for part in reversed(parts)}
    known = {names: lay_out(names, settings, str(part)) for names, part in headers.items()}
    layouts = [known[tuple(part.names)] for part in parts]
    if len({tuple(map(plain, layout.time)) for layout in layouts}) > 1:  # not one clock
        layouts = [layout._replace(time=()) for layout in layouts]
    for part, layout in zip(parts, layouts, strict=True):
        for role, ours, theirs in zip(Layout._fields, layouts[0], layout, strict=True):
            if bool(ours) != bool(theirs):
                having, lacking = (parts[0], part) if ours else (part, parts[0])
                raise LogError(
                    f"{lacking} has no column {(ours or theirs)[0]!r}, but {having} has. Give all "
                    f"files the same columns, or pass {role}=False."
                )
    return layouts
