"""Demonstrations as a share of each replayed batch. The ring never overwrites them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lightning.core.schedules import value_at
from rl_lightning.envs.observations import Field
from rl_lightning.experience.logged.config import DemonstrationsConfig
from rl_lightning.experience.logged.formats import open_log
from rl_lightning.experience.logged.logs import MASKS
from rl_lightning.experience.logged.reading import read_steps
from rl_lightning.experience.replay.ring import Transitions
from rl_lightning.networks.policy import Policy


class Demonstrations:
    def __init__(
        self,
        config: DemonstrationsConfig,
        policy: Policy[Any],
        fields: Sequence[Field],
        reward_clip: float | None,
    ) -> None:
        """`fields` are those that the replay stores."""
        logs = [open_log(source) for source in config.sources]
        for log in logs:
            if policy.masked and log.mask_columns is None:
                raise log.error(f"it has no array {MASKS}, so targets would value illegal actions")
        self.share = config.share
        self.steps = read_steps(
            logs, policy, transitions=True, fields=fields, reward_clip=reward_clip
        )

    def rows_in_batch(self, batch_size: int, env_steps: int, total_steps: int) -> int:
        return min(round(batch_size * value_at(self.share, env_steps, total_steps)), batch_size - 1)

    def appended_to(
        self,
        own: Transitions,
        weights: np.ndarray,
        *,
        batches: int,
        rows: int,
        gamma: float,
        n_steps: int,
        rng: np.random.Generator,
    ) -> tuple[Transitions, np.ndarray]:
        """`own` holds several batches. Each is followed by `rows` demonstrations of weight 1."""
        drawn = rng.integers(len(self.steps), size=batches * rows)
        shown = self.steps.transitions(drawn, gamma, n_steps)

        def joined(first: Any, second: Any) -> Any:
            if isinstance(first, dict):
                return {key: joined(array, second[key]) for key, array in first.items()}
            shape = first.shape[1:]
            parts = [
                each.reshape(batches, len(each) // batches, *shape) for each in (first, second)
            ]
            return np.concatenate(parts, 1).reshape(-1, *shape)

        mixed = Transitions(*map(joined, own, shown))
        return mixed, joined(weights, np.ones(len(drawn), weights.dtype))
