"""A log is served in shards, from memory or from its files, with a sample and a fingerprint."""

import os
import pickle
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, feather, parquet

import distampi as da
from distampi.core.errors import LogError, StorageError
from distampi.logs import parts, read_transitions, scan, streaming, survey
from logged import FEW, ROWS, assert_same, independent, joined

TABLE = pa.table(ROWS)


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
