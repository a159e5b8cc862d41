"""A solution's methods, its files, and the documented way to read them without the library."""

import hashlib
import json
import shutil
import sys
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distampi as da
from distampi.problems import Inventory, Manufactured, Pursuit
from distampi.system.compiling import FLOAT, compiled
from toys import KERNELS, ROOT, Drift, literal, probes, python_blocks, solve


class Steering(Drift):
    domain = Drift.domain.replace(actions=da.Box([-3, 0], [3, 2], periodic=[0]))

    def step(self, states, actions, rng):
        return super().step(states, np.sin(actions[:, 0]) + actions[:, 1], rng)


CASES = {
    **{f"kernel {k.smoothness}": (Drift(), {"kernel": k}) for k in KERNELS},
    "a scale per axis": (Drift(), {"kernel": da.Matern(nu=1.5, lengthscale=[0.3, 2])}),
    "float32": (Drift(), {"basis": da.Nystrom(centers=12, precision="float32")}),
    "periodic game": (Pursuit(), {}),
    "grid": (Drift(), {"basis": da.Grid(cells=(5, 3))}),
    "periodic grid": (Pursuit(), {"basis": da.Grid(cells=6)}),
    "mirror descent": (Drift(), {"backup": da.MirrorDescent(temperature=1)}),
    "kl": (Drift(), {"backup": da.KL(temperature=1, reference=[0.2, 0.2, 0.6])}),
    "continuous": (Steering(), {"n": 500, "backup": da.Entropy(temperature=1), "ridge": 1e-4}),
}


@cache
def solved(case="kernel 2.5"):
    problem, settings = CASES[case]
    return solve(problem, literal(iterations=2, **settings))


def pairs(solution):
    """Some of the states lie outside the box."""
    rng, domain = np.random.default_rng(0), solution.domain
    return domain.states.from_unit(rng.uniform(-0.2, 1.2, (30, 2))), domain.actions.sample(30, rng)


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_solution_is_the_one_that_was_saved(case, tmp_path):
    solution = solved(case)
    solution.save(tmp_path)
    loaded, (states, actions) = da.load(tmp_path), pairs(solution)
    assert_array_equal(loaded.q(states, actions), solution.q(states, actions))
    assert_array_equal(loaded.value(states), solution.value(states))
    assert_array_equal(loaded.act(states, rng=0), solution.act(states, rng=0))
    for name in ("domain", "history", "status", "settings"):
        assert getattr(loaded, name) == getattr(solution, name)


@pytest.mark.parametrize("case", CASES)
def test_the_documented_formula_reproduces_q(case, tmp_path):
    code, reader = python_blocks("formats.md")[0], {}
    assert "distampi" not in code
    exec(code, reader)
    solution = solved(case)
    solution.save(tmp_path)
    states, actions = pairs(solution)
    found = reader["q_values"](reader["read"](tmp_path)["q"], states, actions)
    assert_allclose(found, solution.q(states, actions), rtol=0, atol=1e-7)


def test_a_solution_in_format_1_still_opens():
    folder = ROOT / "tests" / "data" / "format-1"
    expected, solution = json.loads((folder / "expected.json").read_text()), da.load(folder)
    assert_allclose(solution.q(expected["states"]), expected["q"], atol=1e-9)
    assert_allclose(solution.value(expected["states"]), expected["value"], atol=1e-9)
    assert solution.history["iteration"].to_pylist() == [1, 2]


def test_a_solution_in_format_4_still_opens():
    folder = ROOT / "tests" / "data" / "format-4"
    expected = json.loads((folder / "expected.json").read_text())
    solution = da.load(folder, problem=da.problems.Retirement(periods=2))
    for t, values in enumerate(expected["value"]):
        assert_allclose(solution.value(expected["states"], t=t), values, atol=1e-6)


def test_a_runs_folder_loads_as_its_result(tmp_path):
    solution, states = solve(Drift(), literal(iterations=2), out=tmp_path), probes(Drift())
    assert_array_equal(da.load(tmp_path).q(states), solution.q(states))
    with pytest.raises(da.StorageError, match="somewhere else"):
        solution.save(tmp_path)


def test_saving_again_replaces_the_files(tmp_path):
    solved().save(tmp_path)
    solved("periodic game").save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    assert da.load(tmp_path).domain == Pursuit().domain


