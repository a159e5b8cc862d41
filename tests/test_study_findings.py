"""A study's own metrics and baselines, its logs and models, and what it hands to a paper."""

import csv
import io
import json
import math

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import distampi as da
from distampi.study import forecast, plan
from distampi.study.settings import Study
from distampi.study.sheets import Sheet
from test_study import METHOD, QUICK, STEPS, Unsolved, Wave
from test_study_measures import SIZES, law, made_up
from toys import UNIT, Bandit, Hills, columns_of, log_of


def at_zero(problem, solution):
    return solution.q(np.zeros((1, 1)))[0, 1]


class Exact:
    def __init__(self, problem, n, seed):
        self.q = lambda states: problem.optimal_q(states) + 1 / n


def test_a_baseline_runs_once_for_each_problem_size_and_seed():
    over = {"n": [500, 1000], "ridge": [1e-3, 1e-4], "problem.level": [0, 5]}
    options = {"baselines": {"exact": Exact}, "metrics": {"q": at_zero}}
    rows = da.sweep(Wave, METHOD, over, 2, **options, **QUICK).to_pylist()
    assert len(rows) == 16 + 8
    for row in rows[16:]:
        assert (row["baseline"], row["ridge"], row["simulator_steps"]) == ("exact", None, None)
        assert row["series"] == f"exact, problem.level = {row['problem.level']}"
        assert row["sup_error"] == pytest.approx(1 / row["n"])
        assert row["q"] == pytest.approx(math.sin(1) + row["problem.level"] + 1 / row["n"])


