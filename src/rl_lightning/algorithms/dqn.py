"""Deep Q-learning (Mnih et al., 2015), with Double DQN (van Hasselt et al., 2016)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rl_lightning.algorithms.building import (
    DECAYING_LR,
    VALUE_NETWORK,
    check_epsilon,
    refuse_critic_settings,
    why_not_one_choice,
)
from rl_lightning.algorithms.off_policy import OffPolicy
from rl_lightning.core.schedules import Schedule, crossings
from rl_lightning.core.validation import Count, FixedOnOrOff, Fraction, Positive, PositiveFraction
from rl_lightning.engine.config import OptimizerConfig, RuntimeConfig
from rl_lightning.envs.config import EnvLike
from rl_lightning.envs.source import EnvInfo
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.experience.logged.config import DemonstrationsConfig
from rl_lightning.experience.replay.batch import Outputs, ReplayBatch
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.symmetry import SymmetryFunction
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.distributions import hide_illegal
from rl_lightning.networks.freezing import frozen_copy, move_towards
from rl_lightning.networks.heads import Head, QHead, QuantileHead
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.settings.arguments import validated


class DQN(OffPolicy):
    """Deep Q-learning on a replay buffer, with a target network.

    Args:
        env: A Gymnasium id, a function that makes an environment, or the `env` group.
        total_steps: The budget, in env steps over all envs and ranks.
        gamma: The discount.
        epsilon: The chance of a random action after the warm-up.
        double: The online network chooses the next action, and the target network values it.
        huber_delta: The error beyond which the loss is linear; null for the squared error.
        tau: The share of the online weights in a target update; 1 copies them.
        target_every: Env steps between target updates.
        data: Demonstrations to replay, as a share of each batch.
        symmetry: The dotted path of `f(observations, actions)`, which mirrors a batch of both.
    """

    policy: Policy[QHead | QuantileHead]
    head_class: type[Head] = QHead
    supports_memory = True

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
        target_every: Count = 256,
        data: DemonstrationsConfig | None = None,
        symmetry: FixedOnOrOff[SymmetryFunction | None] = None,
        replay: ReplayConfig = ReplayConfig(batch_size=128, steps=32, updates=8, n_steps=3),
        network: NetworkConfig = VALUE_NETWORK,
        optimizer: OptimizerConfig = DECAYING_LR,
        evaluation: EvaluationConfig = EvaluationConfig(),
        runtime: RuntimeConfig = RuntimeConfig(),
    ) -> None:
        refuse_critic_settings(type(self).__name__, network, optimizer)
        check_epsilon(epsilon)
        super().__init__(env, total_steps, gamma, optimizer, evaluation, runtime)
        self.build(network, replay, self.head_class, data, symmetry)
        self.target = frozen_copy(self.policy.network)
        self.schedules["epsilon"] = epsilon
        self.uses_double, self.huber_delta = double, huber_delta
        self.tau, self.target_every = tau, target_every

    @classmethod
    def unfit_for(cls, info: EnvInfo) -> str | None:
        return why_not_one_choice(info) or super().unfit_for(info)

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"actor": self.policy.parameters()}

    def next_actions(self, batch: ReplayBatch, online: Outputs, target: Tensor) -> Tensor:
        """Return the best legal next actions, [batch, 1]. Double DQN asks the online network."""
        values = self.policy.head.values(online.next() if self.uses_double else target)
        return hide_illegal(values, self.policy.mask_of(batch.next_inputs)).argmax(1, True)

    def loss(self, batch: ReplayBatch) -> tuple[Tensor, Tensors]:
        online = batch.through(self.policy.network)
        values_of = self.policy.head.values
        q = values_of(online.now()).gather(1, batch.actions.long()).squeeze(1)
        with torch.no_grad():
            target = batch.through(self.target).next()
            best = self.next_actions(batch, online, target)
            next_values = values_of(target).gather(1, best).squeeze(1)
        loss = self.bellman_loss(q, next_values, batch, self.huber_delta)
        return loss, {"loss/value": loss, "value/mean_q": q.detach().mean()}

    def on_collected(self, steps_before: int) -> None:
        """Make the target updates that fell due during the collection, all at once."""
        if updates := crossings(steps_before, self.env_steps, self.target_every):
            move_towards(self.target, self.policy.network, 1 - (1 - self.tau) ** updates)
