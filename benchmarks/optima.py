"""The default on published models, beside each one's specialist method.

python benchmarks/optima.py [--other SEED] [PART OF A NAME ...]

With --other, each model gets other constants, drawn with that seed.
"""

import argparse
import warnings

import numpy as np
from harness import table, timed
from specialists import economics, operations, options

import distampi as da
from distampi import problems


def put(problem, solution):
    """The share of the price that its policy loses, and the error of the price that it states."""
    seconds, price = timed(options.put_value, problem)
    worth = options.put_value(problem, lambda prices, t: solution.act(prices, t=t))
    stated = solution.value([problem.spot])[0]
    return f"loses {1 - worth / price:.3%}, states {stated:.4f}", f"{price:.4f}", seconds


def max_call(problem, solution):
    seconds, theirs = timed(options.longstaff_schwartz, problem)
    rules = [lambda prices, t: solution.act(prices, t=t), theirs]
    paid = options.max_call_payoffs(
        problem, rules, 4_000_000 if problem.assets <= 10 else 1_000_000
    )
    gain, errors = paid[0] - paid[1], 2 / np.sqrt(paid.shape[1])
    ours = f"{paid[0].mean():.3f} ± {errors * paid[0].std():.3f}"
    return (
        ours,
        f"{paid[1].mean():.3f}; ours {gain.mean():+.3f} ± {errors * gain.std():.3f}",
        seconds,
    )


def lost_sales(problem, solution):
    if problem.lead_time <= 4:
        seconds, best = timed(operations.lost_sales_cost, problem)
        cost = operations.lost_sales_cost(problem, solution.act(operations.every_state(problem)))
    else:
        seconds, rule = timed(operations.capped_base_stock, problem)
        best, cost = (operations.simulated_lost_sales(problem, f) for f in (rule, solution.act))
    return f"{cost:.4f} ({cost / best - 1:+.2%})", f"{best:.4f}", seconds


def perishables(problem, solution):
    seconds, rule = timed(operations.perishables_orders, problem)
    best, ours = (operations.perishables_return(problem, f) for f in (rule, solution.act))
    return f"{ours:.1f} ({ours / best - 1:+.2%})", f"{best:.1f}", seconds


def queue(problem, solution):
    jobs = operations.queue_jobs(problem, solution.act(operations.every_state(problem)))
    if problem.room > 50:
        return f"{jobs:.3f}", "not run", np.nan
    seconds, best = timed(operations.queue_jobs, problem)
    return f"{jobs:.3f} ({jobs / best - 1:+.2%})", f"{best:.3f}", seconds


def off(ours, exact):
    errors = np.abs(np.ravel(ours) / np.ravel(exact) - 1)
    return f"off by {errors.mean():.3%}, at most {errors.max():.3%}"


def some_states(problem):
    return problem.domain.states.sample(4000, np.random.default_rng(0))


def saving(problem, solution):
    (seconds, rule), states = timed(economics.endogenous_grid, problem), some_states(problem)
    return off(solution.act(states), rule(states)), "", seconds


def retirement(problem, solution):
    seconds, exact = timed(economics.retirement_value, problem, 1.0)
    return f"{solution.value([1, 1]):.5f}", f"{exact:.5f}", seconds


def capital(problem, solution):
    states, share = some_states(problem), problem.capital_share * problem.gamma
    return off(solution.act(states), share * problem.output(states)), "closed form", 0.0


def engines(problem, solution):
    seconds, exact = timed(economics.replacement_chances, problem)
    return off(solution.probabilities(np.arange(problem.bins))[:, 1], exact), "", seconds


def hydro(problem, solution):
    seconds, best = timed(operations.hydro_cost, problem)
    cost = operations.hydro_cost(problem, solution.act)
    return f"{cost:.3f} ({cost / best - 1:+.3%})", f"{best:.3f}", seconds


def cases():
    """Each one's name, problem, settings and scoring, and the constants that --other moves."""
    for spot, years in (36, 1), (40, 1), (44, 1), (36, 2), (40, 2), (44, 2):
        problem = problems.Put(spot=spot, maturity=years, dates=50 * years)
        yield f"put {spot}, {years} y", problem, {"seconds": 1}, put, ("volatility", "rate")
    for assets, seconds in (2, 2), (5, 2), (10, 5), (20, 10), (50, 30):
        problem, moved = problems.MaxCall(assets=assets), ("volatility", "dividend", "maturity")
        yield f"max-call, d = {assets}", problem, {"seconds": seconds}, max_call, moved
    for lead, penalty in (2, 4), (4, 4), (2, 9), (4, 9), (6, 4), (8, 4), (10, 4), (8, 19):
        problem, budget = (
            problems.LostSales(lead_time=lead, penalty=penalty),
            10 if lead <= 4 else 60,
        )
        name = f"lost sales, L = {lead}, p = {penalty}"
        yield name, problem, {"seconds": budget}, lost_sales, ("penalty", "demand")
    for life, lead, seconds in (2, 1, 5), (5, 1, 10), (5, 2, 10):
        problem, moved = problems.Perishables(life=life, lead_time=lead), ("waste", "demand")
        yield f"perishables {life}, {lead}", problem, {"seconds": seconds}, perishables, moved
    for arrivals, room, seconds in (0.6, 30, 20), (0.9, 120, 60):
        problem, moved = (
            problems.CrissCross(arrivals=arrivals, room=room),
            ("arrivals",) * (room < 50),
        )
        yield f"queue, λ = {arrivals}", problem, {"seconds": seconds}, queue, moved
    yield "saving", problems.Saving(), {"seconds": 3}, saving, ("aversion", "benefit", "firing")
    yield "retirement", problems.Retirement(), {"seconds": 3}, retirement, ("wage", "disutility")
    yield "growth", problems.Capital(), {"seconds": 3}, capital, ("capital_share", "shock")
    soft = {"seconds": 5, "backup": da.Entropy(temperature=1)}
    yield "bus engines", problems.BusEngines(), soft, engines, ("price", "upkeep")
    yield "hydro-thermal", problems.HydroThermal(), {"seconds": 3}, hydro, ("spill",)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--other", type=int, metavar="SEED")
    given = parser.parse_intermixed_args()
    warnings.simplefilter("ignore", da.AccuracyWarning)
    for basis in da.Grid(), da.Nystrom():  # imports and compiled loops are loaded once in a process
        da.solve(problems.Put(dates=3), da.AMPI(n=2000, basis=basis))
    row = table("model", "seconds", "status", "distampi", "specialist", "its seconds")
    for name, problem, settings, score, moved in cases():
        if not any(part in name for part in given.names or [""]):
            continue
        if given.other is not None:
            factors = np.random.default_rng([given.other, *name.encode()]).uniform(
                0.75, 1.25, len(moved)
            )
            constants = zip(moved, factors, strict=True)
            problem = problem.replace(**{k: float(getattr(problem, k) * f) for k, f in constants})
        seconds, solution = timed(da.solve, problem, da.AMPI(**settings))
        row(name, seconds, solution.status, *score(problem, solution))
