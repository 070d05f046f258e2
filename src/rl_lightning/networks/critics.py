"""Networks that estimate returns."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.core.validation import SettingError, check_memory
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.distributions import hide_illegal
from rl_lightning.networks.encoders import ENCODED, in_eval_mode
from rl_lightning.networks.freezing import call_frozen
from rl_lightning.networks.heads import QHead
from rl_lightning.networks.layers import OutputLayer
from rl_lightning.networks.network import Context, Network
from rl_lightning.networks.normalization import (
    ObservationNormalizer,
    RunningMoments,
    Tensors,
    normalizer_for,
)
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.fields import Field

_BYTES_PER_TENSOR = 200
_LAST_ATOM = 5.0  # in units of `ReturnUnit`


@dataclass(frozen=True)
class CriticSpec:
    """What a critic reads and how it is built, either of which may differ from the actor."""

    fields: Sequence[Field]
    config: NetworkConfig

    def network(self, outputs: int, action_inputs: int = 0, **changes: object) -> Network:
        """Build one critic's network, with any `changes` to its settings."""
        if action_inputs and self.config.choose_from is not None:
            raise SettingError("network.choose_from", "is for PPO, A2C, DQN, QRDQN, PQN and BC")
        config = self.config
        sizes = config.critic_hidden_sizes
        own: dict[str, Any] = {"layer_norm": bool(config.layer_norm)} | changes
        config = config if sizes is None else replace(config, hidden_sizes=sizes)
        try:
            return Network(
                self.fields, replace(config, **own), outputs, action_inputs=action_inputs
            )
        except SettingError as error:
            if sizes is None or error.key != "network.hidden_sizes":
                raise
            raise SettingError("network.critic_hidden_sizes", error.problem) from None

    def memory(self) -> Network | None:
        """Build the recurrent network that Q critics share, or return None without one."""
        config = self.config
        if config.memory is None:
            return None
        first = (config.critic_hidden_sizes or config.hidden_sizes)[:1]
        return self.network(
            config.memory_size,
            hidden_sizes=first,
            critic_hidden_sizes=None,
            batch_norm=False,
            residual=False,
        )

    def normalizer(self, policy: Policy) -> ObservationNormalizer:
        """Build a normaliser for the observation keys that only the critic sees."""
        return normalizer_for([f for f in self.fields if f not in policy.fields], self.config)


class ValueCritic(nn.Module):
    """V(s) for each reward stream, in the units of `returns`.

    Those are the returns' own units until `update_units` is called.
    """

    def __init__(self, policy: Policy, streams: int, design: CriticSpec | None = None) -> None:
        super().__init__()
        design = design or CriticSpec(policy.fields, policy.config)
        self.returns = RunningMoments((streams,))
        self.fields = design.fields
        self.normalizer = design.normalizer(policy)
        self.config = config = design.config
        self.body: Network | nn.Linear
        if config.shared:
            self.body = OutputLayer(policy.network.feature_size, streams, config, gain=1.0)
        else:
            self.body = design.network(streams)
        self.memory_size = 0 if config.shared else policy.memory_size
        self.reads_features = config.shared

    def forward(
        self, inputs: Tensors, policy_features: Tensor, context: Context | None = None
    ) -> tuple[Tensor, Any]:
        """Return the values, and the critic's own hidden state after each sample."""
        if isinstance(self.body, nn.Linear):
            return self.body(policy_features), None
        values, _, states = self.body(inputs, context)
        return values, states

    def unnormalize(self, values: Tensor) -> Tensor:
        """Turn the network's outputs into returns."""
        return values * self.returns.std + self.returns.mean

    @torch.no_grad()
    def update_units(self, returns: Tensor) -> None:
        """Update the return statistics, and keep every prediction as it is.

        This is PopArt (van Hasselt et al., 2016).
        """
        last = self.body if isinstance(self.body, nn.Linear) else self.body.output
        weight = last.weight * self.returns.std[:, None]
        bias = self.unnormalize(last.bias)
        self.returns.update(returns)
        last.weight.copy_(weight / self.returns.std[:, None])
        last.bias.copy_(self.returns(bias))


class GreedyValue(ValueCritic):
    """V(s) = max Q(s, ·) over the legal actions, for a policy with a `QHead`."""

    def __init__(self, policy: Policy[QHead]) -> None:
        nn.Module.__init__(self)
        self.policy, self.fields, self.memory_size = policy, policy.fields, 0
        self.reads_features = True
        self.normalizer = ObservationNormalizer([])

    def forward(
        self, inputs: Tensors, policy_features: Tensor, context: Context | None = None
    ) -> tuple[Tensor, None]:
        q = self.policy.head.values(self.policy.network.outputs_from(policy_features, inputs))
        return hide_illegal(q, self.policy.mask_of(inputs)).amax(1, keepdim=True), None

    def unnormalize(self, values: Tensor) -> Tensor:
        return values


