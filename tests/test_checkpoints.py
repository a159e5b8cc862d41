"""A run's `out` folder: resuming, damage, a full disk, other owners, and an object store."""

import errno
import json
import os
import shutil
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from pyarrow import fs

import distampi as da
from distampi.data import folder as folder_module
from distampi.data.folder import Folder
from distampi.storage import lease
from distampi.storage.checkpoints import KEPT
from faults import METHOD, after, assert_calm, calm, contents
from toys import ROOT, probes

PROBLEM = da.problems.Replacement()
LONGER = METHOD.replace(iterations=6, backup=da.MirrorDescent(temperature=5.0))


class Interrupted(Exception):
    pass


def interrupt():
    raise Interrupted


def begin(out, iterations, method=LONGER):
    with pytest.raises(Interrupted):
        da.solve(PROBLEM, method, out=out, callback=after(iterations, interrupt))


def resume(out, method=LONGER):
    """Finish the run, check its answer, and return the iterations that were left to do."""
    done = []
    solution = da.solve(PROBLEM, method, out=out, callback=done.append)
    assert_calm(solution, method)
    return [partial.history.num_rows for partial in done]


@pytest.mark.parametrize("method", [LONGER, METHOD.replace(iterations=6, evaluation=da.LSTD())])
def test_the_same_call_resumes_and_old_checkpoints_are_pruned(tmp_path, method):
    begin(tmp_path, 4, method)
    assert da.load(tmp_path).status == "unfinished"
    assert resume(tmp_path, method) == [5, 6]
    assert resume(tmp_path, method) == []
    assert len(os.listdir(tmp_path / "checkpoints")) == KEPT


def test_the_default_scheme_resumes_after_every_iteration(tmp_path):
    # A resumed grid has no warm start, so only a tight solver shows that nothing else was lost.
    method = da.AMPI(n=30_000, basis=da.Grid(tolerance=1e-7))
    iterations = calm(method).history.num_rows
    assert iterations > 3
    for done in range(1, iterations):
        begin(tmp_path, done, method)
    assert resume(tmp_path, method) == [iterations]


@pytest.mark.parametrize(
    ("scheme", "problem", "done"),
    [
        ("0.2.0/frugal", PROBLEM, 2),
        ("0.2.0/refining", da.problems.CarOnHill(gamma=0.8), 5),
        ("0.3.0/default", PROBLEM, 2),
    ],
)
def test_a_run_that_an_earlier_release_began_resumes(tmp_path, scheme, problem, done):
    out = shutil.copytree(ROOT / "tests" / "data" / f"runs-{scheme}", tmp_path / "run")
    method, before = da.AMPI(n=2000, basis=da.Nystrom(centers=24)), da.load(out).history
    resumed = da.solve(problem, method, out=out)
    assert before.num_rows == done < resumed.history.num_rows
    assert resumed.history.slice(0, done)["seconds"] == before["seconds"]
    fresh, states = da.solve(problem, method), probes(problem, 500)
    assert resumed.status in ("converged", "inaccurate")  # 24 centres are few for the hill
    assert resumed.history["reason"].to_pylist()[: done + 1] == [None] * done + ["resumed"]
    assert np.abs(resumed.q(states) - fresh.q(states)).mean() < 0.2 * fresh.q(states).std()


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [flip, halve, os.remove])
@pytest.mark.parametrize("file", ["solution.json", "arrays-*", "history-*"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, file, damage):
    begin(tmp_path, 3)
    damage(next(tmp_path.glob(f"checkpoints/000003/{file}")))
    with pytest.warns(UserWarning, match=r"000003.*before"):
        assert resume(tmp_path) == [3, 4, 5, 6]


def test_a_run_with_every_checkpoint_damaged_is_not_silently_started_again(tmp_path):
    begin(tmp_path, 3)
    for path in tmp_path.glob("checkpoints/*/arrays-*"):
        flip(path)
    with pytest.warns(UserWarning), pytest.raises(da.StorageError, match="No checkpoint"):
        resume(tmp_path)


def test_a_full_disk_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    def full(path, mode):
        if "000003" in path and os.listdir(os.path.dirname(path)):  # after its first file
            with open(path, mode) as file:
                file.write(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open(path, mode)

    with monkeypatch.context() as patch:
        patch.setattr(folder_module, "open", full, raising=False)
        with pytest.raises(da.StorageError, match=r"No space left.*same command to resume"):
            resume(tmp_path)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["000001", "000002"]
    assert resume(tmp_path) == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed is 0, not 1"),
        ({"method": LONGER.replace(ridge=1e-4)}, "method.ridge is 1e-05"),
        ({"source": PROBLEM.replace(gamma=0.7)}, "domain.gamma is 0.6"),
        ({"source": PROBLEM.replace(price=31.0)}, "belongs to another problem"),
    ],
)
def test_another_runs_folder_is_refused_untouched(tmp_path, change, message):
    begin(tmp_path, 1)
    before = contents(tmp_path)
    with pytest.raises(da.StorageError, match=message):
        da.solve(**{"source": PROBLEM, "method": LONGER, "out": tmp_path} | change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["run.json", "solution.json", "checkpoints/000001/model.pt", ""])
