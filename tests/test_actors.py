from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning import DQN, PPO, QRDQN, SAC, TD3, EvaluationConfig
from rl_lightning.actors import FunctionActor, RandomActor, uniform_draws
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.fast.acting import CompiledActor, why_not_compiled
from rl_lightning.networks.policy import PolicyActor
from rl_lightning.spaces.actions import ActionOutsideSpace, Actions, describe_actions
from rl_lightning.spaces.fields import MASK
from tests import toys
from tests.algorithms.running import GRU, small, toy

SPACE = spaces.Dict(
    choice=spaces.Discrete(3, start=-1),
    force=spaces.Box(0, 5, (2, 1)),
    count=spaces.Box(0, 9, (1,), int),
)
ACTIONS = Actions(describe_actions(SPACE))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**31))
def test_random_actions_are_legal_and_pack_as_they_unpack(seed):
    actor, masks = RandomActor(ACTIONS), np.array([[True, False, True]] * 4)
    noise = actor.noise([np.random.default_rng(seed)] * 4)
    chosen, _ = actor.act({MASK: masks}, actor.initial_state(4), noise)
    for action in actor.env_actions(chosen):
        assert action in SPACE
        assert action["choice"] != 0
        np.testing.assert_equal(ACTIONS.unpack(ACTIONS.pack(action)), action)


@pytest.mark.parametrize(
    "wrong",
    [{"choice": 2}, {"choice": 0.5}, {"force": [1]}, {"force": [1, np.nan]}, {"count": None}],
)
def test_an_action_outside_its_space_is_refused(wrong):
    with pytest.raises(ActionOutsideSpace):
        ACTIONS.pack({"choice": 0, "force": [1, 2], "count": 3} | wrong)


def test_rows_that_share_a_generator_draw_as_they_would_one_by_one():
    together, alone = (np.random.default_rng(0) for _ in range(2))
    singly = [uniform_draws([alone], 3, np.float32) for _ in range(5)]
    np.testing.assert_array_equal(uniform_draws([together] * 5, 3, np.float32), np.vstack(singly))


def played(make_actor, seeds, copies):
    model = small(PPO, env=toy(toys.Masked), network=GRU)
    with closing(Evaluator(model.env, EvaluationConfig(episodes=len(seeds)), copies)) as evaluator:
        episodes = evaluator.run(make_actor(model), seeds).episodes
    return [(episode.total, episode.length) for episode in episodes]


def highest_legal(observation, info):
    return np.flatnonzero(info[MASK]).max()


ACTORS = {
    "policy": lambda model: PolicyActor(model.policy),
    "random": lambda model: RandomActor(model.env_info.actions),
    "function": lambda model: FunctionActor(highest_legal, model.env_info.actions),
}


def test_every_actor_meets_the_same_episodes_however_many_are_played_at_once():
    results = {name: played(make, range(12), 5) for name, make in ACTORS.items()}
    assert results == {name: played(make, range(12), 1) for name, make in ACTORS.items()}
    (best, lengths), *others = (
        zip(*results[n], strict=True) for n in ("function", "random", "policy")
    )
    for totals, their_lengths in others:
        assert their_lengths == lengths
        assert np.less_equal(totals, best).all()
        assert sum(totals) < sum(best)


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        *((each, "Pendulum-v1") for each in (PPO, SAC, TD3)),
        *((each, "CartPole-v1") for each in (DQN, QRDQN)),
        (PPO, toy(toys.Masked)),
    ],
)
def test_the_compiled_actor_scores_as_the_policy_does(algorithm, env, sample):
    torch.manual_seed(0)
    model = small(algorithm, env=env)
    assert why_not_compiled(model.policy) is None
    for weight in model.policy.network.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    with closing(Evaluator(model.env, EvaluationConfig(episodes=5))) as evaluator:
        plain, compiled = (
            evaluator.run(
                evaluator.actor_for(model.policy, sample=sample, kind=kind), range(5), cap=20
            )
            for kind in (PolicyActor, CompiledActor)
        )
    np.testing.assert_allclose(compiled.returns, plain.returns, rtol=1e-4)
