"""How often a run can afford to evaluate. Costs are counted and not timed, so runs repeat."""

import math

from rl_lightning.envs.source import EnvInfo
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.evaluation.judgement import baselines_of, fewest_rounds

_SHARE = 0.2
_LONGEST_TO_MEAN = 3
_AUTO_SHARE, _STEPS_FOR_AN_UPDATE = 0.15, 20


def can_afford(evaluated_steps: float, trained_steps: int, updates: int) -> bool:
    """Return whether so much evaluation is within the share that `every: auto` allows.

    An update of a small network takes about as long as 20 steps of a simple env.
    """
    return evaluated_steps <= _AUTO_SHARE * (trained_steps + _STEPS_FOR_AN_UPDATE * updates)


class CallBudget:
    """The evaluation budget on a wide simulator, which is counted in calls and not in steps.

    A GPU steps ten envs hardly faster than thousands.

    A *round* is one episode in every env. Steps are counted over all ranks.
    """

    def __init__(
        self, training: EnvInfo, evaluator: Evaluator, config: EvaluationConfig, ranks: int
    ) -> None:
        self._evaluator, self.share = evaluator, config.max_share or _SHARE
        self._rows = evaluator.info.rows * ranks
        self._training_rows = training.rows * ranks
        self._of_evaluation = math.ceil(config.episodes / self._rows)
        searches = "constant" in baselines_of(evaluator.env, config)
        self._at_the_end = self._of_evaluation + fewest_rounds(evaluator, config) + searches

    def rounds_left(self, spent: int, trained: int, mean_length: float) -> float:
        """Return the rounds left, after `spent` steps of evaluation and `trained` of training."""
        evaluator = self._evaluator
        length = evaluator.cap
        if evaluator.info.max_episode_steps is None:
            length = min(length, math.ceil(_LONGEST_TO_MEAN * mean_length))
        calls = self.share * trained / self._training_rows - spent / self._rows
        return calls / evaluator.calls_for(length)

    def allows(self, spent: int, trained: int, total_steps: int, mean_length: float) -> bool:
        """Return whether one more evaluation leaves enough for the last one and the verdict."""
        set_aside = self._at_the_end * trained / total_steps
        return self.rounds_left(spent, trained, mean_length) >= self._of_evaluation + set_aside
