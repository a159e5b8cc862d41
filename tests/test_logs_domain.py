"""A log's actions and domain are inferred, given, or refused as ambiguous."""

import numpy as np
import pytest

import distampi as da
from distampi.core.errors import LogError, SettingsError
from distampi.logs import read_transitions
from logged import FEW, joined, without


def acting(actions, **settings):
    rows = without(FEW, "action") | {"action": np.resize(actions, (50, *np.shape(actions)[1:]))}
    return read_transitions(rows, 0.9, **settings)


@pytest.mark.parametrize(
    ("actions", "settings", "space", "labels", "read"),
    [
        ([0, 2, 3], {}, da.Discrete(4), None, [0, 2, 3]),
        ([0.0, 2.0], {"action_space": da.Discrete(5)}, da.Discrete(5), None, [0, 2]),
        ([True, False], {}, da.Discrete(2), None, [1, 0]),
        (["True", "False"], {}, da.Discrete(2), None, [1, 0]),
        (["up", " none", "down"], {}, da.Discrete(3), ("down", "none", "up"), [2, 1, 0]),
        (["\xe9", "e\u0301", "a"], {}, da.Discrete(2), ("a", "\xe9"), [1, 1, 0]),
        (["NA", "7"], {"labels": [7, "EU", "NA"]}, da.Discrete(3), (7, "EU", "NA"), [2, 0]),
        ([4, -4], {"labels": np.array([-4, 4])}, da.Discrete(2), (-4, 4), [1, 0]),
        ([4, -4], {"action_space": "box"}, da.Box(-4, 4), None, [[4], [-4]]),
        (np.linspace(0, 1, 50), {}, da.Box(0, 1), None, [[0], [1 / 49]]),
        ([[0.5, 1], [0, 2]], {}, da.Box([0, 1], [0.5, 2]), None, [[0.5, 1], [0, 2]]),
        ([[0, 2], [1, 0]], {"action_space": "joint"}, da.Joint(2, 3), None, [[0, 2], [1, 0]]),
    ],
)
def test_actions(actions, settings, space, labels, read):
    log = acting(actions, **settings)
    assert (log.domain.actions, log.labels) == (space, labels)
    taken = joined(log).actions
    assert taken[: len(read)].tolist() == read
    assert taken.dtype == (float if isinstance(space, da.Box) else np.int64)
    assert sorted(log.sample.actions.tolist()) == sorted(taken.tolist())


@pytest.mark.parametrize(
    ("actions", "settings", "message"),
    [
        ([-1, 0, 1], {}, r"labels=\[-1, 0, 1\].*action_space='box'"),
        ([0, 1, 1.5], {}, r"labels=\[0, 1, 1.5\]"),
        ([70001, 70002], {}, r"labels=\[70001, 70002\]"),
        ([[0, 1], [1, 0]], {}, "action_space='joint'"),
        ([[-1], [0], [1]], {}, r"labels=\[-1, 0, 1\]"),
        ([[0, 1, 1], [1, 0, -1]], {}, "sets of whole numbers"),
        (np.eye(4) / 3, {}, "limited to 3 axes"),
        (["left", "Left"], {}, r"row 1 .*'Left', and an earlier row holds 'left'"),
        (["left", "ｌｅｆｔ."], {}, "an earlier row holds 'left'"),
        (["left", "NaN"], {}, r"row 1 .*column 'action' holds 'NaN'"),
        (["1", "l"], {}, r"row 1 .*'l'.*`labels`"),
        ([[0], [1]], {"labels": ["a", "b"]}, "cannot be read as the action"),
        (["a", "b"], {"labels": ["a"]}, r"row 1 .*not among the labels"),
        (["a", "b"], {"action_space": da.Discrete(3)}, "label of every action"),
        ([0, 1, 2], {"action_space": da.Discrete(2)}, r"row 2 .*holds 2, which is no action"),
        ([0, 0.5], {"action_space": "discrete"}, r"row 1 .*holds 0.5"),
        ([0, 3.0], {"action_space": da.Box(0, 1)}, r"row 1 .*Widen the box"),
        ([0, 1], {"action_space": "joint"}, "have 2"),
    ],
)
def test_doubtful_actions_are_refused(actions, settings, message):
    with pytest.raises(LogError, match=message):
        acting(actions, **settings)


@pytest.mark.parametrize("name", ["valve_10", "valve_0", "valve"])
def test_a_columns_name_does_not_make_choices_continuous(name):
    rows = without(FEW, "action") | {name: FEW["action"] - 1}
    with pytest.raises(LogError, match=r"labels=\[-1, 0, 1\]"):
        read_transitions(rows, 0.9, action=name)


def test_the_domain_can_be_given_in_whole_or_in_part():
    domain = da.Domain(da.Box([0, 0], [1, 1]), da.Discrete(4), 0.5)
    log = read_transitions(FEW, domain=domain)
    assert (log.domain, set(joined(log).discounts)) == (domain, {0, 0.5})
    with pytest.raises(SettingsError, match=r"domain's is 0\.5"):
        read_transitions(FEW, 0.9, domain=domain)
    with pytest.raises(SettingsError, match="needs its discount"):
        read_transitions(FEW)
    with pytest.raises(LogError, match="domain's have 1"):
        read_transitions(FEW, domain=domain.replace(states=da.Box(0, 1)))
    angles, constant = np.linspace(-3.1, 3.1, 50), np.full(50, 2)
    rows = FEW | {
        "state_0": angles,
        "next_state_0": angles,
        "state_1": constant,
        "next_state_1": constant,
    }
    box = read_transitions(rows, 0.9, periodic=[0]).domain.states
    assert box == da.Box([-np.pi, 1.5], [np.pi, 2.5], periodic=[0])
    box = read_transitions(rows, 0.9, periodic={1: (0, 24)}).domain.states
    assert box == da.Box([-3.1, 0], [3.1, 24], periodic=[1])
    with pytest.raises(LogError, match="does not tell its period"):
        read_transitions(rows, 0.9, periodic=[1])
