import warnings

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import rl_lightning
from rl_lightning import A2C, DQN, PPO, InputError
from tests import toys
from tests.algorithms.running import assert_same_weights, fit, small, toy, trained


def test_a_plain_trainer_stops_at_the_budget_and_logs_env_steps(tmp_path):
    model = rl_lightning.PPO(env="CartPole-v1", total_steps=2048, runtime={"epoch_steps": 1024})
    logger = CSVLogger(tmp_path)
    best = ModelCheckpoint(tmp_path / "saved", "best", monitor="rollout/episode_return", mode="max")
    with warnings.catch_warnings():
        warnings.simplefilter("error", lightning.pytorch.utilities.warnings.PossibleUserWarning)
        warnings.filterwarnings("ignore", "GPU available")
        trainer = lightning.Trainer(accelerator="cpu", logger=logger, callbacks=[best])
        trainer.fit(model)
    assert (model.env_steps, trainer.max_epochs) == (2048, -1)
    header, *rows = (line.split(",") for line in next(tmp_path.rglob("*.csv")).read_text().split())
    assert [row[header.index("step")] for row in rows] == ["1024", "2048"]
    assert PPO.load_from_checkpoint(best.best_model_path).settings == model.settings


@pytest.mark.parametrize("every", [25, 50])
def test_evaluation_fires_on_crossing(every):
    model = small(
        PPO, env={"num_envs": 3}, total_steps=240, evaluation={"every": every, "episodes": 1}
    )
    assert len(fit(model).curve("eval/mean_return")) == 240 // every + (every == 50)


def test_a_larger_budget_extends_a_finished_run(tmp_path):
    fit(small(PPO, total_steps=48), save_to=tmp_path / "short.ckpt")
    fit(extended := small(PPO), ckpt_path=tmp_path / "short.ckpt")
    assert_same_weights(extended, trained(PPO))


def test_resuming_a_finished_run_trains_nothing(tmp_path):
    fit(finished := small(DQN), save_to=tmp_path / "last.ckpt")
    again = small(DQN)
    assert fit(again, ckpt_path=tmp_path / "last.ckpt", keep_batches=True).batches == []
    assert_same_weights(again, finished)


def test_a_second_fit_carries_on():
    model = small(PPO)
    fit(model, max_epochs=1)
    assert fit(model).steps == [64, 96, 128]


def test_a_changed_setting_is_applied(tmp_path):
    fit(small(PPO), max_epochs=2, save_to=tmp_path / "half.ckpt")
    model = small(PPO, optimizer={"lr": 0.5}, env={"compiled": False})
    fit(model, ckpt_path=tmp_path / "half.ckpt")
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        (A2C, {}, "the checkpoint is of rl_lightning.PPO, not of rl_lightning.A2C"),
        (PPO, {"network": {"hidden_sizes": [4]}}, "network.hidden_sizes cannot change"),
        (PPO, {"env": {"num_envs": 4}}, "env.num_envs cannot change"),
        (PPO, {"streams": {"reward": {}}}, "streams.reward cannot change"),
        (PPO, {"kl": {"stop_at": 0.1}}, "kl.stop_at cannot change"),
        (PPO, {"optimizer": {"critic_lr": 0.1}}, "optimizer.critic_lr cannot change"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_change_is_named(algorithm, changes, message, tmp_path):
    fit(small(PPO), max_epochs=1, save_to=tmp_path / "early.ckpt")
    with pytest.raises(InputError, match=message):
        fit(small(algorithm, **changes), ckpt_path=tmp_path / "early.ckpt")


def test_training_goes_on_in_an_endless_episode_and_evaluation_says_its_cap(caplog):
    evaluation = {"every": 64, "episodes": 1, "max_episode_steps": 30}
    watch = fit(small(PPO, env=toy(toys.Constant), evaluation=evaluation))
    assert watch.curve("eval/mean_return") == [30, 30]
    assert caplog.text.count("cap of 30 steps") == 1


def test_logged_returns_are_neither_scaled_nor_clipped():
    env = toy(toys.Constant, reward=-5.0, length=4) | {"reward_clip": 1}
    watch = fit(small(PPO, env=env, rollout={"scale_rewards": True}))
    assert set(watch.curve("rollout/episode_return")) == {-20}


def test_runtime_settings_reach_torch_for_the_fit_alone():
    def settings():
        return torch.get_num_threads(), torch.get_float32_matmul_precision()

    before, during = settings(), []
    watch = LambdaCallback(on_train_epoch_end=lambda *_: during.append(settings()))
    model = small(PPO, total_steps=16, runtime={"threads": 3, "matmul_precision": "high"})
    fit(model, watch)
    assert set(during) == {(3, "high")}
    assert settings() == before


def test_a_frozen_layer_leaves_the_others_learning():
    model = small(PPO)
    network = model.policy.network
    network.hidden[0].requires_grad_(False)
    before = [layer.weight.clone() for layer in (network.hidden[0], network.output)]
    fit(model)
    assert torch.equal(network.hidden[0].weight, before[0])
    assert not torch.equal(network.output.weight, before[1])


class Legacy(toys.Everything):
    def __init__(self, walls=None):
        super().__init__()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.random(), *rest


@pytest.mark.parametrize("workers", [0, 1])
def test_an_env_with_odd_kwargs_and_global_randomness_resumes_exactly(workers, tmp_path):
    env = toy(Legacy, walls={(0, 1): np.array([np.nan])}) | {"workers": workers}
    fit(small(PPO, env=env), max_epochs=2, save_to=tmp_path / "half.ckpt")
    fit(resumed := small(PPO, 1, env=env), ckpt_path=tmp_path / "half.ckpt")
    assert_same_weights(resumed, trained(PPO, env=env))
