"""Demonstrations in the replay, the cloning term and GAIL."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import A2C, DQN, PPO, SAC, TD3, InputError, record
from rl_lightning.networks.critics import action_features
from tests import toys
from tests.algorithms.offline_runs import MIXED, record_mixed
from tests.algorithms.running import action_space, assert_same_weights, fit, small, toy
from tests.experience.logged.tables import policy_for, saved

GAIL = {"task": {"weight": 0.0}, "imitation": {"source": "imitation"}}


def marked(folder, algorithm):
    """Steps of toys.Constant's spaces that no env gives: they pay 9, and terminate."""
    observations = np.full((6, *toys.Constant().observation_space.shape), 0.25)
    arrays = {"observations": observations, "next_observations": observations}
    flags = {"terminations": np.ones(6), "truncations": np.zeros(6)}
    return saved(folder, arrays | flags | {"actions": np.ones(6), "rewards": np.full(6, 9)})


def constant(algorithm, **kwargs):
    return toy(toys.Constant, action_space=action_space(algorithm), **kwargs)


@pytest.mark.parametrize(("algorithm", "prioritized"), [(DQN, False), (SAC, True), (TD3, False)])
def test_each_batch_has_its_share_of_demonstrations(tmp_path, algorithm, prioritized):
    model = small(
        algorithm,
        env=constant(algorithm) | {"reward_clip": 5},
        data={"source": marked(tmp_path, algorithm), "share": 0.25},
        replay={"prioritized": prioritized, "n_steps": 2},
    )
    for batch in fit(model, keep_batches=True).batches:
        is_shown = batch.rewards == 5
        assert is_shown.tolist() == [False] * 6 + [True] * 2
        assert batch.actions[is_shown].flatten().tolist() == [1, 1]
        assert batch.discounts[is_shown].tolist() == [0, 0]
        assert batch.weights[is_shown].tolist() == [1, 1]


def test_the_share_follows_its_schedule(tmp_path):
    data = {"source": marked(tmp_path, DQN), "share": {"start": 0.9, "end": 0.0}}
    batches = fit(small(DQN, env=constant(DQN), data=data), keep_batches=True).batches
    counts = [int((batch.rewards == 9).sum()) for batch in batches]
    assert counts == sorted(counts, reverse=True)
    assert (counts[0], counts[-1]) == (6, 0)


@pytest.mark.parametrize("algorithm", [PPO, A2C])
@pytest.mark.parametrize("way", ["cloning", "gail"])
@pytest.mark.parametrize("shown", [0, 1])
@pytest.mark.slow
def test_the_demonstrated_action_is_learned_where_reward_prefers_none(
    tmp_path, algorithm, way, shown
):
    source = record(
        lambda _: shown, toys.Constant, episodes=1, max_episode_steps=9, output=tmp_path / "a.npz"
    ).source
    data = {"source": source, "cloning_weight": 10.0 * (way == "cloning")}
    model = small(
        algorithm,
        env=constant(algorithm),
        data=data,
        streams=GAIL if way == "gail" else {},
        gamma=0.0,
        total_steps=320 if algorithm is A2C else 128,
        optimizer={"lr": 2e-2},
    )
    fit(model)
    observation, _ = toys.Constant().reset()
    assert np.mean([model.policy.act(observation, False) == shown for _ in range(30)]) > 0.85


def test_the_cloning_term_is_weighted_by_its_schedule(tmp_path):
    data = {"source": marked(tmp_path, A2C), "cloning_weight": {"start": 4.0, "steps": 64}}
    model = small(A2C, env=constant(A2C), data=data, value_weight=0, runtime={"epoch_steps": 16})
    watch = fit(model)
    assert watch.curve("schedule/cloning_weight") == [4, 3, 2, 1, 0, 0, 0, 0]
    for report in watch.reports:
        term = report["schedule/cloning_weight"] * report["loss/cloning"]
        assert report["loss/total"] == pytest.approx(report["loss/policy"] + term, abs=1e-4)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one(tmp_path, algorithm):
    if algorithm is PPO:
        data = {"source": record_mixed(tmp_path / "a.npz"), "cloning_weight": {"start": 1.0}}
        streams = GAIL | {"new": {"source": "curiosity"}}
        settings = {"env": MIXED | {"num_envs": 2}, "data": data, "streams": streams}
    else:
        made = record(
            lambda _: None, toys.Everything, episodes=5, epsilon=1, output=tmp_path / "a.npz"
        )
        settings = {"env": toy(toys.Everything), "data": made.source}
    whole = small(algorithm, **settings)
    fit(whole)
    fit(small(algorithm, **settings), max_epochs=2, save_to=tmp_path / "half.ckpt")
    resumed = small(algorithm, seed=99, **settings)
    fit(resumed, ckpt_path=tmp_path / "half.ckpt")
    assert_same_weights(whole, resumed)


def test_gail_works_with_memory(tmp_path):
    network = {"memory": "gru", "memory_size": 4}
    model = small(PPO, env=constant(PPO), data=marked(tmp_path, PPO), streams=GAIL, network=network)
    assert min(fit(model).curve("stream/imitation/reward")) > 0


def test_a_judge_sees_choices_one_hot_and_values_as_the_env_gets_them():
    space = spaces.Tuple([spaces.Box(0, 4, (1,)), spaces.Discrete(3), spaces.Box(0, 4, (1,), int)])
    features = action_features(torch.tensor([[2.0, 7.0, 0.4]]), policy_for(actions=space))
    assert features.tolist() == [[0, 0, 1, 1, 0.5]]


def test_what_cannot_work_is_refused_by_name(tmp_path):
    source, env = marked(tmp_path, PPO), constant(PPO)
    cloning = {"source": source, "cloning_weight": 1}
    for algorithm, settings, message in [
        (PPO, {"streams": GAIL}, "data.source: is required"),
        (PPO, {"data": source}, "data: has no use"),
        (PPO, {"data": cloning, "network": {"memory": "gru"}}, "data.cloning_weight"),
        (DQN, {"data": {"source": source, "share": 1}}, "data.share"),
        (DQN, {"data": source, "env": toy(toys.Masked)}, "no array action_masks"),
    ]:
        with pytest.raises(InputError, match=message):
            small(algorithm, **{"env": env} | settings)
