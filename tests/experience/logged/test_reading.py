"""What is read is what was logged; wrong data is refused by its array and row."""

import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import InputError
from rl_lightning.experience.logged import array_files
from rl_lightning.experience.logged.formats import open_log
from rl_lightning.experience.logged.inferred_spaces import spaces_of
from rl_lightning.experience.logged.reading import read_steps
from rl_lightning.spaces.fields import MASK
from tests.experience.logged.tables import policy_for, read, saved, table


@pytest.mark.parametrize("chunk_bytes", [1, 100, 10**6])
@pytest.mark.parametrize("shuffled", [False, True])
def test_transitions_are_the_logged_ones(tmp_path, monkeypatch, chunk_bytes, shuffled):
    monkeypatch.setattr(array_files, "_CHUNK_BYTES", chunk_bytes)
    order = np.random.default_rng(0).permutation(40) if shuffled else np.arange(40)
    arrays = {name: rows[order] for name, rows in table().items()}
    steps = read(tmp_path, arrays)
    drawn = steps.transitions(np.arange(40), gamma=0.5)
    np.testing.assert_array_equal(drawn.observations["observation"], arrays["observations"])
    np.testing.assert_array_equal(
        drawn.next_observations["observation"], arrays["next_observations"]
    )
    np.testing.assert_array_equal(drawn.actions * 2, arrays["actions"])
    np.testing.assert_array_equal(drawn.rewards[:, 0], arrays["rewards"])
    np.testing.assert_array_equal(drawn.discounts, 0.5 * ~arrays["terminations"])
    assert shuffled or steps.describe() == "40 steps in 8 episodes"


def test_n_steps_stop_at_an_end_and_only_termination_ends_the_return(tmp_path):
    drawn = read(tmp_path, table()).transitions(np.array([0, 3, 8]), gamma=0.5, n_steps=3)
    assert drawn.rewards[:, 0].tolist() == [0 + 0.5 + 0.5, 3 + 2, 8 + 4.5]
    assert drawn.discounts.tolist() == [0.125, 0, 0.25]
    assert drawn.next_observations["observation"].tolist() == [[0, 3], [0, 5], [1, 5]]


def test_an_episode_does_not_run_on_into_the_next_source(tmp_path):
    first = saved(tmp_path, {name: rows[:3] for name, rows in table().items()}, "a.npz")
    second = saved(tmp_path, {name: rows[3:5] for name, rows in table().items()}, "b.npz")
    assert read_steps([first, second], policy_for(), transitions=True).ends.tolist() == [2, 4]


D4RL = {"terminations": "terminals", "truncations": "timeouts"}
HARMLESS = {
    "float64": lambda name, rows: (name, rows.astype(np.float64)),
    "a trailing axis": lambda name, rows: (name, rows[..., None]),
    "no trailing axis": lambda name, rows: (name, rows.squeeze()),
    "flags as integers": lambda name, rows: (name, rows.astype(int) if name in D4RL else rows),
    "D4RL's names": lambda name, rows: (D4RL.get(name, name), rows),
    "Fortran order": lambda name, rows: (name, np.asfortranarray(rows)),
    "big-endian": lambda name, rows: (name, rows.astype(">f4")),
}


