"""What `record` writes is what was played, in either format."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from rl_lightning import BC, InputError, evaluate, record
from rl_lightning.__main__ import main
from rl_lightning.experience.logged.formats import open_log
from rl_lightning.experience.logged.reading import read_steps
from tests import toys
from tests.algorithms.running import PPO, fit, small
from tests.experience.logged.tables import policy_for

minari = pytest.importorskip("minari")


@pytest.fixture(autouse=True)
def own_datasets(empty_folder, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(empty_folder / "minari"))


def mixed():
    return toys.Everything("mixed")


def legal_mixed_action(observation):
    return {"choice": (int(observation["position"][0]) + 1) % 3, "force": 0.25}


def test_every_format_holds_the_same_steps_with_masks_and_random_actions():
    sources = ["steps.npz", "toys/mixed-v0", "a folder"]
    recordings = [
        record(legal_mixed_action, mixed, episodes=4, output=source, epsilon=0.5)
        for source in sources
    ]
    policy = policy_for(mixed().observation_space, mixed().action_space, masked=True)
    read = [read_steps([source], policy, transitions=True) for source in sources]
    assert len({steps.checksum() for steps in read}) == 1
    assert read[0].describe() == f"{recordings[0].steps} steps in 4 episodes"
    assert read[0].rewards.sum() / 4 == pytest.approx(recordings[0].mean_return)
    assert not read[0].stored["action_mask"].all(1).any()
    assert 0.2 < (read[0].actions[:, 1] == 0.25).mean() < 0.8


def test_minari_itself_loads_it_and_its_actions_replay():
    recording = record(lambda observation: observation[2] > 0, "CartPole-v1", episodes=2, seed=7)
    assert recording.source == "cartpole/recorded-v0"
    assert record(lambda _: 0, "CartPole-v1", episodes=1).source == "cartpole/recorded-v1"
    assert recording.source in minari.list_local_datasets()
    dataset = minari.load_dataset(recording.source)
    env, episode = dataset.recover_environment(), dataset[1]
    replayed = [env.reset(seed=8)[0], *(env.step(action)[0] for action in episode.actions)]
    np.testing.assert_array_equal(replayed, episode.observations)
    assert episode.terminations[-1]


def test_images_are_stored_without_loss():
    space = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    seen = []
    record(
        lambda image: seen.append(image) or 0,
        lambda: toys.Spaces(space, toys.TWO),
        episodes=1,
        max_episode_steps=2,
        output="images",
    )
    steps = read_steps(["images"], policy_for(space, toys.TWO), transitions=False)
    np.testing.assert_array_equal(steps.stored["observation"], seen)


def test_a_fault_in_a_minari_dataset_is_named_by_episode_and_row():
    import h5py

    record(lambda _: 0.0, "Pendulum-v1", episodes=2, max_episode_steps=5, output="pendulum")
    with h5py.File("pendulum/data/main_data.hdf5", "a") as file:
        file["episode_1/rewards"][3] = np.nan
    with pytest.raises(InputError, match="pendulum: rewards, episode 1, row 3: NaN"):
        BC(data="pendulum", total_steps=1)


@pytest.mark.parametrize("output", ["steps.npz", "folder"])
def test_a_bad_action_leaves_nothing_and_nothing_is_overwritten(empty_folder, output):
    with pytest.raises(InputError, match=r"step 0 .* gave 3\.0, which is outside the action space"):
        record(lambda _: 3.0, "Pendulum-v1", episodes=1, output=output)
    assert not list(empty_folder.iterdir())
    record(lambda _: 0, "CartPole-v1", episodes=1, output=output)
    with pytest.raises(InputError, match="exists already"):
        record(lambda _: 1, "CartPole-v1", episodes=1, output=output)


@pytest.mark.slow
def test_the_command_plays_the_episodes_that_evaluate_scores(capsys):
    fit(small(PPO, network={"memory": "gru", "memory_size": 4}), save_to="ppo.ckpt")
    assert main(["record", "--ckpt_path", "ppo.ckpt", "--episodes", "3", "--seed", "5"]) == 0
    assert "--model.data.source cartpole/recorded-v0" in capsys.readouterr().out
    steps = open_log("cartpole/recorded-v0").steps
    assert steps / 3 == pytest.approx(evaluate("ppo.ckpt", episodes=3, seed=5).mean_length)
    assert main(["record", "--ckpt_path", "ppo.ckpt", "--episodes", "0"]) == 2
    assert "--episodes" in capsys.readouterr().err


def test_an_npz_needs_no_minari_and_a_minari_dataset_names_the_extra(monkeypatch):
    record(lambda _: 0, "CartPole-v1", episodes=1, output="folder")
    monkeypatch.setitem(sys.modules, "minari.dataset.minari_storage", None)
    BC(data=record(lambda _: 0, "CartPole-v1", episodes=1, output="a.npz").source, total_steps=1)
    with pytest.raises(InputError, match=r'"minari" extra.*\.npz'):
        record(lambda _: 0, "CartPole-v1", episodes=1)
    with pytest.raises(InputError, match='"minari" extra'):
        open_log("folder")


@pytest.mark.slow
def test_minari_is_used_without_jax():
    script = (
        "import sys; sys.modules['jax'] = None; import rl_lightning as rl;"
        "rl.BC(data=rl.record(lambda _: 0, 'CartPole-v1', episodes=2).source, total_steps=1)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
