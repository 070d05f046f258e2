"""Every convention gives the transitions of the same envs stepped singly."""

import itertools
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from rl_lightning import DQN, PPO, InputError, RunError
from rl_lightning.evaluation.standalone import evaluate
from rl_lightning.experience.collect.collector import Collector
from tests import toys
from tests.algorithms.running import ALGORITHMS, action_space, assert_same_weights, fit, small, toy
from tests.envs.batched.simulators import MODES, TensorWalks, Walk, walks

BATCHES = [
    *(toy(walks, mode=mode) for mode in MODES),
    *(toy(TensorWalks, mode=mode) for mode in (None, *MODES)),
]
STREAMS = {"task": {}, "cost": {"source": "info"}}


def collector_of(model):
    return closing(Collector(model.policy, model.env, model.env_info, model.env_layout(), 0))


def transitions(env):
    """For each env, its first 20 as tuples."""
    rows = [[], [], []]
    with collector_of(small(PPO, env=env, streams=STREAMS)) as collector:
        for _ in range(7):
            rollout = collector.collect(5)
            places = rollout.observations["place"]
            following = places[1:].clone()
            following.view(15, 3)[rollout.final_rows] = rollout.final_observations["place"]
            valid = np.ones((5, 3), bool) if rollout.valid is None else rollout.valid.numpy()
            assert not rollout.ended[~valid].any()
            assert not rollout.rewards[~valid].any()
            for at in zip(*valid.nonzero(), strict=True):
                facts = places, rollout.actions, rollout.rewards, following
                flags = rollout.terminated, rollout.truncated
                rows[at[1]].append([array[at].tolist() for array in (*facts, *flags)])
        assert collector.env_steps == sum(map(len, rows))
    return [each[:20] for each in rows]


@pytest.fixture(scope="module")
def stepped_singly():
    # Two copies are opened to inspect the environment, and three to train on.
    indices = itertools.chain([0, 0], range(3))
    return transitions(toy(lambda: Walk(next(indices)), num_envs=3))


@pytest.mark.parametrize("env", BATCHES)
def test_a_batch_stores_what_its_envs_would_singly(env, stepped_singly):
    assert transitions(env) == stepped_singly


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_so_does_a_batch_of_subprocesses(mode, stepped_singly):
    assert transitions(toy(walks, mode=mode, kind=AsyncVectorEnv)) == stepped_singly


@pytest.mark.parametrize("env", BATCHES)
def test_a_batch_logs_and_scores_whole_episodes(env):
    model = small(PPO, env=env | {"info_metrics": ["index"]}, streams=STREAMS, total_steps=12)
    with collector_of(model) as collector:
        collector.episodes.follow_streams(model.streams.columns_by_name)
        rollout = collector.collect(12)
        logged = collector.take_metrics()
    indices = rollout.ended.nonzero()[:, 1].double()
    returns = (indices + 2) * (indices + 3) / 2
    expected = {
        "rollout/episode_length": 2 + indices,
        "rollout/index": indices,
        "rollout/episode_return": returns,
        "stream/cost/episode_return": -returns,
        "rollout/success_rate": rollout.terminated[rollout.ended].double(),
    }
    for name, values in expected.items():
        assert logged[name] == pytest.approx((float(values.mean()), len(indices)))
    result = evaluate(model, episodes=6)
    assert (result.mean_length, result.success_rate, result.metrics["index"]) == (3, 1, 1)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("factory", [walks, TensorWalks])
def test_every_algorithm_resumes_a_batch_exactly(algorithm, factory, tmp_path):
    def model():
        env = toy(factory, mode="NextStep" if factory is walks else None)
        if action_space(algorithm) is toys.LINE:
            env = toy(boxed, batch=factory.__name__)
        return small(algorithm, env=env, total_steps=80)

    whole = model()
    fit(whole)
    fit(model(), max_epochs=1, save_to=tmp_path / "half.ckpt")
    resumed = model()
    fit(resumed, ckpt_path=tmp_path / "half.ckpt")
    assert resumed.env_steps == whole.env_steps >= 80
    assert_same_weights(whole, resumed)


