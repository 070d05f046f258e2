"""Implicit Q-learning (Kostrikov et al., 2022)."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from rl_lightning.algorithms.building import (
    VALUE_NETWORK,
    collected,
    refuse_non_default,
    refuse_q_critic_settings,
    split_actor_critic,
)
from rl_lightning.algorithms.offline import OFFLINE_RUNTIME, Offline
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import (
    Count,
    Fixed,
    Fraction,
    NonNegative,
    PositiveFraction,
    SettingError,
)
from rl_lightning.engine.config import OptimizerConfig, RuntimeConfig
from rl_lightning.envs.config import EnvLike
from rl_lightning.envs.source import EnvInfo
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.experience.logged.config import DataConfig
from rl_lightning.experience.logged.dataset import LoggedBatch
from rl_lightning.experience.transitions import Inputs
from rl_lightning.functional.losses import advantage_weights, expectile_loss, td_target
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.critics import action_features
from rl_lightning.networks.freezing import frozen_copy, polyak_update
from rl_lightning.networks.normalization import Tensors
from rl_lightning.settings.arguments import validated


class IQL(Offline):
    """Implicit Q-learning, for offline RL.

    It learns the value of the better logged actions, and clones those. It never values an action
    that was not logged.

    Args:
        data: The `data` group, or just its source.
        env: To evaluate on and to take the spaces from. Without one, the data gives the spaces.
        total_steps: The budget, in updates. Every other count of steps is in updates too.
        gamma: The discount.
        expectile: Of Q that V learns: 0.5 is the logged policy's value, and 1 its best action's.
        inverse_temperature: β in the cloning weight exp(β A); 0 is plain cloning.
        normalize_advantages: Divide A by its root mean square in the batch, so that β suits any
            reward.
        scale_rewards: Divide rewards by their root mean square. Logged values are scaled back.
        tau: The share of the critics' weights that their targets take on at each update.
    """

    held_out_loss_is_comparable = False
    """Its targets move, and depend on the settings."""

    @validated
    def __init__(
        self,
        *,
        data: DataConfig,
        env: EnvLike | None = None,
        total_steps: Count,
        gamma: Fraction = 0.99,
        expectile: PositiveFraction = 0.7,
        inverse_temperature: NonNegative = 3.0,
        normalize_advantages: bool = True,
        scale_rewards: Fixed[bool] = True,
        tau: PositiveFraction = 0.02,
        network: NetworkConfig = VALUE_NETWORK,
        optimizer: OptimizerConfig = OptimizerConfig(
            lr=Schedule(kind="cosine", start=1e-3, end=0.0)
        ),
        evaluation: EvaluationConfig = EvaluationConfig(every=2_000),
        runtime: RuntimeConfig = OFFLINE_RUNTIME,
    ) -> None:
        if expectile == 1:
            raise SettingError("expectile", "should be below 1, or nothing holds the value down")
        refuse_non_default("network", network, ["memory"], "is for BC, PPO and A2C")
        refuse_non_default("network", network, ["shared", "initial_action"], "is for PPO and A2C")
        refuse_q_critic_settings(network)
        super().__init__(data, env, total_steps, gamma, optimizer, evaluation, runtime)
        actor, critic = split_actor_critic(network, self.env_info)
        self.policy = self.make_policy(actor, self.head_class)
        width = self.policy.actions.noise_size
        self.critics = nn.ModuleList(critic.network(1, width) for _ in range(2))
        self.value = critic.network(1)
        self.target_critics, self.tau = frozen_copy(self.critics), tau
        self.critic_normalizer = critic.normalizer(self.policy)
        fields = collected(self.env_info, [*self.policy.fields, *critic.fields])
        self.read_data(Inputs(self.policy, fields, self.critic_normalizer), transitions=True)
        self.expectile, self.inverse_temperature = expectile, inverse_temperature
        self.normalizes_advantages = normalize_advantages
        self._data_unit = _root_mean_square(self._steps.rewards) if scale_rewards else 1.0
        if self.reward_unit and scale_rewards:  # a parent's replaces it, with its critics
            self.reward_unit.observe(torch.tensor([self._data_unit], dtype=torch.float64))

    @property
    def _reward_scale(self) -> Tensor | float:
        """What rewards are divided by. A tensor stays one, as a graph cannot read its number."""
        return self.reward_unit.size if self.reward_unit else self._data_unit

    @property
    def value_unit(self) -> float:
        return float(self._reward_scale)

    @classmethod
    def unfit_for(cls, info: EnvInfo) -> str | None:
        if info.reward_size > 1:
            return "the reward is a vector; BC needs no reward"
        return None

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        critics = [*self.critics.parameters(), *self.value.parameters()]
        return {"actor": self.policy.parameters(), "critic": critics}

    def loss(self, batch: LoggedBatch) -> tuple[Tensor, Tensors]:
        inputs = batch.inputs
        actions = action_features(batch.actions, self.policy)

        def q_of(critics: nn.ModuleList) -> Tensor:
            return torch.cat([critic(inputs, actions=actions).outputs for critic in critics], 1)

        with torch.no_grad():
            target_q = q_of(self.target_critics).amin(1)
            next_values = self.value(batch.next_inputs).outputs.squeeze(1)
            rewards = batch.columns["rewards"] / self._reward_scale
            targets = td_target(rewards, batch.columns["discounts"], next_values)
        q = q_of(self.critics)
        q_loss = mse_loss(q, targets[:, None].expand_as(q))
        values = self.value(inputs).outputs.squeeze(1)
        value_loss = expectile_loss(values, target_q, self.expectile)

        advantages = target_q - values.detach()
        if self.normalizes_advantages:
            advantages = advantages / (advantages.square().mean().sqrt() + 1e-8)
        weights = advantage_weights(advantages, self.inverse_temperature)
        outputs = self.policy.network(inputs).outputs
        distribution = self.policy.distribution(outputs, inputs)
        actor_loss = -(weights * distribution.log_prob(batch.actions)).mean()
        return actor_loss + q_loss + value_loss, {
            "loss/policy": actor_loss,
            "loss/q": q_loss,
            "loss/value": value_loss,
            "value/mean_q": q.detach().mean(),
            "value/mean_v": values.detach().mean(),
        }

    def update_targets(self) -> None:
        polyak_update(self.target_critics, self.critics, self.tau)


def _root_mean_square(rewards: np.ndarray) -> float:
    total = np.einsum("i,i", rewards, rewards, dtype=np.float64)  # which makes no copy
    return float(np.sqrt(total / len(rewards))) or 1.0
