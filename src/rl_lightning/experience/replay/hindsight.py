"""Hindsight experience replay (Andrychowicz et al., 2017), with the "future" strategy."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from rl_lightning.core.errors import RunError
from rl_lightning.core.jit import kernel
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.replay.buffer import ReplayBuffer
from rl_lightning.experience.transitions import Transitions
from rl_lightning.spaces.fields import MASK, Field

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"

Call = Callable[..., Any]
"""Calls a method of one environment by its name, with the arguments that follow."""
_CHECKED_REWARDS = 256


def goal_fields(info: EnvInfo, name: str, seen: Sequence[Field]) -> list[Field]:
    """Return the achieved and desired goals, or refuse an env that hindsight cannot use."""
    fields = {field.key: field for field in info.fields}
    lacks = [f"the observation key {key}" for key in (ACHIEVED, DESIRED) if key not in fields]
    if "compute_reward" not in info.goal_methods:
        lacks.append("a method compute_reward(achieved_goal, desired_goal, info)")
    if nested := [key for key in fields if key.startswith((f"{ACHIEVED}.", f"{DESIRED}."))]:
        problem = f"needs each goal to be one array, but {name}'s are nested, as in {nested[0]}; "
        problem += "flatten them in a wrapper whose compute_reward takes the flat goals"
    elif lacks:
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
    """Calls `compute_reward` or `compute_terminated` for many pairs of goals.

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
        """Return whether the env only inherits it from a class that does not implement it."""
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


class _Stored:
    """A buffer's columns as NumPy views."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        self.later = cast(Callable[..., ndarray], buffer.later)
        self.frames = {key: frames.numpy() for key, frames in buffer.frames.items()}
        self.rewards = buffer.rewards.numpy()[:, 0]
        self.terminated = buffer.terminated.numpy()
        self.is_transition = buffer.is_transition.numpy()

    def steps_left_in_episode(self, indices: ndarray) -> ndarray:
        """Return the steps from each index to its episode's last stored observation."""
        buffer = self._buffer
        newer = buffer.steps_to_newest(torch.from_numpy(indices)).numpy()
        return _steps_left_in_episode(indices, newer, buffer.ages.numpy()[:-1], buffer.envs)


@kernel
def _steps_left_in_episode(indices: ndarray, newer: ndarray, ages: ndarray, envs: int) -> ndarray:
    """Count how many of the `newer` steps after each are of its episode, in which ages count up."""
    steps = np.empty_like(indices)
    for i in range(len(indices)):
        low, high = 0, newer[i]
        while low < high:
            middle = (low + high + 1) // 2
            if ages[(indices[i] + middle * envs) % len(ages)] == ages[indices[i]] + middle:
                low = middle
            else:
                high = middle - 1
        steps[i] = low
    return steps


