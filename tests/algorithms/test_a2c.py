import lightning
import pytest
import torch

from rl_lightning import A2C, InputError
from tests import toys
from tests.algorithms.running import fit, small, toy


def test_each_rollout_comes_from_the_latest_weights():
    class Version(lightning.Callback):
        """After update n, the policy is certain to take action n."""

        def on_train_start(self, trainer, model):
            self.on_train_batch_end(trainer, model)

        @torch.no_grad()
        def on_train_batch_end(self, trainer, model, *_):
            model.policy.network.output.bias.copy_(100 * torch.eye(4)[trainer.global_step])

    env = toy(toys.Constant, action_space=toys.spaces.Discrete(4))
    watch = fit(small(A2C, env=env, total_steps=48), Version(), keep_batches=True)
    assert [batch.actions.unique().tolist() for batch in watch.batches] == [[0], [1], [2]]


def test_actor_and_critic_have_a_rate_and_a_clip_each():
    optimizer = {"name": "SGD", "lr": 1, "critic_lr": 2, "actor_clip": 1e-2, "critic_clip": 3e-2}
    model = small(A2C, optimizer=optimizer, total_steps=16)
    networks = model.policy, model.critic
    before = [torch.nn.utils.parameters_to_vector(each.parameters()) for each in networks]
    fit(model)
    after = [torch.nn.utils.parameters_to_vector(each.parameters()) for each in networks]
    moves = [(new - old).norm().item() for new, old in zip(after, before, strict=True)]
    assert moves == pytest.approx([1e-2, 6e-2], rel=1e-3)


@pytest.mark.parametrize("rollout", [{"epochs": 2}, {"window": 100}, {"updates": 2}], ids=str)
def test_reusing_samples_is_refused(rollout):
    with pytest.raises(InputError, match=f"rollout.{next(iter(rollout))}: .* PPO can"):
        small(A2C, rollout=rollout)
