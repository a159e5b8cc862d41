"""Sweeps: their grid, what they refuse, what they store, and the commands around them."""

import dataclasses
import html
import json
import math
import os
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import distampi as da
from distampi.cli import app
from distampi.study import plan, scaling, work
from distampi.study.report import report
from distampi.study.settings import StudyConfig

METHOD = da.AMPI(n=500, iterations=2, literal=True, basis=da.Grid())
QUICK = {"cluster": da.Local(), "effort": 0}


#: The states in each call of `step`, or 0 for the checks before a run.
STEPS = []


class Unsolved:
    """Q*(s, a) = sin(3s + a) + level, since every episode ends at once."""

    def __init__(self, noise=0.1, level=0.0, dim=1):
        self.noise, self.level, self.dim = noise, level, dim
        self.domain = da.Domain(da.Box([0] * dim, [1] * dim), da.Discrete(2), 0.5)

    def step(self, states, actions, rng):
        n = len(states)
        STEPS.append(n * (n > 600))
        if self.noise < 0:
            raise ValueError("negative <noise>")
        if self.noise > 5 and n > 600:
            os._exit(1)
        rewards = np.sin(3 * states[:, 0] + actions) + self.level + rng.normal(0, self.noise, n)
        return states, rewards, np.ones(n, bool)


class Wave(Unsolved):
    def optimal_q(self, states):
        return np.sin(3 * states[:, :1] + np.arange(2)) + self.level


def test_a_row_is_the_run_that_solve_gives():
    over = {"n": np.array([300, 900]), "problem.noise": [0.1, 1.0], "kernel.nu": [1.5]}
    table = da.sweep(Wave(), METHOD, over, seeds=2, **QUICK)
    assert table.select([*over, "seed"]).to_pylist() == [
        {"n": n, "problem.noise": noise, "kernel.nu": 1.5, "seed": seed}
        for n in (300, 900)
        for noise in (0.1, 1.0)
        for seed in (0, 1)
    ]
    row, states = table.to_pylist()[-1], np.linspace(0, 1, 2001)[:, None]
    method = METHOD.replace(n=900, kernel=da.Matern(nu=1.5))
    solution = da.solve(Wave(1.0), method, seed=1, cluster=da.Local())
    gaps = solution.q(states) - Wave().optimal_q(states)
    assert row["sup_error"] == pytest.approx(np.abs(gaps).max(), rel=1e-3)
    assert row["l2_error"] == pytest.approx(np.sqrt(np.mean(gaps**2)), rel=0.02)
    assert (row["simulator_steps"], row["truth"], row["theory_slope"]) == (1800, "exact", 0.4)
    assert json.loads(row["settings"]) == solution.settings


def test_settings_can_be_objects_and_can_move_together():
    over = {"m, ridge": [(2, 1e-3), (math.inf, da.PaperRidge(c0=0.5))], "backup": [da.Greedy()]}
    table = da.sweep(Wave, METHOD, over, seeds=[7], **QUICK).to_pydict()
    assert table["used_m"] == [2, math.inf]
    assert table["ridge"] == ["0.001", "paper(c0=0.5)"]
    assert table["used_ridge"] == pytest.approx([1e-3, 0.5 * (math.log(500) / 500) ** (6 / 7)])
    assert table["seed"] == [7, 7]


def test_a_dataclass_is_built_again_and_left_as_it_was():
    @dataclasses.dataclass
    class Sized(Wave):
        size: int = 1

        def __post_init__(self):
            Wave.__init__(self, dim=self.size)

    problem = Sized()
    table = da.sweep(problem, METHOD, {"problem.size": [1, 2]}, seeds=1, **QUICK)
    assert table["theory_slope"].to_pylist() == pytest.approx([3 / 7, 3.5 / 9])
    assert problem.size == 1


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"rigde": [1e-3]}, "Did you mean 'ridge'"),
        ({"noise": [1]}, "problem.noise"),
        ({"n": [1000, 1]}, "With n = 1: AMPI.n"),
        ({"n": 1000}, "must be a list"),
        ({"n": []}, "must be a list"),
        ({"n": [1000, 1000]}, "told apart"),
        ({"n": [1000], "method.n": [2000]}, "swept twice"),
        ({"n, m": [(1000, 1), (2000,)]}, "2 values"),
        ({"m": [1, 0]}, "steps"),
        ({"kernel.mu": [1]}, "no setting 'mu'"),
        ({"backup.temperature": [1]}, "Give the method a backup"),
        ({"backup": [da.Greedy(), da.Minimax()]}, "two players"),
        ({"kernel.lengthscale": [0.1, (0.1, 0.2)]}, "2 entries"),
        ({"problem.nois": [1]}, "Did you mean 'noise'"),
    ],
)
def test_a_bad_setting_is_refused_before_any_run(over, message, tmp_path):
    before = sum(STEPS)
    with pytest.raises(da.SettingsError, match=message):
        da.sweep(Wave(), METHOD.replace(n=1000), over, out=tmp_path / "out", **QUICK)
    assert sum(STEPS) == before
    assert not (tmp_path / "out").exists()


