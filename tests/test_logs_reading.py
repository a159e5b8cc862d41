"""Every kind of source gives the same transitions, and one that is no log is refused."""

import json
import pickle
import shutil
import tomllib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import csv, feather, parquet

import distampi as da
from distampi.core.errors import LogError, StorageError
from distampi.logs import Log, read_transitions
from logged import FEW, ROWS, assert_same, joined, without
from toys import ROOT

TABLE = pa.table(ROWS)


@pytest.fixture(scope="module")
def clean():
    return read_transitions(ROWS, 0.9)


def test_frames_lists_and_other_names_give_the_same(clean, tmp_path):
    assert_same(read_transitions(pd.DataFrame(ROWS), 0.9), clean)
    assert_same(read_transitions(TABLE.to_reader(777), 0.9), clean)
    batch, rest = joined(clean), without(ROWS, "state", "next")
    lists = rest | {"obs": batch.states, "next_obs": batch.next_states.tolist()}
    assert_same(read_transitions(lists, 0.9, state="obs"), clean)
    frame = pd.DataFrame(lists | {"obs": batch.states.tolist()})
    frame.to_csv(tmp_path / "lists.csv")
    assert_same(read_transitions(tmp_path / "lists.csv", 0.9, state="obs"), clean)
    renamed = TABLE.rename_columns(["x", "v", "x'", "v'", "u", "r", "end"])
    names = {"state": ["x", "v"], "action": "u", "reward": "r", "terminated": "end"}
    assert_same(read_transitions(renamed, 0.9, next_state=["x'", "v'"], **names), clean)
    with pytest.raises(LogError, match=r"has \"x'\".*`next_state`"):
        read_transitions(renamed, 0.9, **names)


def test_a_folder_is_read_in_natural_order(clean, tmp_path):
    for index in range(12):
        parquet.write_table(TABLE.slice(2000 * index, 2000), tmp_path / f"part-{index}.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README.md").touch()
    assert_same(read_transitions(tmp_path, 0.9), clean)
    (tmp_path / "part-12").touch()
    with pytest.warns(UserWarning, match="part-12, are not read"):
        read_transitions(tmp_path, 0.9)
    parquet.write_table(TABLE.append_column("episode", TABLE["action"]), tmp_path / "z.parquet")
    with pytest.warns(UserWarning), pytest.raises(LogError, match="has no column 'episode', but"):
        read_transitions(tmp_path, 0.9)
    csv.write_csv(pa.table(FEW), tmp_path / "copy.csv")
    with pytest.raises(LogError, match="same rows twice"):
        read_transitions(tmp_path, 0.9)


def test_a_partitioned_dataset_has_its_column_back(tmp_path):
    parquet.write_to_dataset(pa.table(FEW), tmp_path, ["action"])
    batch = joined(read_transitions(tmp_path, 0.9))
    assert dict(zip(batch.rewards, batch.actions, strict=True)) == dict(
        zip(FEW["reward"], FEW["action"], strict=True)
    )


def test_a_log_on_s3_is_read_and_its_credentials_are_never_shown(clean, s3):
    client, uri = s3
    parquet.write_table(TABLE, sink := pa.BufferOutputStream())
    client.put_object(Bucket="runs", Key="log/a.parquet", Body=sink.getvalue().to_pybytes())
    settings = Log(path=uri("runs/log"), gamma=0.9).beside("elsewhere")
    log = pickle.loads(pickle.dumps(settings.build()))
    assert_same(log, clean)
    with pytest.raises(LogError, match=r"s3://runs/log/a\.parquet has no column 'pay'") as wrong:
        read_transitions(uri("runs/log/a.parquet"), 0.9, reward="pay")
    with pytest.raises(StorageError, match="s3://runs/absent") as absent:
        read_transitions(uri("runs/absent"), 0.9)
    assert (
        "hunter2"
        not in f"{log} {settings} {settings.model_dump_json()} {wrong.value} {absent.value}"
    )


def test_an_archives_pickles_are_never_loaded(tmp_path):
    np.savez(tmp_path / "log.npz", **FEW | {"reward": FEW["reward"].astype(object)})
    with pytest.raises(LogError, match=r"column 'reward'.*allow_pickle=False"):
        read_transitions(tmp_path / "log.npz", 0.9)


