"""Learning values from replayed transitions."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor, nn

from rl_lightning.algorithms.building import (
    collected,
    divide,
    refuse_changed,
    refuse_critic_settings,
)
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.envs.adapter import Layout
from rl_lightning.envs.info import EnvInfo
from rl_lightning.experience.collect.collector import Collector
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.replay.dataset import ReplayBatch, ReplayDataset
from rl_lightning.experience.replay.inputs import Inputs
from rl_lightning.experience.replay.ring import Ring
from rl_lightning.functional.value_losses import td_loss, td_target
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.critics import TwinCritics
from rl_lightning.networks.heads import Head

CONTINUOUS_NETWORK = NetworkConfig(
    hidden_sizes=(256, 256), activation="relu", initialization="torch"
)


class OffPolicy(Algorithm[ReplayBatch]):
    dataset: ReplayDataset
    warms_up_with_policy = False
    """Set before a fit whose first weights are worth acting on; else the warm-up is random."""

    @classmethod
    def unfit_for(cls, info: EnvInfo) -> str | None:
        if info.reward_size > 1:
            return "the reward is a vector; PPO and A2C can learn from it as streams"
        return None

    def build(self, network: NetworkConfig, replay: ReplayConfig, head: type[Head]) -> None:
        """Make the policy, and any critics."""
        refuse_changed(
            "network", network, ("memory", "shared", "initial_std"), "is for PPO and A2C"
        )
        self.replay, self.inputs = replay, self._build_networks(network, head)
        stack = self.env_info.frame_stack
        size = Ring.bytes_per_slot(self.inputs.shapes, self.policy.actions.width, stack)
        replay.check_fits(self.env.num_envs, stack, size)

    def _build_networks(self, network: NetworkConfig, head: type[Head]) -> Inputs:
        refuse_critic_settings(type(self).__name__, network)
        self.policy = self.make_policy(network, head)
        return Inputs(self.policy, self.policy.fields)

    def env_layout(self) -> Layout:
        return replace(super().env_layout(), fields=self.inputs.fields)

    def make_dataset(self, collector: Collector) -> ReplayDataset:
        return ReplayDataset(
            collector,
            self.inputs,
            self.replay,
            self.total_steps,
            self.gamma,
            self.schedules.get("epsilon", 0.0),
            self.env_info.frame_stack,
            self.warms_up_with_policy,
        )

    def bellman_loss(
        self,
        values: Tensor,
        next_values: Tensor,
        batch: ReplayBatch,
        huber_delta: float | None = None,
    ) -> Tensor:
        """Fit `values`, [batch] or [critics, batch], to their targets. Errors set priorities."""
        targets = td_target(batch.rewards, batch.discounts, next_values)
        if self.replay.prioritized:
            self.feedback["td_errors"] = (values - targets).abs().view(-1, len(targets)).mean(0)
        return td_loss(values, targets, batch.weights, huber_delta)


class ContinuousControl(OffPolicy):
    """An actor that climbs twin critics."""

    @classmethod
    def unfit_for(cls, info: EnvInfo) -> str | None:
        if info.actions.sizes:
            return "it needs Box actions; PPO and A2C take any, and DQN one Discrete"
        if not info.actions.is_bounded:
            return "it needs actions with finite bounds; PPO and A2C take unbounded ones"
        return super().unfit_for(info)

    def _build_networks(self, network: NetworkConfig, head: type[Head]) -> Inputs:
        actor, critic = divide(network, self.env_info)
        self.policy = self.make_policy(actor, head)
        self.critics = TwinCritics(self.policy, critic)
        self.critic_normalizer = critic.normalizer(self.policy)
        fields = collected(self.env_info, [*self.policy.fields, *critic.fields])
        return Inputs(self.policy, fields, self.critic_normalizer)

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"actor": self.policy.parameters(), "critic": self.critics.parameters()}
