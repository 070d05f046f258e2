"""Learning values from replayed transitions."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from rl_lightning.algorithms.building import (
    OF_POLICY_GRADIENTS,
    collected,
    refuse_critic_settings,
    refuse_non_default,
    split_actor_critic,
)
from rl_lightning.core.distributed import gather
from rl_lightning.core.validation import SettingError, check_memory
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.envs.config import TASK_BACKENDS
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.augmentation import images_to_shift
from rl_lightning.experience.logged.config import DemonstrationsConfig
from rl_lightning.experience.logged.formats import open_logs
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.experience.replay.buffer import ReplayBuffer
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.replay.dataset import ReplayDataset, stored_state_size
from rl_lightning.experience.replay.hindsight import Hindsight, goal_fields
from rl_lightning.experience.replay.sampling import Demonstrations
from rl_lightning.experience.symmetry import Symmetry, SymmetryFunction
from rl_lightning.experience.transitions import Inputs
from rl_lightning.functional.losses import (
    lower_distribution,
    min_q,
    project,
    quantile_losses,
    td_loss,
    td_target,
)
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.critics import CriticSpec, QCritics
from rl_lightning.networks.encoders import ENCODED
from rl_lightning.networks.freezing import frozen_copy, move_towards
from rl_lightning.networks.heads import Head
from rl_lightning.networks.layers import normalize_weights
from rl_lightning.networks.normalization import ReturnUnit
from rl_lightning.spaces.actions import Actions, within_bounds
from rl_lightning.spaces.fields import Field
from rl_lightning.spaces.layout import Layout


class OffPolicy(Algorithm[ReplayBatch]):
    """The base of every algorithm with a replay buffer."""

    dataset: ReplayDataset
    supports_memory = False
    """Set where the loss runs its networks by `batch.through(network)`."""
    has_quantiles = False
    """Set where values are distributions, of `network.quantiles` quantiles."""

    @classmethod
    def unfit_for(cls, info: EnvInfo) -> str | None:
        if info.reward_size > 1:
            return "the reward is a vector; PPO and A2C can learn from it as streams"
        return None

    def build(
        self,
        network: NetworkConfig,
        replay: ReplayConfig,
        head: type[Head],
        data: DemonstrationsConfig | None = None,
        symmetry: SymmetryFunction | None = None,
    ) -> None:
        """Make the policy, and any critics."""
        self._check_settings(network, replay)
        self.refuse_with_controller(
            {"data": data, "symmetry": symmetry, "replay.hindsight": replay.hindsight}
        )
        if data is not None and network.memory is not None:
            problem = "cannot be combined with network.memory; start from BC with --init_from"
            raise SettingError("data", problem)
        for key, setting in {"data": data, "replay.hindsight": replay.hindsight}.items():
            if self.limits and setting is not None:
                raise SettingError(
                    key, "cannot be combined with limits, as its steps have no costs"
                )
        burn_in = max(replay.burn_in, network.window)
        replay = replace(replay.for_envs(self.env_info.rows), burn_in=burn_in)
        info, self.replay, inputs = self.env_info, replay, self._build_networks(network, head)
        self._images = images_to_shift(network, inputs.fields)
        self._symmetry = None
        if symmetry is not None:
            self._symmetry = Symmetry(symmetry, info, self.policy.actions)
            inputs = inputs.with_fields(collected(info, [*inputs.fields, *self._symmetry.fields]))
        if replay.hindsight is not None:
            goals = goal_fields(info, self.env.name, self.policy.fields)
            inputs = inputs.with_fields(collected(info, [*inputs.fields, *goals]))
        self._inputs, stack = inputs, info.frame_stack
        replay.check_fits(info.rows, stack, network.memory is not None)
        size = partial(ReplayBuffer.bytes_per_step, inputs.shapes, self.policy.actions.width)
        replay.check_size(size(stack, stored_state_size(self.policy)), size())
        self._reward_clip = clip = self.env.reward_clip or info.reward_clip
        self.demonstrations = None
        if data is not None:
            logs = open_logs(data, self.env.duration)
            self.demonstrations = Demonstrations(data, logs, self.policy, inputs.fields, clip)

    def _check_settings(self, network: NetworkConfig, replay: ReplayConfig) -> None:
        refuse_non_default("network", network, OF_POLICY_GRADIENTS, "is for PPO and A2C")
        if not self.supports_memory:
            problem = f"needs a loss that reads sequences, which {type(self).__name__} lacks"
            refuse_non_default("network", network, ("memory",), problem)
        if self.has_quantiles:
            refuse_non_default("network", network, ("atoms",), "is for SAC and TD3")
            check_memory("network.quantiles", 16 * replay.batch_size * network.quantiles**2)
        else:
            refuse_non_default("network", network, ("quantiles",), "is for QRDQN and TQC")
        if replay.noise_steps is not None and self.env_info.actions.sizes:
            raise SettingError("replay.noise_steps", "is for Box actions: SAC, TD3 and TQC")

    def _build_networks(self, network: NetworkConfig, head: type[Head]) -> Inputs:
        refuse_critic_settings(type(self).__name__, network)
        self.policy = self.make_policy(network, head)
        return Inputs(self.policy, self.policy.fields)

    def outside_files(self) -> dict[str, int]:
        own = {} if self.demonstrations is None else {"data.source": self.demonstrations.checksum}
        return super().outside_files() | own

    def env_layout(self) -> Layout:
        return replace(super().env_layout(), fields=self._inputs.fields)

    def make_dataset(self) -> ReplayDataset:
        collector, hindsight = self.open_collector(), None
        if (share := self.replay.hindsight) is not None:
            methods = self.env_info.goal_methods
            hindsight = Hindsight(
                share,
                collector.envs.call_first,
                collector.rank_envs.call_spare,
                methods,
                self._reward_clip,
            )
        dataset = ReplayDataset(
            collector,
            self._inputs,
            self.replay,
            total_steps=self.total_steps,
            gamma=self.gamma,
            epsilon=self.schedules.get("epsilon", 0.0),
            frame_stack=self.env_info.frame_stack,
            warms_up_with_policy=self.warms_up_with_policy,
            hindsight=hindsight,
            demonstrations=self.demonstrations,
            unit=self.reward_unit,
            symmetry=self._symmetry,
            images=self._images,
        )
        dataset.on_collected = self.on_collected
        return dataset

    def on_collected(self, steps_before: int) -> None:
        """Run between an iteration's collection and its updates. It does nothing by default."""

    def bellman_loss(
        self,
        values: Tensor,
        next_values: Tensor,
        batch: ReplayBatch,
        huber_delta: float | None = None,
    ) -> Tensor:
        """Return the TD loss of `values`, [batch] or [critics, batch].

        The errors set the replay priorities.
        """
        targets = td_target(batch.rewards, batch.discounts, next_values)
        if self.replay.prioritized:
            self.feedback["td_errors"] = (values - targets).abs().view(-1, len(targets)).mean(0)
        return td_loss(values, targets, batch.weights, huber_delta)

    def quantile_loss(
        self, quantiles: Tensor, next_values: Tensor, batch: ReplayBatch, huber_delta: float | None
    ) -> Tensor:
        """Return the quantile regression loss, for values that have a last axis of quantiles.

        The losses set the replay priorities.
        """
        targets = td_target(batch.rewards[:, None], batch.discounts[:, None], next_values)
        losses = quantile_losses(quantiles, targets, huber_delta)
        return self._weighted(losses.view(-1, len(targets)).mean(0), batch)

    def _weighted(self, losses: Tensor, batch: ReplayBatch) -> Tensor:
        if self.replay.prioritized:
            self.feedback["td_errors"] = losses
        return (batch.weights * losses).mean()


