"""Two general solvers on the published models that they can take. Each needs its own package.

python benchmarks/peers.py bellgrid|mdpax

It does not import distampi, so it can run in an environment of its own. The figures are those of
optima.py.
"""

import math
import sys
import time
from types import SimpleNamespace

import numpy as np
from specialists import economics, options


def report(name, started, figures):
    seconds = time.perf_counter() - started
    print(f"| {name} | {seconds:.3g} | {figures()} |", flush=True)


def bellgrid():
    """Grids fine enough for optima.py's targets, where a few seconds allow that."""
    import bellgrid as bg
    import torch
    from bellgrid.grids import GoldenSearch, WarpedGrid
    from bellgrid.shocks import Normal
    from bellgrid.solvers import BackwardInduction, PolicyIteration

    def at(**columns):
        return {name: torch.as_tensor(column) for name, column in columns.items()}

    put = SimpleNamespace(
        spot=36, strike=40, rate=0.06, dividend=0, volatility=0.2, maturity=1, dates=50
    )
    problem = bg.Problem(
        [bg.ContinuousState("price", (10, 120), "log"), bg.DiscreteState("open", 2)],
        [bg.DiscreteAction("stop", 2)],
        lambda s, a, w, t: {
            "price": s["price"] * torch.exp(0.04 / 50 + 0.2 / 50**0.5 * w["z"]),
            "open": s["open"] * (1 - a["stop"]),
        },
        lambda s, a, w, t: s["open"] * a["stop"] * (40 - s["price"]).clamp(min=0),
        [Normal("z", sigma=1.0)],
        range(51),
        math.exp(-0.06 / 50),
    )
    for _ in range(2):  # the first call loads its libraries
        started = time.perf_counter()
        policy, value = bg.solve(
            problem,
            state_grid={"price": WarpedGrid(n=2000)},
            action_grid={},
            solver=BackwardInduction(15, False),
        )

    def put_figures():
        def stops(prices, t):
            return policy(at(price=prices[:, 0], open=np.ones(len(prices), int)), t=t)[
                "stop"
            ].numpy()

        loss = 1 - options.put_value(put, stops) / options.put_value(put)
        return f"loses {loss:.3%}, states {float(value(at(price=[36.0], open=[1]), t=0)):.4f}"

    report("put 36, 1 y", started, put_figures)

    saving = SimpleNamespace(
        gamma=0.96, aversion=2, interest=1.03, benefit=0.5, firing=0.1, hiring=0.5, most=16
    )
    problem = bg.Problem(
        [bg.ContinuousState("cash", (0.5, 18), "log"), bg.DiscreteState("job", 2)],
        [bg.ContinuousAction("spent", (0.01, "cash"))],
        lambda s, a, w, t: {
            "job": (job := (w["u"] < 0.5 + 0.4 * s["job"]).long()),
            "cash": 1.03 * (s["cash"] - a["spent"]) + 0.5 + 0.5 * job,
        },
        lambda s, a, w, t: -1 / a["spent"],
        [bg.shocks.Categorical("u", [0.25, 0.7, 0.95], [0.5, 0.4, 0.1])],
        None,
        0.96,
    )
    started = time.perf_counter()
    rule, _ = bg.solve(
        problem,
        state_grid={"cash": WarpedGrid(n=500)},
        action_grid={"spent": GoldenSearch()},
        solver=PolicyIteration(k_howard=30, boundary_check=False),
    )
    states = np.column_stack([np.linspace(0.5, 16, 4000), np.arange(4000) % 2])

    def saving_figures():
        spent = rule(at(cash=states[:, 0], job=states[:, 1].astype(int)), t=None)["spent"].numpy()
        return f"off by {np.abs(spent / economics.endogenous_grid(saving)(states) - 1).mean():.3%}"

    report("saving", started, saving_figures)

    problem = bg.Problem(
        [bg.ContinuousState("wealth", (0.01, 100), "log"), bg.DiscreteState("worker", 2)],
        [bg.ContinuousAction("spent", (0.01, "wealth")), bg.DiscreteAction("work", 2)],
        lambda s, a, w, t: {
            "worker": (works := s["worker"] * a["work"]),
            "wealth": s["wealth"] - a["spent"] + 20 * works,
        },
        lambda s, a, w, t: torch.log(a["spent"]) - s["worker"] * a["work"],
        [],
        range(5),
        0.98,
    )
    started = time.perf_counter()
    _, worth = bg.solve(
        problem,
        state_grid={"wealth": WarpedGrid(n=1000)},
        action_grid={"spent": GoldenSearch(n_init=32)},
        solver=BackwardInduction(boundary_check=False),
    )
    report("retirement", started, lambda: f"{float(worth(at(wealth=[1.0], worker=[1]), t=0)):.5f}")


def mdpax(sweeps=2):
    """Only its first sweeps are timed, since each takes as long."""
    from mdpax.problems import DeMoorSingleProductPerishable
    from mdpax.solvers import ValueIteration

    started = time.perf_counter()
    problem = DeMoorSingleProductPerishable(max_useful_life=5, lead_time=2, issue_policy="fifo")
    ValueIteration(problem, gamma=0.99, verbose=0).solve(max_iterations=sweeps)
    report("perishables 5, 2", started, lambda: f"set-up and {sweeps} sweeps")


if __name__ == "__main__":
    {"bellgrid": bellgrid, "mdpax": mdpax}[sys.argv[1]]()
