"""Deep Q-learning (Mnih et al., 2015), with Double DQN (van Hasselt et al., 2016)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rl_lightning.algorithms.building import refuse_critic_settings
from rl_lightning.algorithms.off_policy import OffPolicy
from rl_lightning.core.arguments import validated
from rl_lightning.core.schedules import Schedule, crossings
from rl_lightning.core.settings import Count, Fraction, Positive, PositiveFraction, SettingError
from rl_lightning.engine.config import OptimizerConfig, RuntimeConfig
from rl_lightning.envs.config import EnvLike
from rl_lightning.envs.info import EnvInfo
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.replay.dataset import ReplayBatch
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.distributions import hide_illegal
from rl_lightning.networks.freezing import frozen_copy, move_towards
from rl_lightning.networks.heads import QHead
from rl_lightning.networks.network import Network
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy


class DQN(OffPolicy):
    """Q-learning on replayed transitions, against a target network.

    Args:
        env: A Gymnasium id, a function that makes an environment, or the `env` group.
        total_steps: The budget, in env steps over all envs and ranks.
        gamma: The discount.
        epsilon: The chance of a random action after the warm-up.
        double: The online network chooses the next action, and the target network values it.
        huber_delta: The error beyond which the loss is linear; null for the squared error.
        tau: The share of the online weights in a target update; 1 copies them.
        target_every: Env steps between target updates.
    """

    policy: Policy[QHead]

    @validated
    def __init__(
        self,
        *,
        env: EnvLike,
        total_steps: Count,
        gamma: Fraction = 0.99,
        epsilon: Fraction | Schedule = Schedule(start=1.0, end=0.05, fraction=0.2),
        double: bool = True,
        huber_delta: Positive | None = 1.0,
        tau: PositiveFraction = 1.0,
        target_every: Count = 500,
        replay: ReplayConfig = ReplayConfig(batch_size=64, steps=4),
        network: NetworkConfig = NetworkConfig(activation="relu", initialization="torch"),
        optimizer: OptimizerConfig = OptimizerConfig(lr=1e-3),
        evaluation: EvaluationConfig = EvaluationConfig(),
        runtime: RuntimeConfig = RuntimeConfig(),
    ) -> None:
        refuse_critic_settings(type(self).__name__, network, optimizer)
        if isinstance(epsilon, Schedule) and max(epsilon.start, epsilon.end) > 1:
            raise SettingError("epsilon", "is a probability, so it should stay from 0 to 1")
        super().__init__(env, total_steps, gamma, optimizer, evaluation, runtime)
        self.build(network, replay, QHead)
        self.target = frozen_copy(self.policy.network)
        self.schedules["epsilon"] = epsilon
        self.uses_double, self.huber_delta = double, huber_delta
        self.tau, self.target_every = tau, target_every

    @classmethod
    def unfit_for(cls, info: EnvInfo) -> str | None:
        if info.actions.continuous_size:
            return "it needs a Discrete action; SAC and TD3 take Box actions, and PPO and A2C any"
        if len(info.actions.sizes) > 1:
            return "it needs a single Discrete action; PPO and A2C take several"
        return super().unfit_for(info)

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"actor": self.policy.parameters()}

    def _values(self, network: Network, inputs: Tensors) -> Tensor:
        return self.policy.head.values(network(inputs).outputs)

    def _next_values(self, inputs: Tensors) -> Tensor:
        values, mask = self._values(self.target, inputs), self.policy.mask_of(inputs)
        if not self.uses_double:
            return hide_illegal(values, mask).amax(1)
        best = hide_illegal(self._values(self.policy.network, inputs), mask).argmax(1, True)
        return values.gather(1, best).squeeze(1)

    def loss(self, batch: ReplayBatch) -> tuple[Tensor, Tensors]:
        all_values = self._values(self.policy.network, batch.inputs)
        values = all_values.gather(1, batch.actions.long()).squeeze(1)
        with torch.no_grad():
            next_values = self._next_values(batch.next_inputs)
        loss = self.bellman_loss(values, next_values, batch, self.huber_delta)
        return loss, {"loss/value": loss, "value/mean_q": values.detach().mean()}

    def on_cycle_start(self) -> None:
        """The target updates that fall among the coming steps, which see the same weights."""
        super().on_cycle_start()
        before = self.env_steps
        if updates := crossings(before, before + self.dataset.cycle_steps, self.target_every):
            move_towards(self.target, self.policy.network, 1 - (1 - self.tau) ** updates)