@pytest.mark.parametrize("change", HARMLESS)
@pytest.mark.parametrize("is_discrete", [False, True])
def test_harmless_differences_give_the_same_steps_and_spaces(tmp_path, change, is_discrete):
    arrays, policy = table(), policy_for()
    if is_discrete:
        arrays["actions"], policy = np.arange(40) % 3, policy_for(actions=spaces.Discrete(3))
    other = dict(HARMLESS[change](*item) for item in arrays.items()) | {"infos": np.array([{}])}
    np.savez_compressed(tmp_path / "other.npz", **other)
    logs = [open_log(saved(tmp_path, arrays)), open_log(str(tmp_path / "other.npz"))]
    assert len({read_steps([log], policy, transitions=True).checksum() for log in logs}) == 1
    assert spaces_of(logs[:1]) == spaces_of(logs[1:])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("observations", np.nan, "observations, row 17: NaN or infinity$"),
        ("next_observations", np.inf, "next_observations, row 17: NaN"),
        ("observations", 1e300, "observations, row 17: 1e.300, which float32 cannot hold$"),
        ("rewards", np.nan, "rewards, row 17: NaN"),
        ("actions", np.nan, "actions, row 17: NaN"),
        ("actions", 2.1, "actions, row 17: 2.1, which is outside the action space, from -2 to 2"),
        ("terminations", 0.5, "terminations, row 17: 0.5, which is neither 0 nor 1"),
        ("truncations", np.nan, "truncations, row 17: nan"),
    ],
)
@pytest.mark.parametrize("transitions", [False, True])
def test_a_wrong_value_is_refused_by_array_and_row(
    tmp_path, monkeypatch, name, value, message, transitions
):
    monkeypatch.setattr(array_files, "_CHUNK_BYTES", 200)
    arrays = table()
    arrays[name] = arrays[name].astype(np.float64)
    arrays[name][17] = value
    with pytest.raises(InputError, match=message):
        read(tmp_path, arrays, transitions=transitions)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.zeros(39)}, "rewards has 39 rows, but observations has 40"),
        ({"actions": None}, "no array actions, only observations, rewards"),
        ({"rewards": None}, "no array rewards"),
        ({"terminations": None, "truncations": None}, "no array"),
        ({"observations": np.zeros((40, 3))}, r"observations: shape \(3,\) instead of \(2,\)$"),
        ({"actions": np.zeros((40, 2))}, r"actions: rows of shape \(2,\)"),
        ({"actions": np.array([{}] * 40)}, "actions: it holds object, not numbers"),
        ({"rewards": np.float32(1)}, "rewards: it is one number"),
        ({name: rows[:0] for name, rows in table().items()}, "no steps"),
    ],
)
def test_a_wrong_array_is_refused_by_name(tmp_path, changes, message):
    arrays = {name: rows for name, rows in (table() | changes).items() if rows is not None}
    with pytest.raises(InputError, match=message):
        read(tmp_path, arrays)


def test_cloning_needs_only_observations_and_actions(tmp_path):
    arrays = {name: table()[name] for name in ("observations", "actions")}
    assert read(tmp_path, arrays, transitions=False).describe() == "40 steps"


def test_a_damaged_or_missing_source_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    path = tmp_path / "steps.npz"
    whole = (saved(tmp_path, table(4000)), path.read_bytes())[1]
    for content in (whole[:1000], whole[:5000] + bytes(50) + whole[5050:], b"a,b\n1,2"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            read_steps([str(path)], policy_for(), transitions=True)
    with pytest.raises(InputError, match=r"no file or folder absent\.npz"):
        open_log("absent.npz")
    with pytest.raises(InputError, match="minari download mujoco/hopper/expert-v0"):
        open_log("mujoco/hopper/expert-v0")
    assert not (tmp_path / "minari").exists()


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [0, -2]]),
        spaces.MultiBinary(3),
        spaces.Box(np.float32([0, -np.inf, 3]), np.float32([10, 5, 3])),
        spaces.Box(-3, 9, (2,), np.int32),
        spaces.Dict(force=spaces.Box(0, 4, (2,)), gear=spaces.Tuple([spaces.Discrete(4)] * 2)),
    ],
    ids=str,
)
def test_raw_actions_give_the_logged_ones_back(tmp_path, space):
    from gymnasium.vector.utils import batch_space

    from rl_lightning.experience.logged.log import flatten_columns

    batched, policy = batch_space(space, 40), policy_for(actions=space)
    batched.seed(0)
    given = flatten_columns("actions", batched.sample())
    steps = read(tmp_path, {"observations": np.zeros((40, 2))} | given, policy, transitions=False)
    back = policy.actions.unpack_batch(policy.actions.values(steps.actions))
    for name, rows in flatten_columns("actions", back).items():
        np.testing.assert_allclose(rows, given[name], atol=1e-5)


def test_simplex_actions_come_back_and_must_sum_to_one(tmp_path):
    policy = policy_for(actions=spaces.Box(0, 1, (3,)), head="simplex")
    arrays = {"observations": np.zeros((2, 2)), "actions": np.array([[0.2, 0.3, 0.5], [0, 0, 1]])}
    steps = read(tmp_path, arrays, policy, transitions=False)
    np.testing.assert_allclose(policy.actions.values(steps.actions), arrays["actions"], atol=1e-3)
    arrays["actions"][1, 0] = 0.5
    with pytest.raises(InputError, match=r"actions, row 1: 1\.5, not 1"):
        read(tmp_path, arrays, policy, transitions=False)


