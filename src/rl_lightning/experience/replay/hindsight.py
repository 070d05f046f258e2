"""Hindsight experience replay (Andrychowicz et al., 2017), with the "future" strategy."""

import numpy as np
from numpy import ndarray

from rl_lightning.core.distributed import notify
from rl_lightning.core.errors import RunError
from rl_lightning.envs.observations import MASK
from rl_lightning.experience.replay.goals import ACHIEVED, DESIRED, Call, GoalMethod
from rl_lightning.experience.replay.ring import Ring, Transitions

_CHECKED_REWARDS = 256


class Hindsight:
    """Needs a ring that keeps the last observation of every episode."""

    def __init__(
        self, share: float, call: Call, methods: tuple[str, ...], reward_clip: float | None
    ) -> None:
        self._share, self._reward_clip = share, reward_clip or np.inf
        self._reward = GoalMethod(call, "compute_reward")
        self._terminated = None
        if "compute_terminated" in methods:
            self._terminated = GoalMethod(call, "compute_terminated")
        self.ends_at_goal = True
        """Without `compute_terminated`: assumed until an episode goes on from its goal."""
        self._unchecked = _CHECKED_REWARDS

    def watch(self, ring: Ring, written: ndarray) -> None:
        """Learn from real transitions whether a goal ends an episode, and check their rewards."""
        if not ((self._terminated is None and self.ends_at_goal) or self._unchecked > 0):
            return
        slots = written[ring.is_transition[written]]
        goals = ring.frames[DESIRED][slots]
        if self._terminated is not None and self._terminated.is_abstract(goals[:1]):
            self._terminated = None
        is_unsure = self._terminated is None and self.ends_at_goal
        rewards = self._reward(ring.frames[ACHIEVED][ring.later(slots, 1)], goals)
        if is_unsure and (self._is_at_goal(rewards, goals) & ~ring.terminated[slots]).any():
            self.ends_at_goal = False
        differs = ~np.isclose(self._clipped(rewards), ring.rewards[slots], atol=1e-4)
        if self._unchecked > 0 and differs.any():
            self._unchecked = 0
            notify(
                f"replay.hindsight: a step paid {ring.rewards[slots][differs][0]:g} where "
                f"compute_reward gives {rewards[differs][0]:g}, so relabelled rewards differ from "
                "real ones. Does a wrapper change the reward or the goals?"
            )
        self._unchecked -= len(slots)

    def transitions(
        self, ring: Ring, slots: ndarray, gamma: float, n_steps: int, rng: np.random.Generator
    ) -> Transitions:
        """A share of them aim at a goal that was reached later in the same episode."""
        rewards, discounts, reached = ring.n_step(slots, gamma, n_steps)
        rows = np.flatnonzero(rng.random(len(slots)) < self._share)
        ahead = rng.integers(ring.steps_left_in_episode(slots[rows])) + 1
        goals = ring.frames[DESIRED][slots]
        goals[rows] = ring.frames[ACHIEVED][ring.later(slots[rows], ahead)]

        rewards[rows], discounts[rows], reached[rows], going = 0, 1, slots[rows], rows
        for _ in range(n_steps):
            paid, terminated = self._outcomes(ring, reached[going], goals[going])
            rewards[going] += discounts[going] * paid
            discounts[going] *= gamma * ~terminated
            reached[going] = ring.later(reached[going], 1)
            going = going[~terminated & ring.is_transition[reached[going]]]
        now, following = ring.read(slots), ring.read(reached)
        now[DESIRED], following[DESIRED][rows] = goals, goals[rows]
        return Transitions(now, ring.actions[slots], rewards, discounts, following)

    def _outcomes(self, ring: Ring, slots: ndarray, goals: ndarray) -> tuple[ndarray, ndarray]:
        """The reward and termination of each step, had its goal been the given one."""
        following = ring.later(slots, 1)
        achieved = ring.frames[ACHIEVED][following]
        rewards = self._reward(achieved, goals)
        if not np.isfinite(rewards).all():
            raise RunError("replay.hindsight: the environment's compute_reward is not finite")
        terminated = self._ends(achieved, goals, rewards)
        # An end that the real goal does not explain, such as a fall, holds for every goal.
        if len(ended := np.flatnonzero(ring.terminated[slots])):
            achieved, real = achieved[ended], ring.frames[DESIRED][slots[ended]]
            terminated[ended] |= ~self._ends(achieved, real, self._reward(achieved, real))
            if MASK in ring.frames:
                terminated[ended] |= ~ring.frames[MASK][following[ended]].any(1)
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
