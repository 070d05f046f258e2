"""The general configs learn the same in any units of rewards and sensors."""

import gymnasium
import numpy as np
import pytest
import torch

from benchmarks.tasks import OtherUnits
from rl_lightning import PPO, SAC, InputError, load_config, load_policy, record, train
from rl_lightning.runs.plan import make_plan
from tests.algorithms.running import Watch, assert_same_weights, fit, small
from tests.fitting import saved

pytestmark = pytest.mark.usefixtures("empty_folder")

ROLLOUT = ["--model.total_steps=2048"]
REPLAY = ["--model.total_steps=128", "--model.replay.warmup_steps=96"]
CONFIGS = {
    **dict.fromkeys(("ppo", "a2c", "pqn"), ROLLOUT),
    **dict.fromkeys(("dqn", "qrdqn", "rainbow", "sac", "td3", "tqc"), REPLAY),
    **dict.fromkeys(("bc", "iql"), ("--model.total_steps=20",)),
}


def learned(name, *options, demonstrations=False, **units):
    """The network's outputs on the same states, and what was logged."""
    task = "Pendulum-v1" if name in ("sac", "td3", "tqc", "ppo", "iql") else "CartPole-v1"

    def make():
        return OtherUnits(gymnasium.make(task), **units)

    config = load_config([f"--config={name}.yaml", *CONFIGS[name], *options])
    config |= {"model.env": {"id": None, "factory": make}, "model.evaluation.every": None}
    if demonstrations or name in ("bc", "iql"):
        path = f"{units.get('reward')}.npz"
        config["model.data.source"] = record(
            lambda x: 0, make, episodes=3, epsilon=1, output=path
        ).source
    watch = Watch()
    outcome = train(config | {"trainer.logger": False}, callbacks=[watch], quiet=True)
    policy, env = load_policy(outcome.checkpoint), make()
    states = np.array([env.reset(seed=seed)[0] for seed in range(8)])
    inputs = policy.normalizer({"observation": torch.from_numpy(states)})
    return policy.network(inputs).outputs.detach().numpy(), watch.reports[-1]


@pytest.mark.parametrize(
    ("name", "demonstrations"), [*((name, False) for name in CONFIGS), ("sac", True)]
)
def test_the_same_is_learned_and_values_are_logged_in_the_users_units(name, demonstrations):
    outputs, logged = learned(name, demonstrations=demonstrations)
    for factor in (1e-6, 1e6):
        other, theirs = learned(name, demonstrations=demonstrations, reward=factor, sensors=True)
        np.testing.assert_allclose(other, outputs, atol=0.02 * np.abs(outputs).max())
        for key in {"value/mean_q", "policy/temperature", "rollout/episode_return"} & logged.keys():
            assert theirs[key] / factor == pytest.approx(logged[key], rel=0.02), key


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_unit_free_run_resumes_exactly(algorithm, tmp_path):
    network = {"unit_free": True}
    fit(whole := small(algorithm, network=network))
    fit(small(algorithm, network=network), max_epochs=2, save_to=tmp_path / "half.ckpt")
    fit(resumed := small(algorithm, 1, network=network), ckpt_path=tmp_path / "half.ckpt")
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize("unit_free", [True, False])
def test_a_child_keeps_its_parents_unit(unit_free):
    words = [
        "--config=sac.yaml",
        *REPLAY,
        "--trainer.logger=false",
        "--model.evaluation.every=null",
    ]
    parent = train(load_config([*words, f"--model.network.unit_free={unit_free}"]), quiet=True)
    child = make_plan(load_config([*words, f"--init_from={parent.checkpoint}"]))
    assert child.algorithm.value_unit == saved(parent.checkpoint)["rl_lightning"]["value_unit"]
    assert (child.algorithm.value_unit > 2, child.notes.warnings) == (unit_free, [])


def test_the_first_action_is_the_one_asked_for():
    model = small(PPO, env={"id": "Pendulum-v1"}, network={"initial_action": [1.5]})
    assert model.policy.act([1, 0, 0]) == pytest.approx([1.5], abs=0.05)
    for wrong, message in (([3], "within the bounds"), ([0, 0], "has 2 entries, for 1")):
        with pytest.raises(InputError, match=message):
            small(PPO, env={"id": "Pendulum-v1"}, network={"initial_action": wrong})
