"""Groups of settings that several algorithms start from. They suit most small tasks."""

from dataclasses import replace

from rl_lightning.core.schedules import Schedule
from rl_lightning.engine.config import OptimizerConfig
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.networks.config import NetworkConfig

UNIT_FREE_NETWORK = NetworkConfig(normalize_observations=True, unit_free=True)
VALUE_NETWORK = replace(
    UNIT_FREE_NETWORK, hidden_sizes=(128, 128), activation="relu", initialization="torch"
)
DECAYING_LR = OptimizerConfig(lr=Schedule(start=1e-3, end=0.0))
ACTOR_CRITIC_LR = OptimizerConfig(lr=Schedule(start=1e-3, end=1e-4))
ACTOR_CRITIC_REPLAY = ReplayConfig(batch_size=128, steps=8, updates=8)