def boxed(batch):
    return {"walks": walks, "TensorWalks": TensorWalks}[batch](action_space=toys.LINE)


def test_the_replay_holds_no_reset_step():
    batches = fit(
        small(DQN, env=toy(walks), network={"normalize_observations": False}), keep_batches=True
    ).batches
    for batch in batches:
        step = batch.next_inputs["place"] - batch.inputs["place"]
        assert (step[batch.discounts > 0] == torch.tensor([0, 0, 1])).all()
        assert batch.rewards.tolist() == (batch.inputs["place"][:, 2] + 1).tolist()


def test_without_final_observations_the_last_one_seen_stands_in():
    cut = [row for row in transitions(toy(TensorWalks, gives_finals=False))[0] if row[5]]
    assert cut
    assert all(row[0] == row[3] for row in cut)


def test_but_the_replay_holds_no_such_step():
    env, network = toy(TensorWalks, gives_finals=False), {"normalize_observations": False}
    for batch in fit(small(DQN, env=env, network=network), keep_batches=True).batches:
        step = batch.next_inputs["place"] - batch.inputs["place"]
        assert (step[batch.discounts > 0] == torch.tensor([0, 0, 1])).all()


def test_an_ids_own_vector_entry_point():
    model = small(PPO, env={"id": "CartPole-v1", "backend": "vector", "num_envs": 5})
    assert "batched" in model.collection_path
    assert (model.env_info.rows, model.env_info.max_episode_steps) == (5, 500)
    assert fit(model).curve("rollout/episode_length")
    assert evaluate(model, seed=3) == evaluate(model, seed=3) != evaluate(model, seed=30)


class Spoiled(TensorWalks):
    def reset(self, **arguments):
        self.steps = 0
        return super().reset(**arguments)

    def step(self, actions):
        self.steps += 1
        observations, *rest = super().step(actions)
        if self.steps == 11:
            observations = {"place": self.place * torch.tensor([[1], [torch.nan], [1]])}
        return observations, *rest


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_nan_in_a_batch_names_its_env_and_step(algorithm):
    with pytest.raises(RunError, match=r"env 1 returned NaN .* key 'place', at step 11"):
        fit(small(algorithm, env=toy(Spoiled)))


def undeclared():
    batch = gymnasium.make_vec("CartPole-v1", 2)
    batch.metadata = {}
    return batch


class FourValues(TensorWalks):
    def step(self, actions):
        observations, reward, terminated, truncated, info = super().step(actions)
        return observations, reward, terminated | truncated, info | self.extra(truncated)

    def extra(self, truncated):
        return {}


class TimeOuts(FourValues):
    def extra(self, truncated):
        return {"truncation": truncated.float()}


def test_a_done_flag_with_a_truncation_entry(stepped_singly):
    assert transitions(toy(TimeOuts)) == stepped_singly


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (toy(undeclared), r'set metadata\["autoreset_mode"\]'),
        (toy(FourValues), r"\(observations, rewards, terminated, truncated, info\)"),
        (toy(gymnasium.vector.VectorEnv), "has no num_envs or single_observation_space"),
        (toy(walks) | {"workers": 1}, "env.workers: is for single envs"),
        (toy(walks) | {"compiled": True}, "env.compiled: is true, but"),
        (toy(lambda batch=walks(): batch), "a new environment on each call"),
        ({"id": "Taxi-v4", "backend": "vector"}, "Taxi-v4 has no vector entry point"),
        (
            toy(walks, mode=AutoresetMode.NEXT_STEP)
            | {"wrappers": ["gymnasium.wrappers.vector.NormalizeReward"]},
            "rollout.scale_rewards",
        ),
    ],
)
def test_a_batch_that_fits_no_convention_is_refused_in_one_line(env, message):
    with pytest.raises(InputError, match=message) as caught:
        small(PPO, env=env)
    assert "\n" not in str(caught.value)
