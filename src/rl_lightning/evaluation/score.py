"""The outcome of some episodes, and the names that it is logged under."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rl_lightning.envs.episode_metrics import by_name


@dataclass(frozen=True)
class Score:
    returns: np.ndarray
    lengths: np.ndarray
    capped: int
    """How many episodes were cut at `cap` steps before the environment ended them."""
    cap: int
    reported: Sequence[dict[str, float]] = field(default_factory=tuple)
    """What the environment reported at each episode's end, by the metric's name."""
    has_success: bool = False
    """Whether the environment is known to report `is_success`, even if no episode here did."""

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def std_return(self) -> float:
        return float(self.returns.std())

    @property
    def metrics(self) -> dict[str, float]:
        """Everything that is logged under `eval/`."""
        reported = by_name(self.reported, self.has_success)
        return {
            "mean_return": self.mean_return,
            "std_return": self.std_return,
            "mean_length": float(self.lengths.mean()),
        } | {name: float(np.mean(values)) for name, values in reported.items()}

    @staticmethod
    def joined(scores: Sequence["Score"]) -> "Score":
        return Score(
            returns=np.concatenate([score.returns for score in scores]),
            lengths=np.concatenate([score.lengths for score in scores]),
            capped=sum(score.capped for score in scores),
            cap=scores[0].cap,
            reported=[episode for score in scores for episode in score.reported],
            has_success=any(score.has_success for score in scores),
        )
