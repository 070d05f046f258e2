"""Holding the policy near the one that collected the data."""

import torch
from torch import Tensor

from rl_lightning.core.validation import (
    Fixed,
    FixedOnOrOff,
    NonNegative,
    Positive,
    SettingError,
    group,
)
from rl_lightning.experience.rollouts.batches import Experience, Objective, Prediction
from rl_lightning.networks.distributions import Distribution
from rl_lightning.networks.normalization import Tensors

_LR_FACTOR_BOUNDS = (0.01, 10.0)
_WEIGHT_BOUNDS = (1e-8, 1e8)  # from 0 or infinity, no factor could bring the weight back


@group
class KLConfig:
    """A penalty on the exact KL divergence from the old policy, and what else follows that KL."""

    weight: Fixed[NonNegative] = 0.0
    """The penalty's weight; its starting value if there is a target."""
    target: Positive | None = None
    """Each iteration, the weight grows ×1.5 above twice this KL and halves below half of it."""
    stop_at: FixedOnOrOff[Positive | None] = None
    """Skip a rollout's remaining passes once the KL after a pass exceeds this."""
    lr_target: FixedOnOrOff[Positive | None] = None
    """Scale `optimizer.lr`, by 0.01 to 10, so that an iteration moves the policy by this KL."""

    def __post_init__(self) -> None:
        if self.target is not None and self.weight == 0:
            raise SettingError("target", "adapts the weight, so kl.weight should be above 0")

    @property
    def is_on(self) -> bool:
        """Whether anything uses the KL divergence."""
        return self.weight > 0 or self.stop_at is not None or self.lr_target is not None


class KLPenalty(Objective):
    """The penalty weight × KL(old ‖ new) (Schulman et al., 2017, section 4)."""

    weight: Tensor
    lr_factor: Tensor
    """Exists with `lr_target`."""

    def __init__(self, config: KLConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("weight", torch.tensor(config.weight))
        if config.lr_target is not None:
            self.register_buffer("lr_factor", torch.ones(()))

    def annotate(self, experience: Experience) -> Tensors:
        return {"old_distribution": experience.distribution.parameters()}

    @staticmethod
    def divergence(distribution: Distribution, stored: Tensors) -> Tensor:
        """Return the mean of the exact KL(old ‖ new) over a minibatch."""
        return distribution.kl_from(stored["old_distribution"]).mean()

    def forward(self, prediction: Prediction, stored: Tensors) -> tuple[Tensor, Tensors]:
        if not self.config.weight and self.config.stop_at is None:
            return self.weight, {}
        penalty = self.weight * self.divergence(prediction.distribution, stored)
        return penalty, {"loss/kl_penalty": penalty, "policy/kl_weight": self.weight.clone()}

    def adapt(self, kl: float) -> None:
        """Adjust the weight and the learning rate to the KL that an iteration ended with."""
        if (target := self.config.lr_target) is not None:
            # The KL grows with the square of a step, so this root goes half of the way.
            factor = (target / max(kl, 1e-12)) ** 0.25
            self.lr_factor.mul_(min(max(factor, 1 / 1.5), 1.5)).clamp_(*_LR_FACTOR_BOUNDS)
        if (target := self.config.target) is not None:
            if kl > 2 * target:
                self.weight.mul_(1.5)
            elif kl < target / 2:
                self.weight.mul_(0.5)
            self.weight.clamp_(*_WEIGHT_BOUNDS)
