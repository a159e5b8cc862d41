"""Input past each limit on size."""

from harness import table

import distampi as da
from timings.inputs import PROBLEM, literal, solve
from timings.measuring import MIB, figure, once


def limits(n, _):
    """The time until each is refused, in a process that has solved before."""
    solve(PROBLEM, literal(n))
    row = table("Input", "Refused with", "s", "Peak MiB")
    for what, changes, method in (
        ("5,000 actions", {"actions": 5000}, lambda: literal(n)),
        ("4 axes of actions", {"controls": 4}, lambda: literal(n)),
        ("Grid, d = 4", {"dim": 4}, lambda: literal(n, basis=da.Grid())),
        ("Grid, 4,000³ cells", {}, lambda: literal(n, basis=da.Grid(cells=4000))),
        ("M = 10⁶", {}, lambda: literal(10**7, centers=10**6)),
        ("Nyström, n = 10¹³", {}, lambda: literal(10**13)),
    ):

        def attempt(what=what, changes=changes, method=method):
            try:
                solve(PROBLEM.replace(**changes), method())
            except da.DistampiError as error:
                return type(error).__name__
            raise AssertionError(f"{what} was not refused.")

        cost = once(attempt)
        row(what, f"`{cost.result}`", figure(cost.seconds), figure(cost.peak / MIB))