def test_a_workbook_has_its_log_found_and_its_faults_placed(tmp_path):
    def save(**sheets):
        with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
            pd.DataFrame({"About": ["the reward of a pump"]}).to_excel(book, sheet_name="notes")
            for name, rows in sheets.items():
                pd.DataFrame(rows).to_excel(book, sheet_name=name, startrow=2, startcol=1)
        return tmp_path / "log.xlsx"

    rewards = joined(read_transitions(save(one=FEW), 0.9)).rewards
    np.testing.assert_allclose(rewards, FEW["reward"], rtol=1e-14)
    with pytest.raises(LogError, match=r"log\.xlsx, row 11, column 'reward' is empty"):
        read_transitions(save(one=FEW | {"reward": np.insert(FEW["reward"][1:], 7, np.nan)}), 0.9)
    with pytest.raises(LogError, match=r"sheets \['one', 'two'\]"):
        read_transitions(save(one=FEW, two=FEW), 0.9)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1 and no more", "Check that it is whole"),
        ("a.parquet", b"", "empty, damaged"),
        ("a.arrow", b"ARROW1 and no more", "Check that it is whole"),
        ("a.csv", b"", "is empty"),
        ("a.xlsx", b"PK\x03\x04", "Check that it is whole"),
        ("a.npz", b"PK\x03\x04", "Check that it is whole"),
        ("a.jsonl", b'{"state": 1}\n\n{"sta', "line 3 is not one JSON object"),
        ("a.csv.xz", b"state,action", "Check that it is whole"),
        ("a.pkl", pickle.dumps(FEW), "no format that is read"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_log_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LogError, match=message):
        read_transitions(tmp_path / name, 0.9)


def test_the_manuals_table_reads_a_log_beside_it_and_no_setting_is_left_out(tmp_path):
    page = (ROOT / "docs" / "logs-format.md").read_text(encoding="utf-8")
    assert [name for name in Log.model_fields if f"`{name}`" not in page] == []
    table = tomllib.loads(page.split("```toml")[1].split("```")[0])["problem"]
    (tmp_path / table["path"]).write_text(
        "run,angle,speed,torque,reward,terminated\n1,0,1,left,0,0\n1,1,2,right,1,1\n"
    )
    log = Log(**table).beside(tmp_path).build()
    assert (log.domain.states.periodic, joined(log).actions.tolist()) == ((0,), [0, 2])
    boxed = table | {"labels": None, "action_space": {"kind": "box", "low": 0, "high": 1}}
    assert Log(**boxed).action_space == da.Box(0, 1)


def test_kept_rollouts_are_a_log(tmp_path):
    problem, run = da.problems.Replacement(), tmp_path / "run"
    method = da.AMPI(
        n=300,
        iterations=2,
        evaluation=da.Rollout(steps=1),
        basis=da.Nystrom(centers=10),
        kernel=da.Gaussian(lengthscale=0.3),
        ridge=1e-4,
        literal=True,
    )
    da.solve(problem, method, out=run, keep_rollouts=True, cluster=da.Local())
    second = run / "rollouts" / "000002"
    stored = feather.read_table(second / "000000.arrow")
    log = read_transitions(second, problem.domain.gamma)
    assert (log.domain, read_transitions(run).n) == (problem.domain, 600)
    for name, column in list(joined(log)._asdict().items())[:5]:
        assert column.tolist() == stored[name].to_pylist()
    with pytest.raises(LogError, match=r"has gamma = .*, not 0\.123"):
        read_transitions(run, 0.123)
    moved = shutil.copytree(second, tmp_path / "moved")
    assert read_transitions(moved, problem.domain.gamma).fingerprint == log.fingerprint
    with pytest.raises(LogError, match=r"column 'discounts' holds .*gamma is 0\.123"):
        read_transitions(moved, 0.123)
    longer = stored.replace_schema_metadata({"format": "1", "steps": "3"})
    feather.write_feather(longer, second / "000000.arrow")
    with pytest.raises(LogError, match="rollouts of 3 steps"):
        read_transitions(run)
    shutil.rmtree(run / "rollouts")
    with pytest.raises(LogError, match="keep_rollouts=True"):
        read_transitions(run)


def test_a_damaged_archive_is_refused(tmp_path):
    np.savez_compressed(path := tmp_path / "log.npz", **FEW)
    content = bytearray(path.read_bytes())
    content[content.index(b".npy") + 24] = 255  # the first byte that is compressed
    path.write_bytes(content)
    with pytest.raises(LogError, match="Check that it is whole"):
        read_transitions(path, 0.9)


def test_an_episodes_number_may_be_of_any_length(tmp_path):
    rows = [{"state": i, "action": 0, "reward": 1, "episode": 2**100 + i // 2} for i in range(4)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    log = read_transitions(tmp_path / "log.jsonl", 0.9, terminated=False, unfinished="drop")
    assert joined(log).next_states.tolist() == [[1], [3]]


def test_a_stated_decimal_mark_leaves_a_workbooks_numbers_alone(tmp_path):
    rows = {"state": [1.125, 2.375], "action": [0, 1], "reward": ["0,5", 2], "terminated": [0, 1]}
    pd.DataFrame(rows).to_excel(tmp_path / "log.xlsx")
    batch = joined(read_transitions(tmp_path / "log.xlsx", 0.9, decimal=","))
    assert (batch.states.tolist(), batch.rewards.tolist()) == ([[1.125], [2.375]], [0.5, 2])
