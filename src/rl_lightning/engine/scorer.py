"""An algorithm's evaluations. Each plays the same seeds, shared among the ranks."""

import math
import time
from contextlib import closing
from typing import TYPE_CHECKING, Any

from rl_lightning.core.distributed import gather, notify
from rl_lightning.core.settings import SettingError
from rl_lightning.envs.episode_metrics import SUCCESS_KEY, SUCCESS_RATE
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.evaluation.score import Score

if TYPE_CHECKING:
    from rl_lightning.engine.algorithm import Algorithm

_FIRST_SEED = 2**30  # far from the small seeds that people score with afterwards
_REHEARSED_STEPS = 2


class Scorer:
    def __init__(self, algorithm: "Algorithm[Any]") -> None:
        self._algorithm, self._said_cap = algorithm, False
        env, info, ranks = algorithm.env, algorithm.env_info, algorithm.trainer.world_size
        env.require("to score the policy on")
        copies = None
        if env.max_open is not None and info.source is not None:  # else training makes room
            copies = info.source.spare_copies(info, ranks) or env.max_open // ranks
        self._evaluator = Evaluator(algorithm.policy, env, algorithm.evaluation, copies=copies)

    @property
    def _seeds(self) -> range:
        first = _FIRST_SEED + self._algorithm.rank_state.seed % 2**29
        return range(first, first + self._algorithm.evaluation.episodes)

    @property
    def _own_seeds(self) -> range:
        """Consecutive ones, since a batch seeds its envs by counting up from the first."""
        trainer, seeds = self._algorithm.trainer, self._seeds
        share = math.ceil(len(seeds) / trainer.world_size)
        return seeds[trainer.global_rank * share :][:share]

    def rehearse(self) -> None:
        """Meet now whatever would fail at the first evaluation."""
        metric, evaluator = self._algorithm.evaluation.metric, self._evaluator
        try:
            seeds = (self._own_seeds or self._seeds)[: evaluator.copies]
            if metric in evaluator.run(seeds, cap=_REHEARSED_STEPS).metrics:
                return
            if metric not in evaluator.run(self._seeds).metrics:
                key = SUCCESS_KEY if metric == SUCCESS_RATE else metric
                problem = f"is {metric}, but no episode ended with {key} in its info"
                raise SettingError("evaluation.metric", problem)
        except BaseException:
            self.close()
            raise

    def score(self) -> dict[str, float]:
        began = time.perf_counter()
        score = Score.joined(gather(self._evaluator.run(self._own_seeds)))
        self._evaluator.reports_success |= SUCCESS_RATE in (metrics := score.metrics)
        if score.capped and not self._said_cap:
            self._said_cap = True
            notify(
                f"Evaluation cut episodes at its cap of {score.cap:,} steps; "
                "evaluation.max_episode_steps sets it."
            )
        seconds = max(gather(time.perf_counter() - began))
        return {f"eval/{name}": mean for name, mean in metrics.items()} | {"time/evaluate": seconds}

    def close(self) -> None:
        self._evaluator.close()


def score_policy(algorithm: "Algorithm[Any]") -> dict[str, float]:
    """One evaluation outside a fit."""
    with closing(Scorer(algorithm)) as scorer:
        return scorer.score()
