"""Solving from logs: car on the hill beside extra trees, and a log that is larger than memory.

python benchmarks/logs.py [hill] [simulator] [large]
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import table, timed

import distampi as da
from distampi import truth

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
    size, error = Path(path).stat().st_size / 2**30, truth.error(LARGE, solution).sup
    row(f"{log.n:,}", size, reading, solving, peak, error, solution.status)


if __name__ == "__main__":
    if sys.argv[1:2] == ["solve"]:
        solve_file(sys.argv[2])
    else:
        parts = {"hill": hill, "simulator": simulator, "large": large}
        for name in sys.argv[1:] or parts:
            parts[name]()