def test_masks_are_kept_and_an_action_that_they_forbid_is_refused(tmp_path):
    policy = policy_for(actions=spaces.Discrete(3), masked=True)
    masks = np.arange(3) != np.arange(41)[:, None] % 3
    arrays = table() | {"action_masks": masks[:-1], "next_action_masks": masks[1:]}
    arrays["actions"] = (np.arange(40) + 1) % 3
    drawn = read(tmp_path, arrays, policy).transitions(np.arange(40), 1.0)
    np.testing.assert_array_equal(drawn.next_observations[MASK], masks[1:])
    for value, message in [(0, "0, which the action mask"), (0.5, "0.5, which is no whole")]:
        arrays["actions"] = np.where(np.arange(40) == 6, value, arrays["actions"])
        with pytest.raises(InputError, match=f"actions, row 6: {message}"):
            read(tmp_path, arrays, policy)


def test_spaces_are_the_smallest_that_hold_the_data(tmp_path):
    arrays = {
        "observations/camera": np.zeros((3, 8, 8, 3), np.uint8),
        "observations/room": np.array([0, 4, 2]),
        "observations/speed": np.zeros(3),
        "actions.0": np.array([[0, 2], [1, 0], [1, 1]]),
        "actions.1": np.array([-0.5, 0.25, 3.0]),
    }
    observations, actions = spaces_of([open_log(saved(tmp_path, arrays))])
    assert observations == spaces.Dict(
        camera=spaces.Box(0, 255, (8, 8, 3), np.uint8),
        room=spaces.Discrete(5),
        speed=spaces.Box(-np.inf, np.inf, (1,)),
    )
    assert actions == spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-0.5, 3.0, (1,))])


@pytest.mark.parametrize("kind", ["vectors", "shuffled", "images"])
def test_reading_takes_little_more_memory_than_the_data(tmp_path, kind):
    arrays, policy = table(100_000, 100), policy_for()
    if kind == "shuffled":
        arrays = {name: rows[::-1] for name, rows in arrays.items()}
    if kind == "images":
        policy = policy_for(spaces.Box(0, 255, (16, 16, 3), np.uint8))
        arrays = {"observations": np.zeros((5000, 16, 16, 3), np.uint8), "actions": np.zeros(5000)}
    log = open_log(saved(tmp_path, arrays))
    tracemalloc.start()
    steps = read_steps([log], policy, transitions=kind != "images")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * sum(rows.nbytes for rows in arrays.values())
    assert steps.observations(np.arange(2))["observation"].dtype == arrays["observations"].dtype


def assert_same_steps(one, other):
    drawn = (tuple(x.transitions(np.arange(40), 0.5)) for x in (one, other))
    torch.testing.assert_close(*drawn, rtol=0, atol=0)
    np.testing.assert_array_equal(one.ends, other.ends)


def without(arrays, *names):
    return {name: rows for name, rows in arrays.items() if name not in names}


@pytest.mark.parametrize("replaced", ["terminations", "truncations"])
def test_dones_stand_for_the_flag_that_is_missing(tmp_path, replaced):
    arrays = table()
    dones = without(arrays, replaced) | {"dones": arrays["terminations"] | arrays["truncations"]}
    assert_same_steps(read(tmp_path, dones), read(tmp_path, arrays))
    cloned = read(tmp_path, without(dones, "next_observations"), transitions=False)
    assert cloned.describe() == "40 steps in 8 episodes"


def test_without_timeouts_an_episode_is_cut_where_its_observations_break(tmp_path):
    assert_same_steps(read(tmp_path, without(table(), "truncations")), read(tmp_path, table()))


