"""The dry run's estimate over what studies then take, on one core.

python benchmarks/dry_run.py
"""

from harness import table, timed

import distampi as da
from distampi.problems import CarOnHill, Inventory, Manufactured, Pursuit, Put
from distampi.study import forecast, plan
from distampi.study.settings import Study

ROUGH = Manufactured(dim=1, smoothness=1.5, gamma=0.8, seed=4)
LITERAL, DEFAULT = da.AMPI(n=2, literal=True), da.AMPI(n=2)
STUDIES = {
    "literal, grid": (ROUGH, LITERAL, [10**4, 10**5, 3 * 10**6], {}),
    "literal, Nyström": (Manufactured(dim=4, gamma=0.3), LITERAL, [10**4, 10**5], {}),
    "literal, a game": (Pursuit(), LITERAL.replace(iterations=10), [10**4, 5 * 10**5], {}),
    "default": (Manufactured(dim=2, smoothness=3, seed=6), DEFAULT, [10**4, 5 * 10**5], {}),
    "default, masks": (Inventory(), DEFAULT, [10**4, 6 * 10**5], {}),
    "a reference": (CarOnHill(), LITERAL.replace(iterations=20), [500, 2000], {}),
    "a horizon": (Put(), DEFAULT, [500, 3000], {}),
    "logs, baselines": (
        ROUGH,
        DEFAULT,
        [10**3, 10**5],
        {"log": "uniform", "baselines": ["extra_trees"]},
    ),
}

if __name__ == "__main__":
    row = table("study", "dry run, s", "study, s", "estimated / true seconds", "and steps")
    for name, (problem, method, sizes, options) in STUDIES.items():
        study = Study(over={"n": sizes}, seeds=2, **options)
        took, sheet = timed(forecast.forecast, plan.plan(problem, method, study), set(), study)
        seconds, runs = timed(
            da.sweep, problem, method, study.over, 2, da.Local(threads=1), **options
        )
        own = [each for each in sheet.rows if not each[0].startswith("reference")]
        steps = sum(each[1] * each[4] for each in own) / (
            sum(runs["simulator_steps"].to_pylist()) or 1
        )
        row(
            name,
            took,
            seconds,
            sum(each[1] * each[5] for each in sheet.rows) / seconds,
            steps or "",
        )
