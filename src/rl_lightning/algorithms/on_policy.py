"""An actor and a critic that learn from fresh rollouts."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from rl_lightning.algorithms.building import (
    collected,
    divide,
    refuse_changed,
    refuse_q_critic_settings,
    start_from,
)
from rl_lightning.algorithms.objectives.curiosity import Curiosity
from rl_lightning.algorithms.objectives.imitation import imitation_objectives
from rl_lightning.core.errors import InputError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.experience.logged.config import ImitationConfig
from rl_lightning.experience.rollouts.annotate import Annotator, Objective, Prediction
from rl_lightning.experience.rollouts.config import RewardStream, RolloutConfig
from rl_lightning.experience.rollouts.dataset import RolloutDataset, sequence_length
from rl_lightning.experience.rollouts.minibatches import RolloutBatch
from rl_lightning.experience.rollouts.streams import RewardStreams
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.critics import ValueCritic
from rl_lightning.networks.distributions import Distribution
from rl_lightning.networks.encoders import in_eval_mode
from rl_lightning.networks.heads import StochasticHead
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.layout import Layout


@contextmanager
def inference(algorithm: Algorithm[RolloutBatch], *critics: ValueCritic) -> Iterator[None]:
    """The precision of `training_step`. In any other, the first ratio would not be 1."""
    policy = algorithm.policy
    has_modes = policy.has_own_parts or any(critic.config.own_parts for critic in critics)
    with (
        torch.no_grad(),
        algorithm.trainer.precision_plugin.train_step_context(),
        in_eval_mode(policy, *critics) if has_modes else nullcontext(),
    ):
        yield


class OnPolicy(Algorithm[RolloutBatch]):
    policy: Policy[StochasticHead]
    dataset: RolloutDataset
    value_weight: float
    _keeps_means_inside = False
    head_class, default_num_envs = StochasticHead, 8

    def build(
        self,
        network: NetworkConfig,
        rollout: RolloutConfig,
        streams: Mapping[str, RewardStream],
        data: ImitationConfig | None = None,
        head: type[StochasticHead] | None = None,
    ) -> None:
        """Make the policy and the critic."""
        refuse_changed("network", network, ("quantiles",), "is for QRDQN and TQC")
        refuse_changed("network", network, ("critics",), "is for SAC, TD3 and TQC")
        refuse_q_critic_settings(network)
        if not (head := head or self.head_class).has_distribution:
            raise InputError(f"{head.__name__} gives no distribution; subclass StochasticHead")
        info, self.rollout = self.env_info, rollout
        sequence_length(rollout, info.rows, network.memory is not None, info.observation_bytes)
        actor, critic = divide(network, info)
        self.policy = self.make_policy(actor, head)
        if network.initial_action is not None:
            start_from(self.policy, network.initial_action)
        self.streams = RewardStreams(streams, self.gamma, rollout.scale_rewards, info, self.limits)
        if self.streams.info_keys:
            self.rule_out_compiled("the compiled version has no info for the streams to read")
        self.critic = ValueCritic(self.policy, len(self.streams.names), critic)
        actions = self.policy.actions
        has_bounds = actions.continuous_size and actions.is_bounded and not actions.simplex
        self._keeps_means_inside = bool(self.limits and has_bounds)
        self.objectives = nn.ModuleDict()
        if self.streams.has_curiosity:
            self.objectives["curiosity"] = Curiosity(self.policy.fields)
        self.objectives.update(imitation_objectives(data, self.policy, self.streams.has_imitation))
        if data is not None and "cloning" in self.objectives:
            self.schedules["cloning_weight"] = data.cloning_weight

    def predict(self, batch: RolloutBatch) -> Prediction:
        outputs, features, _ = self.policy.network(batch.inputs, batch.context("policy"))
        values, _ = self.critic(batch.inputs, features, batch.context("critic"))
        distribution = self.policy.distribution(outputs, batch.inputs)
        return Prediction(batch.inputs, features, distribution, values)

    def total_loss(
        self, actor_loss: Tensor, critic_loss: Tensor, prediction: Prediction, batch: RolloutBatch
    ) -> tuple[Tensor, Tensors]:
        """actor + value weight × critic − entropy weight × entropy + each objective that is on"""
        loss = actor_loss.add(critic_loss, alpha=self.value_weight)
        metrics = {"loss/policy": actor_loss, "loss/value": critic_loss}
        rewards_entropy = self.schedules["entropy_weight"] != 0
        if rewards_entropy or batch.ends_pass:
            metrics["policy/entropy"] = prediction.distribution.entropy().mean()
        if rewards_entropy:
            loss = loss - self.now["entropy_weight"] * metrics["policy/entropy"]
        if self._keeps_means_inside:
            loss = loss + self._beyond_bounds(prediction.distribution)
        for name, objective in self.objectives.items():
            term, its_metrics = objective(prediction, batch.columns)
            if name == "cloning":
                term = self.now["cloning_weight"] * term
            loss, metrics = loss + term, metrics | its_metrics
        return loss, metrics

    def _beyond_bounds(self, distribution: Distribution) -> Tensor:
        """A mean that ran past a bound before the multiplier rose would get no gradient back."""
        actions = self.policy.actions
        means = distribution.parameters()[:, actions.mask_size : actions.noise_size]
        return (means.abs() - 1).relu().square().sum(1).mean()

    def inference(self) -> AbstractContextManager[None]:
        return inference(self, self.critic)

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        return {
            "actor": self.policy.parameters(),
            "critic": self.critic.parameters(),
            "other": self.objectives.parameters(),
        }

    def _objectives(self) -> list[Objective]:
        return cast(list[Objective], list(self.objectives.values()))

    def outside_files(self) -> dict[str, int]:
        checksums = [x.data_checksum for x in self._objectives() if x.data_checksum is not None]
        return super().outside_files() | ({"data.source": checksums[0]} if checksums else {})

    def env_layout(self) -> Layout:
        readers: list[Any] = [self.policy, self.critic, *self._objectives()]
        fields = collected(self.env_info, [field for each in readers for field in each.fields])
        layout = super().env_layout()
        return replace(
            layout, fields=fields, info_rewards=self.streams.info_keys + layout.info_rewards
        )

    def make_dataset(self) -> RolloutDataset:
        collector = self.open_collector()
        networks = self.policy, self.critic, self.streams, self._objectives()
        record, unit = self.reporter.metrics.record, self.reward_unit
        annotate = Annotator(*networks, self.rollout, collector.num_envs, record, unit)
        return RolloutDataset(collector, annotate, self.rollout, self.total_steps, self.inference)
