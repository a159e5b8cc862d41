"""`distampi solve`, on every config in the repository and on files as people write them."""

import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import distampi as da
from distampi.cli import app
from distampi.config import Config
from toys import ROOT

CONFIGS = sorted((ROOT / "configs").glob("*.toml"))
SMALL = '[problem]\nkind = "replacement"\n\n[method]\nn = 2000\niterations = 3\nliteral = true\n'


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr("distampi.runtime.starting.default_cluster", da.Local)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def run(*arguments):
    result = CliRunner().invoke(app, ["solve", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return dict(re.findall(r"^(\S.*?)  +(.*)", result.stdout, re.M))


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d[\d.]*(?:e[-+]\d+)?", text)]


#: The root mean square error allowed, in the problem's units, where it is not 0.1.
ALLOWED = {"replacement": 0.2, "inventory": 0.3, "pursuit": 0.05}


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_config_solves(path):
    summary, problem = run(path), Config.read(path).source()
    # The tank's 400 rows cannot pin its value down as closely as the check asks.
    assert summary["status"].startswith("inaccurate" if path.stem == "tank" else "converged")
    if hasattr(problem, "optimal_q"):
        assert numbers(summary["error against Q*"])[1] < ALLOWED.get(path.stem, 0.1)
    if isinstance(problem.domain.actions, da.Joint):
        assert abs(numbers(summary["exploitability"])[1]) < 0.3
    if path.stem == "replacement":
        assert numbers(summary["V(0)"])[0] == pytest.approx(-18.664969, rel=0.01)


def command(*arguments, cwd):
    line = [sys.executable, "-m", "distampi", *arguments]
    return subprocess.run(line, cwd=cwd, capture_output=True, encoding="utf-8")


def test_without_a_terminal_progress_is_plain_lines(tmp_path):
    (tmp_path / "small.toml").write_text(SMALL)
    result = command("solve", "small.toml", "--out", "my run", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"^iteration (\d).*n = 2,000, .* s left", result.stderr, re.M)[0] == "1"
    assert "\x1b" not in result.stdout + result.stderr
    assert "iteration_limit after 3 iterations" in result.stdout
    assert da.load(tmp_path / "my run").history.num_rows == 3


def test_a_fault_is_one_line_and_a_failing_exit_code(tmp_path):
    (tmp_path / "bad.toml").write_text(SMALL + "rigde = 1e-3\n")
    result = command("solve", "bad.toml", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == (
        "SettingsError: bad.toml: AMPI has no setting 'rigde'. Did you mean 'ridge'?\n"
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SMALL,
        SMALL.replace("\n", "\r\n"),
        SMALL.replace("2000", "2e3"),
        SMALL.replace("2000", "2_000  # λ and γ are chosen").rstrip(),
        'method = { n = 2000, iterations = 3, literal = true }\nproblem.kind = "replacement"',
    ],
    ids=["byte order mark", "crlf", "exponent", "comment", "inline"],
)
def test_toml_as_people_save_it(text, tmp_path):
    (tmp_path / "c.toml").write_bytes(text.encode())
    method = da.AMPI(n=2000, iterations=3, literal=True)
    assert Config.read(tmp_path / "c.toml") == Config(
        problem=da.problems.Replacement(), method=method
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "Cannot read"),
        (SMALL.encode("utf-16"), "as TOML in UTF-8"),
        (SMALL.replace("2000", "2,000"), "at line 5"),
        ("", "needs the setting 'problem'"),
        (SMALL.replace("[method]", "[methods]"), "Did you mean 'method'?"),
        (SMALL.replace("replacement", "replacment"), "Did you mean 'replacement'?"),
        (SMALL.replace('kind = "replacement"', "gamma = 0.5"), "needs a 'kind'"),
        (SMALL.replace("\n\n", "\ngama = 0.5\n"), "Replacement has no setting 'gama'"),
        (SMALL.replace("\n\n", "\ngamma = 1.0\n"), "gamma must lie strictly between"),
        (SMALL + 'backup = { kind = "entropy" }', "Entropy needs the setting 'temperature'"),
        (SMALL + 'evaluation = { kind = "LSTD" }', "Did you mean 'lstd'?"),
        (SMALL + 'evaluation = "lstd"', 'such as { kind = "lstd" }'),
        (SMALL.replace('kind = "replacement"', 'simulator = "nowhere:X"'), "Cannot import"),
        (
            SMALL.replace('kind = "replacement"', 'simulator = "toys:Bandit"\narguments.x = 1'),
            "problem.arguments do not fit toys:Bandit",
        ),
    ],
)
def test_a_bad_config_names_its_fault(data, message, tmp_path):
    if data is not None:
        (tmp_path / "c.toml").write_bytes(data.encode() if isinstance(data, str) else data)
    with pytest.raises(da.SettingsError, match=re.escape(message)):
        run(tmp_path / "c.toml")


def test_a_users_simulator_is_found_beside_its_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    problem = Config.read(ROOT / "configs" / "fishery.toml").source()
    assert (type(problem).__name__, problem.growth) == ("Fishery", 0.8)


def test_the_command_line_overrides_the_files_cluster():
    config = Config(problem=da.problems.Replacement(), method=da.AMPI(n=9))
    assert config.cluster_with(workers=None) is None
    assert config.cluster_with(workers=2, wait=5) == da.Ray(workers=2, wait=5)
    config = config.replace(cluster=da.Ray(workers=8, cpus=4))
    assert config.cluster_with(workers=2) == da.Ray(workers=2, cpus=4)
