"""`env.max_action_change`. The environment raises at any larger change."""

import numpy as np
import pytest

from rl_lightning import A2C, PPO, SAC, TD3, InputError, evaluate, load_policy, train
from tests import toys
from tests.algorithms.running import SMOOTH, fit, small, toy

pytestmark = pytest.mark.usefixtures("folder_with_store")


@pytest.mark.parametrize("algorithm", [PPO, A2C, SAC])
def test_training_and_evaluation_keep_to_it_and_the_policy_sees_what_was_sent(algorithm):
    model = small(algorithm, env=SMOOTH, evaluation={"every": 64})
    watch = fit(model)
    assert [field.key for field in model.policy.fields] == ["observation", "previous_action"]
    assert 0 < watch.curve("eval/mean_action_change")[-1] <= 0.3


def test_it_travels_with_the_checkpoint_and_holds_for_baselines():
    settings = {"env": SMOOTH, "total_steps": 256, "rollout": {"steps": 16}}
    outcome = train({"model": {"class_path": "PPO", "init_args": settings}}, quiet=True)
    assert "could not be played" not in outcome.findings["Verdict"]
    policy, env, returns = load_policy(outcome.checkpoint), toys.Actuator(), []
    for _ in range(2):
        observation, total = env.reset()[0], 0.0
        policy.reset()
        for _ in range(env.length):
            observation, reward, *_ = env.step(policy.act(observation))
            total += reward
        returns.append(total)
    without_the_setting = {"factory": toys.Actuator, "kwargs": {"most": 9}}
    assert evaluate(policy, without_the_setting, episodes=2).returns == pytest.approx(
        returns, abs=1e-5
    )


def test_a_replayed_step_leads_to_the_action_that_was_sent():
    env = {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 5}, "max_action_change": 0.25}
    model = small(TD3, env=env, network={"normalize_observations": False})
    for batch in fit(model, keep_batches=True).batches:
        before = batch.inputs["previous_action"]
        sent = (2 * batch.actions).clamp(before - 0.25, before + 0.25)
        np.testing.assert_allclose(batch.next_inputs["previous_action"], sent, atol=1e-6)


def test_the_mean_change_is_known_for_a_rule():
    class Swing:
        def reset(self):
            self.sign = 1

        def __call__(self, observation):
            self.sign *= -1
            return [self.sign]

    assert evaluate(Swing(), "Pendulum-v1", 1).metrics["mean_action_change"] == 2
    limited = {"id": "Pendulum-v1", "max_action_change": 0.25}
    assert evaluate(Swing(), limited, 1).metrics["mean_action_change"] == 0.25


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": {"max_action_change": 1}}, "is for Box actions"),
        ({"env": SMOOTH | {"max_action_change": [1, 2, 3]}}, "has 3 entries, for 2"),
        (
            {"env": toy(toys.Effort) | {"max_action_change": 1}, "network": {"head": "simplex"}},
            "cannot be combined with a simplex",
        ),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=f"env.max_action_change: {message}"):
        small(PPO, **settings)
