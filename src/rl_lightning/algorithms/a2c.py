"""Advantage actor-critic (Mnih et al., 2016), with synchronous environments."""

from torch import Tensor

from rl_lightning.algorithms.building import DECAYING_LR, UNIT_FREE_NETWORK
from rl_lightning.algorithms.on_policy import OnPolicy
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import (
    Count,
    Fixed,
    FixedOnOrOff,
    Fraction,
    NonNegative,
    SettingError,
)
from rl_lightning.engine.config import OptimizerConfig, RuntimeConfig
from rl_lightning.envs.config import EnvLike
from rl_lightning.evaluation.config import CostLimits, EvaluationConfig
from rl_lightning.experience.logged.config import ImitationConfig
from rl_lightning.experience.rollouts.batches import RolloutBatch
from rl_lightning.experience.rollouts.config import RewardStream, RolloutConfig
from rl_lightning.functional.losses import policy_gradient_loss, value_loss
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.normalization import Tensors
from rl_lightning.settings.arguments import validated
from rl_lightning.spaces.controller import ControllerConfig

_ROLLOUT = RolloutConfig(steps=16, epochs=1, minibatch_size=None, scale_rewards=True)


class A2C(OnPolicy):
    """Advantage actor-critic: one policy-gradient step on each short rollout.

    Args:
        env: The `env` group, or for 16 copies just a Gymnasium id or a function that makes one.
        total_steps: The budget, in env steps over all envs and ranks.
        gamma: The discount.
        value_weight: Weight of the value loss.
        entropy_weight: Weight of the entropy bonus.
        streams: Named rewards, each with a value head. Empty for the environment's one reward.
        limits: By key of `info`, the most that the mean of its sum over an episode may be.
        controller: A controller of your own, to which the policy learns a bounded correction.
        data: Demonstrations, for a cloning term or a stream with `source: imitation`.
    """

    default_num_envs = 16

    @validated
    def __init__(
        self,
        *,
        env: EnvLike,
        total_steps: Count,
        gamma: Fraction = 0.99,
        value_weight: NonNegative = 0.5,
        entropy_weight: NonNegative | Schedule = 0.0,
        streams: dict[str, RewardStream] = {},  # noqa: B006
        limits: Fixed[CostLimits] = {},  # noqa: B006
        data: FixedOnOrOff[ImitationConfig | None] = None,
        controller: Fixed[ControllerConfig | None] = None,
        rollout: RolloutConfig = _ROLLOUT,
        network: NetworkConfig = UNIT_FREE_NETWORK,
        optimizer: OptimizerConfig = DECAYING_LR,
        evaluation: EvaluationConfig = EvaluationConfig(),
        runtime: RuntimeConfig = RuntimeConfig(),
    ) -> None:
        if key := rollout.reusing_key:
            problem = "reuses samples, which A2C cannot correct; PPO can"
            raise SettingError(f"rollout.{key}", problem)
        super().__init__(
            env, total_steps, gamma, optimizer, evaluation, runtime, limits, controller
        )
        self.build(network, rollout, streams, data)
        self.schedules["entropy_weight"] = entropy_weight
        self.value_weight = value_weight

    def loss(self, batch: RolloutBatch) -> tuple[Tensor, Tensors]:
        prediction = self.predict(batch)
        log_probs = prediction.distribution.log_prob(batch.actions)
        actor_loss = policy_gradient_loss(log_probs, batch.advantages)
        critic_loss = value_loss(prediction.values, batch.targets, batch.values)
        return self.total_loss(actor_loss, critic_loss, prediction, batch)
