"""Learning values from replayed transitions."""

from collections.abc import Iterable

from torch import Tensor, nn

from rl_lightning.core.settings import SettingError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.envs.info import EnvInfo
from rl_lightning.experience.collect.collector import Collector
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.replay.dataset import ReplayBatch, ReplayDataset, stored_shapes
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

    @classmethod
    def unfit_for(cls, info: EnvInfo) -> str | None:
        if info.reward_size > 1:
            return "the reward is a vector; PPO and A2C can learn from it as streams"
        return None

    def build(self, network: NetworkConfig, replay: ReplayConfig, head: type[Head]) -> None:
        """Make the policy."""
        standard = NetworkConfig()
        for key in ("memory", "shared", "initial_std"):
            if getattr(network, key) != getattr(standard, key):
                raise SettingError(f"network.{key}", "is for PPO and A2C")
        self.policy, self.replay = self.make_policy(network, head), replay
        stack = self.env_info.frame_stack
        size = Ring.bytes_per_slot(stored_shapes(self.policy), self.policy.actions.width, stack)
        replay.check_fits(self.env.num_envs, stack, size)

    def make_dataset(self, collector: Collector) -> ReplayDataset:
        return ReplayDataset(
            collector,
            self.policy,
            self.replay,
            self.total_steps,
            self.gamma,
            self.schedules.get("epsilon", 0.0),
            self.env_info.frame_stack,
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

    def build(self, network: NetworkConfig, replay: ReplayConfig, head: type[Head]) -> None:
        """Make the policy and the critics."""
        super().build(network, replay, head)
        self.critics = TwinCritics(self.policy)

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"actor": self.policy.parameters(), "critic": self.critics.parameters()}
