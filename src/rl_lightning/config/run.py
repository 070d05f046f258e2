"""The `run` section of a config."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field

from rl_lightning.core.settings import NonNegative, SettingError, group


@group
class RunConfig:
    """How a run is named and saved."""

    name: Annotated[str, Field(min_length=1, max_length=250)] | None = None
    """Its name in MLflow and of its folder. By default the algorithm and seed, as in ppo-seed0."""
    experiment: Annotated[str, Field(min_length=1, max_length=480)] | None = None
    """Its MLflow experiment. By default MLFLOW_EXPERIMENT_NAME, or else the environment's name."""
    tags: dict[str, str | int | float | bool] = dataclasses.field(default_factory=dict)
    """MLflow tags of your own."""
    checkpoint_seconds: NonNegative | None = None
    """Seconds between saves of last.ckpt. By default 30, or more where saving is slow."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        try:
            return cls(**{str(key): value for key, value in config.get("run", {}).items()})
        except SettingError as error:
            raise SettingError(f"run.{error.key}", error.problem) from None
