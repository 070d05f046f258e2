"""What a collector returns."""

from dataclasses import dataclass

import numpy as np

from rl_lightning.core.errors import RunError
from rl_lightning.spaces.fields import Arrays


@dataclass(frozen=True)
class Rollout:
    """Arrays are [steps, envs, ...].

    From `Collector.collect_on_policy`, a tensor simulator's observations and actions are tensors.
    """

    observations: Arrays
    """One step longer than the rest. After an episode's end comes the next one's first."""
    actions: np.ndarray
    """Raw actions, before clipping and rescaling."""
    rewards: np.ndarray
    """The last axis has the environment's reward, then any entries of `info`."""
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: Arrays
    """[episodes, ...]: the last observation of each episode, in the order of `ended.nonzero()`."""
    valid: np.ndarray | None = None
    """False for a row that is no transition; None where the source has no such rows.

    They lie only between episodes, with no end flag and no reward. The observation of the first
    valid row after them is the episode's first.
    """
    memories: np.ndarray | None = None
    """From a policy with memory that acted on the host: its state before each step."""
    restarted: bool = False
    """Whether the episodes of the rollout before were abandoned, and these are new ones."""

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated


def diverged() -> RunError:
    return RunError("the policy's actions are not finite: training diverged; try a lower rate")
