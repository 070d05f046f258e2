"""Soft actor-critic (Haarnoja et al., 2018)."""

import math
from collections.abc import Callable, Iterable
from typing import Literal

import torch
from torch import Tensor, nn

from rl_lightning.algorithms.building import ACTOR_CRITIC_LR, ACTOR_CRITIC_REPLAY, VALUE_NETWORK
from rl_lightning.algorithms.objectives.cost_critics import CostCritics
from rl_lightning.algorithms.off_policy import ContinuousControl
from rl_lightning.core.validation import (
    Count,
    Fixed,
    FixedOnOrOff,
    Fraction,
    Positive,
    PositiveFraction,
    Real,
    SettingError,
)
from rl_lightning.engine.config import OptimizerConfig, RuntimeConfig
from rl_lightning.envs.config import EnvLike
from rl_lightning.evaluation.config import CostLimits, EvaluationConfig
from rl_lightning.experience.limits import settled_share
from rl_lightning.experience.logged.config import DemonstrationsConfig
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.symmetry import SymmetryFunction
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.distributions import draw_noise
from rl_lightning.networks.freezing import frozen_copy, move_towards
from rl_lightning.networks.heads import SquashedHead
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.settings.arguments import validated
from rl_lightning.spaces.controller import ControllerConfig

_MOST_VALUES_TRIED = 8
_SHARE_OF_MOST_ENTROPY = 0.2
_NOISY_SHARE = 0.2  # of the phase in which a policy under limits settles
_LAST_ACTOR_LR_SHARE = 0.05  # of the critics' learning rate, at the end of a run under limits


