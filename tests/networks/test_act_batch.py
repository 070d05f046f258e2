import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from rl_lightning import InputError
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.heads import StochasticHead
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.actions import describe_actions
from rl_lightning.spaces.observations import describe_observations

LINE = spaces.Box(-1, 1, (2,))
NESTED = spaces.Dict(a=LINE, b=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]))


def policy_for(observations, actions, masked=False, **network):
    torch.manual_seed(0)
    fields, config = describe_observations(observations)[0], NetworkConfig(**network)
    return Policy(fields, describe_actions(actions), config, StochasticHead, masked)


@pytest.mark.parametrize("space", [LINE, spaces.Discrete(4, start=-1), NESTED], ids=str)
def test_a_batch_gets_the_actions_of_its_rows(space):
    policy, batched = policy_for(space, space), batch_space(space, 5)
    batched.seed(0)
    observations = batched.sample()
    actions = policy.act_batch(observations)
    assert actions in batched
    assert policy.act_batch(observations, deterministic=False) in batched
    for observation, action in zip(
        *(iterate(batched, x) for x in (observations, actions)), strict=True
    ):
        expected = spaces.flatten(space, policy.act(observation))
        np.testing.assert_allclose(spaces.flatten(space, action), expected, atol=1e-6)


def test_each_row_obeys_its_mask_however_it_is_given():
    policy, batch = policy_for(LINE, spaces.MultiDiscrete([2, 3]), masked=True), np.zeros((2, 2))
    flat = np.array([[1, 0, 0, 0, 1], [0, 1, 0, 1, 0]])
    for masks in (flat, flat.tolist(), (flat[:, :2], flat[:, 2:]), torch.tensor(flat)):
        assert policy.act_batch(batch, False, masks).tolist() == [[0, 2], [1, 1]]
    with pytest.raises(InputError, match="no legal action"):
        policy.act_batch(batch, action_mask=flat * [[1], [0]])


def test_a_masked_policy_refuses_to_act_without_a_mask():
    policy = policy_for(LINE, spaces.Discrete(2), masked=True)
    with pytest.raises(InputError, match="trained with action masks"):
        policy.act(np.zeros(2))
    with pytest.raises(InputError, match="trained with action masks"):
        policy.act_batch(np.zeros((3, 2)))


@pytest.mark.parametrize("rows", [[1], np.array([False, True])])
def test_each_row_and_each_agent_has_its_own_memory(rows):
    policy, batch = policy_for(LINE, LINE, memory="gru"), np.float32([[1, 0], [0, 1]])
    first = policy.act_batch(batch)
    policy.reset(rows)
    policy.reset([])
    second = policy.act_batch(batch)
    assert (second[0] != first[0]).all()
    assert (second[1] == first[1]).all()
    for expected in (first, second):
        by_agent = [policy.act(row, agent=name) for name, row in zip("ab", batch, strict=True)]
        np.testing.assert_allclose(by_agent, expected, atol=1e-7)
        policy.reset(agent="b")
    with pytest.raises(InputError, match="remembers a batch of 2 rows, not 1"):
        policy.act_batch(batch[:1])


def test_a_batch_that_does_not_fit_is_explained():
    policy = policy_for(LINE, LINE)
    with pytest.raises(InputError, match=r"shape \(\) instead of \(2,\)"):
        policy.act_batch(np.zeros(2))
    with pytest.raises(InputError, match=r"NaN.* for row 1"):
        policy.act_batch([[0, 0], [0, np.nan]])
