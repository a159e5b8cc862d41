"""Episodes in order, from tables and from Minari."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import distampi as da
from distampi.core.errors import LogError
from distampi.logs import parts, read_transitions, scan
from logged import assert_same, joined, without

NAMES = ("episode", "state", "action", "reward", "terminated", "truncated")
#: Every way to end an episode.
STEPS = [
    ("a", 0, 0, 1, False, False),
    ("a", 1, 1, 2, True, False),
    ("b", 2, 0, 3, False, False),
    ("b", 3, 1, 4, False, True),
    ("b", 4, None, None, None, None),
    ("c", 5, 0, 5, True, False),
    ("c", 6, None, None, None, None),
    ("d", 7, 1, 6, False, False),
    ("d", 8, None, None, True, False),
    ("e", 9, 0, 7, False, False),
    ("e", 10, None, None, False, True),
]


def table(steps):
    return dict(zip(NAMES, map(list, zip(*steps, strict=True)), strict=True))


@pytest.mark.parametrize("absent", ["nothing", "episode"])
def test_a_time_limit_bootstraps_and_no_step_is_lost(absent):
    log = read_transitions(without(table(STEPS), absent), 0.5)
    batch = joined(log)
    assert batch.states.ravel().tolist() == [0, 1, 2, 3, 5, 7, 9]
    assert batch.rewards.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert batch.discounts.tolist() == [0.5, 0, 0.5, 0.5, 0, 0, 0.5]
    assert batch.next_states.ravel().tolist() == [1, 1, 3, 4, 6, 8, 10]
    assert sorted(log.starts.ravel()) == [0, 2, 5, 7, 9]
    assert (log.endings, log.dropped) == (3, 0)


@pytest.mark.parametrize("absent", ["nothing", "episode"])
@pytest.mark.parametrize("rows", [1, 2, 3, 4])
def test_episodes_cross_row_groups_and_files(tmp_path, monkeypatch, absent, rows):
    monkeypatch.setattr(parts, "_RUN", 1)
    monkeypatch.setattr(scan, "MEMORY", 0)
    steps = pa.table(without(table(STEPS), absent))
    parquet.write_table(steps, tmp_path / "log.parquet", row_group_size=rows)
    (tmp_path / "files").mkdir()
    for start in range(0, len(steps) + rows, rows):
        csv.write_csv(steps.slice(start, rows), tmp_path / "files" / f"{start}.csv")
    for name in ("log.parquet", "files"):
        assert_same(read_transitions(tmp_path / name, 0.5), read_transitions(steps, 0.5))


def test_each_file_may_count_its_episodes_anew(tmp_path):
    for name in ("1.csv", "2.csv"):
        csv.write_csv(pa.table(table(STEPS[:2])), tmp_path / name)
    assert read_transitions(tmp_path, 0.5).starts.tolist() == [[0], [0]]


def test_a_step_without_a_next_state_is_left_out_only_on_request():
    steps = table(STEPS[:4] + STEPS[5:])
    with pytest.raises(LogError, match=r"row 3 .*episode b stops here.*unfinished='drop'"):
        read_transitions(steps, 0.5)
    with pytest.raises(LogError, match=r"row 3 .*an episode stops here"):
        read_transitions(without(steps, "episode"), 0.5)
    log = read_transitions(steps, 0.5, unfinished="drop")
    assert (log.dropped, joined(log).rewards.tolist()) == (1, [1, 2, 3, 5, 6, 7])


@pytest.mark.parametrize("chunk", [1, 100])
@pytest.mark.parametrize(
    ("order", "absent", "message"),
    [
        ([4, 0, 1], "nothing", r"row 0 .*column 'action' is empty"),
        ([0, 1, 4], "nothing", r"row 2 .*column 'action' is empty"),
        ([2, 4, 3, 4], "nothing", r"row 1 .*column 'action' is empty"),
        ([2, 4, 3, 4], "episode", r"row 1 .*column 'action' is empty"),
        ([3, 4, 4], "episode", r"row 2 .*column 'action' is empty"),
        ([0, 1, 1], "nothing", r"row 1 .*episode a is marked as ended"),
        ([0, 2, 1, 3], "nothing", r"row 2 .*episode a comes back"),
    ],
)
def test_rows_out_of_place_are_refused(monkeypatch, chunk, order, absent, message):
    monkeypatch.setattr(parts, "CHUNK", chunk)
    with pytest.raises(LogError, match=message):
        read_transitions(without(table([STEPS[i] for i in order]), absent), 0.5, unfinished="drop")


def test_a_column_that_may_mark_resets_is_not_overlooked():
    steps = without(table(STEPS[2:4] + STEPS[:2]), "episode")
    steps["timeouts"] = steps.pop("truncated")
    with pytest.raises(LogError, match=r"has 'timeouts'.*truncated=False"):
        read_transitions(steps, 0.5)
    assert read_transitions(steps, 0.5, truncated="timeouts", unfinished="drop").n == 3
    bare = {"terminated": False, "truncated": False, "unfinished": "drop"}
    with pytest.raises(LogError, match="one long episode"):
        read_transitions(steps, 0.5, **bare)
    assert read_transitions(steps, 0.5, next_state=False, **bare).n == 3


@pytest.mark.parametrize("absent", ["episode", "truncated"])
def test_rows_with_next_states_have_first_states_in_any_order(absent):
    t = np.arange(60)
    rows = {"state": t, "action": t % 2, "reward": t, "next_state": t + 1, "episode": t // 10}
    rows = without(rows | {"terminated": t == 9, "truncated": t % 10 == 9}, absent)
    log = read_transitions(rows, 0.5)
    assert (log.episodic, log.endings) == (True, 1)
    assert sorted(log.starts.ravel()) == [0, 10, 20, 30, 40, 50]
    order = np.random.default_rng(0).permutation(60)
    log = read_transitions({name: values[order] for name, values in rows.items()}, 0.5)
    assert sorted(log.starts.ravel()) == [0, 10, 20, 30, 40, 50]


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Makes a Minari dataset of two episodes: one that terminates, and one that is cut short."""
    import minari
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def make(space=None, actions=(0, 2), observations=3, data_format="hdf5", keys=("v", "x")):
        line = spaces.Box(-np.inf, np.inf, (1,))
        states = np.arange(observations, dtype=np.float32)[:, None]
        episodes = [
            EpisodeBuffer(
                id=i,
                observations={"v": states + 10 * i, "x": -states},
                actions=np.array(actions),
                rewards=[1.0, 2.0],
                terminations=[False, i == 0],
                truncations=[False, i == 1],
            )
            for i in (0, 1)
        ]
        with pytest.warns(UserWarning):  # about the author and the like
            return minari.create_dataset_from_buffers(
                "toy-v0",
                episodes,
                observation_space=spaces.Dict([(key, line) for key in keys]),
                action_space=space(spaces) if space else spaces.Discrete(4),
                data_format=data_format,
            )

    return make


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_minari_dataset_and_its_folder(dataset, tmp_path, data_format):
    made = dataset(data_format=data_format)
    log = read_transitions(made, 0.5)
    batch = joined(log)
    assert batch.next_states.tolist() == [[1, -1], [2, -2], [11, -1], [12, -2]]
    assert batch.discounts.tolist() == [0.5, 0, 0.5, 0.5]
    assert (log.domain.actions, sorted(log.starts.tolist())) == (da.Discrete(4), [[0, 0], [10, 0]])
    assert_same(read_transitions(tmp_path / "toy-v0", 0.5), log)
    assert read_transitions(made.filter_episodes(lambda e: e.id == 1), 0.5).n == 2