def test_a_faulty_metric_or_baseline_loses_nothing_else():
    options = {"metrics": {"all": lambda _, s: s.q([[0.0]])}, "baselines": {"none": lambda *_: 3}}
    own, other = da.sweep(Wave(), METHOD, seeds=1, **options, **QUICK).to_pylist()
    assert own["sup_error"] < 0.3
    assert (own["all"], "must return one number" in own["reason"]) == (None, True)
    assert (other["status"], "with q(states)" in other["reason"]) == ("failed", True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": {"seconds": at_zero}}, "has a column 'seconds'"),
        ({"baselines": ["tabluar"]}, "Did you mean 'tabular'"),
        ({"target": {"sup_eror": 1}}, "Did you mean 'sup_error'"),
        ({"stop_at_target": True}, "needs a `target`"),
        ({"keep_solutions": True}, "needs `out`"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(da.SettingsError, match=message):
        da.sweep(Wave(), METHOD, **options, **QUICK)


@pytest.mark.parametrize("keep", [True, False])
def test_a_new_or_edited_metric_is_measured_and_a_kept_solution_spares_the_run(keep, tmp_path):
    def sweep(**metrics):
        before, method = sum(STEPS), METHOD.replace(n=700)
        options = {"out": tmp_path, "keep_solutions": keep, "metrics": metrics}
        return da.sweep(Wave(), method, seeds=1, **options, **QUICK).to_pylist()[0], sum(
            STEPS
        ) - before

    sweep()
    (row, steps), (_, again) = sweep(q=at_zero), sweep(q=at_zero)
    assert (row["q"], steps, again) == (pytest.approx(math.sin(1), abs=0.1), 1400 * (not keep), 0)
    assert sweep(q=lambda p, s: -at_zero(p, s))[0]["q"] == pytest.approx(-row["q"])
    if keep:
        assert at_zero(None, da.load(tmp_path / "solutions" / row["run"])) == row["q"]


@pytest.mark.parametrize("name", da.baselines.__all__)
def test_a_shipped_baseline_tends_to_value_iterations_answer(name):
    problem, baseline = Hills(0.8, noise=0.3), getattr(da.baselines, name)
    states, exact = problem.tabular()
    few, many = (baseline(problem, n, 0) for n in (500, 20_000))
    errors = [np.sqrt(np.mean((each.q(states) - exact) ** 2)) for each in (few, many)]
    assert errors[1] < min(0.06 * np.abs(exact).mean(), errors[0] / 2)
    assert (many.size > few.size, many.simulator_steps) == (True, 20_000)


def test_a_shipped_baseline_keeps_to_feasible_actions():
    problem = Bandit([1.0, 2.0], gamma=0.5)
    problem.feasible = lambda states: np.column_stack([states[:, 0] < 2, states[:, 0] < 0.5])
    assert_allclose(
        da.baselines.neighbours(problem, 2000, 0, 2).q(np.array([[0.1], [0.9]]))[:, 0],
        [3, 2],
        atol=1e-3,
    )


@pytest.mark.parametrize("log", ["uniform", lambda p, n, seed: columns_of(p, n + 9, seed=seed)])
def test_a_study_over_the_size_of_logs_from_a_simulator(log):
    over, sizes = {"n": [300, 30_000]}, {"rows": lambda log, n, _: Exact(Wave(), log.n, 0)}
    table = da.sweep(Wave(1.0), METHOD, over, 2, log=log, baselines=sizes, **QUICK).to_pydict()
    assert table["simulator_steps"] == [0] * 8
    assert np.mean(table["l2_error"][2:4]) < np.mean(table["l2_error"][:2]) / 3
    assert table["sup_error"][4:] == pytest.approx([1 / 300] * 2 + [1 / 30_000] * 2)


def test_parts_of_a_log_are_judged_by_the_whole_and_the_fit_leaves_out_what_that_limits():
    log, over = log_of(Unsolved(1.0), 40_000), {"n": [200, 400, 800, 30_000]}
    table = da.sweep(log, METHOD, over, 3, baselines=["tabular"], **QUICK)
    assert table["reference_n"].unique().to_pylist() == [40_000]
    ours, _ = da.fit_rates(table, "l2_error")
    assert (ours.sizes, ours.limited) == ((200, 400, 800), (30_000,))
    assert "n = 30,000" in ours.message
    with pytest.raises(da.SettingsError, match="only 40,000 transitions"):
        da.sweep(log, METHOD.replace(n=50_000), **QUICK)


def test_the_references_estimated_error_is_near_its_true_one(tmp_path):
    options = {"seeds": 1, "out": tmp_path, "reference": METHOD.replace(n=20_000)}
    (row,) = da.sweep(Unsolved(1.0), METHOD, **options, **QUICK).to_pylist()
    states, reference = np.linspace(0, 1, 500)[:, None], min((tmp_path / "references").iterdir())
    gaps = da.load(reference).q(states) - Wave().optimal_q(states)
    assert 0.5 < row["reference_l2_error"] / np.sqrt(np.mean(gaps**2)) < 2


class Wait:
    """Take the state now, or wait for a new one. The best threshold falls as the end nears."""

    domain = da.Domain(UNIT, da.Discrete(2), 1, horizon=3)

    def step(self, states, actions, rng):
        return rng.random(states.shape), states[:, 0] * actions, actions == 1

    def known_reward(self, states, actions):
        return states[:, 0] * actions

    def optimal_q(self, states, t):
        return np.column_stack([np.full(len(states), [0.625, 0.5, 0][t]), states[:, 0]])


def test_a_finite_horizon_with_hints_is_measured_in_every_period():
    class Hasty:
        def __init__(self, *_):
            self.q = lambda states, t: Wait().optimal_q(states, t) * [t != 1, 1]

    options = {"seeds": 1, "cluster": da.Local(), "baselines": {"hasty": Hasty}}
    ours, hasty = da.sweep(Wait(), da.AMPI(n=4000), **options).to_pylist()
    assert ours["sup_error"] < 0.03
    assert ours["policy_return"] == pytest.approx(0.6953, abs=0.01)
    assert abs(ours["return_loss"]) < 1e-3
    assert hasty["sup_error"] == pytest.approx(0.5)
    assert hasty["return_loss"] == pytest.approx(0.625 * 0.125, abs=0.005)


def test_the_average_reward_is_measured_up_to_a_constant(tmp_path):
    problem = Bandit([1.0, 2.0])
    problem.domain = da.Domain(UNIT, da.Discrete(2), average=True)
    problem.optimal_q = lambda states: 0 * states + [99, 100]
    (row,) = da.sweep(
        problem, da.AMPI(n=2000), seeds=1, cluster=da.Local(), out=tmp_path
    ).to_pylist()
    assert (row["sup_error"] < 0.01, row["policy_return"]) == (True, pytest.approx(2))


def test_the_theorys_slope_is_that_of_the_kernel_which_the_default_chose():
    (row,) = da.sweep(Wave(0.01), da.AMPI(n=8000), seeds=1, **QUICK).to_pylist()
    assert (json.loads(row["settings"])["kernel"]["kind"], row["theory_slope"]) == ("gaussian", 0.5)


def test_the_steps_needed_are_read_off_an_exact_law():
    table = made_up(lambda n: n**-0.5, SIZES, 3)
    table = table.append_column("simulator_steps", pa.array(7 * table["n"].to_numpy()))
    (found,) = da.steps_needed(table, 0.002)
    assert (*found.steps, found.n) == pytest.approx([1.75e6] * 3 + [2.5e5])
    assert da.steps_needed(table, 1e-5)[0].message.startswith("Over 70,000,000 steps")
    assert da.steps_needed(table, 1)[0].message.startswith("At most 7,000 steps")


def test_a_series_stops_at_the_size_that_meets_its_target(tmp_path):
    over = {"n": [100, 1000, 10_000, 10**6]}
    options = {"target": {"l2_error": 0.2}, "stop_at_target": True, "baselines": {"exact": Exact}}
    for _ in range(2):
        table = da.sweep(Wave(2.0), METHOD, over, 3, out=tmp_path, **options, **QUICK)
        assert table["n"].to_pylist()[::3] == [100, 1000, 10_000, 100]
    assert da.load_study(tmp_path).runs.equals(table)
    (row,) = da.study_tables(tmp_path)["needed"].rows
    assert 2000 < row[4] < 20_000


def test_a_dry_run_counts_a_literal_runs_steps_and_the_references():
    study = Study(over={"n": [500, 10**6]}, seeds=3, effort=0, reference=METHOD.replace(n=8000))
    sheet = forecast.forecast(plan.plan(Unsolved(), METHOD, study), set(), study)
    assert [row[1] for row in sheet.rows] == [3, 3, 1, 1]
    assert [row[4] for row in sheet.rows] == pytest.approx([1000, 2e6, 16_000, 4000])


@pytest.fixture(scope="module")
def oddly_named():
    options = {
        "baselines": {r"=$\unknown{$ & 5%": Exact, "_b": "tabular"},
        "metrics": {"$m_$": at_zero},
    }
    return da.sweep(Wave(), METHOD, {"n": [300, 3000, 30_000]}, 3, **options, **QUICK)


def test_figures_draw_the_fit_on_its_own_axis_and_keep_names_as_text(oddly_named):
    figures = da.study_figures(oddly_named)
    for figure in figures.values():
        figure.savefig(buffer := io.BytesIO(), format="pdf")
        assert b"Type3" not in buffer.getvalue()
    names = [text.get_text() for text in figures["cost"].legends[0].get_texts()]
    assert names == ["distampi", r"=$\unknown{$ & 5%", "_b"]
    assert figures["metric-1"].axes[0].get_ylabel() == "$m_$"
    first, *others = figures["rates"].axes
    assert all(axes.get_ylim() == first.get_ylim() for axes in others)
    assert first.collections  # the bands
    x, y = next(line for line in first.lines if line.get_gid() == "fitted slope").get_data()
    assert_allclose(x, [300 / math.log(300), 30_000 / math.log(30_000)])
    slope = da.fit_rates(oddly_named)[0].slope.estimate
    assert np.log(y[0] / y[1]) / np.log(x[1] / x[0]) == pytest.approx(slope)


def test_tables_keep_numbers_as_numbers_and_names_as_text(oddly_named):
    sheet = da.study_tables(oddly_named)["means"]
    header, *rows = csv.reader(io.StringIO(sheet.csv()))
    assert rows[3][:2] == [r"'=$\unknown{$ & 5%", "300"]
    assert float(rows[3][header.index("sup error")]) == pytest.approx(1 / 300, rel=1e-9)
    assert r"=\$\textbackslash{}unknown\{\$ \& 5\% & $300$" in sheet.latex()
    latex = Sheet("", ["γ", "x"], [["[a]\nb", -law(1e3) * 1e-7], [None, 12_345]], []).latex()
    assert r"{[}a{]} b & $-4.10\times10^{-8}$ \\" in latex
    assert r"-- & $12{,}345$ \\" in latex
