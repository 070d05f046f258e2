"""Every point of a grid on every seed. A sweep over seeds alone is a grid of one point."""

import itertools
from collections import defaultdict
from statistics import fmean

from rl_lightning.analysis.logged_run import FRESH_SEEDS
from rl_lightning.sweep.ranges import Point, grid_points
from rl_lightning.sweep.runner import Runner


class Grid:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._sweep = runner, runner.sweep

    def tune(self) -> list[tuple[Point, float]]:
        """The points that finished on every seed, and their mean scores."""
        points, seeds = grid_points(self._sweep.grid), self._sweep.tuning_seeds
        scores: dict[int, list[float]] = defaultdict(list)

        def train(job: tuple[int, int]) -> None:
            index, seed = job
            stage, number = ("point", index) if self._sweep.grid else ("seeds", None)
            if (score := self._runner.run(stage, number, points[index], seed).score) is not None:
                scores[index].append(score)

        self._runner.in_parallel(train, itertools.product(range(len(points)), seeds))
        complete = [index for index in sorted(scores) if len(scores[index]) == len(seeds)]
        return [(points[index], fmean(scores[index])) for index in complete]

    def rescore(self, point: Point) -> list[float | None]:
        def score(seed: int) -> float | None:
            return self._runner.run(FRESH_SEEDS, None, point, seed).score

        return self._runner.in_parallel(score, self._sweep.fresh_seeds)
