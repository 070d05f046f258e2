"""Soft actor-critic (Haarnoja et al., 2018)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rl_lightning.algorithms.off_policy import CONTINUOUS_NETWORK, ContinuousControl
from rl_lightning.core.validation import (
    Count,
    Fixed,
    Fraction,
    Positive,
    PositiveFraction,
    Real,
    SettingError,
)
from rl_lightning.engine.config import OptimizerConfig, RuntimeConfig
from rl_lightning.envs.config import EnvLike
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.experience.logged.config import DemonstrationsConfig
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.functional.losses import lower_of_two
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.freezing import frozen_copy
from rl_lightning.networks.heads import SquashedHead
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.settings.arguments import validated


class SAC(ContinuousControl):
    """A squashed Gaussian policy that maximises return plus entropy.

    Args:
        env: A Gymnasium id, a function that makes an environment, or the `env` group.
        total_steps: The budget, in env steps over all envs and ranks.
        gamma: The discount.
        temperature: α, the weight of entropy; its starting value if it is learned.
        learn_temperature: Adjust α to hold the entropy at its target.
        target_entropy: Null for minus the number of action dimensions.
        tau: The share of the critics' weights that their targets take on at each update.
        data: Demonstrations to replay, as a share of each batch.
    """

    policy: Policy[SquashedHead]
    head_class, supports_memory = SquashedHead, True

    @validated
    def __init__(
        self,
        *,
        env: EnvLike,
        total_steps: Count,
        gamma: Fraction = 0.99,
        temperature: Fixed[Positive] = 1.0,
        learn_temperature: Fixed[bool] = True,
        target_entropy: Real | None = None,
        tau: PositiveFraction = 0.005,
        data: DemonstrationsConfig | None = None,
        replay: ReplayConfig = ReplayConfig(),
        network: NetworkConfig = CONTINUOUS_NETWORK,
        optimizer: OptimizerConfig = OptimizerConfig(lr=1e-3),
        evaluation: EvaluationConfig = EvaluationConfig(),
        runtime: RuntimeConfig = RuntimeConfig(),
    ) -> None:
        if target_entropy is not None and not learn_temperature:
            raise SettingError("target_entropy", "contradicts learn_temperature: false")
        super().__init__(env, total_steps, gamma, optimizer, evaluation, runtime)
        self.build(network, replay, self.head_class, data)
        self.target_critics, self.tau = frozen_copy(self.critics), tau
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)), learn_temperature)
        width = self.policy.actions.width
        self.target_entropy = -width if target_entropy is None else target_entropy

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        return super().parameters_by_role() | {"other": [self.log_temperature]}

    def actor_value(self, q: Tensor) -> Tensor:
        """What the actor climbs: the lower of two critics, or the mean of more."""
        return q.amin(0) if len(q) <= 2 else q.mean(0)

    def critic_loss(self, q: Tensor, next_q: Tensor, bonus: Tensor, batch: ReplayBatch) -> Tensor:
        """`bonus` is for the entropy at the next observation."""
        return self.bellman_loss(q, lower_of_two(next_q) + bonus, batch)

    def loss(self, batch: ReplayBatch) -> tuple[Tensor, Tensors]:
        temperature = self.log_temperature.detach().exp()
        sample = self.policy.head.sample_with_log_prob
        noise, next_noise = torch.randn(2, *batch.actions.shape, device=batch.actions.device)
        actor, history = batch.through(self.policy.network), self.critic_history(batch)
        actions, log_probs = sample(actor.now(), noise)
        value = self.actor_value(self.critics.frozen(batch.inputs, actions, history))
        actor_loss = (temperature * log_probs - value).mean()

        next_actions, next_log_probs = sample(actor.next(), next_noise)
        next_q = self.target_q(batch, next_actions)
        q = self.critics(batch.inputs, batch.actions, history)
        critic_loss = self.critic_loss(q, next_q, -temperature * next_log_probs, batch)

        entropy = -log_probs.detach().mean()
        loss = actor_loss + critic_loss
        if self.log_temperature.requires_grad:
            loss = loss + self.log_temperature * (entropy - self.target_entropy)
        return loss, {
            "loss/policy": actor_loss,
            "loss/value": critic_loss,
            "policy/entropy": entropy,
            "policy/temperature": temperature,
            "value/mean_q": q.detach().mean(),
        }

    def update_targets(self) -> None:
        self.update_target_critics(self.tau)