def simulated(*args, **kwargs):
    before = sum(STEPS)
    table = da.sweep(*args, **kwargs, **QUICK)
    return table, sum(STEPS) - before


def test_an_extended_or_damaged_study_does_only_what_is_missing(tmp_path):
    first, steps = simulated(Wave(), METHOD, {"n": [700]}, seeds=2, out=tmp_path)
    assert steps == 2 * 2 * 700
    more = Wave(), METHOD, {"n": [700, 1000]}, 3
    table, steps = simulated(*more, out=tmp_path)
    assert steps == 2 * (700 + 3 * 1000)
    assert table.slice(0, 2).equals(first)
    assert pq.read_table(tmp_path / "runs.parquet").equals(table)
    (tmp_path / "runs" / f"{table['run'][0]}.json").write_text('{"row": ')
    with pytest.warns(UserWarning, match="damaged"):
        again, steps = simulated(*more, out=tmp_path)
    assert steps == 2 * 700
    assert again["sup_error"].to_pylist() == pytest.approx(table["sup_error"].to_pylist())


def test_an_interrupted_study_keeps_its_runs_and_shows_the_gaps(tmp_path):
    class Impatient(Wave):
        limit = sum(STEPS) + 3000

        def step(self, states, actions, rng):
            if sum(STEPS) > self.limit:
                raise KeyboardInterrupt
            return super().step(states, actions, rng)

    arguments = Impatient(), METHOD.replace(n=700), None, 4
    with pytest.raises(KeyboardInterrupt):
        simulated(*arguments, out=tmp_path)
    statuses = pq.read_table(tmp_path / "runs.parquet")["status"].to_pylist()
    assert [status == "missing" for status in statuses] == [False, False, True, True]
    Impatient.limit = math.inf
    assert simulated(*arguments, out=tmp_path, same_problem=True)[1] == 2 * 2 * 700


def test_a_folder_is_refused_if_it_is_not_this_studys(tmp_path):
    da.sweep(Wave(), METHOD, seeds=1, out=tmp_path, **QUICK)
    with pytest.raises(da.StorageError, match="other numbers"):
        da.sweep(Wave(level=1.0), METHOD, seeds=2, out=tmp_path, **QUICK)
    da.solve(Wave(), METHOD, out=tmp_path / "run", cluster=da.Local())
    with pytest.raises(da.StorageError, match="single run"):
        da.sweep(Wave(), METHOD, out=tmp_path / "run", **QUICK)
    stored = json.loads((tmp_path / "study.json").read_text())
    (tmp_path / "study.json").write_text(json.dumps(stored | {"version": 3}))
    with pytest.raises(da.StorageError, match="Upgrade"):
        da.load_study(tmp_path)


def test_a_failed_run_is_a_row_with_its_reason():
    table = da.sweep(Wave(), METHOD, {"problem.noise": [-1, 0.1]}, seeds=1, **QUICK)
    bad, good = table.to_pylist()
    assert (bad["status"], bad["sup_error"]) == ("failed", None)
    assert "ValueError: negative <noise>" in bad["reason"]
    assert good["sup_error"] < 0.2


def test_a_reference_stands_in_for_q_star_and_is_solved_once(tmp_path):
    exact = da.sweep(Wave(1.0), METHOD.replace(n=700), seeds=2, **QUICK)
    arguments = Unsolved(1.0), METHOD.replace(n=700)
    da.sweep(*arguments, seeds=1, out=tmp_path, **QUICK)
    table, steps = simulated(*arguments, seeds=2, out=tmp_path)
    assert steps == 2 * 700
    assert table["truth"].to_pylist() == ["reference"] * 2
    assert table["reference_n"].to_pylist() == [32 * 700] * 2
    assert table["l2_error"].to_pylist() == pytest.approx(exact["l2_error"].to_pylist(), rel=0.3)


