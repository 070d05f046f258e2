"""A new algorithm in one file: Expected SARSA for a softmax policy, learned from replay."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rl_lightning import (
    EvaluationConfig,
    NetworkConfig,
    OptimizerConfig,
    ReplayConfig,
    RuntimeConfig,
)
from rl_lightning.extending import (
    Count,
    EnvInfo,
    EnvLike,
    Fraction,
    OffPolicy,
    Positive,
    QHead,
    ReplayBatch,
    frozen_copy,
    hide_illegal,
    move_towards,
    validated,
)


class ExpectedSarsa(OffPolicy):
    """Q-learning whose target averages over the next actions instead of taking the best.

    Args:
        temperature: Of the softmax over the next actions' values.
    """

    @validated
    def __init__(
        self,
        *,
        env: EnvLike,
        total_steps: Count,
        gamma: Fraction = 0.99,
        temperature: Positive = 0.1,
        replay: ReplayConfig = ReplayConfig(batch_size=64, steps=8, n_steps=3),
        network: NetworkConfig = NetworkConfig(activation="relu"),
        optimizer: OptimizerConfig = OptimizerConfig(lr=2e-3),
        evaluation: EvaluationConfig = EvaluationConfig(),
        runtime: RuntimeConfig = RuntimeConfig(),
    ) -> None:
        super().__init__(env, total_steps, gamma, optimizer, evaluation, runtime)
        self.build(network, replay, QHead)
        self.target, self.temperature = frozen_copy(self.policy.network), temperature
        self.schedules["epsilon"] = 0.1

    @classmethod
    def unfit_for(cls, info: EnvInfo) -> str | None:
        if info.actions.width != 1 or not info.actions.sizes:
            return "it needs a single Discrete action; PPO takes any"
        return super().unfit_for(info)

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"actor": self.policy.parameters()}

    def loss(self, batch: ReplayBatch) -> tuple[Tensor, dict[str, Tensor]]:
        to_values = self.policy.head.values
        values = to_values(self.policy.network(batch.inputs).outputs)
        with torch.no_grad():
            following = to_values(self.target(batch.next_inputs).outputs)
            mask = self.policy.mask_of(batch.next_inputs)
            chances = hide_illegal(following / self.temperature, mask).softmax(1)
        taken = values.gather(1, batch.actions.long()).squeeze(1)
        loss = self.bellman_loss(taken, (chances * following).sum(1), batch)
        return loss, {"loss/value": loss}

    def update_targets(self) -> None:
        move_towards(self.target, self.policy.network, 0.05)
