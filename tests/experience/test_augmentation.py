"""`network.augment`, and the rest of learning from a camera."""

import numpy as np
import pytest
import torch

from rl_lightning import DQN, PPO, PQN, SAC, TD3, InputError
from rl_lightning.experience.augmentation import shift
from tests import toys
from tests.algorithms.running import CAMERA, GRU, fit, policies_differ, small, toy, trained

PENDULUM = {"id": "examples.camera_pendulum:CameraPendulum-v0"}


def test_a_shift_is_a_crop_of_the_image_with_its_edges_repeated():
    images = torch.randint(256, (50, 2, 84, 42, 3), dtype=torch.uint8)
    draws = torch.rand(50, 2, generator=torch.Generator().manual_seed(0))
    padded = np.pad(images.numpy(), [(0, 0), (0, 0), (4, 4), (2, 2), (0, 0)], "edge")
    corners = (draws * torch.tensor([9, 5])).long().tolist()
    crops = [x[:, y0 : y0 + 84, x0 : x0 + 42] for x, (y0, x0) in zip(padded, corners, strict=True)]
    np.testing.assert_array_equal(shift(images, draws, (2, 3)), crops)


@pytest.mark.parametrize("algorithm", [PPO, PQN, DQN, SAC, TD3])
def test_it_changes_what_is_learned_and_not_how_the_policy_acts(algorithm):
    env = toy(toys.Everything, actions="box" if algorithm in (SAC, TD3) else "discrete")
    env |= {"action_masks": True}
    plain, shifted = (trained(algorithm, env=env, network={"augment": x}) for x in (None, "shift"))
    assert policies_differ(plain, shifted)
    shifted.load_state_dict(plain.state_dict())
    seen = {"image": torch.randint(256, (4, 6, 6, 3)).byte(), "position": torch.ones(4, 2)}
    seen["secret"] = torch.ones(4).long()
    assert torch.equal(plain.policy.network(seen).outputs, shifted.policy.network(seen).outputs)


def test_it_is_refused_without_images():
    with pytest.raises(InputError, match=r"network\.augment: shifts images"):
        small(SAC, network={"augment": "shift"})


def test_a_stack_under_a_time_limit_is_stored_once_and_whole_stacks_still_load():
    model = trained(SAC, env=PENDULUM)
    buffer, rows = model.dataset.buffer, torch.arange(60, 70)
    assert buffer.frames["observation"].shape[1:] == (32, 32)
    assert buffer.frames["observation"].dtype == torch.uint8
    state, stacks = buffer.state_dict(), buffer.read(torch.arange(80))["observation"]
    state["columns"]["observation/observation"] = stacks.numpy()
    buffer.load_state_dict(state)
    assert torch.equal(buffer.read(rows)["observation"], stacks[rows])


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_the_critics_alone_train_a_shared_encoder(algorithm):
    model = small(algorithm, env=toy(toys.Everything, actions="box"), network=CAMERA)
    batch = fit(model, keep_batches=True).batches[-1]
    assert not any(isinstance(each, torch.nn.Conv2d) for each in model.critics.modules())
    model.delays_actor = False
    _, metrics = model.loss(batch)
    weight = next(model.policy.network.encoder.parameters())
    by_loss = [
        torch.autograd.grad(metrics[name], weight, retain_graph=True, allow_unused=True)[0]
        for name in ("loss/policy", "loss/value")
    ]
    assert by_loss[0] is None
    assert by_loss[1].any()


def test_a_shared_encoder_is_refused_with_memory():
    with pytest.raises(
        InputError, match=r"network\.shared: cannot be combined with network\.memory"
    ):
        small(SAC, network=GRU | {"shared": True})