@pytest.mark.parametrize(
    ("fixed", "name"),
    [
        ({}, None),
        ({"iterations": 1}, "iterations"),
        ({"ridge": 0.03}, "ridge"),
        ({"basis": da.Nystrom(centers=3)}, "basis.centers"),
    ],
)
def test_the_rate_is_the_theorys_unless_a_named_setting_flattens_it(fixed, name):
    problem = da.problems.Manufactured(dim=1, smoothness=2, gamma=0.2, actions=2, level=2)
    method = da.AMPI(
        n=2, literal=True, kernel=da.Matern(nu=1.5, lengthscale=0.5), ridge=da.PaperRidge(c0=0.03)
    )
    over = {"n": [1000, 10_000, 100_000]}
    (rate,) = da.fit_rates(da.sweep(problem, method.replace(**fixed), over, seeds=4, **QUICK))
    assert rate.flat == bool(name)
    if name:
        assert f"falls short: {name}." in rate.message
    else:
        assert rate.slope.estimate == pytest.approx(0.4, abs=0.1)


CONFIG = """
seed = 5
[problem]
simulator = "test_study:Wave"
arguments = { dim = 2 }
[method]
n = 700
literal = true
[study]
title = '<script>alert("$x^$")</script>'
seeds = 2
sample_budget = 3000
per_iteration = true
effort = 1
[study.over]
n = [700, 1400, 2800]
problem.noise = [0.5, -1.0]
"""


def test_the_commands_forecast_run_and_report(tmp_path):
    config, out, run = tmp_path / "study.toml", tmp_path / "out", CliRunner().invoke
    config.write_text(CONFIG)
    words = ["study", str(config), "--out", str(out)]
    assert "10 runs to do" in run(app, [*words, "--dry-run"]).stdout
    assert not out.exists()
    done = run(app, words)
    assert done.exit_code == 1
    assert "negative <noise>" in done.stdout
    assert da.load_study(out).runs["seed"].to_pylist() == [5, 6] * 4 + [5, 5]
    assert "5 runs to do" in run(app, [*words, "--dry-run"]).stdout

    assert run(app, ["report", str(out), "--target", "0.03"]).exit_code == 0
    page = (out / "report.html").read_text()
    assert "<script" not in page
    assert "<noise>" not in page
    assert '<script>alert("$x^$")</script>' in html.unescape(page)
    assert f"{da.fit_rates(da.load_study(out).runs)[0].slope.estimate:.3f}" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 6
    assert (out / "tables" / "rates.tex").exists()
    for name in ("rates", "steps", "cost", "iterations", "maps-1", "time"):
        assert (out / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (out / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_a_single_run_has_a_report_with_its_error_if_the_problem_is_given(tmp_path):
    problem = Wave(dim=4)
    da.solve(problem, METHOD.replace(basis=None), out=tmp_path, cluster=da.Local())
    assert "sup error" in Path(report(tmp_path, problem=problem)).read_text()
    assert da.load(tmp_path).history.num_rows == 2
    with pytest.raises(da.SettingsError, match="problem that was solved"):
        report(tmp_path, problem=Wave())
    with pytest.raises(da.StorageError, match="holds no"):
        report(tmp_path / "figures")


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("configs/studies/*.toml")), ids=lambda p: p.stem
)
def test_no_shipped_study_holds_a_setting_back(path):
    config = StudyConfig.read(path)
    runs = plan.plan(config.problem, config.method, config.study, config.seed)
    for point in {run.point for run in runs}:
        assert scaling.held_back(point.method, point.problem.domain) == []


def test_on_ray_packed_and_spread_runs_give_the_local_answers(ray_cluster, monkeypatch):
    monkeypatch.setattr(work, "SPREAD_SECONDS", 0.0)
    arguments = Wave(), METHOD, {"n": [500, 600, 3_000_000]}
    options = {"seeds": 3, "sample_budget": 10_000, "effort": 0}
    table = da.sweep(*arguments, **options)
    local = da.sweep(*arguments, cluster=da.Local(), **options)
    assert table["sup_error"].to_pylist() == pytest.approx(local["sup_error"].to_pylist(), rel=0.01)
    assert table["used_threads"].to_pylist() == [1] * 6 + [2]


def test_on_ray_a_run_that_is_killed_for_memory_is_tried_three_times(ray_cluster, monkeypatch):
    from distampi.runtime.ray import packing

    error = ray_cluster.exceptions.OutOfMemoryError("the node is running low on memory")
    with packing.packer(da.Ray(), (), "cpu") as packer:
        monkeypatch.setattr(packing.ray, "get", get := Mock(side_effect=error))
        assert list(packer.map(lambda *_: 0, [(0,)])) == [(0, error)]
        monkeypatch.undo()
    assert get.call_count == 3


def test_on_ray_a_run_that_kills_its_worker_is_a_row(ray_cluster):
    over = {"problem.noise": [9.0, 0.1]}
    bad, good = da.sweep(Wave(), METHOD.replace(n=700), over, seeds=1, effort=0).to_pylist()
    assert bad["status"] == "failed"
    assert "WorkerCrashed" in bad["reason"]
    assert good["sup_error"] < 0.2