class Hindsight:
    """Relabels goals on the host, where `compute_reward` runs.

    It needs a buffer there that keeps the last observation of every episode.
    """

    def __init__(
        self,
        share: float,
        call: Call,
        call_spare: Call,
        methods: tuple[str, ...],
        reward_clip: float | None,
    ) -> None:
        self._share, self._reward_clip = share, reward_clip or np.inf
        self._reward = GoalMethod(call, "compute_reward")
        self._terminated = None
        if "compute_terminated" in methods:
            # Some also move on to a new goal when they see one reached.
            self._terminated = GoalMethod(call_spare, "compute_terminated")
        self.ends_at_goal = True
        """Without `compute_terminated`: assumed until an episode goes on from its goal."""
        self._unchecked = _CHECKED_REWARDS
        self._checked: set[float] = set()

    def watch(self, buffer: ReplayBuffer, written: Tensor) -> None:
        """Learn from real transitions whether a goal ends an episode, and check their rewards."""
        stored = _Stored(buffer)
        indices = written[buffer.is_transition[written]].numpy()
        paid = stored.rewards[indices]
        # A sparse task's first success may come long after its first steps.
        is_new = len(self._checked) < _CHECKED_REWARDS and not self._checked.issuperset(paid)
        if not ((self._terminated is None and self.ends_at_goal) or self._unchecked > 0 or is_new):
            return
        goals = stored.frames[DESIRED][indices]
        if self._terminated is not None and self._terminated.is_abstract(goals[:1]):
            self._terminated = None
        is_unsure = self._terminated is None and self.ends_at_goal
        rewards = self._reward(stored.frames[ACHIEVED][stored.later(indices, 1)], goals)
        if is_unsure and (self._is_at_goal(rewards, goals) & ~stored.terminated[indices]).any():
            self.ends_at_goal = False
        if self._unchecked > 0 or is_new:
            rounding = 1e-4 + 1e-6 * np.abs(goals.astype(float)).max(initial=0)
            if (differs := ~np.isclose(self._clipped(rewards), paid, 1e-4, rounding)).any():
                raise RunError(
                    f"replay.hindsight: a step paid {paid[differs][0]:g} where compute_reward "
                    f"gives {rewards[differs][0]:g}; a wrapper that changes the reward or the "
                    "goals needs its own compute_reward"
                )
            self._checked.update(paid)
        self._unchecked -= len(indices)

    def transitions(
        self,
        buffer: ReplayBuffer,
        sampled: Tensor,
        gamma: float,
        n_steps: int,
        rng: np.random.Generator,
    ) -> Transitions:
        """Return transitions, a share of which aim at a goal reached later in their episode."""
        stored = _Stored(buffer)
        indices = sampled.numpy()
        n_step = buffer.n_step(sampled, gamma, n_steps)
        rewards, discounts, reached = (each.numpy().reshape(-1) for each in n_step)  # views
        rows = np.flatnonzero(rng.random(len(indices)) < self._share)
        ahead = rng.integers(stored.steps_left_in_episode(indices[rows])) + 1
        goals = stored.frames[DESIRED][indices]
        goals[rows] = stored.frames[ACHIEVED][stored.later(indices[rows], ahead)]

        rewards[rows], discounts[rows], reached[rows], going = 0, 1, indices[rows], rows
        durations = buffer.durations.numpy()
        for _ in range(n_steps):
            step_rewards, terminated = self._outcomes(stored, reached[going], goals[going])
            rewards[going] += discounts[going] * step_rewards
            lengths = durations[reached[going]].astype(float) if len(durations) else 1
            discounts[going] *= gamma**lengths * ~terminated
            reached[going] = stored.later(reached[going], 1)
            going = going[~terminated & stored.is_transition[reached[going]]]
        now, following = buffer.read(sampled), buffer.read(n_step[2])
        now[DESIRED] = torch.from_numpy(goals)
        following[DESIRED].numpy()[rows] = goals[rows]
        return Transitions(now, buffer.actions[sampled], *n_step[:2], following)

    def _outcomes(
        self, stored: _Stored, indices: ndarray, goals: ndarray
    ) -> tuple[ndarray, ndarray]:
        """Return the reward and termination of each step, had its goal been the given one."""
        following = stored.later(indices, 1)
        achieved = stored.frames[ACHIEVED][following]
        rewards = self._reward(achieved, goals)
        if not np.isfinite(rewards).all():
            raise RunError("replay.hindsight: the environment's compute_reward is not finite")
        terminated = self._ends(achieved, goals, rewards)
        # An end that the real goal does not explain, such as a fall, holds for every goal.
        if len(ended := np.flatnonzero(stored.terminated[indices])):
            achieved = achieved[ended]
            real = stored.frames[DESIRED][indices[ended]]
            terminated[ended] |= ~self._ends(achieved, real, self._reward(achieved, real))
            if MASK in stored.frames:
                terminated[ended] |= ~stored.frames[MASK][following[ended]].any(1)
        return self._clipped(rewards), terminated

    def _ends(self, achieved: ndarray, goals: ndarray, rewards: ndarray) -> ndarray:
        if self._terminated is not None:
            return self._terminated(achieved, goals) != 0
        if self.ends_at_goal:
            return self._is_at_goal(rewards, goals)
        return np.zeros(len(goals), bool)

    def _is_at_goal(self, rewards: ndarray, goals: ndarray) -> ndarray:
        return rewards == self._reward(goals, goals)

    def _clipped(self, rewards: ndarray) -> ndarray:
        return rewards.clip(-self._reward_clip, self._reward_clip)
