"""Quantile regression DQN (Dabney et al., 2018)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rl_lightning.algorithms.building import VALUE_NETWORK
from rl_lightning.algorithms.dqn import DQN
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import Count
from rl_lightning.engine.config import OptimizerConfig
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.heads import QuantileHead
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.settings.arguments import validated

_NETWORK = replace(VALUE_NETWORK, quantiles=10)


class QRDQN(DQN):
    """DQN that learns `network.quantiles` quantiles of each action's return, and acts on the mean.

    Its settings are DQN's, and these have other defaults.
    """

    policy: Policy[QuantileHead]
    head_class, has_quantiles = QuantileHead, True

    @validated
    def __init__(
        self,
        *,
        target_every: Count = 128,
        network: NetworkConfig = _NETWORK,
        optimizer: OptimizerConfig = OptimizerConfig(lr=Schedule(start=2e-3, end=0.0)),
        **kwargs: Any,
    ) -> None:
        super().__init__(target_every=target_every, network=network, optimizer=optimizer, **kwargs)

    def loss(self, batch: ReplayBatch) -> tuple[Tensor, Tensors]:
        online = batch.through(self.policy.network)
        quantiles_of = self.policy.head.quantiles_of
        quantiles = quantiles_of(online.now(), batch.actions.long())
        with torch.no_grad():
            target = batch.through(self.target).next()
            next_quantiles = quantiles_of(target, self.next_actions(batch, online, target))
        loss = self.quantile_loss(quantiles, next_quantiles, batch, self.huber_delta)
        return loss, {"loss/value": loss, "value/mean_q": quantiles.detach().mean()}
