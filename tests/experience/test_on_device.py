"""A tensor simulator's data stays on its device."""

from contextlib import closing

import pytest
from gymnasium.vector import AutoresetMode

import rl_lightning
from rl_lightning import A2C, DQN, PPO, PQN, QRDQN, SAC, TD3, TQC
from rl_lightning.envs.placement import simulators_on
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.evaluation.players import actor_of
from tests.algorithms.running import GRU, fit, merged, small, toy
from tests.envs.batched.simulators import TensorWalks
from tests.pretend_accelerator import DEVICE, PretendAccelerator

POINT_MASS = {
    "id": "examples.point_mass:PointMass-v0",
    "num_envs": 4,
    "kwargs": {"device": str(DEVICE), "max_episode_steps": 3},
    "info_metrics": ["distance"],
}


SMOOTH = POINT_MASS | {"max_action_change": 0.5}
WALKS = toy(TensorWalks, device=str(DEVICE))
UNIT_FREE = {"unit_free": True}
CASES = {
    "ppo": (PPO, {"network": UNIT_FREE, "rollout": {"normalize_returns": True}}),
    "ppo-limits-smooth": (PPO, {"env": SMOOTH, "limits": {"distance": 1}}),
    "ppo-memory-masks-invalid-rows": (
        PPO,
        {"env": toy(TensorWalks, mode=AutoresetMode.NEXT_STEP, device=str(DEVICE)), "network": GRU},
    ),
    "ppo-curiosity": (PPO, {"streams": {"task": {}, "new": {"source": "curiosity"}}}),
    "a2c": (A2C, {"rollout": {"scale_rewards": True}}),
    "pqn": (PQN, {"env": WALKS}),
    "dqn-prioritized": (DQN, {"env": WALKS, "replay": {"prioritized": True, "n_steps": 3}}),
    "qrdqn-memory": (QRDQN, {"env": WALKS, "network": GRU, "replay": {"sequence_length": 2}}),
    "sac-atoms": (SAC, {"network": UNIT_FREE | {"atoms": 11}, "replay": {"n_steps": 3}}),
    "sac-limits-smooth": (SAC, {"env": SMOOTH, "limits": {"distance": 1}, "network": UNIT_FREE}),
    "td3": (TD3, {}),
    "tqc-pink-noise": (TQC, {"replay": {"noise_steps": 8}}),
}


def crossings(transfers):
    """Reads and waits, and copies to the device."""
    sent = sum(count for (kind, _), count in transfers.items() if kind == "to device")
    return sum(transfers.values()) - sent, sent


@pytest.mark.parametrize("name", CASES)
def test_the_host_reads_the_device_once_an_iteration_and_never_in_a_step_or_an_update(name):
    algorithm, settings = CASES[name]
    is_on_policy, by_iteration = algorithm in (PPO, A2C, PQN), []
    sizes = (
        {"rollout": {"steps": 8}} if is_on_policy else {"replay": {"capacity": 400, "updates": 4}}
    )
    settings = merged({"env": POINT_MASS, "runtime": {"epoch_steps": 9999}} | sizes, settings)

    def note_and_start():
        by_iteration.append(device.transfers.copy())
        device.transfers.clear()
        type(model).on_cycle_start(model)

    with PretendAccelerator() as device:
        model = small(algorithm, **settings, total_steps=400)
        model.on_cycle_start = note_and_start
        fit(model, gradient_clip_val=1.0, **device.trainer_options())
    assert not device.faults
    assert model.dataset.collector.device == DEVICE
    assert len(by_iteration) > 8
    for transfers in by_iteration[6:]:  # the first ones warm up, and send constants
        reads, sent = crossings(transfers)
        assert reads == 1, transfers
        assert sent <= (algorithm in (PQN, DQN, QRDQN)), transfers  # each step's epsilon


@pytest.mark.parametrize("player", ["greedy", "sampled", "random", "constant"])
def test_evaluation_reads_the_device_only_every_few_dozen_steps(player):
    def transfers(length):
        env = merged(SMOOTH, {"kwargs": {"max_episode_steps": length, "device": str(DEVICE)}})
        model = small(PPO, env=env, network=GRU).to(DEVICE)
        with closing(Evaluator(model.env, EvaluationConfig(limits={"distance": 1}))) as evaluator:
            actor = evaluator.actor_for(model.policy, sample=player == "sampled")
            if player in ("random", "constant"):
                actor = actor_of(player, evaluator, searched_steps=0)
            evaluator.run(actor, range(4))
            device.transfers.clear()
            assert evaluator.run(actor, range(4)).lengths.tolist() == [length] * 4
        return crossings(device.transfers)

    with PretendAccelerator() as device, simulators_on(DEVICE):
        (reads, sent), (more_reads, more_sent) = transfers(10), transfers(10 + 64)
    assert (more_reads - reads, more_sent - sent) == (4, 0)
    assert not device.faults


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