class SAC(ContinuousControl):
    """Soft actor-critic: a policy that maximises return plus entropy.

    It takes continuous actions, discrete ones, or both.

    Args:
        env: A Gymnasium id, a function that makes an environment, or the `env` group.
        total_steps: The budget, in env steps over all envs and ranks.
        gamma: The discount. `auto` looks a fifth of the time limit ahead, and 10 to 100 steps.
        temperature: α, the weight of entropy; its starting value if it is learned.
        learn_temperature: Adjust α to hold the entropy at its target.
        target_entropy: Null for `entropy_per_entry`, and a fifth of the most that choices can have.
        entropy_per_entry: The target for each entry of a Box action.
        actor_every: Critic updates for each update of the actor.
        tau: The share of the critics' weights that their targets take on at each update.
        limits: By key of `info`, the most that the mean of its sum over an episode may be.
        controller: A controller of your own, to which the policy learns a bounded correction.
        data: Demonstrations to replay, as a share of each batch.
        symmetry: The dotted path of `f(observations, actions)`, which mirrors a batch of both.
    """

    policy: Policy[SquashedHead]
    head_class = SquashedHead
    supports_memory = takes_choices = True

    @validated
    def __init__(
        self,
        *,
        env: EnvLike,
        total_steps: Count,
        gamma: Fraction | Literal["auto"] = 0.99,
        temperature: Fixed[Positive] = 1.0,
        learn_temperature: Fixed[bool] = True,
        target_entropy: Real | None = None,
        entropy_per_entry: Real = -1.0,
        actor_every: Fixed[Count] = 1,
        tau: PositiveFraction = 0.01,
        limits: Fixed[CostLimits] = {},  # noqa: B006
        data: DemonstrationsConfig | None = None,
        symmetry: FixedOnOrOff[SymmetryFunction | None] = None,
        controller: Fixed[ControllerConfig | None] = None,
        replay: ReplayConfig = ACTOR_CRITIC_REPLAY,
        network: NetworkConfig = VALUE_NETWORK,
        optimizer: OptimizerConfig = ACTOR_CRITIC_LR,
        evaluation: EvaluationConfig = EvaluationConfig(every=2_000),
        runtime: RuntimeConfig = RuntimeConfig(epoch_steps=1_000),
    ) -> None:
        if not learn_temperature and (target_entropy is not None or entropy_per_entry != -1):
            key = "entropy_per_entry" if target_entropy is None else "target_entropy"
            raise SettingError(key, "contradicts learn_temperature: false")
        super().__init__(
            env, total_steps, gamma, optimizer, evaluation, runtime, limits, controller
        )
        self.build(network, replay, self.head_class, data, symmetry)
        self.target_critics, self.tau = frozen_copy(self.critics), tau
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)), learn_temperature)
        self._follows_masks = target_entropy is None and bool(self.policy.actions.sizes)
        of_entries = entropy_per_entry * self.policy.actions.continuous_size
        self.target_entropy = of_entries if target_entropy is None else target_entropy
        self.actor_every = actor_every
        self.cost_critics = None
        if self.limits:
            self.cost_critics = CostCritics(self.policy, self._critic_spec, len(limits))
        if actor_every > 1:
            self.roles_may_rest, self.graphs_to_build = True, 2

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        return super().parameters_by_role() | {"other": [self.log_temperature]}

    def scheduled_values(self) -> dict[str, float]:
        """Slow the actor under cost limits, or it would outrun its critics and oscillate."""
        values = super().scheduled_values()
        if self.limits:
            values["actor_learning_rate"] = self.limits.pace * values["learning_rate"]
        return values

    def on_cycle_start(self) -> None:
        if self.limits:
            settled = settled_share(self.env_steps, self.total_steps)
            # The noise goes first, while the actor is still quick enough to make up for it.
            self.dataset.collector.noise_scale = max(1 - settled / _NOISY_SHARE, 0)
            slowed = max((settled - _NOISY_SHARE) / (1 - _NOISY_SHARE), 0)
            self.limits.pace = _LAST_ACTOR_LR_SHARE**slowed
        super().on_cycle_start()

    def actor_value(self, q: Tensor) -> Tensor:
        """Return what the actor maximises: the lower of two critics, or the mean of more."""
        return q.amin(0) if len(q) <= 2 else q.mean(0)

    def _sample(self, outputs: Tensor, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Sample actions, with their log-probabilities.

        For discrete ones that is minus the entropy.
        """
        head = self.policy.head
        if not head.actions.sizes:
            return head.sample_with_log_prob(outputs, noise)
        choices = head.choices(outputs.detach(), self.policy.mask_of(inputs))
        actions = choices.sample(noise[:, : head.actions.mask_size])
        log_probs = -choices.entropy()
        if not head.actions.continuous_size:
            return actions, log_probs
        values, of_values = head.sample_with_log_prob(outputs, noise)
        return torch.cat([actions, values], 1), log_probs + of_values

    def _choice_losses(
        self,
        outputs: Tensor,
        actions: Tensor,
        noise: Tensor,
        value_of: Callable[[Tensor], Tensor],
        inputs: Tensors,
    ) -> Tensor:
        """Sum, over the choices, the mean of α log π − Q over each one's values.

        A large choice tries only a few values, drawn without replacement. That has the same
        minimum, where π is proportional to exp(Q / α).
        """
        choices = self.policy.head.choices(outputs, self.policy.mask_of(inputs))
        columns = torch.arange(actions.shape[1], device=actions.device)
        losses = []
        gumbels = noise[:, : sum(choices.sizes)].split(list(choices.sizes), 1)
        for column, (log_probs, gumbel) in enumerate(zip(choices.groups, gumbels, strict=True)):
            tried = (log_probs + gumbel).topk(min(gumbel.shape[1], _MOST_VALUES_TRIED)).indices
            with torch.no_grad():
                varied = torch.where(columns == column, tried.T[..., None].float(), actions)
                q = value_of(varied.flatten(0, 1)).view(-1, len(actions)).T
            among = log_probs.gather(1, tried).log_softmax(1)
            losses.append((among.exp() * (self.log_temperature.detach().exp() * among - q)).sum(1))
        return torch.stack(losses).sum(0)

    def _target_entropy(self, inputs: Tensors) -> Tensor | float:
        if not self._follows_masks:
            return self.target_entropy
        sizes, mask = self.policy.actions.sizes, self.policy.mask_of(inputs)
        most: Tensor | float = sum(map(math.log, sizes))
        if mask is not None:
            most = sum(legal.sum(1).log().mean() for legal in mask.split(list(sizes), 1))
        return self.target_entropy + _SHARE_OF_MOST_ENTROPY * most

    def loss(self, batch: ReplayBatch) -> tuple[Tensor, Tensors]:
        batch = self.encoded(batch)
        temperature = self.log_temperature.detach().exp()
        layout = self.policy.actions
        noise, next_noise = draw_noise((2, len(batch.actions)), layout, batch.actions.device)
        actor = batch.through(self.policy.network)
        history = self.critic_history(batch)
        inputs = batch.next_inputs
        next_actions, log_probs = self._sample(actor.next(), inputs, next_noise)
        q, next_q = self.q_and_target_q(batch, next_actions, history)
        loss = self.critic_loss(q, next_q, -temperature * log_probs, batch)
        metrics = {"loss/value": loss, "value/mean_q": self.critics.values(q.detach()).mean()}
        if self.cost_critics is not None:
            histories = history, self._next_history(batch)
            metrics["loss/cost"] = self.cost_critics.loss(batch, next_actions, *histories)
            loss = loss + metrics["loss/cost"]

        def value_of(actions: Tensor) -> Tensor:
            values = self.actor_value(self.critics.frozen(batch.inputs, actions, history))
            if self.cost_critics is None:
                return values
            return self.cost_critics.penalize(values, batch, actions, history)

        if not self.delays_actor:
            outputs, inputs = actor.now(), batch.inputs
            actions, log_probs = self._sample(outputs, inputs, noise)
            terms = [temperature * log_probs - value_of(actions)] if layout.continuous_size else []
            if layout.sizes:
                terms.append(self._choice_losses(outputs, actions, noise, value_of, inputs))
            metrics["loss/policy"] = torch.stack(terms).sum(0).mean()
            loss = metrics["loss/policy"] + loss

        entropy = -log_probs.detach().mean()
        if self.log_temperature.requires_grad:
            loss = loss + self.log_temperature * (entropy - self._target_entropy(inputs))
        return loss, metrics | {"policy/entropy": entropy, "policy/temperature": temperature}

    def update_targets(self) -> None:
        self.constrain_weights()
        self.update_target_critics(self.tau)
        if self.cost_critics is not None:
            move_towards(self.cost_critics.target, self.cost_critics.online, self.tau)