def test_something_else_at_out_is_refused_untouched(tmp_path, name):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("[1]")
    before = contents(tmp_path)
    with pytest.raises(da.StorageError):
        resume(tmp_path / "out")
    assert contents(tmp_path) == before


def test_a_live_runs_folder_is_refused_untouched(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 600.0)

    def intrude():
        before = contents(tmp_path)
        with pytest.raises(da.StorageError, match="still alive"):
            resume(tmp_path)
        assert contents(tmp_path) == before
        interrupt()

    with pytest.raises(Interrupted):
        da.solve(PROBLEM, LONGER, out=tmp_path, callback=after(1, intrude))


def test_a_run_on_another_machine_is_alive_while_its_heart_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.02)
    with monkeypatch.context() as patch:
        patch.setattr(lease, "_machine", lambda: "another")
        theirs = lease.Lease(Folder.at(tmp_path / "run"))
    with theirs:
        with pytest.raises(da.StorageError, match="still alive"):
            resume(tmp_path / "run")
        (claim,) = (tmp_path / "run" / "alive").glob("*.json")
        last_beat = claim.read_bytes()
    claim.write_bytes(last_beat)
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.1)
    assert resume(tmp_path / "run") == [1, 2, 3, 4, 5, 6]
    assert not claim.exists()


def test_a_frozen_run_that_was_replaced_writes_nothing_more(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 600.0)
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.0)
    finished = {}

    def take_over():
        monkeypatch.setattr(lease, "_machine", lambda: "another")
        assert resume(tmp_path) == [2, 3, 4, 5, 6]
        finished.update(contents(tmp_path))

    with pytest.raises(da.StorageError, match="no longer holds"):
        da.solve(PROBLEM, LONGER, out=tmp_path, callback=after(1, take_over))
    assert contents(tmp_path) == finished


