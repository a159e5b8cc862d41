"""A solution from a log takes and gives the user's own units, column names and labels."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distampi as da
from logged import joined
from toys import ROOT, literal, python_blocks, solve

METHOD = literal(30, n=3000, iterations=12, ridge=1e-6, kernel=da.Matern(nu=2.5, lengthscale=0.4))
LEVELS = np.linspace(0.1, 0.9, 17)
MAPS = {
    "decades": lambda x: 10 ** (12 * x - 6),
    "falling": lambda x: np.exp(-15 * x),
    "both tails": lambda x: np.sinh(20 * (x - 0.5)),
    "saturating": lambda x: np.tanh(12 * (x - 0.5)),
    "power": lambda x: x**6,
}


def pump(actions=("off", "on"), seed=0, n=3000):
    rng = np.random.default_rng(seed)
    level, heat, action = rng.random(n), 30 * rng.random(n), rng.choice(actions, n)
    on = action == "on"
    after = 0.02 + 0.65 * level + 0.3 * on + 0.02 * rng.random(n)
    reward = np.minimum(level, 0.5) - 0.2 * on - ~np.isin(action, ["on", "off"])
    columns = {"level": level, "heat": heat, "next_level": after, "next_heat": heat}
    return pd.DataFrame(columns | {"action": action, "reward": reward, "terminated": False})


def read(rows, state=("level",), through=None, **settings):
    if through:
        rows = rows.assign(level=through(rows.level), next_level=through(rows.next_level))
    return da.read_transitions(rows, 0.7, state=state, **settings)


@pytest.fixture(scope="module")
def plain():
    return solve(read(pump()), METHOD)


@pytest.fixture(scope="module")
def both():
    return solve(read(pump(("drain", "off", "on")), ["level", "heat"]), METHOD)


@pytest.mark.parametrize("through", MAPS.values(), ids=MAPS)
def test_the_answer_hardly_depends_on_a_monotone_change_of_an_axis(plain, through, tmp_path):
    log, states = read(pump(), through=through), through(LEVELS)
    solution = solve(log, METHOD, out=tmp_path / "run")
    assert_allclose(solution.q(states), plain.q(LEVELS), atol=0.02)
    assert_array_equal(solution.act(states), plain.act(LEVELS))
    assert solution.domain == log.domain
    solution.save(tmp_path / "saved")
    for again in (da.load(tmp_path / "saved"), solve(log, METHOD, out=tmp_path / "run")):
        assert_array_equal(again.q(states), solution.q(states))
        assert again.act(states[0]) == solution.act(states)[0]


def test_an_even_axis_is_left_alone_and_so_is_any_on_request():
    assert (log := read(pump(), ["level", "heat"])).rescaled is log
    assert (log := read(pump(), through=MAPS["decades"], rescale=False)).rescaled is log


def test_the_users_functions_and_files_keep_their_units(plain, tmp_path):
    through = MAPS["decades"]
    log, states = read(pump(), through=through), through(LEVELS)

    def leaning(edge):
        return lambda s: np.where(s < edge, [0.1, 0.9], [0.8, 0.2])

    for backup in (lambda f: da.Given(reference=f), lambda f: da.KL(temperature=0.5, reference=f)):
        theirs = solve(read(pump()), METHOD.replace(backup=backup(leaning(0.525))))
        ours = solve(log, METHOD.replace(backup=backup(leaning(through(0.525)))))
        assert_allclose(ours.probabilities(states), theirs.probabilities(LEVELS), atol=0.02)
        assert_allclose(ours.value(states), theirs.value(LEVELS), atol=0.03)
    solved, centers = solve(log, METHOD), through(np.linspace(0.01, 0.99, 20))[:, None]
    for start in (solved, lambda s: plain.q((np.log10(s) + 6) / 12)):
        method = METHOD.replace(iterations=1, initial_q=start, basis=da.Nystrom(centers=centers))
        assert_allclose((again := solve(log, method)).q(states), plain.q(LEVELS), atol=0.03)
    assert_allclose(again.settings["basis"]["centers"], centers, rtol=1e-9)
    as_logged = read(pump(), through=through, rescale=False)
    starts = solved, lambda states: solved.q(states)
    warm = (solve(as_logged, METHOD.replace(iterations=1, initial_q=q)).q(states) for q in starts)
    assert_allclose(*warm, atol=1e-3)
    solve(log, METHOD.replace(iterations=1), out=tmp_path, keep_rollouts=True)
    assert_allclose(joined(da.read_transitions(tmp_path)).states, joined(log).states, rtol=1e-9)
    found = [da.evaluate_policy(*pair, METHOD) for pair in ((log, solved), (read(pump()), plain))]
    assert found[0].value == pytest.approx(found[1].value, abs=0.01)
    assert min(found[0].coverage, da.coverage(log).next_states) > 0.99


def test_a_logged_value_comes_back_to_a_function_exactly():
    sizes = np.array([0, 0.1, 0.3, *range(1, 200), 1e4, 1e6])[:, None]
    rows = {"state": sizes, "next_state": sizes, "action": 0 * sizes, "reward": 0 * sizes}
    scale = da.read_transitions(rows, 0.5, terminated=False).rescaled.scale
    assert_array_equal(scale.inverse(scale(sizes)), sizes)


def test_the_support_and_a_simulator_take_the_users_units():
    through, rows = MAPS["decades"], pump()
    rows = rows[(rows.action == "off") | (rows.level > 0.3)]
    solution = solve(log := read(rows, through=through), METHOD)
    assert solution.act(through(np.array([0.2, 0.4]))).tolist() == [0, 1]

    class Tank:
        domain = log.domain

        def sample_states(self, n, rng):
            return through(rng.uniform(0.35, 0.95, (n, 1)))

        def step(self, states, actions, rng):
            level = (np.log10(states[:, 0]) + 6) / 12
            after = 0.02 + 0.65 * level + 0.3 * actions + 0.02 * rng.random(len(level))
            return through(after)[:, None], np.minimum(level, 0.5) - 0.2 * actions, level < -1

    found = da.diagnose(Tank(), solution, samples=10_000, cluster=da.Local())
    expected = solution.value(Tank().sample_states(4000, np.random.default_rng(0))).mean()
    assert found.policy_return == pytest.approx(expected, abs=0.05)


def test_a_frame_is_matched_by_name(both, tmp_path):
    both.save(tmp_path)
    loaded, rows = da.load(tmp_path), pump(n=5)
    assert (loaded.names, loaded.labels) == (("level", "heat"), ("drain", "off", "on"))
    expected, turned = both.q(rows[["level", "heat"]].to_numpy()), rows[["heat", "level"]]
    renamed = turned.rename(columns=lambda name: f"Next {name}")
    for states in (rows, turned, renamed, pa.table(turned), turned.to_dict("list")):
        assert_array_equal(loaded.q(states), expected)
    assert_allclose(loaded.q(turned.iloc[0]), expected[0])
    assert_allclose(loaded.q(turned, ["on"] * 5), expected[:, 2])
    with pytest.raises(da.SettingsError, match=r"\['level', 'heat'\], but the DataFrame has"):
        loaded.act(turned.rename(columns={"heat": "temperature"}))


def test_another_log_is_matched_by_name(both):
    same = read(pump(("drain", "off", "on"), 1), ["level", "heat"])
    other = read(pump(("off", "on", "service"), 1), ["heat", "level"])
    expected = da.evaluate_policy(same, both, METHOD).value
    for policy in (both, both.act):
        assert da.evaluate_policy(other, policy, METHOD).value == pytest.approx(expected, abs=0.02)
    rows, again = pump(n=50), solve(other, METHOD.replace(iterations=1, initial_q=both))
    assert_allclose(again.q(rows)[:, :2], both.q(rows)[:, 1:], atol=0.1)
    with pytest.raises(da.SettingsError, match=r"chooses the action 'on'.*\['off', 'service'\]"):
        da.evaluate_policy(read(pump(("off", "service")), ["level", "heat"]), both, METHOD)


def test_a_solution_in_format_3_opens():
    folder = ROOT / "tests" / "data" / "format-3"
    expected, solution = json.loads((folder / "expected.json").read_text()), da.load(folder)
    assert (solution.names, solution.labels) == (("level",), ("off", "on"))
    assert_allclose(solution.q(expected["states"]), expected["q"], atol=1e-9)
    exec(python_blocks("formats.md")[0], script := {})
    stored, states = script["read"](folder), np.c_[expected["states"]]
    found = script["q_values"](stored["q"], states, np.ones(len(states), int), stored["scale"])
    assert_allclose(found, np.array(expected["q"])[:, 1], atol=1e-9)


def test_actors_serve_a_rescaled_log_from_its_files(ray_cluster, tmp_path, monkeypatch):
    through, rows = MAPS["decades"], pump()
    rows.assign(level=through(rows.level), next_level=through(rows.next_level)).to_parquet(
        tmp_path / "log.parquet", row_group_size=500
    )
    monkeypatch.setattr("distampi.logs.scan.MEMORY", 0)
    backup = da.Given(reference=lambda states: (states[:, 0] < 1).astype(int))
    log, method = read(tmp_path / "log.parquet"), METHOD.replace(iterations=3, backup=backup)
    here, there = (solve(log, method, cluster=where) for where in (da.Local(), da.Ray(workers=2)))
    assert_allclose(there.q(through(LEVELS)), here.q(through(LEVELS)), atol=1e-5)
