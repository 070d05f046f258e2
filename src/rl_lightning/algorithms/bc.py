"""Behaviour cloning (Pomerleau, 1988): supervised learning of the logged actions."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.algorithms.building import (
    UNIT_FREE_NETWORK,
    refuse_critic_settings,
    refuse_non_default,
)
from rl_lightning.algorithms.offline import OFFLINE_EVALUATION, OFFLINE_RUNTIME, Offline
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import Count, NonNegative
from rl_lightning.engine.config import OptimizerConfig, RuntimeConfig
from rl_lightning.envs.config import EnvLike
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.experience.logged.config import DataConfig
from rl_lightning.experience.logged.dataset import LoggedBatch
from rl_lightning.experience.transitions import Inputs
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.distributions import Distribution
from rl_lightning.networks.normalization import Tensors
from rl_lightning.settings.arguments import validated


class BC(Offline):
    """Behaviour cloning, which maximises the likelihood of logged actions.

    The policy is PPO's, so PPO can carry on from it.

    Args:
        data: The `data` group, or just its source.
        env: To evaluate on and to take the spaces from. Without one, the data gives the spaces.
        total_steps: The budget, in updates. Every other count of steps is in updates too.
        entropy_weight: Weight of the entropy bonus.
    """

    @validated
    def __init__(
        self,
        *,
        data: DataConfig,
        env: EnvLike | None = None,
        total_steps: Count,
        entropy_weight: NonNegative | Schedule = 0.0,
        network: NetworkConfig = UNIT_FREE_NETWORK,
        optimizer: OptimizerConfig = OptimizerConfig(
            lr=Schedule(kind="cosine", start=3e-3, end=0.0)
        ),
        evaluation: EvaluationConfig = OFFLINE_EVALUATION,
        runtime: RuntimeConfig = OFFLINE_RUNTIME,
    ) -> None:
        refuse_critic_settings("BC", network, optimizer)
        refuse_non_default("network", network, ["initial_action"], "is for PPO and A2C")
        super().__init__(data, env, total_steps, 1.0, optimizer, evaluation, runtime)
        self.policy = self.make_policy(network, self.head_class)
        self.read_data(Inputs(self.policy, self.policy.fields), transitions=False)
        self.schedules["entropy_weight"] = entropy_weight

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"actor": self.policy.parameters()}

    def _distribution(self, batch: LoggedBatch) -> Distribution:
        outputs, _, states = self.policy.network(batch.inputs, context := batch.context)
        if context is not None:
            self.feedback["memory"] = states[-len(context.state) :].detach()
        return self.policy.distribution(outputs, batch.inputs)

    def loss(self, batch: LoggedBatch) -> tuple[Tensor, Tensors]:
        distribution = self._distribution(batch)
        loss = cloning_loss = -distribution.log_prob(batch.actions).mean()
        entropy = distribution.entropy().mean()
        if self.schedules["entropy_weight"] != 0:
            loss = loss - self.now["entropy_weight"] * entropy
        return loss, {"loss/cloning": cloning_loss, "policy/entropy": entropy}

    def held_out_loss(self, batch: LoggedBatch, counted: np.ndarray) -> Tensor:
        log_probs = self._distribution(batch).log_prob(batch.actions)
        return -log_probs[torch.from_numpy(counted)].mean()
