"""Networks that estimate returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.settings import SettingError
from rl_lightning.envs.observations import Field
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.layers import OutputLayer
from rl_lightning.networks.memory import Context
from rl_lightning.networks.network import Network
from rl_lightning.networks.normalization import ObservationNormalizer, RunningMoments, Tensors
from rl_lightning.networks.policy import Policy


@dataclass(frozen=True)
class CriticDesign:
    """What a critic reads and how it is built, either of which may differ from the actor."""

    fields: Sequence[Field]
    config: NetworkConfig

    def network(self, outputs: int, action_inputs: int = 0, **changes: Any) -> Network:
        config = self.config
        sizes = config.critic_hidden_sizes
        own = {"layer_norm": bool(config.layer_norm)} | changes
        config = config if sizes is None else replace(config, hidden_sizes=sizes)
        try:
            return Network(
                self.fields, replace(config, **own), outputs, action_inputs=action_inputs
            )
        except SettingError as error:
            if sizes is None or error.key != "network.hidden_sizes":
                raise
            raise SettingError("network.critic_hidden_sizes", error.problem) from None

    def normalizer(self, policy: Policy[Any]) -> ObservationNormalizer:
        """For the keys that the policy does not see. It follows the policy's own."""
        unseen = [f for f in self.fields if f.kind == "vector" and f not in policy.fields]
        return ObservationNormalizer(unseen if self.config.normalize_observations else [])


class ValueCritic(nn.Module):
    """V(s) for each reward stream, in the units of `returns`.

    Those are the returns' own units until `follow_returns` is called.
    """

    def __init__(
        self, policy: Policy[Any], streams: int, design: CriticDesign | None = None
    ) -> None:
        super().__init__()
        design = design or CriticDesign(policy.fields, policy.config)
        self.returns = RunningMoments((streams,))
        self.fields, self.normalizer = design.fields, design.normalizer(policy)
        config = design.config
        self.body: Network | nn.Linear
        if config.shared:
            self.body = OutputLayer(policy.network.feature_size, streams, config, gain=1.0)
        else:
            self.body = design.network(streams)
        self.memory_size = 0 if config.shared else policy.memory_size

    def forward(
        self, inputs: Tensors, policy_features: Tensor, context: Context | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The values, and the critic's own memory after each sample."""
        if isinstance(self.body, nn.Linear):
            return self.body(policy_features), None
        values, _, states = self.body(inputs, context)
        return values, states

    def unnormalize(self, values: Tensor) -> Tensor:
        return values * self.returns.std + self.returns.mean

    @torch.no_grad()
    def follow_returns(self, returns: np.ndarray | Tensor) -> None:
        """Change units without changing any prediction: PopArt (van Hasselt et al., 2016)."""
        last = self.body if isinstance(self.body, nn.Linear) else self.body.output
        weight, bias = last.weight * self.returns.std[:, None], self.unnormalize(last.bias)
        self.returns.update(returns)
        last.weight.copy_(weight / self.returns.std[:, None])
        last.bias.copy_(self.returns(bias))


class TwinCritics(nn.ModuleList):
    """Two independent estimates of Q(s, a)."""

    def __init__(self, policy: Policy[Any], design: CriticDesign | None = None) -> None:
        design = design or CriticDesign(policy.fields, policy.config)
        super().__init__(design.network(1, policy.actions.width) for _ in range(2))

    def forward(self, inputs: Tensors, actions: Tensor) -> Tensor:
        """[2, batch]"""
        return torch.stack([critic(inputs, actions=actions).outputs.squeeze(1) for critic in self])