@pytest.mark.parametrize(
    ("space", "actions", "ours", "read"),
    [
        (lambda s: s.Discrete(3, start=-1), [-1, 1], da.Discrete(3), [0, 2]),
        (lambda s: s.Box(-2, 2, (1,)), [[0.0], [1.0]], da.Box(-2, 2), [[0], [1]]),
    ],
)
def test_minaris_action_space_is_kept(dataset, space, actions, ours, read):
    log = read_transitions(dataset(space, actions), 0.5)
    assert (log.domain.actions, joined(log).actions[:2].tolist()) == (ours, read)


@pytest.mark.parametrize(
    ("space", "actions", "count", "read"),
    [
        (lambda s: s.MultiDiscrete([2, 3, 2]), [[1, 2, 0], [0, 0, 1]], 12, [10, 1]),
        (lambda s: s.MultiDiscrete([3], start=[-1]), [[-1], [1]], 3, [0, 2]),
        (lambda s: s.MultiBinary(4), [[1, 0, 0, 1], [0, 0, 1, 1]], 16, [9, 3]),
    ],
)
def test_minaris_several_choices_are_numbered(dataset, space, actions, count, read):
    log = read_transitions(dataset(space, actions), 0.5)
    assert (log.domain.actions, joined(log).actions[:2].tolist()) == (da.Discrete(count), read)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minaris_axes_follow_the_space(dataset, data_format):
    made = dataset(data_format=data_format, keys=("x", "v"))
    order = list(made.observation_space.spaces)
    expected = [{"v": 1, "x": -1}[key] for key in order]
    assert joined(read_transitions(made, 0.5)).next_states[0].tolist() == expected


def test_a_minari_episode_needs_its_last_observation(dataset):
    with pytest.raises(LogError, match=r"Episode 0 of .*toy-v0 has 2 observations"):
        read_transitions(dataset(observations=2), 0.5)


def test_a_minari_folder_never_makes_its_environment(dataset, tmp_path):
    from gymnasium.envs.registration import EnvSpec

    dataset()
    path = tmp_path / "toy-v0" / "data" / "metadata.json"
    metadata = without(json.loads(path.read_text()), "observation_space")
    path.write_text(json.dumps(metadata | {"env_spec": EnvSpec("A-v0", "absent:Env").to_json()}))
    with pytest.raises(LogError, match="would run its environment's code"):
        read_transitions(tmp_path / "toy-v0", 0.5)
