"""Networks that estimate returns."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.networks.layers import OutputLayer
from rl_lightning.networks.memory import Context
from rl_lightning.networks.network import Network
from rl_lightning.networks.normalization import RunningMoments, Tensors
from rl_lightning.networks.policy import Policy


class ValueCritic(nn.Module):
    """V(s) for each reward stream, in the units of `returns`.

    Those are the returns' own units until `follow_returns` is called.
    """

    def __init__(self, policy: Policy[Any], streams: int) -> None:
        super().__init__()
        self.returns = RunningMoments((streams,))
        config = policy.config
        self.body: Network | nn.Linear
        if config.shared:
            self.body = OutputLayer(policy.network.feature_size, streams, config, gain=1.0)
        else:
            self.body = Network(policy.fields, config, streams)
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
    def follow_returns(self, returns: np.ndarray) -> None:
        """Change units without changing any prediction: PopArt (van Hasselt et al., 2016)."""
        last = self.body if isinstance(self.body, nn.Linear) else self.body.output
        weight, bias = last.weight * self.returns.std[:, None], self.unnormalize(last.bias)
        self.returns.update(returns)
        last.weight.copy_(weight / self.returns.std[:, None])
        last.bias.copy_(self.returns(bias))


class TwinCritics(nn.ModuleList):
    """Two independent estimates of Q(s, a)."""

    def __init__(self, policy: Policy[Any]) -> None:
        width = policy.actions.width
        super().__init__(
            Network(policy.fields, policy.config, 1, action_inputs=width) for _ in range(2)
        )

    def forward(self, inputs: Tensors, actions: Tensor) -> Tensor:
        """[2, batch]"""
        return torch.stack([critic(inputs, actions=actions).outputs.squeeze(1) for critic in self])
