import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rl_lightning import DQN, PPO, SAC, TD3, InputError, load_policy
from rl_lightning.networks.network import Context
from tests import toys
from tests.algorithms.running import fit, small, toy, trained

OBSERVATIONS = [
    spaces.Box(-5, 5, (), np.float64),
    spaces.Box(-5, 5, (2, 3), np.int32),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-1, 5]]),
    spaces.MultiBinary((2, 2)),
    spaces.Box(0, 255, (40, 60, 3), np.uint8),
    spaces.Box(0, 255, (20, 20), np.uint8),
    spaces.Box(0, 255, (2, 8, 8, 3), np.uint8),
    spaces.Box(0, 1, (2, 9, 9)),
    spaces.Dict(a=spaces.Tuple([spaces.Discrete(3), toys.LINE]), b=spaces.Dict({"c.d": toys.LINE})),
]
BOUNDED = [
    spaces.Box(np.array([0.1, -7]), np.array([0.3, 100]), dtype=np.float64),
    spaces.Box(-0.1, 0.7, (2, 2)),
    spaces.Box(2, 3, ()),
    spaces.Box(-3, 8, (2,), np.int64),
    spaces.Dict(a=toys.LINE, b=spaces.Box(4, 5, (2,))),
]
OTHER_ACTIONS = [
    spaces.Discrete(3, start=-5),
    spaces.MultiDiscrete([[2, 3]], start=[[4, -1]]),
    spaces.MultiBinary((2, 2)),
    spaces.Box(np.float32([-np.inf, 5, -np.inf]), np.float32([np.inf, np.inf, -5])),
    spaces.Dict(a=toys.LINE, b=spaces.Tuple([toys.TWO, spaces.MultiBinary(2)])),
]


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize("space", OBSERVATIONS, ids=str)
def test_any_observation_space_trains(algorithm, space):
    policy = trained(
        algorithm, env=toy(toys.Spaces, observation_space=space), total_steps=32
    ).policy
    assert policy.act(space.sample()) in toys.TWO


@pytest.mark.parametrize(
    ("algorithm", "space"),
    [
        *((PPO, space) for space in BOUNDED + OTHER_ACTIONS),
        *((algorithm, space) for algorithm in (SAC, TD3) for space in BOUNDED),
        (DQN, OTHER_ACTIONS[0]),
    ],
    ids=str,
)
def test_every_action_is_in_its_space(algorithm, space):
    """The environment checks those of training."""
    policy = trained(algorithm, env=toy(toys.Spaces, action_space=space), total_steps=32).policy
    assert all(space.contains(policy.act([0.5], deterministic=n == 0)) for n in range(20))


def test_bounded_actions_are_rescaled_not_just_clipped():
    policy = small(PPO, env=toy(toys.Spaces, action_space=spaces.Box(2, 10, (4,)))).policy
    raw = torch.tensor([[-3.0, -1, 0.5, 1]])
    assert policy.actions.values(raw.numpy()).tolist() == [[2, 2, 8, 10]]
    assert policy.actions.values(raw).tolist() == [[2, 2, 8, 10]]


def test_both_image_layouts_give_the_same_encoder_input():
    image, inputs = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8), []
    for pixels in (image, image.transpose(2, 0, 1)):
        space = spaces.Box(0, 255, pixels.shape, np.uint8)
        model = small(PPO, env=toy(toys.Spaces, observation_space=space), total_steps=16)
        assert fit(model, keep_batches=True).batches[0].inputs["observation"].dtype == torch.uint8
        inputs.append(model.policy.network.encoder[0].prepare(torch.tensor(pixels)[None]))
    torch.testing.assert_close(inputs[0], inputs[1])
    torch.testing.assert_close(inputs[0][0], torch.tensor(image).permute(2, 0, 1) / 255)


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_act_carries_memory_until_reset_as_training_does(memory):
    policy = small(PPO, env={"id": "Pendulum-v1"}, network={"memory": memory}).policy
    observations, starts = torch.randn(5, 3), torch.tensor([True, False, False, True, False])
    actions = []
    for observation, start in zip(observations, starts, strict=True):
        if start:
            policy.reset()
        actions.append(policy.act(observation.numpy()))
    context = Context(torch.randn(1, policy.memory_size), starts[:, None])
    means = policy.network({"observation": observations}, context).outputs
    np.testing.assert_allclose(actions, 2 * means.detach(), atol=1e-7)
    assert policy.act(observations[-1].numpy()) != actions[-1]


def test_bad_input_to_act_is_explained():
    policy = small(PPO).policy
    with pytest.raises(InputError, match=r"shape \(3,\) instead of \(4,\) in the observation"):
        policy.act(np.zeros(3))
    with pytest.raises(InputError, match="no legal action"):
        policy.act(np.zeros(4), action_mask=[0, 0])
    with pytest.raises(InputError, match="NaN"):
        policy.act(np.full(4, np.nan))


class Noisy(nn.Sequential):
    def __init__(self, shape, width):
        super().__init__(nn.Linear(shape[0], width), nn.BatchNorm1d(width), nn.Dropout())


def test_a_custom_encoder_trains_and_loads_only_when_trusted(tmp_path, as_another_user):
    encoder = {"class_path": f"{__name__}.Noisy", "init_args": {"width": 5}}
    model = small(PPO, env=toy(toys.Everything), network={"encoders": {"position": encoder}})
    updates = len(fit(model, save_to=tmp_path / "last.ckpt", keep_batches=True).batches)
    assert model.policy.network.encoder[1].module[1].num_batches_tracked == updates
    as_another_user()
    with pytest.raises(InputError, match="trust_code"):
        load_policy(tmp_path / "last.ckpt")
    policy = load_policy(tmp_path / "last.ckpt", trust_code=True)
    observation, info = toys.Everything().reset(seed=0)
    observation |= {"action_mask": info["action_mask"]}
    assert policy.act(observation) == model.policy.act(observation)


class FrozenThenRecurrent(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.frozen, self.recurrent = nn.BatchNorm1d(shape[0]).eval(), nn.GRU(1, 3)

    def forward(self, values):
        return self.recurrent(self.frozen(values).T[..., None])[1][0]


def test_an_encoder_keeps_its_own_modes_and_weight_storage():
    model = small(PPO, network={"encoder": {"class_path": f"{__name__}.FrozenThenRecurrent"}})
    encoder = model.policy.network.encoder[0].module
    weight = encoder.recurrent.weight_hh_l0
    before, address = weight.clone(), weight.data_ptr()
    fit(model)
    assert encoder.frozen.num_batches_tracked == 0
    assert weight.data_ptr() == address
    assert not torch.equal(weight, before)
