"""Logs, and what is done with a solution: valuing, diagnosing, studying and storing it."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from harness import transitions

import distampi as da
from timings import floors
from timings.inputs import HERE, PROBLEM, SEED, literal, solve
from timings.measuring import call, fresh, growth_table, seconds

FORMATS = {
    "Parquet": (pyarrow.parquet.write_table, pyarrow.parquet.read_table),
    "CSV": (pyarrow.csv.write_csv, pyarrow.csv.read_csv),
}


def _log_file(folder, rows, kind="Parquet"):
    path = folder / f"{rows}.{kind.lower()}"
    if not path.exists():
        states, actions, rewards, following = transitions(PROBLEM, rows, 0, SEED)
        named = {"action": actions, "reward": rewards, "terminated": np.zeros(rows, bool)}
        for stem, array in ("state", states), ("next_state", following):
            named |= {f"{stem}_{k}": column for k, column in enumerate(array.T)}
        FORMATS[kind][0](pa.table(named), path)
    return path


def logs(n, folder):
    """The floor of a fit has pyarrow reading the file once in place of the simulator."""
    measure = growth_table()
    for kind, (_, read) in FORMATS.items():

        def reading(rows, kind=kind, read=read):
            path = _log_file(folder, rows, kind)
            cost = call(lambda: da.read_transitions(path, PROBLEM.gamma))
            return cost, seconds(lambda: read(path))

        measure(f"Reading {kind}", "rows", 5 * n, "pyarrow", reading)

    def fitted(fit):
        def case(rows):
            path = _log_file(folder, rows)
            log = da.read_transitions(path, PROBLEM.gamma)
            cost = call(lambda: fit(log))
            reading = seconds(lambda: pyarrow.parquet.read_table(path))
            return cost, reading + floors.fitting(cost.result)

        return case

    def valued(log):
        return da.evaluate_policy(log, policy, literal(log.n), seed=SEED, cluster=HERE).solution

    policy = solve(PROBLEM, literal(n))
    for what, rows, fit in (
        ("Solving, literal", n, lambda log: solve(log, literal(log.n))),
        ("Solving, default", n // 2, lambda log: solve(log, da.AMPI(n=log.n))),
        ("`evaluate_policy`, literal", n // 2, valued),
    ):
        measure(what, "rows", rows, "Floor", fitted(fit))


def study(n, seeds, cluster=HERE, **options):
    """Runs that are measured against Q*, with no rollouts for the policy's loss."""
    runs = da.sweep(PROBLEM, literal(n), seeds=seeds, cluster=cluster, effort=0, **options)
    assert runs["sup_error"].null_count == 0, runs["reason"]


def results(n, folder):
    """The floor of a rollout is the simulator's step and Q at the state that it reaches."""
    measure, solution = growth_table(), solve(PROBLEM, literal(n))

    def valuing(episodes):
        cost = call(lambda: da.evaluate_policy(PROBLEM, solution, episodes=episodes, cluster=HERE))
        horizon = math.log(1e-6) / math.log(PROBLEM.gamma)  # where an episode is cut off
        return cost, floors.following(PROBLEM, solution, episodes * horizon)

    def diagnosing(samples):
        cost = call(lambda: da.diagnose(PROBLEM, solution, samples=samples, cluster=HERE))
        return cost, floors.following(PROBLEM, solution, cost.result.simulator_steps)

    def studying(seeds):
        cost = call(lambda: study(n, seeds, out=fresh(folder)))
        return cost, seeds * seconds(lambda: solve(PROBLEM, literal(n)))

    def checkpointing(n):
        cost = call(lambda: solve(PROBLEM, literal(n), out=fresh(folder), keep_rollouts=True))
        return cost, seconds(lambda: solve(PROBLEM, literal(n)))

    measure("`evaluate_policy`", "episodes", n // 10, "Floor", valuing)
    measure("`diagnose`", "samples", 10 * n, "Floor", diagnosing)
    measure(f"`sweep`, n = {n:,}", "runs", 2, "The solves", studying)
    measure("Checkpoints and kept rollouts", "n", n, "Without", checkpointing)

    def stored(actions):
        method = literal(n, 2, basis=da.Grid(cells=64), iterations=1)
        model = solve(PROBLEM.replace(dim=2, actions=actions), method)
        model.save(path := fresh(folder))
        return model, path, {file.name: file.read_bytes() for file in path.iterdir()}

    models = {actions: stored(actions) for actions in (5, 50)}

    def saving(actions):
        model, _, files = models[actions]

        def write():
            path = fresh(folder)
            for name, content in files.items():
                (path / name).write_bytes(content)

        return call(lambda: model.save(fresh(folder))), seconds(write)

    def loading(actions):
        _, path, files = models[actions]
        cost = call(lambda: da.load(path))
        return cost, seconds(lambda: [(path / name).read_bytes() for name in files])

    measure("`save`, 64² cells", "actions", 5, "Writing the bytes", saving)
    measure("`load`, 64² cells", "actions", 5, "Reading the bytes", loading)
