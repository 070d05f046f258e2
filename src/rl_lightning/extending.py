"""What a new algorithm is built from. These names are public; the modules behind them are not."""

from rl_lightning.algorithms.off_policy import ContinuousControl, OffPolicy
from rl_lightning.algorithms.on_policy import OnPolicy
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import Count, Fixed, Fraction, NonNegative, Positive
from rl_lightning.envs.config import EnvLike
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.experience.rollouts.batches import Prediction, RolloutBatch
from rl_lightning.networks.distributions import Categorical, Distribution, Gaussian, hide_illegal
from rl_lightning.networks.freezing import call_frozen, frozen_copy, move_towards, polyak_update
from rl_lightning.networks.heads import (
    DeterministicHead,
    Head,
    QHead,
    QuantileHead,
    SquashedHead,
    StochasticHead,
)
from rl_lightning.settings.arguments import validated

__all__ = [
    "Categorical",
    "ContinuousControl",
    "Count",
    "DeterministicHead",
    "Distribution",
    "EnvInfo",
    "EnvLike",
    "Fixed",
    "Fraction",
    "Gaussian",
    "Head",
    "NonNegative",
    "OffPolicy",
    "OnPolicy",
    "Positive",
    "Prediction",
    "QHead",
    "QuantileHead",
    "ReplayBatch",
    "RolloutBatch",
    "Schedule",
    "SquashedHead",
    "StochasticHead",
    "call_frozen",
    "frozen_copy",
    "hide_illegal",
    "move_towards",
    "polyak_update",
    "validated",
]
