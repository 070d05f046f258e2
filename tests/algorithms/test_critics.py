"""Critics that see more than the actor, are larger, or are many."""

import numpy as np
import pytest
import torch

from rl_lightning import PPO, SAC, InputError, load_policy
from rl_lightning.functional.losses import min_q, quantile_losses, truncated_quantiles
from tests import toys
from tests.algorithms.running import GRU, PRIVILEGED, SEQUENCES, fit, small, toy


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_the_critic_has_keys_of_its_own_and_the_saved_policy_needs_none(algorithm, tmp_path):
    env = toy(toys.Everything, actions="box")
    model = small(algorithm, env=env, network=PRIVILEGED, total_steps=32)
    batch = fit(model, save_to=tmp_path / "last.ckpt", keep_batches=True).batches[-1]
    critic, normalizer = (
        (model.critic.body, model.critic.normalizer)
        if algorithm is PPO
        else (model.critics[0], model.critic_normalizer)
    )
    assert critic.encoder.keys == ["position", "secret"]
    assert [layer.norm.normalized_shape for layer in critic.hidden] == [(8,), (8,)]
    assert normalizer.by_key()["position"].count == 32
    assert batch.inputs["position"][:, 0].min() < 0  # a time, so it was normalised
    action = load_policy(tmp_path / "last.ckpt").act({"image": np.zeros((6, 6, 3), np.uint8)})
    assert action in toys.LINE


def test_an_encoder_of_the_critics_alone_stays_out_of_the_policy():
    encoders = {"image": {"class_path": "examples.encoder.Silhouettes"}}
    network = {"observation_keys": ["position"], "critic_observation_keys": ["image"]}
    model = small(PPO, env=toy(toys.Everything), network=network | {"encoders": encoders})
    assert type(model.critic.body.encoder[0].module).__name__ == "Silhouettes"
    assert not model.policy.has_own_parts


def test_a_shared_critic_has_no_layers_to_size():
    with pytest.raises(InputError, match=r"network\.critic_hidden_sizes: contradicts shared"):
        small(PPO, network={"shared": True, "critic_hidden_sizes": [8]})


def test_the_actors_loss_does_not_move_the_critics_memory():
    model = small(SAC, network=GRU, replay=SEQUENCES, total_steps=32)
    _, terms = model.loss(fit(model, keep_batches=True).batches[-1])
    weight = model.critic_memory.memory.cell.weight_hh
    options = {"retain_graph": True, "allow_unused": True}
    assert torch.autograd.grad(terms["loss/policy"], weight, **options) == (None,)
    assert torch.autograd.grad(terms["loss/value"], weight)[0].any()


def test_many_critics_are_as_pessimistic_as_a_random_pair():
    torch.manual_seed(0)
    lows = [float(min_q(torch.tensor([[0.0], [1.0], [2.0]]))) for _ in range(300)]
    assert set(lows) == {0, 1}
    assert np.mean(lows) == pytest.approx(1 / 3, abs=0.08)


def test_the_highest_quantiles_of_all_critics_are_dropped():
    quantiles = torch.tensor([[[1.0, 2.0, 3.0]], [[0.0, 8.0, 9.0]]])
    assert truncated_quantiles(quantiles, 1).tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("delta", "sizes"), [(None, (3, 0.5)), (1.0, (2.5, 0.125)), (2.0, (2, 0.0625))]
)
def test_the_quantile_loss_weights_each_side_by_its_midpoint(delta, sizes):
    """The quantile at τ = ¼ is 3 too low, and the one at τ = ¾ is 0.5 too high."""
    losses = quantile_losses(torch.tensor([[0.0, 3.5]]), torch.tensor([[3.0]]), delta)
    assert losses.tolist() == pytest.approx([(0.25 * sizes[0] + (1 - 0.75) * sizes[1]) / 2])