class QCritics(nn.ModuleList):
    """Independent estimates of Q(s, a), of its quantiles, or of the logits of its atoms."""

    support: Tensor
    """The return that each atom stands for."""

    def __init__(
        self, policy: Policy, design: CriticSpec | None = None, has_quantiles: bool = False
    ) -> None:
        design = design or CriticSpec(policy.fields, policy.config)
        config = design.config
        outputs = config.quantiles if has_quantiles else config.atoms or 1
        width = (config.critic_hidden_sizes or config.hidden_sizes or (1,))[-1]
        check_memory(f"network.{'quantiles' if has_quantiles else 'atoms'}", 16 * width * outputs)
        inputs = policy.actions.noise_size + (config.memory_size if config.memory else 0)
        no_memory: dict[str, Any] = {"memory": None, "memory_window": NetworkConfig().memory_window}
        first = design.network(outputs, inputs, **no_memory)
        size = sum(weight.nbytes + _BYTES_PER_TENSOR for weight in first.parameters())
        check_memory("network.critics", 5 * size * config.critics)  # with a target's and Adam's
        rest = (design.network(outputs, inputs, **no_memory) for _ in range(config.critics - 1))
        super().__init__([first, *rest])
        self.has_atoms = config.atoms is not None
        self.has_batch_norm = config.batch_norm
        self._is_scalar = not (has_quantiles or self.has_atoms)
        self._sizes = policy.actions.sizes
        if self.has_atoms:
            support = torch.linspace(-_LAST_ATOM, _LAST_ATOM, outputs)
            self.register_buffer("support", support, persistent=False)

    def forward(
        self,
        inputs: Tensors,
        actions: Tensor,
        history: Tensor | None = None,
        count: int | None = None,
    ) -> Tensor:
        """Return [critics, batch] or [critics, batch, outputs], of all or of the first `count`."""
        if self._sizes:
            actions = torch.cat(
                [*_one_hot(actions, self._sizes), actions[:, len(self._sizes) :]], 1
            )
        if history is not None and len(history) < len(actions):
            history = history.repeat(len(actions) // len(history), 1)
        given = actions if history is None else torch.cat([actions, history], 1)
        critics = itertools.islice(self, count)
        q = torch.stack([critic(inputs, actions=given).outputs for critic in critics])
        return q.squeeze(2) if self._is_scalar else q

    def values(self, outputs: Tensor) -> Tensor:
        """Return Q values, which for a categorical critic are the means over its atoms."""
        return (outputs.softmax(-1) * self.support).sum(-1) if self.has_atoms else outputs

    def frozen(
        self, inputs: Tensors, actions: Tensor, history: Tensor | None, count: int | None = None
    ) -> Tensor:
        """Return Q values with gradients for the actions alone."""
        history = None if history is None else history.detach()
        if ENCODED in inputs:
            inputs = inputs | {ENCODED: inputs[ENCODED].detach()}
        # With the batch's own statistics, raising every action's value would have no effect.
        with in_eval_mode(self) if self.has_batch_norm else nullcontext():
            return self.values(call_frozen(self, inputs, actions, history, count))


def _one_hot(raw: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return [
        (raw[:, column, None] == torch.arange(size, device=raw.device)).to(raw.dtype)
        for column, size in enumerate(sizes)
    ]


def action_features(raw: Tensor, policy: Policy) -> Tensor:
    """Encode raw actions for a critic: choices one-hot, and values as the env would get them.

    So a sampled value beyond a bound looks like the bound itself, which is what a log holds.
    """
    actions, choices = policy.actions, len(policy.actions.sizes)
    features = _one_hot(raw, actions.sizes)
    if actions.continuous_size:
        values = actions.values(raw, policy.transform)
        for part in actions.parts:
            if part.is_integer and not part.sizes:
                place = actions.columns[part.key]
                pieces = values[:, : place.start], values[:, place].round(), values[:, place.stop :]
                values = torch.cat(pieces, 1)
        scale, shift = policy.transform[:2, choices:]
        features.append((values[:, choices:] - shift) / scale.clamp(min=1e-12))
    return features[0] if len(features) == 1 else torch.cat(features, 1)
