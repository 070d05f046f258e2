"""One whole episode from each env of a batch, in which all envs have to step together."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rl_lightning.actors import BatchDraws, Generators
from rl_lightning.core.randomness import DeviceRng
from rl_lightning.envs.batched.batched_envs import BatchedEnvs
from rl_lightning.envs.batched.readers import ALL_ROWS
from rl_lightning.envs.env_batch import EpisodeBatch, EpisodeResult, Step
from rl_lightning.envs.episode_metrics import as_reports
from rl_lightning.spaces.fields import MASK, Arrays, select
from rl_lightning.spaces.layout import ORIGINAL, Layout
from rl_lightning.spaces.values import Array, Rows, as_numbers

_STEPS_BETWEEN_READS = 32


class BatchedEpisodes(EpisodeBatch):
    """Counts each env's first episode, or its second where the first may be only a part of one.

    On a device all rows act at every step, and those that do not count are invalid.
    """

    has_copies = False

    def __init__(self, envs: BatchedEnvs, render_mode: str | None, time_limit: int | None) -> None:
        simulator = envs.simulator
        super().__init__(1 if render_mode else simulator.size, render_mode)
        self._envs, self._simulator, self._time_limit = envs, simulator, time_limit
        self._render_mode = render_mode
        self.replays_seeds = isinstance(simulator.unwrapped, SyncVectorEnv | AsyncVectorEnv)

    def own(self, array: np.ndarray) -> Array:
        return self._envs.own(array)

    def generators(self, seeds: Sequence[int]) -> Generators:
        if not self._envs.is_on_device:
            return super().generators(seeds)
        rng = DeviceRng(np.random.default_rng([seeds[0], 1]), self._simulator.device)
        return BatchDraws(rng, len(seeds))

    def reading(self, layout: Layout) -> "BatchedEpisodes":
        return BatchedEpisodes(self._envs.reading(layout), self._render_mode, self._time_limit)

    def moves_for(self, cap: int) -> int:
        self._cap = cap
        return cap if self._simulator.starts_whole else 2 * cap + 1

    def reset(self, seeds: Sequence[int]) -> Arrays:
        envs, count = self._envs, len(seeds)
        observations = envs.reset(seeds)
        self._counted = slice(count)
        self._moves = 0
        self._skips_first = not self._simulator.starts_whole
        self.simulated_steps = 0
        self._waiting = self.own(np.full(count, self._skips_first))
        """The rows that are in an episode which does not count."""
        self._running = ~self._waiting
        self._lengths = self.own(np.zeros(count, np.int64))
        self._ended, self._cut = (self.own(np.zeros(count, bool)) for _ in range(2))
        self._reports = select(envs.reports_so_far(), self._counted)
        self._rest = self.own(envs.layout.actions.resting(None, self._simulator.size))
        return self._of_counted(observations)

    def _of_counted(self, observations: Arrays) -> Arrays:
        arrays = select(observations, self._counted)
        if self._envs.layout.keeps_original:
            arrays[ORIGINAL] = self._envs.originals(self._counted.stop)
        return arrays

    def due(self, allowed: np.ndarray) -> np.ndarray | slice:
        envs = self._envs
        if not envs.is_on_device:
            return np.flatnonzero((self._running | self._waiting) & allowed)
        may_go_on = bool(allowed[0])
        if not may_go_on or self._moves % _STEPS_BETWEEN_READS == 0:
            envs.settle()
            may_go_on = may_go_on and bool((self._running | self._waiting).any())
        return ALL_ROWS if may_go_on else np.zeros(0, int)

    def step_rows(self, rows: Rows, values: Array) -> Step:
        self.draw()
        envs, counted, library = self._envs, self._counted, self._envs.reader.library
        if envs.layout.mask_source is None:
            for_all = self._rest + 0
        else:
            for_all = envs.layout.actions.resting(envs.observations[MASK], len(self._rest))
        for_all[counted][rows] = values
        step = envs.step(for_all)
        self._moves += 1
        self.simulated_steps = self._moves * self._simulator.size
        ended = (step.terminated | step.truncated)[counted]
        acted = self._running if step.valid is None else self._running & step.valid[counted]
        self._goes_on = ~ended if step.valid is None else ~ended & step.valid[counted]
        self._lengths = self._lengths + acted
        terminated = step.terminated[counted] & acted
        truncated = step.truncated[counted] & acted
        is_over = acted & (ended | (self._lengths >= self._cap))
        if envs.is_on_device or is_over.any():
            self._keep_reports(is_over, ended, library)
        envs.take_latest_report()  # of rows that do not count
        self._ended = self._ended | (acted & ended)
        self._cut = self._cut | (truncated & ~terminated)
        self._running = self._running & ~is_over
        if self._skips_first:  # an episode that never ends has no start to wait for
            begins = self._waiting if self._moves >= self._cap else self._waiting & ended
            self._running, self._waiting = self._running | begins, self._waiting & ~begins
        rewards = library.where(acted[:, None], step.rewards[counted], 0)
        return Step(
            self._of_counted(step.observations), rewards, terminated, truncated, None, acted
        )

    def goes_on(self, step: Step) -> Array:
        return self._goes_on

    def _keep_reports(self, is_over: Array, ended: Array, library: ModuleType) -> None:
        at_end = self._envs.take_latest_report()
        so_far = self._envs.reports_so_far()
        for name, kept in self._reports.items():
            latest = so_far[name][self._counted]
            if at_end is not None:
                latest = library.where(ended, at_end[name][self._counted], latest)
            self._reports[name] = library.where(is_over, latest, kept)

    def must_play_again(self) -> bool:
        """Notice partial episodes, as some simulators start each env's clock at a random step."""
        simulator = self._simulator
        if self._skips_first or simulator.device is None or simulator.attribute("starts_whole"):
            return False
        lengths = as_numbers(self._lengths, "")[as_numbers(self._cut, "")]
        if not (lengths < (self._time_limit or lengths.max(initial=0))).any():
            return False
        self._simulator.starts_whole = False
        return True

    def results(self, totals: np.ndarray, lengths: np.ndarray) -> list[EpisodeResult]:
        reports = as_reports({name: as_numbers(each, name) for name, each in self._reports.items()})
        columns = totals.tolist(), lengths.tolist(), self._ended.tolist(), reports
        return [EpisodeResult(*row) for row in zip(*columns, strict=True)]

    def render(self) -> Any:
        return self._simulator.render()

    def close(self) -> None:
        self._envs.close()
