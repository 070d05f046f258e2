"""The actions and results of a step, in memory that several processes share."""

import math
import multiprocessing
from typing import Any

import numpy as np

from rl_lightning.envs.adapter import Layout
from rl_lightning.envs.observations import MASK
from rl_lightning.envs.vector import Step


class SharedSteps:
    """It can be pickled only as an argument of a process that is being started."""

    def __init__(self, layout: Layout, rows: int, workers: int) -> None:
        entries = {field.key: (field.shape, field.dtype) for field in layout.fields}
        if layout.mask_source is not None:
            entries[MASK] = ((layout.actions.mask_size,), "bool")
        self._keys = list(entries)
        self._shapes = [
            ((workers, 2, 8), "int64"),  # each counter has a cache line to itself
            ((rows, layout.actions.width), "float64"),
            ((rows, layout.reward_size + len(layout.info_rewards)), "float64"),
            ((3, rows), "bool"),
            *(((2, rows, *shape), dtype) for shape, dtype in entries.values()),
        ]
        context = multiprocessing.get_context("spawn")
        self._blocks = [
            context.RawArray("b", max(1, math.prod(shape)) * np.dtype(dtype).itemsize)
            for shape, dtype in self._shapes
        ]
        self._make_views()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._keys, self._shapes, self._blocks

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._keys, self._shapes, self._blocks = state
        self._make_views()

    def _make_views(self) -> None:
        self.counters, self.values, self._rewards, self._flags, *observed = (
            np.frombuffer(block, dtype, math.prod(shape)).reshape(shape)
            for block, (shape, dtype) in zip(self._blocks, self._shapes, strict=True)
        )
        self._terminated, self._truncated, self._valid = self._flags
        self._observations = {key: pair[0] for key, pair in zip(self._keys, observed, strict=True)}
        self._finals = {key: pair[1] for key, pair in zip(self._keys, observed, strict=True)}

    def write(self, rows: slice, step: Step) -> None:
        for key, array in step.observations.items():
            self._observations[key][rows] = array
        self._rewards[rows] = step.rewards
        self._terminated[rows], self._truncated[rows] = step.terminated, step.truncated
        self._valid[rows] = True if step.valid is None else step.valid
        if step.final_observations is not None:
            for key, array in step.final_observations.items():
                self._finals[key][rows][step.terminated | step.truncated] = array

    def read(self) -> Step:
        terminated, truncated, valid = self._flags.copy()
        ended, finals = terminated | truncated, None
        if np.count_nonzero(ended):
            finals = {key: array[ended] for key, array in self._finals.items()}
        return Step(
            {key: array.copy() for key, array in self._observations.items()},
            self._rewards.copy(),
            terminated,
            truncated,
            finals,
            None if np.count_nonzero(valid) == len(valid) else valid,
        )
