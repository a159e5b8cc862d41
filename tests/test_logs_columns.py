"""A log's columns are found by name, and a fault in one is named."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from distampi.core.errors import LogError
from distampi.logs import parts, read_transitions
from logged import FEW, ROWS, assert_same, joined, without

TABLE = pa.table(ROWS)


def test_listed_states_take_their_own_next_states():
    swapped = joined(read_transitions(FEW, 0.9, state=["state_1", "state_0"]))
    np.testing.assert_equal(swapped.next_states[:, 0], FEW["next_state_1"])


def test_unused_columns_may_hold_anything(tmp_path):
    clean, mixed = read_transitions(FEW, 0.9), [1, "a", None, {"b": [2]}, 0.5] * 10
    extras = {"metadata/algorithm": "SAC", "infos": {"qpos": np.ones(3)}, "note": mixed}
    frame = pd.DataFrame(FEW).assign(note=mixed)
    frame.to_json(tmp_path / "log.jsonl", orient="records", lines=True, double_precision=15)
    np.savez(tmp_path / "log.npz", **FEW, note=np.array(mixed, object), version=3)
    for source in (FEW | extras, frame, tmp_path / "log.npz"):
        assert_same(read_transitions(source, 0.9), clean)
    rewards = joined(read_transitions(tmp_path / "log.jsonl", 0.9)).rewards
    np.testing.assert_allclose(rewards, FEW["reward"], atol=1e-14)


@pytest.mark.parametrize("name", FEW)
@pytest.mark.parametrize("bad", [None, np.nan, np.inf])
def test_a_bad_cell_is_placed(tmp_path, monkeypatch, name, bad):
    monkeypatch.setattr(parts, "_RUN", 10)
    values = FEW[name].astype(float).tolist()
    values[37] = bad
    parquet.write_table(pa.table(FEW | {name: values}), tmp_path / "a.parquet", row_group_size=10)
    with pytest.raises(LogError, match=rf"a\.parquet, row 37 \(counting from 0\), column '{name}'"):
        read_transitions(tmp_path, 0.9)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (without(FEW, "reward") | {"rewards": FEW["reward"]}, "no column 'reward'.*'rewards'"),
        (without(FEW, "terminated"), "terminated=False"),
        (without(FEW, "state_0"), "no 'state_0'"),
        (without(FEW, "state_1"), "no 'state_1'"),
        (without(FEW, "next_state_1"), "no 'next_state_1'"),
        (FEW | {"State 1": FEW["reward"]}, "both 'State 1' and 'state_1'"),
        (FEW | {"action_0": FEW["reward"]}, "both 'action' and 'action_0'"),
        (FEW | {"reward": np.ones((50, 2))}, "2 numbers, where 1"),
        (FEW | {"reward": FEW["reward"][1:]}, "differ in length"),
        (FEW | {"reward": [1, "a"] * 25}, "row 1 .*column 'reward' holds 'a'"),
        (FEW | {"terminated": FEW["action"]}, "holds 2. Write true"),
        (FEW | {"state_0": np.arange(50).astype("datetime64[s]")}, "type timestamp"),
        (FEW | {"state_0": [[1], [1, 2]] * 25}, "row 1 .*holds 2 numbers"),
        (TABLE.slice(0, 0), "no transitions"),
        ([1, 2], "from a list"),
    ],
)
def test_a_table_that_is_no_log_is_refused(rows, message):
    with pytest.raises(LogError, match=message):
        read_transitions(rows, 0.9)


def test_a_named_state_takes_its_own_next_state():
    rows = FEW | {"obs": FEW["state_0"] + 5, "next_obs": FEW["next_state_0"] + 5}
    rows = without(rows, "state_1", "next_state_1")
    following = joined(read_transitions(rows, 0.9, state="obs")).next_states
    np.testing.assert_equal(following[:, 0], rows["next_obs"])
