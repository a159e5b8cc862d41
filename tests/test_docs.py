"""The manual's code runs, and its tables are complete."""

import re
import tomllib
from importlib import import_module

import pytest

import distampi as da
from distampi.config import Config
from distampi.core import history
from toys import ROOT, python_blocks

REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
#: The pages whose Python is run: formats.md and extending.md in their own tests, the others here.
RUN = {
    "README",
    "tutorial",
    "gymnasium",
    "logs",
    "diagnostics",
    "using",
    "studies",
    "gpu",
    "formats",
    "gallery",
    "extending",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a page's Python blocks as one script in an empty folder, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distampi.runtime.starting.default_cluster", da.Local)

    def run(page):
        script = {"__name__": __name__}
        exec("\n".join(python_blocks(page)), script)
        return script

    return run


def test_no_page_has_python_that_is_not_run():
    assert {page.stem for page in PAGES if "```python" in page.read_text(encoding="utf-8")} == RUN


def test_the_tutorial_runs_and_says_what_happens(run):
    script = run("tutorial.md")
    assert script["solution"].status == "converged"
    assert script["loaded"].act(script["states"]).tolist() == [0, 0, 2]
    assert script["ours"].value == pytest.approx(script["predicted"], rel=0.02)
    assert script["rule"].interval[1] < script["ours"].interval[0]


def test_the_tutorials_config_is_valid():
    text = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    config = Config(**tomllib.loads(text.split("```toml")[1].split("```")[0]))
    assert config.method.evaluation == da.Rollout(steps=5)


def test_the_reference_explains_every_column_and_setting():
    names = [*history.SCHEMA.names, *da.AMPI.model_fields, *da.problems.__all__]
    assert [name for name in names if f"`{name}`" not in REFERENCE] == []


def test_the_readmes_example_runs_and_says_what_happens(run, capsys):
    run("../README.md")
    actions, *lines = capsys.readouterr().out.splitlines()
    assert actions == "[0 1]"
    assert float(lines[2].removeprefix("likely loss")) < 0.01


def test_the_gymnasium_tutorial_runs_and_says_what_happens(run):
    script = run("gymnasium.md")
    assert script["returns"].mean() > 400  # of at most 500. Random actions get about 22.
    assert script["flows"] == [1, 0, -1]
    assert script["choices"].tolist() == [0, 1]
    text = (ROOT / "docs" / "gymnasium.md").read_text(encoding="utf-8")
    table = tomllib.loads(text.split("```toml")[1].split("```")[0])["problem"]
    assert da.problems.Gymnasium(**table).build().domain.states.periodic == (0,)


def test_the_tutorial_on_logs_runs_and_says_what_happens(run):
    script = run("logs.md")
    assert script["choices"] == ["on", "off", "off"]
    assert script["found"].actions == pytest.approx([1, 0.8], abs=0.02)
    assert script["old"].interval[1] < script["new"].interval[0]
    text = (ROOT / "docs" / "logs.md").read_text(encoding="utf-8")
    config = Config(**tomllib.loads(text.split("```toml")[1].split("```")[0]))
    assert config.source().fingerprint == script["log"].fingerprint


def test_the_gallery_reaches_the_published_figures(run):
    script = run("gallery.md")
    assert script["put"].value([36, 40, 44]) == pytest.approx([4.478, 2.314, 1.110], abs=0.01)
    assert script["shelf"].gain == pytest.approx(-4.395, rel=0.01)
    poor, jobless, working = script["household"].act([[0.5, 0], [3, 0], [3, 1]])[:, 0]
    assert poor == pytest.approx(0.5, abs=1e-12)
    assert poor < jobless < working


def test_the_example_of_a_diagnosis_runs(run):
    found = run("diagnostics.md")["found"]
    assert found.return_interval[0] - 0.005 < 4.478 < found.upper_bound + 0.005 < 4.51


def test_the_page_on_using_a_solution_runs_and_says_what_happens(run, tmp_path):
    script = run("using.md")
    assert script["paths"].num_rows == script["log"].n == 200_000
    assert script["found"].difference("solved", "order 4").low > 0
    assert script["action"].tolist() == [0, 1]
    assert (tmp_path / "policy.png").exists()


def test_the_example_of_a_study_runs(run):
    assert run("studies.md")["table"]["sup_error"].null_count == 0


def test_the_gpu_examples_run_when_they_are_made_small_and_moved_to_the_cpu(run, monkeypatch):
    solve, load = da.solve, da.load

    def small(problem, method, *, device, cluster=None, **options):
        assert device == "cuda"
        basis = method.basis.replace(centers=10)
        method = method.replace(n=200, iterations=1, basis=basis, literal=True)
        return solve(problem, method, **options)

    monkeypatch.setattr(da, "solve", small)
    monkeypatch.setattr(da, "load", lambda path, device: load(path, device="cpu"))
    assert run("gpu.md")["solution"].history.num_rows == 1


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page_and_extra():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    names = [f"(docs/{page.name})" for page in ROOT.glob("docs/*.md")]
    names += [f"`{extra}`" for extra in project["optional-dependencies"]]
    assert [name for name in names if name not in readme] == []


def test_the_architecture_names_files_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    for path in re.findall(r"`([\w/]+(?:\.py|/))`", text):
        assert (ROOT / "distampi" / path).exists() or (ROOT / path).exists(), path


def test_the_table_of_constants_is_true():
    text = (ROOT / "docs" / "algorithm.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)\.([A-Z_]+)` \| ([\d.]+) ", text, re.M)
    assert len(rows) > 10
    for module, name, value in rows:
        place = "data" if module == "design" else "schemes"
        assert getattr(import_module(f"distampi.{place}.{module}"), name) == float(value), name


def test_the_reference_names_everything_public():
    assert [name for name in da.__all__ if not re.search(rf"`(da\.)?{name}\b", REFERENCE)] == []
