"""Parallelised Q-network (Gallici et al., 2025)."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor, nn

from rl_lightning.algorithms.building import (
    DECAYING_LR,
    OF_POLICY_GRADIENTS,
    UNIT_FREE_NETWORK,
    check_epsilon,
    refuse_critic_settings,
    refuse_non_default,
    why_not_one_choice,
)
from rl_lightning.algorithms.on_policy import inference
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import Count, Fraction
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.engine.config import OptimizerConfig, RuntimeConfig
from rl_lightning.envs.config import EnvLike
from rl_lightning.envs.source import EnvInfo
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.experience.augmentation import images_to_shift
from rl_lightning.experience.rollouts.batches import RolloutBatch
from rl_lightning.experience.rollouts.config import RolloutConfig
from rl_lightning.experience.rollouts.dataset import RolloutDataset, check_sizes
from rl_lightning.experience.rollouts.returns import Returns, RewardStreams
from rl_lightning.functional.losses import value_loss
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.critics import GreedyValue
from rl_lightning.networks.heads import QHead
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.settings.arguments import validated

_ROLLOUT = RolloutConfig(steps=32, gae_lambda=0.9)
_NETWORK = replace(UNIT_FREE_NETWORK, activation="relu", layer_norm=True)


class PQN(Algorithm[RolloutBatch]):
    """Q(λ) on fresh rollouts of many envs. LayerNorm stands in for replay and a target network.

    Q(λ)'s target is the λ-return of V(s) = max Q(s, ·), so `rollout.gae_lambda` is its λ.

    Args:
        env: The `env` group, or for 32 copies just a Gymnasium id or a function that makes one.
        total_steps: The budget, in env steps over all envs and ranks.
        gamma: The discount.
        epsilon: The chance of a random action.
    """

    policy: Policy[QHead]
    head_class, default_num_envs = QHead, 32

    @validated
    def __init__(
        self,
        *,
        env: EnvLike,
        total_steps: Count,
        gamma: Fraction = 0.995,
        epsilon: Fraction | Schedule = Schedule(start=1.0, end=0.05, fraction=0.2),
        rollout: RolloutConfig = _ROLLOUT,
        network: NetworkConfig = _NETWORK,
        optimizer: OptimizerConfig = DECAYING_LR,
        evaluation: EvaluationConfig = EvaluationConfig(every=50_000),
        runtime: RuntimeConfig = RuntimeConfig(epoch_steps=10_000),
    ) -> None:
        refuse_critic_settings(type(self).__name__, network, optimizer)
        refuse_non_default("network", network, OF_POLICY_GRADIENTS, "is for PPO and A2C")
        refuse_non_default("network", network, ("quantiles",), "is for QRDQN and TQC")
        unused = "normalize_advantages", "normalize_returns"
        refuse_non_default("rollout", rollout, unused, "is for PPO and A2C")
        check_epsilon(epsilon)
        super().__init__(env, total_steps, gamma, optimizer, evaluation, runtime)
        info = self.env_info
        check_sizes(rollout, info, network, info.rows)
        self.policy = self.make_policy(network, self.head_class)
        self._images = images_to_shift(network, self.policy.fields)
        self.streams = RewardStreams({}, gamma, rollout.scale_rewards, info)
        self.rollout = replace(rollout, normalize_advantages=False)
        self.schedules["epsilon"] = epsilon

    @classmethod
    def unfit_for(cls, info: EnvInfo) -> str | None:
        if info.reward_size > 1:
            return "the reward is a vector; PPO and A2C can learn from it as streams"
        return why_not_one_choice(info)

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"actor": self.policy.parameters()}

    def make_dataset(self) -> RolloutDataset:
        collector = self.open_collector()
        returns = Returns(
            self.policy,
            GreedyValue(self.policy),
            self.streams,
            (),
            self.rollout,
            envs=collector.num_envs,
            record=self.reporter.metrics.record,
            unit=self.reward_unit,
        )
        dataset = RolloutDataset(
            collector,
            {"": returns},
            self.rollout,
            self.total_steps,
            lambda: inference(self),
            images=self._images,
        )
        dataset.epsilon = self.schedules["epsilon"]
        return dataset

    def loss(self, batch: RolloutBatch) -> tuple[Tensor, Tensors]:
        outputs = self.policy.network(batch.inputs, batch.context("policy")).outputs
        q = self.policy.head.values(outputs).gather(1, batch.actions.long())
        loss = value_loss(q, batch.targets, batch.values)
        return loss, {"loss/value": loss, "value/mean_q": q.detach().mean()}
