"""Which of the logged steps are for training, and which are held out."""

import numpy as np

from rl_lightning.experience.logged.steps import LoggedSteps

_MOST_MEASURED = 8192
_BLOCKS = 100


class Split:
    """Neighbouring steps are alike, so whole episodes are held out, or else stretches of rows.

    The choice does not depend on a run's seed, so that runs on the same data can be compared.
    """

    def __init__(self, steps: LoggedSteps, share: float, needs_episodes: bool) -> None:
        self._steps, rng = steps, np.random.default_rng(0)
        episodes = len(steps.ends)
        self.is_held_out = np.zeros(len(steps), bool)
        if needs_episodes or 1 <= episodes * share <= len(steps) * share / 2:
            ends = steps.ends
        else:
            ends = np.unique(np.linspace(0, len(steps), _BLOCKS + 1).round()[1:]).astype(int) - 1
            ends = ends[ends >= 0]
        count = min(max(round(share * len(ends)), share > 0), len(ends) - 1)
        chosen = rng.choice(len(ends), count, replace=False)
        for index in chosen:
            self.is_held_out[ends[index - 1] + 1 if index else 0 : ends[index] + 1] = True
        self.held_out_episodes = chosen if ends is steps.ends else chosen[:0]
        rows = np.flatnonzero(self.is_held_out)
        self.held_out_steps = len(rows)
        self.measured_rows = rows[:: max(1, -(-len(rows) // _MOST_MEASURED))].copy()
        """Enough of the held-out rows to measure a loss at each epoch."""

    def training_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        rows = rng.integers(len(self._steps), size=count)
        while len(redraw := np.flatnonzero(self.is_held_out[rows])):
            rows[redraw] = rng.integers(len(self._steps), size=len(redraw))
        return rows

    def training_episodes(self, count: int, rng: np.random.Generator) -> np.ndarray:
        ends = self._steps.ends
        episodes = rng.integers(len(ends), size=count)
        while len(redraw := np.flatnonzero(self.is_held_out[ends[episodes]])):
            episodes[redraw] = rng.integers(len(ends), size=len(redraw))
        return episodes
