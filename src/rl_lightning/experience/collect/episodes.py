"""Returns and lengths of the episodes played in training."""

import numpy as np

from rl_lightning.functional.returns import running_totals


class EpisodeLog:
    def __init__(self, envs: int) -> None:
        self.running = np.zeros((envs, 2))
        self._finished: list[np.ndarray] = []

    def add(self, rewards: np.ndarray, ended: np.ndarray) -> None:
        terms = np.ones((*ended.shape, 2))  # the second column counts steps
        terms[..., 0] = rewards
        totals = running_totals(terms, ended[..., None].repeat(2, 2), np.ones(2), self.running)
        self._finished.append(totals[ended])

    def take_finished(self) -> np.ndarray:
        """The return and length of each episode that ended since the last call."""
        finished, self._finished = self._finished, []
        return np.concatenate([np.zeros((0, 2)), *finished])
