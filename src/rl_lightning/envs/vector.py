"""What a collector acts in: a batch of rows, each playing one episode after another."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.core.errors import InputError
from rl_lightning.envs.adapter import EnvAdapter, Layout
from rl_lightning.envs.episode_metrics import Columns, Report, as_columns, read_report
from rl_lightning.envs.make import EnvMaker, layers
from rl_lightning.envs.observations import Arrays, stack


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


class LocalEnvs(EnvBatch):
    """Single environments, stepped one after another and reset within the step that ends them."""

    def __init__(
        self,
        make: EnvMaker,
        layout: Layout,
        indices: Sequence[int],
        info_metrics: Sequence[str] = (),
    ) -> None:
        self._info_metrics = info_metrics
        self._reports: list[Report] = []
        self._envs: list[EnvAdapter] = []
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for index in indices:
                self._envs.append(EnvAdapter(make(), layout, f"env {index}"))
            if len({id(adapter.env.unwrapped) for adapter in self._envs}) < len(indices):
                raise InputError("env.factory: should make a new environment on each call")
            on_failure.pop_all()

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return stack([env.reset(seed) for env, seed in zip(self._envs, seeds, strict=True)])

    def step(self, values: np.ndarray) -> Step:
        rows, finals = [], []
        for env, action in zip(self._envs, values, strict=True):
            try:
                row = env.step(action)
                if row[2] or row[3]:
                    finals.append(row[0])
                    self._reports.append(read_report(env.info, self._info_metrics))
                    row = (env.reset(), *row[1:])
            except Exception as error:
                error.add_note(f"raised in {env.name}")
                raise
            rows.append(row)
        observations, rewards, terminated, truncated = zip(*rows, strict=True)
        return Step(
            stack(observations),
            np.array(rewards),
            np.array(terminated),
            np.array(truncated),
            stack(finals) if finals else None,
        )

    def take_reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return reports

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [called(each.env.get_wrapper_attr(name), args, kwargs) for each in self._envs]

    def call_one(self, name: str, args: tuple[Any, ...]) -> Any:
        return called(self._envs[0].env.get_wrapper_attr(name), args, {})

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for each, value in zip(self._envs, values, strict=True):
            set_attribute(each.env, name, value)

    def snapshot(self) -> list[Any]:
        return [env.snapshot() for env in self._envs]

    def restore(self, snapshots: list[Any]) -> None:
        for env, snapshot in zip(self._envs, snapshots, strict=True):
            env.restore(snapshot)

    def close(self) -> None:
        while self._envs:
            self._envs.pop().env.close()


def set_attribute(env: Any, name: str, value: Any) -> None:
    """Set it on the layer that has it. A new one goes where the environment's code can see it."""
    holder = next((layer for layer in layers(env) if hasattr(layer, name)), None)
    setattr(list(layers(env))[-1] if holder is None else holder, name, value)
