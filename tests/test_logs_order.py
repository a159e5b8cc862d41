"""However a log's rows are ordered and saved, it gives the clean log's Q or names what is wrong."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distampi as da
from distampi.logs import parts, scan
from distampi.system import machine
from logged import assert_same, joined
from toys import LINE, literal, solve

DROP = {"unfinished": "drop"}


def tank(episodes=60, steps=12, seed=0):
    """Episodes that end only by running out, with numbers that every format holds exactly."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        level = round(rng.random(), 9)
        for step in range(steps):
            pump = int(rng.integers(2))
            after = round(0.7 * level + 0.25 * pump + 0.05 * rng.random(), 9)
            when = pd.Timestamp("2024-01-20") + pd.Timedelta(hours=steps * episode + step)
            paid = round(min(level, 0.5) - 0.15 * pump, 9)
            rows.append((episode, step, when, level, pump, paid, after, False))
            level = after
    names = "episode step timestamp state action reward next_state terminated"
    return pd.DataFrame(rows, columns=names.split())


FULL = tank()
TANK = FULL.drop(columns="next_state")
BARE = TANK.drop(columns=["step", "timestamp"])
CLEAN = da.read_transitions(TANK, 0.9, **DROP)


def read(rows, **settings):
    return da.read_transitions(rows, 0.9, **DROP | settings)


def q_of(log):
    method = literal(LINE[::4], n=log.n, iterations=3, ridge=1e-5)
    return solve(log, method.replace(basis=method.basis.replace(tolerance=1e-9))).q(LINE[3:-3])


@cache
def clean_q(with_next):
    return q_of(read(FULL if with_next else TANK))


ORDERS = {
    "as logged": lambda rows, rng: rows,
    "newest first": lambda rows, rng: rows[::-1],
    "shuffled": lambda rows, rng: rows.sample(frac=1, random_state=rng),
    "shuffled within episodes": lambda rows, rng: rows.sample(frac=1, random_state=rng).sort_values(
        "episode", kind="stable"
    ),
    "each episode backwards": lambda rows, rng: rows[::-1].sort_values("episode", kind="stable"),
    "interleaved": lambda rows, rng: rows.sort_values("step", kind="stable"),
    "by action": lambda rows, rng: rows.sort_values("action", kind="stable"),
    "doubled": lambda rows, rng: rows.loc[rows.index.repeat(rng.integers(1, 3, len(rows)))],
}
FORMATS = {
    ".parquet": lambda rows, path: rows.to_parquet(path, index=False, row_group_size=100),
    ".feather": lambda rows, path: rows.reset_index(drop=True).to_feather(path),
    ".csv": lambda rows, path: rows.to_csv(path, date_format="%d/%m/%Y %H:%M"),
    ".csv.gz": lambda rows, path: rows.to_csv(path, sep=";", decimal=","),
    ".csv.xz": lambda rows, path: rows.to_csv(path, date_format="%m/%d/%y %I:%M %p"),
    ".jsonl": lambda rows, path: rows.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
    ".npz": lambda rows, path: np.savez(path, **{name: rows[name].to_numpy() for name in rows}),
    ".xlsx": lambda rows, path: rows.to_excel(path),
}
CAUSES = "comes back|newest first|shuffled|interleaved|twice|jump|runs backwards|partitioned"


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("ending", FORMATS)
def test_every_form_gives_the_clean_q_or_names_the_cause(tmp_path, monkeypatch, order, ending):
    rng = np.random.default_rng([list(ORDERS).index(order), list(FORMATS).index(ending)])
    for attempt in range(3):
        with_next = order != "doubled" and rng.random() < 0.25
        rows = ORDERS[order](FULL if with_next else TANK, rng)
        clocks = [name for name in ("step", "timestamp") if rng.random() < 0.4]
        named = rng.random() < 0.7
        rows = rows.drop(columns=list({"step", "timestamp"} - set(clocks)))
        rows = rows.rename(columns={} if named else {"episode": "batch"})
        if rng.random() < 0.5:
            rows = rows.rename(columns=str.title)
        (folder := tmp_path / str(attempt)).mkdir()
        cuts = np.sort(rng.integers(1, len(rows), rng.integers(3)))
        for index, part in enumerate(np.split(np.arange(len(rows)), np.unique(cuts))):
            FORMATS[ending](rows.iloc[part], folder / f"part-{index}{ending}")
        monkeypatch.setattr(
            scan, "MEMORY", int(rng.choice([0, 2**27])) if named and clocks else 2**27
        )
        try:
            log = read(folder)
        except da.LogError as error:
            assert not with_next
            assert not (named and (clocks or order == "as logged")), error
            with pytest.raises(da.LogError, match=CAUSES):
                raise
        else:
            assert_allclose(q_of(log), clean_q(with_next), atol=1e-5)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("clock", ["step", "timestamp", "tick"])
