"""What stands in for the collector where nothing is collected."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from rl_lightning.core.errors import InputError


class UpdateClock:
    """A step is an update, however many ranks share it."""

    stride = 1

    def __init__(self, seed: int, rank: int) -> None:
        self.env_steps = 0
        self.seconds = 0.0
        """Spent on drawing batches."""
        self.rng = np.random.default_rng([seed, rank])

    @property
    def envs(self) -> NoReturn:
        raise InputError("there are no training envs, as this algorithm learns from data alone")

    def take_metrics(self) -> dict[str, np.ndarray]:
        return {}

    def follow_metrics(self, metrics: Mapping[str, float]) -> None:
        """There are no lessons to advance."""

    def snapshot(self) -> dict[str, Any]:
        return {"rng": self.rng.bit_generator.state}

    def restore(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]

    def make_room(self) -> None:
        """No environment is open."""

    close = make_room