@pytest.mark.parametrize("_", range(5))
def test_of_runs_that_start_together_exactly_one_holds_the_folder(tmp_path, _):
    start, end, holders = threading.Barrier(8), threading.Barrier(8), []

    def contend():
        start.wait()
        try:
            with lease.Lease(Folder.at(tmp_path)):
                holders.append(threading.current_thread())
                end.wait()
        except da.StorageError:
            end.wait()

    threads = [threading.Thread(target=contend) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(holders) == 1
    assert not os.listdir(tmp_path / "alive")


def test_a_run_can_be_moved_and_resumed(tmp_path):
    begin(tmp_path / "here", 2)
    shutil.move(tmp_path / "here", tmp_path / "there and back")
    assert resume((tmp_path / "there and back").as_uri()) == [3, 4, 5, 6]


def test_a_bad_uri_does_not_show_its_credentials():
    with pytest.raises(da.StorageError, match="Cannot open nosuch://") as caught:
        Folder.at("nosuch://me:hunter2@bucket/run")
    assert "hunter2" not in str(caught.value)


def test_a_run_on_s3_resumes_past_damage_and_stays_bounded(s3):
    client, uri = s3
    out = uri("runs/first")
    begin(out, 4)
    client.put_object(Bucket="runs", Key="first/checkpoints/000004/solution.json", Body=b'{"form')
    with pytest.warns(UserWarning, match="s3://runs/first/checkpoints/000004"):
        assert resume(out) == [4, 5, 6]
    assert_calm(da.load(out), LONGER)
    keys = [item["Key"] for item in client.list_objects_v2(Bucket="runs")["Contents"]]
    assert len([key for key in keys if not key.endswith("/")]) == 1 + 3 * KEPT
    record = client.get_object(Bucket="runs", Key="first/run.json")["Body"].read()
    assert json.loads(record)["seed"] == 0

    with pytest.raises(da.StorageError, match="other settings") as caught:
        da.solve(PROBLEM, LONGER, seed=1, out=out)
    assert "hunter2" not in str(caught.value)
    with pytest.raises(da.StorageError, match="s3://absent/run"):
        resume(uri("absent/run"))


def test_a_run_on_gcs_resumes_loads_and_stays_bounded(gcs):
    out = gcs("runs/first")
    begin(out, 4)
    assert da.load(out).history.num_rows == 4
    assert resume(out) == [5, 6]
    assert_calm(da.load(out), LONGER)
    assert len(Folder.at(out).files()) == 1 + 3 * KEPT


class Unsteady(fs.PyFileSystem):
    """A store that is not the local disk, and whose calls fail while `fails(call)` says so."""

    def __init__(self, root):
        inner, self.fails = (
            fs.SubTreeFileSystem(str(root), fs.LocalFileSystem()),
            lambda call: False,
        )

        def forward(call):
            def method(_, *arguments):
                if self.fails(call):
                    raise OSError("AWS Error SLOW_DOWN")
                if call == "open_output_stream":
                    inner.create_dir(os.path.dirname(arguments[0]))
                    return inner.open_output_stream(arguments[0], compression=None)
                return getattr(inner, call.removesuffix("_selector"))(*arguments)

            return method

        methods = {call: forward(call) for call in fs.FileSystemHandler.__abstractmethods__}
        methods["get_type_name"] = lambda _: "unsteady"
        super().__init__(type("Handler", (fs.FileSystemHandler,), methods)())


@pytest.fixture
def slept(monkeypatch):
    """The pauses between tries. They move the clock on, and take no time."""
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    monkeypatch.setattr(folder_module, "time", clock)
    return pauses


@pytest.mark.parametrize("minutes", [5, 60])
def test_a_store_that_is_down_is_waited_for_but_not_for_ever(tmp_path, slept, minutes):
    out = Folder(store := Unsteady(tmp_path), "run")

    def break_down():
        store.fails = lambda call: sum(slept) < 60 * minutes

    with pytest.raises(da.StorageError, match="SLOW_DOWN") if minutes > 10 else nullcontext():
        assert_calm(da.solve(PROBLEM, LONGER, out=out, callback=after(2, break_down)), LONGER)
    assert 300 <= sum(slept) <= 600
    store.fails = lambda call: False
    assert resume(out) == ([3, 4, 5, 6] if minutes > 10 else [])


def test_a_run_never_fails_or_waits_over_tidying(tmp_path, slept):
    out = Folder(store := Unsteady(tmp_path), "run")
    store.fails = lambda call: call.startswith("delete")
    assert resume(out) == [1, 2, 3, 4, 5, 6]
    store.fails = lambda call: call.endswith("selector")
    calm(LONGER).save(Folder(store, "saved"))
    assert (slept, da.load(tmp_path / "saved").history.num_rows) == ([], 6)
