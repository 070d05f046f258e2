"""The values of costs, for an off-policy actor under limits."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.experience.limits import penalized
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.functional.losses import td_loss, td_target
from rl_lightning.networks.critics import CriticSpec, QCritics
from rl_lightning.networks.freezing import frozen_copy
from rl_lightning.networks.policy import Policy


class CostCritics(nn.Module):
    """A Q network for each cost, with its target network.

    One critic of the penalised reward would follow a multiplier thousands of updates late, and
    the actor would circle the limit.
    """

    def __init__(self, policy: Policy, design: CriticSpec, costs: int) -> None:
        super().__init__()
        plain = replace(
            design.config, critics=costs, atoms=None, batch_norm=False, weight_norm=False
        )
        self.online = QCritics(policy, replace(design, config=plain))
        self.target = frozen_copy(self.online)
        self.register_load_state_dict_pre_hook(_keep_where_missing)

    def loss(
        self,
        batch: ReplayBatch,
        next_actions: Tensor,
        history: Tensor | None,
        next_history: Tensor | None,
    ) -> Tensor:
        """Return the TD loss of the cost critics."""
        assert batch.costs is not None
        with torch.no_grad():
            next_values = self.target(batch.next_inputs, next_actions, next_history)
        targets = td_target(batch.costs.T, batch.discounts, next_values)
        return td_loss(self.online(batch.inputs, batch.actions, history), targets, batch.weights)

    def penalize(
        self, values: Tensor, batch: ReplayBatch, actions: Tensor, history: Tensor | None
    ) -> Tensor:
        """Return the values of these actions, less each cost's value times its multiplier."""
        assert batch.multipliers is not None
        costs = self.online.frozen(batch.inputs, actions, history)
        return penalized(values, costs.T, batch.multipliers)


def _keep_where_missing(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Checkpoints of format 2 have no cost critics, which then start untrained."""
    if not any(key.startswith(prefix) for key in state):
        state.update(module.state_dict(prefix=prefix))
