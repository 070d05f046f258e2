"""Gymnasium-Robotics' goal convention: what an environment must have, and asking it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy import ndarray

from rl_lightning.core.errors import RunError
from rl_lightning.core.settings import SettingError
from rl_lightning.envs.info import EnvInfo
from rl_lightning.envs.observations import Field

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"

Call = Callable[..., Any]
"""Calls a method of one environment by its name, with the arguments that follow."""


def goal_fields(info: EnvInfo, name: str, seen: Sequence[Field]) -> list[Field]:
    """The two goals. Refuses an environment, or a policy, that hindsight cannot work with."""
    fields = {field.key: field for field in info.fields}
    lacks = [f"the observation key {key}" for key in (ACHIEVED, DESIRED) if key not in fields]
    if "compute_reward" not in info.goal_methods:
        lacks.append("a method compute_reward(achieved_goal, desired_goal, info)")
    if lacks:
        problem = f"needs a goal environment, and {name} lacks {' and '.join(lacks)}"
    elif not fields[DESIRED].fits(fields[ACHIEVED]):
        problem = f"needs {ACHIEVED} and {DESIRED} to have the same shape"
    elif info.frame_stack > 1:
        problem = "cannot relabel stacked frames"
    elif all(field.key != DESIRED for field in seen):
        problem = f"needs {DESIRED} among network.observation_keys"
    else:
        return [fields[ACHIEVED], fields[DESIRED]]
    raise SettingError("replay.hindsight", problem)


class GoalMethod:
    """`compute_reward` or `compute_terminated`, for many pairs of goals.

    Many take only one pair, and some of those return nonsense for a batch. So it is given whole
    batches only once it has answered one as it answers pair by pair.
    """

    def __init__(self, call: Call, name: str) -> None:
        self._call, self._name = call, name
        self._takes_batches: bool | None = None

    def __call__(self, achieved: ndarray, desired: ndarray) -> ndarray:
        if self._takes_batches and len(achieved):
            return self._for_batch(achieved, desired)
        answers = np.array([*map(self._for_pair, achieved, desired)], np.float64)
        if self._takes_batches is None and len(answers) > 1 and len(answers) != achieved[0].size:
            self._takes_batches = False
            with suppress(Exception):
                self._takes_batches = np.allclose(self._for_batch(achieved, desired), answers)
        return answers

    def is_abstract(self, goals: ndarray) -> bool:
        """Whether the environment only inherits it from a class that does not implement it."""
        try:
            self(goals, goals)
        except RunError as error:
            if "NotImplementedError" not in str(error):
                raise
            return True
        return False

    def _for_batch(self, achieved: ndarray, desired: ndarray) -> ndarray:
        infos = np.full(len(achieved), {}, object)
        answers = self._call(self._name, achieved.copy(), desired.copy(), infos)
        return np.asarray(answers, np.float64).reshape(len(achieved))

    def _for_pair(self, achieved: ndarray, desired: ndarray) -> float:
        try:
            answer = self._call(self._name, achieved.copy(), desired.copy(), {})
            return float(np.asarray(answer).item())
        except Exception as error:
            raise RunError(
                f"replay.hindsight: the environment's {self._name} should give one number from "
                f"the two goals and an empty info, but it failed with {error!r}"
            ) from error
