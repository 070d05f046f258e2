"""What a collector acts in: a batch of rows, each playing one episode after another."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.envs.episode_metrics import Columns, Report, as_columns
from rl_lightning.envs.make import layers
from rl_lightning.spaces.fields import Arrays


class Step(NamedTuple):
    observations: Arrays
    """[rows, ...]. Where an episode ended, the next one's first, unless an invalid step follows."""
    rewards: np.ndarray
    """[rows, columns]"""
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: Arrays | None
    """[episodes, ...]: the last observation of each episode that ended, or None if none did."""
    valid: np.ndarray | None = None
    """False where the action was ignored, as in a reset step or for an absent agent.

    Such steps lie only between episodes, with no end flag and no reward, and the last of them
    returns the new episode's first observation. None means that all rows are valid.
    """


class EnvBatch(ABC):
    """The arrays that it returns are the caller's to keep."""

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> Arrays:
        """Takes a seed for each row."""

    @abstractmethod
    def step(self, values: np.ndarray) -> Step:
        """Takes `Actions.values`."""

    @abstractmethod
    def snapshot(self) -> list[Any]:
        """The episodes in progress. Asked for only where the source resumes exactly."""

    @abstractmethod
    def restore(self, snapshots: list[Any]) -> None: ...

    @abstractmethod
    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """For each env, the result of calling a method, or the value of any other attribute."""

    @abstractmethod
    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        """Takes a value for each env."""

    @abstractmethod
    def close(self) -> None: ...

    def call_one(self, name: str, args: tuple[Any, ...]) -> Any:
        """The result of any one env."""
        return self.call(name, args, {})[0]

    def take_reports(self) -> list[Report]:
        """The numbers of the episodes that ended since the last call, to log under `rollout/`."""
        return []

    def take_columns(self) -> list[Columns]:
        """The same as blocks of columns, which a batch of thousands of envs has quicker."""
        return [as_columns(self.take_reports())]

    def state_dict(self) -> Any:
        """What outlives episodes, such as a pool of opponents. It is always saved."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Called before `reset`, and only with a state that is not None."""
        raise NotImplementedError


def called(attribute: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def set_attribute(env: Any, name: str, value: Any) -> None:
    """Set it on the layer that has it. A new one goes where the environment's code can see it."""
    holder = next((layer for layer in layers(env) if hasattr(layer, name)), None)
    setattr(list(layers(env))[-1] if holder is None else holder, name, value)
