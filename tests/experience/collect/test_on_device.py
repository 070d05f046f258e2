"""A tensor simulator's data stays on its device."""

import lightning
import pytest
from gymnasium.vector import AutoresetMode

import rl_lightning
from rl_lightning import DQN, PPO
from tests.algorithms.running import fit, small, toy
from tests.envs.batched.simulators import TensorWalks
from tests.pretend_accelerator import DEVICE, PretendAccelerator

POINT_MASS = {
    "id": "examples.point_mass:PointMass-v0",
    "num_envs": 4096,
    "kwargs": {"device": str(DEVICE), "max_episode_steps": 2},
    "info_metrics": ["distance"],
}


def test_a_longer_rollout_of_the_example_makes_no_more_transfers():
    def transfers(steps):
        class Count(lightning.Callback):
            def on_train_start(self, trainer, model):
                device.transfers.clear()

            def on_train_batch_start(self, trainer, model, batch, index):
                assert {rows.device for rows in (*batch.inputs.values(), batch.advantages)} == {
                    DEVICE
                }
                self.transfers = dict(device.transfers)

        rollout = {"steps": steps, "epochs": 1, "minibatch_size": None, "normalize_returns": True}
        with PretendAccelerator() as device:
            model = small(PPO, env=POINT_MASS, rollout=rollout, total_steps=1)
            fit(model, count := Count(), **device.trainer_options())
        assert not device.faults
        return count.transfers

    short = transfers(2)
    assert short == transfers(8)
    to_host = [line for kind, line in short if kind == "to host"]
    assert to_host
    assert all("on_device" in line for line in to_host)  # rewards, flags and metrics


@pytest.mark.parametrize(
    ("algorithm", "mode", "settings"),
    [
        (PPO, AutoresetMode.NEXT_STEP, {"network": {"memory": "gru", "memory_size": 4}}),
        (PPO, None, {"streams": {"cost": {"source": "info"}, "new": {"source": "curiosity"}}}),
        (DQN, AutoresetMode.DISABLED, {}),
    ],
)
def test_training_evaluating_and_resuming_mix_no_devices(algorithm, mode, settings, tmp_path):
    def model(steps):
        env, evaluation = (
            toy(TensorWalks, mode=mode, device=str(DEVICE)),
            {"every": 99, "episodes": 2},
        )
        return small(algorithm, env=env, evaluation=evaluation, total_steps=steps, **settings)

    with PretendAccelerator() as device:
        fit(model(18), save_to=tmp_path / "half.ckpt", **device.trainer_options())
        watch = fit(model(36), ckpt_path=tmp_path / "half.ckpt", **device.trainer_options())
    assert watch.curve("eval/mean_length") == [2.5]
    assert not device.faults


@pytest.mark.slow
@pytest.mark.usefixtures("folder_with_store")
def test_ppo_solves_the_example():
    config = rl_lightning.load_config(["--config", "ppo/point_mass.yaml"])
    checkpoint = rl_lightning.train(config, quiet=True).checkpoint
    assert rl_lightning.evaluate(checkpoint, episodes=200).success_rate > 0.9