@pytest.mark.parametrize("chunk_bytes", [1, 100, 10**6])
def test_without_next_observations_they_are_the_following_rows(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(array_files, "_CHUNK_BYTES", chunk_bytes)
    arrays = table()
    steps, kept = read(tmp_path, without(arrays, "next_observations")), ~arrays["truncations"]
    drawn, goes_on = steps.transitions(np.arange(36), 0.5), ~arrays["terminations"][kept]
    assert steps.describe() == "36 steps in 8 episodes"
    np.testing.assert_array_equal(drawn.rewards[:, 0], arrays["rewards"][kept])
    np.testing.assert_array_equal(drawn.discounts, 0.5 * goes_on)
    np.testing.assert_array_equal(
        drawn.next_observations["observation"][goes_on], arrays["next_observations"][kept][goes_on]
    )


def test_an_hdf5_file_is_read_and_its_other_arrays_are_named(tmp_path, caplog):
    with pytest.importorskip("h5py").File(tmp_path / "steps.hdf5", "w") as file:
        for name, rows in (table() | {"infos/qpos": np.zeros(40), "metadata/name": "SAC"}).items():
            file[D4RL.get(name, name)] = rows
    steps = read_steps([str(tmp_path / "steps.hdf5")], policy_for(), transitions=True)
    assert_same_steps(steps, read(tmp_path, table()))
    assert "names are unknown: infos, metadata" in caplog.text


def test_the_episodes_of_the_imitation_library_are_read(tmp_path):
    arrays = table()
    seen = arrays["observations"].reshape(8, 5, 2), arrays["next_observations"][4::5, None]
    episodes = {
        "obs": np.concatenate(seen, 1).reshape(-1, 2),
        "acts": arrays["actions"],
        "rews": arrays["rewards"],
        "infos": np.full(40, {}),
        "terminal": arrays["terminations"][4::5],
        "indices": np.arange(5, 40, 5),
    }
    assert_same_steps(read(tmp_path, episodes), read(tmp_path, arrays))


@pytest.mark.parametrize("name", ["truncateds", "TimeOuts", "time_outs"])
def test_other_names_of_a_flag_are_read(tmp_path, name):
    arrays = without(table(), "next_observations")
    renamed = without(arrays, "truncations") | {name: arrays["truncations"]}
    assert read(tmp_path, renamed).checksum() == read(tmp_path, arrays).checksum()


@pytest.mark.parametrize(
    "marks", [np.arange(40) % 5 == 4, np.arange(40) % 5 == 0, np.arange(40) // 5, np.arange(40) % 5]
)
def test_an_unknown_array_that_marks_other_ends_is_refused_by_name(tmp_path, marks):
    arrays = without(without(table(), "next_observations"), "truncations")
    with pytest.raises(InputError, match="marks may mark where episodes end"):
        read(tmp_path, arrays | {"marks": marks})
    arrays["terminations"] = np.arange(40) % 5 == 4
    assert len(read(tmp_path, arrays | {"marks": marks, "row": np.arange(40)}).ends) == 8


def test_dones_alone_are_refused_where_they_may_be_time_limits(tmp_path):
    arrays = without(without(table(), "terminations"), "truncations")
    with pytest.raises(InputError, match="dones alone"):
        read(tmp_path, arrays | {"dones": np.arange(40) % 5 == 4})
    dones = np.isin(np.arange(40), [4, 14, 39])
    assert read(tmp_path, arrays | {"dones": dones}).terminated.tolist() == dones.tolist()
    with pytest.raises(InputError, match="dones alone"):
        read(tmp_path, {name: rows[::-1] for name, rows in (arrays | {"dones": dones}).items()})


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        ([40.0, 52.0, 60.0], spaces.Box(40, 60, (1,))),
        ([40, 52, 60], spaces.Discrete(21, start=40)),
        ([2.0, 3.0, 4.0], spaces.Discrete(3, start=2)),
        ([[0, 1], [0, 2], [0, 2]], spaces.MultiDiscrete([1, 2], start=[0, 1])),
    ],
)
def test_whole_actions_stay_within_the_logged_range(tmp_path, actions, space):
    arrays = {"observations": np.zeros((3, 2)), "actions": np.array(actions)}
    assert spaces_of([open_log(saved(tmp_path, arrays))])[1] == space
    assert len(read(tmp_path, arrays, policy_for(actions=space), transitions=False)) == 3


def test_actions_are_not_reshaped_across_their_axes(tmp_path):
    arrays = {"observations": np.zeros((4, 2)), "actions": np.zeros((4, 3, 2))}
    with pytest.raises(InputError, match=r"shape \(3, 2\) instead of \(2, 3\)"):
        read(tmp_path, arrays, policy_for(actions=spaces.Box(-1, 1, (2, 3))), transitions=False)