class ContinuousControl(OffPolicy):
    """The base of SAC, TD3 and TQC: an actor that maximises the values of Q critics.

    With memory, the critics share one recurrent network and read its output beside the action, so
    what they remember does not depend on the action that is being valued.
    """

    target_critics: QCritics
    """A subclass makes it."""
    takes_choices = False
    """Set where the loss also serves discrete actions."""
    actor_every, delays_actor = 1, False

    @classmethod
    def unfit_for(cls, info: EnvInfo) -> str | None:
        if info.actions.sizes and not cls.takes_choices:
            return "it needs Box actions; PPO, A2C and SAC take any, and DQN one Discrete"
        if not info.actions.is_bounded:
            return "it needs actions with finite bounds; set env.action_bounds, or use PPO or A2C"
        return super().unfit_for(info)

    def inspect_source(self) -> EnvInfo:
        """Describe the env, and bound unbounded actions at ±1, which the task scales."""
        info = super().inspect_source()
        if self.env.backend not in TASK_BACKENDS or info.actions.is_bounded:
            return info
        return replace(info, actions=Actions(within_bounds(info.actions.parts, 1.0)))

    def _build_networks(self, network: NetworkConfig, head: type[Head]) -> Inputs:
        # Critics that share the encoders still read any privileged keys.
        actor, critic = split_actor_critic(replace(network, shared=False), self.env_info)
        self.policy = self.make_policy(replace(actor, shared=network.shared), head)
        if network.atoms is not None:
            self.reward_unit = ReturnUnit()
        self._critic_spec = self._after_shared_encoder(critic) if network.shared else critic
        self.critics = QCritics(self.policy, self._critic_spec, self.has_quantiles)
        self.critic_normalizer = critic.normalizer(self.policy)
        self.critic_memory = memory = critic.memory()
        self.target_memory = None if memory is None else frozen_copy(memory)
        fields = collected(self.env_info, [*self.policy.fields, *critic.fields])
        return Inputs(self.policy, fields, self.critic_normalizer)

    def _after_shared_encoder(self, critic: CriticSpec) -> CriticSpec:
        """Critics that read the policy's encoders' output, beside any keys of their own."""
        if critic.config.memory is not None:
            raise SettingError("network.shared", "cannot be combined with network.memory here")
        encoded = Field(ENCODED, (), "vector", (self.policy.network.encoder.width,), "float32")
        own = [field for field in critic.fields if field not in self.policy.fields]
        encoders = {
            x.key: critic.config.encoders[x.key] for x in own if x.key in critic.config.encoders
        }
        config = replace(critic.config, encoder=None, joint_encoder=None, encoders=encoders)
        return CriticSpec([encoded, *own], config)

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        memory = [] if self.critic_memory is None else self.critic_memory.parameters()
        shared = [*self.policy.network.encoder.parameters()] if self.policy.config.shared else []
        actor = [weight for weight in self.policy.parameters() if weight not in set(shared)]
        return {"actor": actor, "critic": [*self.critics.parameters(), *memory, *shared]}

    def encoded(self, batch: ReplayBatch) -> ReplayBatch:
        """Add a shared encoder's output to the batch, so that the encoder runs once an update."""
        if not self.policy.config.shared:
            return batch
        encoder = self.policy.network.encoder
        with torch.no_grad():
            next_inputs = batch.next_inputs | {ENCODED: encoder(batch.next_inputs)}
        inputs = batch.inputs | {ENCODED: encoder(batch.inputs)}
        return replace(batch, inputs=inputs, next_inputs=next_inputs)

    def before_update(self, batch: ReplayBatch) -> None:
        self.delays_actor = self.actor_every > 1 and (self.global_step + 1) % self.actor_every != 0

    def resting_roles(self) -> tuple[str, ...]:
        return ("actor",) if self.delays_actor else ()

    def report_epoch(self) -> None:
        """Share rank 0's batch statistics, which DDP does only before an update, and report."""
        if self.critics.has_batch_norm and self.trainer.world_size > 1:
            for buffer in (*self.critics.buffers(), *self.target_critics.buffers()):
                buffer.copy_(gather(buffer.cpu())[0])
        super().report_epoch()

    def critic_history(self, batch: ReplayBatch) -> Tensor | None:
        """Return the recurrent critics' summary of the episode so far, or None without one."""
        return None if self.critic_memory is None else batch.through(self.critic_memory).now()

    @torch.no_grad()
    def _next_history(self, batch: ReplayBatch) -> Tensor | None:
        return None if self.target_memory is None else batch.through(self.target_memory).next()

    @torch.no_grad()
    def target_q(self, batch: ReplayBatch, next_actions: Tensor) -> Tensor:
        """Return each target critic's estimate at the next observation."""
        return self.target_critics(batch.next_inputs, next_actions, self._next_history(batch))

    def q_and_target_q(
        self, batch: ReplayBatch, next_actions: Tensor, history: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return Q(s, a) and the target critics' Q(s', a').

        With BatchNorm, both share a batch and so its statistics (Bhatt et al., 2024).
        """
        if not self.critics.has_batch_norm:
            next_q = self.target_q(batch, next_actions)
            return self.critics(batch.inputs, batch.actions, history), next_q
        inputs = {key: torch.cat([x, batch.next_inputs[key]]) for key, x in batch.inputs.items()}
        actions = torch.cat([batch.actions, next_actions])
        count = len(next_actions)
        if history is not None:
            history = torch.cat([history, cast(Tensor, self._next_history(batch))])
        with torch.no_grad():
            next_q = self.target_critics(inputs, actions, history)[:, count:]
        return self.critics(inputs, actions, history)[:, :count], next_q

    def critic_loss(
        self, q: Tensor, next_q: Tensor, bonus: Tensor | None, batch: ReplayBatch
    ) -> Tensor:
        """Return the critics' loss against the lower of two targets.

        `bonus` is the entropy term at the next observation.
        """
        if not self.critics.has_atoms:
            lower = min_q(next_q)
            return self.bellman_loss(q, lower if bonus is None else lower + bonus, batch)
        support = self.critics.support
        next_values = support if bonus is None else support + bonus[:, None]
        returns = td_target(batch.rewards[:, None], batch.discounts[:, None], next_values)
        labels = project(lower_distribution(next_q, support), returns, support)
        return self._weighted(-(labels * q.log_softmax(-1)).sum(-1).mean(0), batch)

    def constrain_weights(self) -> None:
        """Scale the weights back to unit length, if `network.weight_norm` is set."""
        if self.policy.config.weight_norm:
            memory = [] if self.critic_memory is None else [self.critic_memory]
            actor = [] if self.delays_actor else [self.policy]
            normalize_weights(self.critics, *memory, *actor)

    def update_target_critics(self, tau: float) -> None:
        """Make the Polyak update of the target critics."""
        move_towards(self.target_critics, self.critics, tau)
        if self.target_memory is not None and self.critic_memory is not None:
            move_towards(self.target_memory, self.critic_memory, tau)