def test_a_clock_puts_any_order_right(order, clock):
    rows = ORDERS[order](TANK, np.random.default_rng(0))
    rows = rows.assign(tick=rows.step / 10)[[*BARE, clock]]
    assert_same(read(rows, time="tick" if clock == "tick" else None), CLEAN)


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        ("newest first", "newest first"),
        ("shuffled", "comes back"),
        ("shuffled within episodes", "shuffled"),
        ("each episode backwards", "newest first"),
        ("interleaved", "comes back"),
        ("doubled", "there twice"),
    ],
)
def test_without_a_clock_the_cause_is_named(order, cause):
    with pytest.raises(da.LogError, match=f"{cause}.*`time`"):
        read(ORDERS[order](TANK, np.random.default_rng(0))[list(BARE)])


def test_rows_in_order_on_the_users_word_are_grouped_by_episode():
    assert_same(read(ORDERS["interleaved"](TANK, None)[list(BARE)], time=False), CLEAN)


@pytest.mark.parametrize("memory", [scan.MEMORY, 0])
def test_partitions_by_action_need_a_clock(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(scan, "MEMORY", memory)
    timed = TANK.assign(terminated=TANK.step == 11)
    for name, rows in {"timed": timed, "bare": BARE}.items():
        rows.to_parquet(tmp_path / name, partition_cols=["action"], index=False)
    assert_same(read(tmp_path / "timed", unfinished="refuse"), read(timed))
    with pytest.raises(da.LogError, match="partitioned by 'action'"):
        read(tmp_path / "bare")


def test_a_missing_row_leaves_the_step_before_it_unfinished():
    rows = TANK.assign(terminated=TANK.step == 11).drop(index=[5, 40, 41])
    with pytest.raises(da.LogError, match=r"row 4 .*rows are missing"):
        read(rows, unfinished="refuse")
    log, true = read(rows), dict(zip(FULL.state, FULL.next_state, strict=True))
    going = (batch := joined(log)).at(batch.discounts > 0)
    assert [true[state] for state in going.states[:, 0]] == going.next_states[:, 0].tolist()
    assert (log.dropped, len(log.starts)) == (2, 60)


@pytest.mark.parametrize("memory", [scan.MEMORY, 0])
def test_equal_steps_under_a_coarse_clock_are_all_kept(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(scan, "MEMORY", memory)
    rng, t, wear = np.random.default_rng(0), np.arange(3000), [0]
    for action in (actions := rng.integers(2, size=len(t)))[:-1]:
        wear.append(np.clip(wear[-1] + (2 * action - 1) * (rng.random() < 0.4), 0, 5))
    rows = pd.DataFrame({"state": wear, "action": actions, "reward": wear, "episode": t // 100})
    rows["terminated"] = t % 100 == 99
    rows.assign(date=t // 25).to_parquet(tmp_path / "log.parquet")
    assert_same(read(tmp_path / "log.parquet"), read(rows))


@pytest.mark.parametrize("absent", [[], ["episode"]], ids=str)
def test_a_last_step_that_is_there_twice_counts_once(absent):
    rows = TANK.assign(terminated=TANK.step == 11).drop(columns=absent)
    assert_same(read(rows.loc[sorted([*rows.index, 11])]), read(rows))


def test_files_with_different_clocks_are_not_sorted_by_them(tmp_path):
    TANK[:30].drop(columns="step").to_parquet(tmp_path / "1.parquet")
    TANK[30:].drop(columns="timestamp").to_parquet(tmp_path / "2.parquet")
    assert_same(read(tmp_path), CLEAN)


def test_an_irregular_clock_has_no_gaps_and_a_duration_is_no_clock():
    waits = np.random.default_rng(0).exponential(size=len(BARE))
    for time in (waits.cumsum(), waits):
        assert_same(read(BARE.assign(time=time)), CLEAN)


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        " %Y-%m-%dT%H:%M:%S+01:00 ",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%d-%b-%y %H:%M",
        "%B %d, %Y %I:%M %p",
    ],
)
def test_dates_are_read_as_people_write_them(form):
    rows = BARE.assign(date=TANK.timestamp.dt.strftime(form))
    assert_same(read(rows.sample(frac=1, random_state=0)), CLEAN)


def test_a_date_that_sorts_in_two_ways_is_refused():
    rows = BARE[:3].assign(day=["01/02/2024", "02/01/2024", "03/01/2024"])
    with pytest.raises(da.LogError, match=r"column 'day'.*in only one way"):
        read(rows, time="day")


@pytest.mark.parametrize("clock", [[], ["timestamp"]])
def test_episodes_under_another_name_are_noticed(clock):
    rows = TANK[[*BARE, *clock]].rename(columns={"episode": "patient"}).assign(site="A")
    with pytest.raises(da.LogError, match=r"row 12 .*episode='patient'"):
        read(rows)
    assert_same(read(rows, episode="patient"), CLEAN)


def test_machines_that_take_turns_are_noticed():
    rows = tank(4, 200).sort_values("step", kind="stable")[list(BARE)]
    with pytest.raises(da.LogError, match="episode='machine'"):
        read(rows.rename(columns={"episode": "machine"}))
    with pytest.raises(da.LogError, match="interleaved"):
        read(rows.drop(columns="episode"))


def test_an_episode_to_a_file_is_noticed(tmp_path):
    for episode, rows in BARE.groupby("episode"):
        rows.drop(columns="episode").to_csv(tmp_path / f"{episode}.csv", index=False)
    with pytest.raises(da.LogError, match=r"1\.csv, row 2.*episode='file'"):
        read(tmp_path)
    assert_same(read(tmp_path, episode="file"), CLEAN)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("marks", [[], ["episode"], ["episode", "step"]], ids=str)
def test_first_states_are_found_in_any_order(order, marks):
    rows = ORDERS[order](FULL, np.random.default_rng(0))
    log = read(rows[["state", "action", "reward", "next_state", "terminated", *marks]])
    assert set(log.starts[:, 0]) == set(FULL.state[FULL.step == 0])


def test_first_states_are_found_where_whole_numbered_states_recur():
    rng, states = np.random.default_rng(0), np.zeros((40, 101, 2), int)
    states[:, 1:] = rng.integers(1, 60, (40, 100, 2))
    columns = {"action": rng.integers(2, size=4000), "reward": rng.random(4000)}
    for stem, part in ("state", states[:, :-1]), ("next_state", states[:, 1:]):
        columns |= {f"{stem}_{k}": part[..., k].ravel() for k in range(2)}
    assert_array_equal(
        da.read_transitions(columns, gamma=0.9, terminated=False).starts, np.zeros((40, 2))
    )


def test_rows_that_end_need_no_next_state():
    last = FULL.step == 11
    rows = FULL.assign(next_state=FULL.next_state.mask(last))
    ended = joined(read(rows.assign(terminated=last), unfinished="refuse"))
    assert_array_equal(ended.discounts, 0.9 * ~last)
    assert_array_equal(ended.next_states[~last, 0], FULL.next_state[~last])
    with pytest.raises(da.LogError, match=r"row 11 .*next state is empty"):
        read(rows.assign(truncated=last), unfinished="refuse")
    assert_same(read(rows.assign(truncated=last)), CLEAN)


@cache
def vector_log(name, mode):
    """Gymnasium's own vector environment, logged step by step. `real` marks the true steps."""
    import gymnasium

    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 20}
    envs, rows = gymnasium.make_vec(name, 3, "sync", **options), []
    states, ended = envs.reset(seed=0)[0], np.zeros(3, bool)
    envs.action_space.seed(0)
    for step in range(250):
        following, rewards, terminated, truncated, _ = envs.step(
            actions := envs.action_space.sample()
        )
        real = ~ended if mode == "NextStep" else terminated | ~truncated
        columns = states.tolist(), actions, rewards, following.tolist(), terminated, truncated, real
        rows += [(env, step, *row) for env, row in enumerate(zip(*columns, strict=True))]
        states, ended = following, terminated | truncated
    names = "env step state action reward next_state terminated truncated real"
    return pd.DataFrame(rows, columns=names.split())


@pytest.mark.parametrize("name", ["CartPole-v1", "MountainCar-v0"])
@pytest.mark.parametrize("form", ["interleaved", "by env", "named", "no next states", "streamed"])
def test_a_vector_environments_false_step_is_left_out(tmp_path, monkeypatch, name, form):
    rows, settings = vector_log(name, "NextStep"), {}
    true = {tuple(row.state): row for row in rows[rows.real].itertuples()}
    if form in ("by env", "streamed"):
        rows = rows.sort_values("env", kind="stable")
    if form in ("named", "no next states", "streamed"):
        settings = {"episode": "env", "next_state": None if form == "named" else False}
    rows.drop(columns="real").to_parquet(tmp_path / "log.parquet")
    if form == "streamed":
        monkeypatch.setattr(scan, "MEMORY", 30_000)
        monkeypatch.setattr(parts, "CHUNK", 7)
    log = read(tmp_path / "log.parquet", **settings)
    assert log.n + log.dropped == len(true)
    for state, _, reward, discount, following, *_ in zip(*joined(log)[:5], strict=True):
        row = true[tuple(state)]
        assert (reward, discount) == (row.reward, 0.9 * (not row.terminated))
        assert row.terminated or following.tolist() == row.next_state
    assert np.abs(log.starts[:, 1]).max() <= 0.05  # as `reset` draws them
    assert len(log.starts) >= (rows.terminated | rows.truncated).sum()


def test_a_false_step_is_found_when_its_ending_is_in_an_earlier_chunk(tmp_path, monkeypatch):
    rows = vector_log("CartPole-v1", "NextStep")
    rows.drop(columns="real").to_parquet(tmp_path / "log.parquet", row_group_size=5)
    monkeypatch.setattr(scan, "MEMORY", 30_000)
    monkeypatch.setattr(parts, "_RUN", 1)
    assert joined(read(tmp_path / "log.parquet")).states.tolist() == rows.state[rows.real].tolist()


def test_a_reset_in_the_same_step_is_no_next_state():
    rows = vector_log("MountainCar-v0", "SameStep")
    with pytest.raises(da.LogError, match="that of a reset"):
        read(rows, unfinished="refuse")
    assert read(rows).n == rows.real.sum()
    assert read(rows, autoreset=False).n == len(rows)


def test_a_first_step_that_pays_nothing_is_no_false_step():
    last = TANK.step == 11
    rows = TANK.assign(terminated=last, reward=1.0 * last)
    for form in (rows, rows.drop(columns="episode"), rows.assign(reward=TANK.reward * TANK.step)):
        assert read(form).n == len(rows)


def test_a_large_log_that_cannot_be_sorted_here_is_refused(tmp_path, monkeypatch):
    TANK[::-1].to_parquet(tmp_path / "log.parquet")
    monkeypatch.setattr(scan, "MEMORY", 0)
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    with pytest.raises(da.TooLargeError, match="not in order"):
        read(tmp_path / "log.parquet")
