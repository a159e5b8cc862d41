"""`solve` from a simulator, with one thing changed in each row."""

import numpy as np

import distampi as da
from timings import floors
from timings.inputs import PROBLEM, Masked, literal, solve
from timings.measuring import call, growth_table


def _case(setting):
    def case(size):
        problem, method = setting(size)
        cost = call(lambda: solve(problem, method))
        return cost, floors.solving(problem, cost.result)

    return case


def _table():
    measure = growth_table()

    def over_n(what, n, problem=PROBLEM, method=literal, **changes):
        over(what, "n", n, lambda n: (problem, method(n, problem.domain.states.dim, **changes)))

    def over(what, unit, size, setting):
        problem, method = setting(size)
        solve(problem, method.replace(iterations=2) if method.literal else method)
        measure(what, unit, size, "Floor", _case(setting), warm=True)

    return over_n, over


def sizes(n, _):
    """Three literal iterations. Unless named: Nyström, d = 3, 4 actions, m = 1 and M = 500."""
    over_n, over = _table()
    over_n("Nyström", n)
    for dim in (1, 8, 32):
        over_n(f"d = {dim}", n, PROBLEM.replace(dim=dim))
    over_n("2 actions", n, PROBLEM.replace(actions=2))
    over_n("M = 100", n, centers=100)
    over_n("Gaussian kernel", n, kernel=da.Gaussian(lengthscale=0.4))
    over_n("Masked actions", n, Masked())
    more = 3 * n
    over(f"n = {more:,}", "actions", 5, lambda a: (PROBLEM.replace(actions=a), literal(more)))
    over(f"n = {n:,}", "m", 5, lambda m: (PROBLEM, literal(n, evaluation=da.Rollout(steps=m))))
    over(f"n = {more:,}", "M", n // 20, lambda m: (PROBLEM, literal(more, centers=m)))
    for dim, cells in (1, 64), (2, 32), (3, 16):
        grid = da.Grid(cells=cells)
        over_n(f"Grid, d = {dim}, {cells} cells", 10 * n, PROBLEM.replace(dim=dim), basis=grid)
    on_grid = literal(10 * n, 2, basis=da.Grid(cells=32))
    name = f"Grid, d = 2, n = {on_grid.n:,}"
    over(name, "actions", 5, lambda a: (PROBLEM.replace(dim=2, actions=a), on_grid))


def _habit(states):
    return (states[:, 0] > 0.5).astype(np.int64)


def _default(n, _):
    return da.AMPI(n=n)


def methods(n, _):
    """The same with each backup and evaluation, then the default method until it stops."""
    over_n, _ = _table()
    for backup in (da.Entropy, da.KL, da.MirrorDescent):
        over_n(backup.__name__, n, backup=backup(temperature=0.4))
    over_n("Given", n, backup=da.Given(reference=_habit))
    over_n("Minimax, 4 × 3", n, PROBLEM.replace(opponent=3))
    for evaluation in (da.LSTD, da.BRM):
        over_n(evaluation.__name__, n // 2, evaluation=evaluation())
    plane, box = PROBLEM.replace(dim=2), PROBLEM.replace(controls=1)
    over_n("LSTD, Grid, d = 2", n, plane, evaluation=da.LSTD(), basis=da.Grid(cells=32))
    over_n("Box of 1 axis", n // 2, box)
    over_n("Box of 1 axis, Entropy", n // 2, box, backup=da.Entropy(temperature=0.4))
    over_n("Box of 2 axes", n // 4, PROBLEM.replace(controls=2))
    over_n("Default, d = 1", n, PROBLEM.replace(dim=1), _default)
    over_n("Default, d = 3", n // 2, PROBLEM, _default)
    over_n("Default, d = 16, 12 idle", n // 2, PROBLEM.replace(dim=16, idle=12), _default)
