"""The `env` group of settings."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator

from rl_lightning.core.components import Component
from rl_lightning.core.settings import Count, Fixed, NonNegativeInt, Positive, SettingError, group
from rl_lightning.envs.readings import Reading


@group
class EnvConfig:
    """Which environment to train on, and how to step it."""

    id: Fixed[str | None] = None
    """A Gymnasium id, or `my_module:MyEnv-v0` to import a module first."""
    factory: Fixed[str | Callable[..., Any] | None] = None
    """Instead of `id`: a function or class that returns an environment, or its dotted path."""
    kwargs: Fixed[dict[str, Any]] = dataclasses.field(default_factory=dict)
    """Keyword arguments for `gymnasium.make` or the factory."""
    wrappers: Fixed[tuple[Component, ...]] = ()
    """Gymnasium wrappers, innermost first."""
    num_envs: Fixed[Count] = 1
    """Copies of the environment in each training process."""
    workers: NonNegativeInt = 0
    """Subprocesses that share the copies. With 0 they step in the training process."""
    compiled: bool | Literal["auto"] = "auto"
    """Use the numba version: `auto` where there is one, `true` or fail, `false` never."""
    read_as: Fixed[dict[str, Reading]] = dataclasses.field(default_factory=dict)
    """By observation key: `vector`, `image`, `channels_first` or `channels_last`, not a guess."""
    action_masks: Fixed[bool] = True
    """Use the environment's action masks, if it has any."""
    reward_clip: Positive | None = None
    """Learn from rewards clipped to this size. Logged returns stay unclipped."""

    def __post_init__(self) -> None:
        if self.id is not None and self.factory is not None:
            raise SettingError("factory", "contradicts id; set one of them to null")
        if self.workers > self.num_envs:
            raise SettingError("workers", f"is more than num_envs, {self.num_envs}")
        if self.workers and self.compiled is True:
            raise SettingError("workers", "contradicts compiled: true, which steps in-process")

    @property
    def name(self) -> str:
        if self.id is not None:
            return self.id.rpartition(":")[2]
        if isinstance(self.factory, str):
            return self.factory.rpartition(".")[2]
        return getattr(self.factory, "__name__", type(self.factory).__name__)


def _env_id(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("should be an id, or a function that makes a new environment at each call")
    return value


EnvLike: TypeAlias = EnvConfig | Annotated[str, BeforeValidator(_env_id)] | Callable[..., Any]


def as_env_config(env: EnvLike, num_envs: int) -> EnvConfig:
    if isinstance(env, EnvConfig):
        return env
    if isinstance(env, str):
        return EnvConfig(id=env, num_envs=num_envs)
    return EnvConfig(factory=env, num_envs=num_envs)
