"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from typing import Any

from torch import Tensor

from rl_lightning.algorithms.sac import SAC
from rl_lightning.core.validation import NonNegativeInt, SettingError
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.functional.losses import truncated_quantiles
from rl_lightning.settings.arguments import validated


class TQC(SAC):
    """SAC whose critics learn quantiles, and whose targets leave out the highest of them.

    Its other settings are SAC's.

    Args:
        dropped_quantiles: How many quantiles a target leaves out, for each critic.
    """

    has_quantiles = True

    @validated
    def __init__(self, *, dropped_quantiles: NonNegativeInt = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if dropped_quantiles >= (quantiles := self.policy.config.quantiles):
            raise SettingError(
                "dropped_quantiles", f"should be less than network.quantiles, {quantiles}"
            )
        self.dropped_quantiles = dropped_quantiles

    def actor_value(self, q: Tensor) -> Tensor:
        return q.mean((0, 2))

    def critic_loss(
        self, q: Tensor, next_q: Tensor, bonus: Tensor | None, batch: ReplayBatch
    ) -> Tensor:
        assert bonus is not None
        next_values = truncated_quantiles(next_q, self.dropped_quantiles) + bonus[:, None]
        return self.quantile_loss(q, next_values, batch, huber_delta=1.0)
