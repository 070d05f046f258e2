"""Quantile regression DQN (Dabney et al., 2018)."""

import torch
from torch import Tensor

from rl_lightning.algorithms.dqn import DQN
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.networks.heads import QuantileHead
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy


class QRDQN(DQN):
    """DQN that learns `network.quantiles` quantiles of each action's return, and acts on the mean.

    Its settings are DQN's.
    """

    policy: Policy[QuantileHead]
    head_class, has_quantiles = QuantileHead, True

    def loss(self, batch: ReplayBatch) -> tuple[Tensor, Tensors]:
        online, quantiles_of = batch.through(self.policy.network), self.policy.head.quantiles_of
        quantiles = quantiles_of(online.now(), batch.actions.long())
        with torch.no_grad():
            target = batch.through(self.target).next()
            next_quantiles = quantiles_of(target, self.next_actions(batch, online, target))
        loss = self.quantile_loss(quantiles, next_quantiles, batch, self.huber_delta)
        return loss, {"loss/value": loss, "value/mean_q": quantiles.detach().mean()}
