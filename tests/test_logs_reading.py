"""Every kind of source gives the same transitions, and faults are named."""

import os
import pickle
import shutil
import tempfile
import tomllib
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import csv, feather, parquet

import distampi as da
from distampi.errors import LogError, SettingsError, StorageError
from distampi.logs import Log, parts, read_transitions, scan, streaming, survey
from logged import assert_same, independent, joined, without
from toys import ROOT

ROWS = independent(20_000)
TABLE = pa.table(ROWS)
FEW = independent(50)


@pytest.fixture(scope="module")
def clean():
    return read_transitions(ROWS, 0.9)


def test_independent_rows_are_all_used_as_they_are(clean):
    batch = joined(clean)
    states, following = (
        np.column_stack([ROWS[f"{role}_0"], ROWS[f"{role}_1"]]) for role in ("state", "next_state")
    )
    discounts = np.where(ROWS["terminated"], 0, 0.9)
    np.testing.assert_equal(
        batch[:5], (states, ROWS["action"], ROWS["reward"], discounts, following)
    )
    visited = np.vstack([states, following[discounts > 0]])
    assert clean.domain == da.Domain(da.Box(visited.min(0), visited.max(0)), da.Discrete(3), 0.9)
    assert clean.reward_bounds == (ROWS["reward"].min(), ROWS["reward"].max())
    assert (clean.endings, clean.starts, clean.labels) == (ROWS["terminated"].sum(), None, None)
    assert len(clean.shard_sizes) >= 8 and clean.shard_sizes.min() >= 2048
    shard = clean.read(1)
    assert [column.dtype for column in shard[:5]] == [float, np.int64, float, float, float]
    assert all(column.flags.c_contiguous for column in shard)
    shard.rewards[:] = 0
    assert clean.read(1).rewards.all()


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 3000)


def write_gzip(table, path):
    with pa.output_stream(path) as stream:
        csv.write_csv(table, stream)


WRITERS = {
    "one.parquet": parquet.write_table,
    "many.parquet": lambda table, path: parquet.write_table(table, path, row_group_size=700),
    "log.feather": lambda table, path: feather.write_feather(table, path, chunksize=900),
    "log.arrows": write_stream,
    "log.csv": csv.write_csv,
    "log.csv.gz": write_gzip,
    "nameless": parquet.write_table,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("memory", [scan.MEMORY, 0])
def test_a_worker_reads_the_same_from_every_format(clean, tmp_path, monkeypatch, name, memory):
    monkeypatch.setattr(scan, "MEMORY", memory)
    monkeypatch.setattr(streaming, "SHARD", 6000)
    monkeypatch.setattr(parts, "CHUNK", 2500)
    WRITERS[name](TABLE, str(tmp_path / name))
    sent = pickle.dumps(read_transitions(tmp_path / name, 0.9))
    assert memory or len(sent) < 1.05 * len(pickle.dumps(clean.sample))
    log = pickle.loads(sent)
    assert log.shard_sizes.max() <= 6000
    with ThreadPoolExecutor(3) as threads:
        shards = list(threads.map(log.read, reversed(range(len(log.shard_sizes)))))
    np.testing.assert_equal(np.concatenate([s.rewards for s in shards[::-1]]), ROWS["reward"])
    assert_same(log, clean)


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


def test_the_sample_is_uniform_shuffled_and_free_of_the_chunks(monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE", 1000)
    log = read_transitions(ROWS, 0.9)
    order = np.argsort(ROWS["reward"])  # each row has a reward of its own
    rows = order[np.searchsorted(ROWS["reward"][order], log.sample.rewards)]
    assert len(set(rows)) == 1000
    np.testing.assert_equal(log.sample.states[:, 0], ROWS["state_0"][rows])
    assert np.histogram(rows[:500], 4, (0, 20_000))[0] == pytest.approx(125, abs=35)
    np.testing.assert_equal(read_transitions(TABLE.to_reader(333), 0.9).sample, log.sample)


@pytest.mark.parametrize("name", FEW)
def test_the_fingerprint_tells_the_least_change(name):
    values = FEW[name].copy()
    values[7] = np.nextafter(values[7], 9) if values.dtype == float else not values[7]
    ours, theirs = (read_transitions(rows, 0.9).fingerprint for rows in (FEW, FEW | {name: values}))
    assert not np.allclose(ours, theirs, 1e-6, 0)


@pytest.mark.parametrize("read_before", [False, True])
def test_a_changed_file_is_noticed_and_a_touched_one_is_not(tmp_path, monkeypatch, read_before):
    monkeypatch.setattr(scan, "MEMORY", 0)
    path, plain = tmp_path / "log.feather", {"compression": "uncompressed"}
    feather.write_feather(pa.table(FEW), path, **plain)
    log = read_transitions(path, 0.9)
    os.utime(path, (1, 1))
    if read_before:
        assert log.read(0).n == 50
    for rows in (independent(50, seed=1), independent(51)):  # the first has the same size
        feather.write_feather(pa.table(rows), path, **plain)
        with pytest.raises(LogError, match=r"log\.feather has changed"):
            log.read(0)
    path.unlink()
    with pytest.raises(StorageError, match="every worker"):
        log.read(0)


@pytest.mark.parametrize(("name", "memory"), [("log.csv", 0), ("one.parquet", scan.MEMORY)])
def test_csv_and_small_logs_are_decoded_once(clean, tmp_path, monkeypatch, name, memory):
    monkeypatch.setattr(scan, "MEMORY", memory)
    WRITERS[name](TABLE, tmp_path / name)
    log = read_transitions(tmp_path / name, 0.9)
    log.read(0)
    (tmp_path / name).unlink()
    assert_same(log, clean)


def test_a_giant_row_group_is_read_in_bounded_memory(tmp_path, monkeypatch):
    for module, name in (
        (scan, "MEMORY"),
        (scan, "CHUNK"),
        (streaming, "SHARD"),
        (parts, "CHUNK"),
        (survey, "SAMPLE"),
        (survey, "STARTS"),
    ):
        monkeypatch.setattr(module, name, 4096)
    parquet.write_table(pa.concat_tables([TABLE] * 10), tmp_path / "log.parquet")
    tracemalloc.start()
    try:
        log = read_transitions(tmp_path / "log.parquet", 0.9)
        total = sum(log.read(shard).rewards.sum() for shard in range(len(log.shard_sizes)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == pytest.approx(10 * ROWS["reward"].sum())
    assert peak < 200_000 * 64 / 3
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(StorageError, match="TMPDIR"):
        pickle.loads(pickle.dumps(log)).read(0)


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
