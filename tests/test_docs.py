"""The manual's code runs, and its tables are complete."""

import re
import tomllib

import pytest

import distampi as da
from distampi import history
from distampi.config import Config
from toys import ROOT, python_blocks

REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")


def test_the_tutorial_runs_and_says_what_happens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distampi.runtime.pool.default_cluster", da.Local)
    script = {"__name__": __name__}
    exec("\n".join(python_blocks("tutorial.md")), script)
    assert script["solution"].status == "converged"
    assert script["loaded"].act(script["states"]).tolist() == [0, 0, 2]
    assert script["returns"].mean() == pytest.approx(script["predicted"], rel=0.02)


def test_the_tutorials_config_is_valid():
    text = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    config = Config(**tomllib.loads(text.split("```toml")[1].split("```")[0]))
    assert config.method.evaluation == da.Rollout(steps=5)


def test_the_reference_explains_every_column_and_setting():
    names = [*history.SCHEMA.names, *da.AMPI.model_fields, *da.problems.__all__]
    assert [name for name in names if f"`{name}`" not in REFERENCE] == []


def test_the_readmes_example_runs_and_says_what_happens(capsys, monkeypatch):
    monkeypatch.setattr("distampi.runtime.pool.default_cluster", da.Local)
    exec("\n".join(python_blocks("../README.md")), {"__name__": __name__})
    actions, estimate = capsys.readouterr().out.splitlines()
    assert actions == "[0 1]"
    assert float(estimate) < 0.3


def test_the_gymnasium_tutorial_runs_and_says_what_happens(monkeypatch):
    monkeypatch.setattr("distampi.runtime.pool.default_cluster", da.Local)
    script = {"__name__": __name__}
    exec("\n".join(python_blocks("gymnasium.md")), script)
    assert script["returns"].mean() > 50  # random actions get about 22
    assert script["flows"] == [1, 0, -1]
    assert script["choices"].tolist() == [0, 1]
    text = (ROOT / "docs" / "gymnasium.md").read_text(encoding="utf-8")
    table = tomllib.loads(text.split("```toml")[1].split("```")[0])["problem"]
    assert da.problems.Gymnasium(**table).build().domain.states.periodic == (0,)


def test_the_tutorial_on_logs_runs_and_says_what_happens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distampi.runtime.pool.default_cluster", da.Local)
    script = {"__name__": __name__}
    exec("\n".join(python_blocks("logs.md")), script)
    assert script["choices"] == ["on", "off", "off"]
    assert script["found"].actions == pytest.approx([1, 0.8], abs=0.02)
    assert script["old"].interval[1] < script["new"].interval[0]
    text = (ROOT / "docs" / "logs.md").read_text(encoding="utf-8")
    config = Config(**tomllib.loads(text.split("```toml")[1].split("```")[0]))
    assert config.source().fingerprint == script["log"].fingerprint


def test_the_reference_names_everything_public():
    assert [name for name in da.__all__ if not re.search(rf"`(da\.)?{name}\b", REFERENCE)] == []
