"""Solving from logs: car on the hill beside extra trees, and a log that is larger than memory.

python benchmarks/logs.py [hill] [simulator] [reading] [large]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from harness import table, timed
from scipy.signal import lfilter

import distampi as da

HILL, ROWS, LOGS = da.problems.CarOnHill(), 55_000, 10
LARGE = da.problems.Manufactured(dim=2, gamma=0.9)


def columns(states, actions, following, rewards, terminated):
    named = {"action": actions, "reward": rewards, "terminated": terminated}
    for stem, array in ("state", states), ("next_state", following):
        named |= {f"{stem}_{k}": column for k, column in enumerate(array.T)}
    return named


def valley(n, rng):
    return np.tile([-0.5, 0.0], (n, 1))


def random_episodes(starts, rng):
    """Whole episodes of random actions, cut off after 100 steps, until there are enough rows."""
    steps = []
    while sum(len(step[0]) for step in steps) < ROWS:
        states = starts(20, rng)
        for _ in range(100):
            actions = rng.integers(2, size=len(states))
            following, rewards, terminated = HILL.step(states, actions)
            steps.append((states, actions, following, rewards, terminated))
            if not len(states := following[~terminated]):
                break
    return [np.concatenate(part)[:ROWS] for part in zip(*steps, strict=True)]


def extra_trees(states, actions, following, rewards, terminated):
    """Fitted Q iteration as MushroomRL's example sets it up, on every core."""
    from sklearn.ensemble import ExtraTreesRegressor

    def q(at):
        return np.column_stack([forest.predict(at) for forest in forests])

    targets = rewards
    for iteration in range(20):
        if iteration:
            targets = rewards + HILL.gamma * ~terminated * q(following).max(axis=1)
        forests = [
            ExtraTreesRegressor(50, min_samples_split=5, min_samples_leaf=2, n_jobs=-1).fit(
                states[actions == action], targets[actions == action]
            )
            for action in range(2)
        ]
    return lambda at: q(at).argmax(axis=1)


def from_rows(*rows):
    log = da.read_transitions(columns(*rows), HILL.gamma)
    return da.solve(log, da.AMPI(n=log.n)).act


def hill():
    row = table("starts", "score", "by log", "seconds", "trees' score", "seconds", "speed-up")
    from_rows(*(part[:5000] for part in random_episodes(valley, np.random.default_rng(99))))
    for name, starts in {
        "valley": valley,
        "anywhere": HILL.domain.states.sample,
    }.items():
        results = []
        for seed in range(LOGS):
            rows = random_episodes(starts, np.random.default_rng(seed))
            runs = [timed(solver, *rows) for solver in (from_rows, extra_trees)]
            results.append([x for seconds, policy in runs for x in (HILL.score(policy), seconds)])
        scores, (ours, fast, theirs, slow) = np.array(results)[:, 0], np.mean(results, axis=0)
        row(name, ours, " ".join(f"{x:.3f}" for x in scores), fast, theirs, slow, slow / fast)


def simulator():
    row = table("seed", "score", "seconds")
    for seed in range(3):
        seconds, solution = timed(da.solve, HILL, da.AMPI(n=100_000), seed=seed)
        row(seed, HILL.score(solution.act), seconds)


def forms(n):
    """Independent rows, and episodes of 100 steps with and without their next states."""
    rng, t = np.random.default_rng(0), np.arange(n)
    actions, rewards, ended = rng.integers(3, size=n), rng.normal(size=n), t % 100 == 99
    pushes = np.roll(actions, 1)[:, None] + rng.normal(size=(n, 2))
    states, marks = lfilter([1], [1, -0.8], pushes, axis=0), {"episode": t // 100, "step": t % 100}
    steps = columns(states, actions, np.roll(states, -1, axis=0), rewards, ended) | marks
    return {
        "independent": columns(rng.random((n, 2)), actions, rng.random((n, 2)), rewards, ended),
        "episodes": {name: values for name, values in steps.items() if "next" not in name},
        "episodes with next states": steps,
    }


def cpu_seconds(path):
    """To check a log, and to check it and serve each shard once."""
    start, log = time.process_time(), da.read_transitions(path, 0.9)
    checked = time.process_time()
    for shard in range(len(log.shard_sizes)):
        log.read(shard)
    return checked - start, time.process_time() - start


def reading(repeats=7):
    row = table("format", "rows", "log", "reading, CPU s", "and serving, CPU s")
    for kind, n in ("parquet", 10**6), ("parquet", 6 * 10**6), ("csv", 10**6):
        for name, rows in forms(n).items():
            with tempfile.TemporaryDirectory() as folder:
                write = pq.write_table if kind == "parquet" else pyarrow.csv.write_csv
                write(pa.table(rows), path := Path(folder, f"log.{kind}"))
                row(kind, f"{n:,}", name, *np.min([cpu_seconds(path) for _ in range(repeats)], 0))


def large(rows=10**8, group=10**6):
    with tempfile.TemporaryDirectory() as folder:
        path, rng, writer = Path(folder, "log.parquet"), np.random.default_rng(0), None
        for _ in range(rows // group):
            states, actions = LARGE.domain.states.sample(group, rng), rng.integers(3, size=group)
            part = pa.table(columns(states, actions, *LARGE.step(states, actions, rng)))
            writer = writer or pq.ParquetWriter(path, part.schema, use_dictionary=["action"])
            writer.write_table(part)
        writer.close()
        subprocess.run([sys.executable, __file__, "solve", path], check=True)


def solve_file(path):
    """In a process of its own, so that the peak is the solver's."""
    reading, log = timed(da.read_transitions, path, LARGE.gamma)
    solving, solution = timed(da.solve, log, da.AMPI(n=log.n))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    row = table(
        "rows", "GiB on disk", "reading, s", "solving, s", "peak GiB", "sup error", "status"
    )
    from distampi.assessment import truth  # the other parts also run on release 0.3.0

    size, error = Path(path).stat().st_size / 2**30, truth.error(LARGE, solution).sup
    row(f"{log.n:,}", size, reading, solving, peak, error, solution.status)


if __name__ == "__main__":
    if sys.argv[1:2] == ["solve"]:
        solve_file(sys.argv[2])
    else:
        parts = {"hill": hill, "simulator": simulator, "reading": reading, "large": large}
        for name in sys.argv[1:] or parts:
            parts[name]()
