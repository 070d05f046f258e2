"""What training, evaluation, video and `check` ask of any kind of environment."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.settings import SettingError
from rl_lightning.envs.adapter import Layout
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.episode_metrics import Report, metric_names
from rl_lightning.envs.info import EnvInfo
from rl_lightning.envs.make import creator
from rl_lightning.envs.observations import Arrays
from rl_lightning.envs.vector import EnvBatch

SEED_LIMIT = 2**31
"""Seeds stay below this, as a simulator may keep its seed in a C `int`."""


class Player(Protocol):
    """The policy under evaluation, with a memory and a stream of noise for each row."""

    policy: Any

    def begin(self, seeds: Sequence[int]) -> None:
        """Start afresh, with a row for each seed."""

    def act(self, observations: Arrays, rows: Sequence[int]) -> np.ndarray:
        """`Actions.values` for these rows, given their observations alone."""

    def forget(self, rows: Sequence[int]) -> None:
        """Blank the memory of these rows."""


@dataclass
class Episode:
    total: float = 0.0
    length: int = 0
    ended: bool = False
    """False if it was cut at the cap."""
    report: Report = field(default_factory=dict)


class Arena(Protocol):
    """Environments for evaluation. It opens them when needed, also again after `close`."""

    def play(
        self,
        player: Player,
        seeds: Sequence[int],
        cap: int,
        on_frame: Callable[[Any], None] | None,
    ) -> Iterator[Episode]:
        """An episode for each seed, in order. `on_frame` gets a frame before each step."""

    def close(self) -> None: ...


class Source(ABC):
    """One kind of environment. A copy is whatever one call of the id or the factory gives."""

    def __init__(self, config: EnvConfig) -> None:
        self.config = config

    @staticmethod
    @abstractmethod
    def accepts(made: Any) -> bool:
        """Whether what the id or the factory gave is of this kind."""

    @abstractmethod
    def wrap(self, made: Any) -> Any:
        """Apply `env.wrappers`. The result is a copy, and has a `close` method."""

    @abstractmethod
    def describe(self, copy: Any) -> EnvInfo:
        """May reset the copy and step it."""

    @abstractmethod
    def open(self, info: EnvInfo, layout: Layout, rank: int = 0, policy: Any = None) -> EnvBatch:
        """The `info.rows` rows that one process trains on. `policy` is the live one, if any."""

    @abstractmethod
    def arena(self, layout: Layout, copies: int, render_mode: str | None = None) -> Arena:
        """It may keep up to `copies` copies open. With a render mode, it plays one at a time."""

    def copies(self, info: EnvInfo) -> int:
        """How many copies `open` keeps open."""
        return self.config.num_envs

    def spare_copies(self, info: EnvInfo, world_size: int) -> int | None:
        """How many more each training process may open; None for any number."""
        if (limit := self.config.max_open) is None:
            return None
        if (needed := max(1, self.copies(info)) * world_size) > limit:
            fix = "lower env.num_envs" if self.copies(info) > 1 else "train on fewer devices"
            raise SettingError("env.max_open", f"is {limit}, but training opens {needed}; {fix}")
        return limit // world_size - self.copies(info)

    def metric_names(self, info: EnvInfo) -> list[str]:
        """The names that the reports of its episodes may have."""
        return list(metric_names(self.config.info_metrics))

    def describe_seats(self) -> str | None:
        """Who plays which agent, where there are several."""
        return None

    def describe_path(self, info: EnvInfo) -> str:
        return "subprocess" if self.config.workers else "Python"

    def maker(self, **extra_kwargs: Any) -> Callable[[], Any]:
        """Opens further copies, also in a subprocess."""
        return _Maker(self, creator(self.config, **extra_kwargs))

    def second_copy_failed(self, error: Exception) -> Exception:
        """The first copy has opened, so the likely cause is a port, a licence or a robot."""
        if self.config.max_open is not None or isinstance(error, InputError | RunError):
            return error
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        return InputError(
            f"another copy of {self.config.name} failed to open ({cause:.200}); if only one can "
            "be open at a time, set env.max_open to 1"
            + (" and env.num_envs to 1" if self.config.num_envs > 1 else "")
        )


@dataclass(frozen=True)
class _Maker:
    source: Source
    create: Callable[[], Any]

    def __call__(self) -> Any:
        try:
            made = self.create()
        except Exception as error:
            raise self.source.second_copy_failed(error) from error.__cause__
        return self.source.wrap(made)
