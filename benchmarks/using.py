"""How wide an option's interval is, and what `simulate` adds to the simulator and `act`."""

import warnings

import numpy as np
from harness import table, timed

import distampi as da
from distampi.problems import Inventory, Manufactured, MaxCall, Put


def intervals():
    row = table("option", "solve, s", "diagnose, s", "from", "to", "width, %")
    for name, problem, seconds in ("put", Put(), 1), ("max-call, d = 5", MaxCall(assets=5), 20):
        solving, solution = timed(da.solve, problem, da.AMPI(seconds=seconds))
        judging, found = timed(da.diagnose, problem, solution)
        low, high = found.return_interval[0], found.upper_bound
        row(name, solving, judging, f"{low:.3f}", f"{high:.3f}", 100 * (high / low - 1))


def by_hand(problem, solution, episodes, steps):
    states = problem.domain.states.sample(episodes, rng := np.random.default_rng(0))
    for _ in range(steps):
        states = problem.step(states, solution.act(states), rng)[0]


def simulation(episodes=20_000, steps=100):
    row = table("problem", "`simulate`, s", "a loop of `act` and `step`, s", "ratio")
    for problem in Inventory(), Manufactured(dim=2), Manufactured(dim=6):
        solution, how = da.solve(problem, da.AMPI(n=20_000)), {"episodes": episodes, "steps": steps}
        theirs = timed(by_hand, problem, solution, repeats=3, **how)[0]
        ours = timed(da.simulate, problem, solution, repeats=3, **how)[0]
        row(
            f"{type(problem).__name__}, d = {problem.domain.states.dim}",
            ours,
            theirs,
            ours / theirs,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    da.diagnose(Put(), da.solve(Put(), da.AMPI(n=2000)))
    intervals()
    simulation()
