"""What a solution's figure, its repr and its report show."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from matplotlib.collections import PathCollection, QuadMesh
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose

import distampi as da
from distampi.problems import Put, Retirement
from distampi.study.report import report
from toys import solve

#: Mathematics that does not parse, markup, a hidden label and an escape of the terminal's.
ODD = ["$\\bad{ and $", "<script>x</script>", "_hidden \x1b[2J"]
pytestmark = pytest.mark.filterwarnings("ignore:Glyph")


class Slope:
    """Action 1 is the better where the first axis exceeds the third. V is the larger of the two."""

    def __init__(self, names=("x", "kind", "z"), actions=("low", "high")):
        states = da.Box([0, 0, 0], [1, 2, 1], categorical=[1], names=names)
        self.domain = da.Domain(states, da.Discrete(2, names=actions), 0.5)

    def step(self, states, actions, rng):
        return states, np.where(actions, states[:, 0], states[:, 2]), actions >= 0


@pytest.fixture(scope="module")
def slope():
    return solve(Slope(), da.AMPI(n=2000))


def drawn(figure, kind):
    return [
        each
        for axes in figure.axes
        if axes.get_xlabel()
        for each in axes.collections
        if type(each) is kind
    ]


def words(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=20)
    return {text.get_text() for text in figure.findobj(Text)}


def test_planes_hold_the_policy_and_the_value_for_each_category(slope):
    figure = slope.plot()
    assert isinstance(figure, Figure)
    assert {"x", "z", "low", "high", "action, kind = 0", "value, kind = 2"} <= words(figure)
    policy, value, *others = (mesh.get_array() for mesh in drawn(figure, QuadMesh))
    x, z = np.meshgrid(*[np.linspace(0, 1, len(value))] * 2)
    assert len(others) == 4
    assert_allclose(value, np.maximum(x, z), atol=0.02)
    assert np.mean(policy == (x > z)) > 0.98
    assert figure.axes[0].get_xlim() == pytest.approx((0, 1), abs=0.01)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_lines_follow_the_slices_and_the_range_that_are_asked_for(slope):
    figure = slope.plot("x", at={"z": [0.25, 0.5], 1: 2}, ranges={"x": (0.1, 0.6)})
    assert {"kind = 2, z = 0.25", "kind = 2, z = 0.5"} <= words(figure)
    for line, z in zip(figure.axes[1].lines, (0.25, 0.5), strict=True):
        x, value = line.get_data()
        assert (x[0], x[-1]) == (0.1, 0.6)
        assert_allclose(value, np.maximum(x, z), atol=0.02)


def test_visited_states_are_the_runs_own_or_those_that_are_given(slope, tmp_path):
    slope.save(tmp_path)
    assert len(drawn(da.load(tmp_path).plot(), PathCollection)) == 3
    assert not drawn(slope.plot(visited=False), PathCollection)
    paths = da.simulate(Slope(), slope, episodes=1, starts=[0.3, 1, 0.8])
    (dots,) = drawn(slope.plot(visited=paths), PathCollection)
    assert dots.get_offsets().tolist() == [[0.3, 0.8]]


def test_a_horizon_is_drawn_against_time_near_its_paths_or_period_by_period():
    solution = solve(Put(dates=4), da.AMPI(n=1000))
    axes = solution.plot().axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("t", "price")
    assert 15 < axes.get_ylim()[0] < 36 < axes.get_ylim()[1] < 80
    for line, t in zip(solution.plot(t=[1, 3]).axes[1].lines, (1, 3), strict=True):
        assert_allclose(line.get_ydata(), solution.value(line.get_xdata(), t=t), atol=1e-4)
    with pytest.raises(da.SettingsError, match="t must be a period"):
        solution.plot(t=[1, 4])


def test_a_hybrid_action_has_a_panel_for_each_part():
    figure = solve(Retirement(periods=1), da.AMPI(n=500)).plot()
    assert {"choice", "consumption", "value", "worker = 1, t = 0", "wealth"} <= words(figure)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"axes": "knd"}, "Did you mean 'kind'"),
        ({"axes": [0, 1, 2]}, "one or two"),
        ({"axes": "x", "at": {"x": 0}}, "must not hold"),
        ({"at": {"kind": 0.5}}, "categorical"),
        ({"at": {"z": "low"}}, "takes one or more numbers"),
        ({"at": {"z": np.zeros(99)}}, "up to 12 slices"),
        ({"ranges": {"x": (1, 0)}}, r"\(low, high\)"),
        ({"t": 0}, "no horizon"),
    ],
)
def test_bad_input_is_named(slope, given, message):
    with pytest.raises(da.SettingsError, match=message):
        slope.plot(**given)


def test_names_stay_text_everywhere(tmp_path):
    problem = Slope(ODD, ODD[:2])
    solution = solve(problem, da.AMPI(n=500), out=tmp_path)
    assert ODD[0] in words(solution.plot())
    assert any(text.startswith(ODD[1]) for text in words(solution.plot(0, at={1: [0, 1]})))
    found = da.diagnose(problem, solution)
    page = Path(report(tmp_path, problem=problem)).read_text()
    for html in solution._repr_html_(), found._repr_html_(), page:
        assert "&lt;script&gt;" in html
        assert "<script" not in html
    assert all(part in page for part in ("Diagnosis", "likely loss", "Policy and value"))
    assert "\x1b" not in repr(solution) + repr(found)


def test_the_repr_gives_the_status_the_spaces_and_the_check(slope):
    lines = repr(slope).splitlines()
    assert "converged" in lines[1]
    assert lines[2].endswith("x in [0, 1], kind in [0, 2], z in [0, 1]")
    assert lines[3].endswith("low, high")
    assert slope.checked[0] == pytest.approx(2 / 3, abs=0.06)


def test_the_maps_of_a_released_study_are_still_drawn(tmp_path):
    from distampi.data.folder import Folder
    from distampi.plots.drawing import draw
    from distampi.study.store import read_maps

    layers = {"value": list(range(9)), "policy": [0, 1, 1] * 3}
    stored = {
        "low": [0, 2],
        "high": [1, 4],
        "policy": "action",
        "planes": [{"at": [0.5], "layers": layers}],
    }
    Folder.at(tmp_path / "maps").write("run.json", json.dumps(stored).encode())
    figure = draw(read_maps(Folder.at(tmp_path), "run"))
    assert drawn(figure, QuadMesh)[0].get_array().tolist() == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert "action, state 2 = 0.5" in words(figure)