@pytest.mark.parametrize("pattern", ["solution.json", "arrays-*", "history-*"])
@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "delete"])
def test_a_damaged_file_is_refused(pattern, damage, tmp_path):
    solved().save(tmp_path)
    (file,) = tmp_path.glob(pattern)
    data = bytearray(file.read_bytes())
    data[data.index(b"0.8") + 2 if file.suffix == ".json" else len(data) // 2] ^= 1
    file.write_bytes({"flip": data, "cut": data[:100]}.get(damage, b""))
    if damage == "delete":
        file.unlink()
    with pytest.raises(da.StorageError, match=f"{file.name}|holds no solution"):
        da.load(tmp_path)


def edit_manifest(folder, **changes):
    body = json.loads((folder / "solution.json").read_text()) | changes
    del body["sha256"]
    body["sha256"] = hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
    (folder / "solution.json").write_text(json.dumps(body))


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    solved().save(tmp_path)
    edit_manifest(tmp_path, version=99)
    with pytest.raises(da.StorageError, match=r"version 99.*Upgrade"):
        da.load(tmp_path)


def test_loading_imports_nothing_that_the_file_names(tmp_path, monkeypatch):
    shutil.copy(ROOT / "configs" / "fishery.py", tmp_path / "named_in_a_file.py")
    monkeypatch.syspath_prepend(tmp_path)
    name = "named_in_a_file:Fishery"
    solved().save(tmp_path)
    edit_manifest(tmp_path, settings={"n": 10, "initial_q": name})
    assert da.load(tmp_path).settings["initial_q"] == name
    edit_manifest(tmp_path, backup={"kind": "kl", "temperature": 1, "reference": name})
    with pytest.raises(da.StorageError, match="never run code"):
        da.load(tmp_path)
    assert "named_in_a_file" not in sys.modules


def test_a_policy_that_needs_the_users_code_asks_for_it(tmp_path):
    def reference(states):
        return np.tile([0.1, 0.2, 0.3, 0.4], (len(states), 1))

    problem, states = Inventory(), probes(Inventory())
    solution = solve(problem, literal(backup=da.KL(temperature=1, reference=reference)))
    solution.save(tmp_path)
    assert_array_equal(da.load(tmp_path).q(states), solution.q(states))
    with pytest.raises(da.SettingsError, match="problem="):
        da.load(tmp_path).act(states)
    with pytest.raises(da.SettingsError, match="reference="):
        da.load(tmp_path, problem=problem).act(states)
    whole = da.load(tmp_path, problem=problem, reference=reference)
    assert_array_equal(whole.probabilities(states), solution.probabilities(states))


@pytest.mark.parametrize("n", [0, 1, 5000])
@pytest.mark.parametrize("case", ["kernel 2.5", "periodic game", "mirror descent"])
def test_the_methods_agree_for_any_number_of_states(case, n):
    solution = solved(case)
    states, space = probes(solution, n), solution.domain.actions
    q, actions = solution.q(states), solution.act(states, rng=0)
    assert q.shape == (n, *space.shape)
    assert solution.value(states).shape == (n,)
    assert_allclose(
        solution.q(states, actions), q.reshape(n, space.n)[np.arange(n), space.index(actions)]
    )
    if n:
        assert_allclose(solution.q(states[-1]), q[-1])
        assert_allclose(solution.value(states[-1].tolist()), solution.value(states)[-1])


@pytest.mark.parametrize("n", [0, 1, 3])
def test_continuous_actions_for_any_number_of_states(n):
    solution = solved("continuous")
    states = probes(solution, n)
    actions = solution.act(states)
    assert actions.shape == solution.act(states, rng=0).shape == (n, 2)
    assert solution.q(states, actions).shape == solution.value(states).shape == (n,)


def test_with_one_axis_a_flat_array_is_many_states():
    solution = solve(Manufactured(dim=1))
    assert_array_equal(solution.q([0.1, 0.2]), solution.q([[0.1], [0.2]]))
    assert solution.q(0.1).shape == (3,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((4, 3)),), r"shape \(4, 3\), expected \(n, 2\)"),
        (([[0, 10], [np.nan, 10]],), "Row 1 of states is not finite"),
        (([[0, 10], [1]],), "states must be an array of numbers"),
        (([[0, 10]], [3]), "3.0, is not an action"),
        (([[0, 10]], [-1]), "-1.0, is not an action"),
        (([[0, 10]], [0.5]), "0.5, is not an action"),
        (([[0, 10]], ["left"]), "actions must be an array of numbers"),
        (([[0, 10]], [0, 1]), r"actions has shape \(2,\), expected \(1,\)"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(da.SettingsError, match=message):
        solved().q(*arguments)


@pytest.mark.parametrize("backup", [da.Greedy(), da.Entropy(temperature=0.3)], ids=str)
def test_one_state_gets_the_action_that_it_gets_in_a_batch(backup):
    solution, states = solve(Drift(), literal(backup=backup)), probes(Drift())
    assert [solution.act(state) for state in states] == solution.act(states).tolist()
    with pytest.raises(da.SettingsError, match="not finite"):
        solution.act([0.0, np.nan])


def test_loops_compile_and_say_so_where_nothing_can_be_cached(monkeypatch, caplog):
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    monkeypatch.setattr("distampi.system.compiling._Announcer.said", False)
    assert compiled(FLOAT)(lambda x: 2 * x)(3.0) == 6
    assert "compiling" in caplog.text
