"""Reset steps count in no loss, normaliser, return or step total."""

import lightning
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from rl_lightning import A2C, PPO
from rl_lightning.algorithms.objectives.curiosity import Curiosity
from rl_lightning.experience.rollouts.returns import next_valid_rows
from rl_lightning.networks.network import Context
from tests import toys
from tests.algorithms.running import fit, small, toy
from tests.envs.batched.simulators import TensorWalks, walks

FROZEN = {"lr": {"kind": "constant", "start": 0.0}}
RAW = {"normalize_observations": False}
NEXT_STEP = [toy(each, mode=AutoresetMode.NEXT_STEP) for each in (walks, TensorWalks)]


def episode_values(model, index, episode):
    """Of a whole episode's observations, the last included, from a blank memory."""
    place = torch.tensor([[index, episode, time] for time in range(3 + index)]).float()
    context = None
    if size := model.policy.memory_size:
        context = Context(torch.zeros(1, size), torch.zeros(len(place), 1, dtype=torch.bool))
    features = model.policy.network({"place": place}, context).features
    return model.critic({"place": place}, features, context)[0][:, 0]


@pytest.mark.parametrize("memory", [None, "lstm"])
@pytest.mark.parametrize("env", NEXT_STEP)
def test_each_sample_is_a_true_transition_with_its_own_memory(env, memory):
    settings = {"network": RAW | {"memory": memory}, "rollout": {"gae_lambda": 0}}
    model = small(PPO, env=env, optimizer=FROZEN, total_steps=60, **settings)
    batches = fit(model, keep_batches=True).batches
    assert {len(batch.actions) for batch in batches} == {8}
    with torch.no_grad():
        values = {(i, e): episode_values(model, i, e) for i in range(3) for e in range(4)}
        for batch in batches:
            torch.testing.assert_close(model.predict(batch).values, batch.values)
            for row, (index, episode, time) in enumerate(batch.inputs["place"].int().tolist()):
                assert time < 2 + index, "a final observation was acted on"
                is_terminal = time == 1 + index and episode % 2 == 0
                now, following = values[index, episode][time : time + 2]
                torch.testing.assert_close(batch.values[row, 0], now)
                target = time + 1 + 0.99 * following * (not is_terminal)
                torch.testing.assert_close(batch.targets[row, 0], target)


@pytest.mark.parametrize("env", NEXT_STEP)
def test_running_statistics_count_valid_rows_alone(env):
    class Count(lightning.Callback):
        def on_report(self, trainer, model, metrics):
            moments = model.policy.normalizer.moments[0], model.streams.spread, model.critic.returns
            assert {int(each.count) for each in moments} == {model.env_steps}

    fit(small(A2C, env=env, rollout={"scale_rewards": True, "normalize_returns": True}), Count())


def test_a_rollout_of_one_reset_step_is_passed_over():
    model = small(A2C, env=toy(walks, size=1), network=RAW, rollout={"steps": 1}, total_steps=9)
    times = [batch.inputs["place"][0, 2].item() for batch in fit(model, keep_batches=True).batches]
    assert times == [0, 1, 0, 1, 0, 1, 0, 1, 0]


def test_the_next_row_skips_invalid_ones():
    valid = np.array([[1, 1], [0, 1], [0, 1], [1, 0]], bool)
    steps = next_valid_rows(torch.from_numpy(valid)).reshape(valid.shape) // 2
    assert steps.T.tolist() == [[3, 3, 3, 4], [1, 2, 4, 4]]


@pytest.mark.parametrize("ends", ["terminated", "truncated"])
def test_curiosity_scores_the_final_observation(ends, monkeypatch):
    monkeypatch.setattr(Curiosity, "rewards", lambda self, inputs: inputs["observation"][:, 0])
    streams = {"task": {}, "new": {"source": "curiosity"}}
    env, rollout = toy(toys.Counter, ends=ends), {"steps": 6}
    watch = fit(small(A2C, env=env, streams=streams, network=RAW, rollout=rollout, total_steps=12))
    assert watch.curve("stream/new/reward") == [2]  # 1, 2, 3 and not 1, 2, 0
