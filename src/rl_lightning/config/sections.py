"""A config's top level, with `run`, `init_from` and `freeze`: all that is checked without torch."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import Field

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import NonNegative, SettingError, group, suggestion
from rl_lightning.settings.merge import as_list

FREEZABLE = ("encoder", "hidden")

AUTO = "auto"
"""The `class_path` that leaves the choice of an algorithm to `auto.yaml`."""
POLICY_SHAPE = (
    "hidden_sizes",
    "activation",
    "layer_norm",
    "normalize_observations",
    "observation_keys",
    "encoder",
    "encoders",
    "joint_encoder",
    "image_features",
    "memory",
    "memory_size",
    "unit_free",
    "memory_window",
    "entity_size",
    "entity_layers",
    "choose_from",
    "observation_clip",
)
"""The keys of `network` that give a policy's weights their meaning, under any algorithm."""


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
    cluster: str | None = None
    """For `auto.yaml`: the address of a Ray cluster, on which the candidates train side by side."""
    cluster_gpus: NonNegative = 0.0
    """The GPUs that each of them asks for, beside one CPU."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """Read a config's `run` section."""
        try:
            return cls(**{str(key): value for key, value in config.get("run", {}).items()})
        except SettingError as error:
            raise SettingError(f"run.{error.key}", error.problem) from None


def is_auto(config: Mapping[str, Any]) -> bool:
    """Return whether a config leaves the choice of algorithm to `auto.yaml`."""
    model = config.get("model")
    return isinstance(model, Mapping) and model.get("class_path") == AUTO


def frozen_parts(config: Mapping[str, Any]) -> list[str]:
    """Return the parts of the network that `freeze` names."""
    parts = as_list(config.get("freeze") or None)
    for part in parts:
        if part not in FREEZABLE:
            raise SettingError(
                "freeze", f"no part {part!s:.40}; {suggestion(str(part), FREEZABLE)}"
            )
    return [part for part in FREEZABLE if part in parts]


def without_network(config: Mapping[str, Any]) -> dict[str, Any]:
    """Remove a packaged config's network, which is only a default, in favour of a parent's."""
    model = config.get("model", {})
    arguments = model.get("init_args", {})
    if not isinstance(arguments.get("network"), dict):
        return dict(config)
    yielding = (*POLICY_SHAPE, "initial_std", "shared", "critic_hidden_sizes")
    network = {key: value for key, value in arguments["network"].items() if key not in yielding}
    return {**config, "model": {**model, "init_args": {**arguments, "network": network}}}


SECTIONS = ("seed_everything", "model", "trainer", "run", "ckpt_path", "init_from", "freeze")


def check_section(name: str, prefix: str, others: Sequence[str] = ()) -> None:
    """Refuse an unknown top-level key, and suggest the nearest."""
    if name not in (*SECTIONS, *others):
        known = [*SECTIONS, *others, "model.env.id", "model.total_steps", "model.gamma"]
        hint = suggestion(name, known)
        if name == "seed":
            hint = "did you mean seed_everything?"
        raise InputError(f"{prefix}{name}: unknown setting; {hint}")


def check_config(config: Mapping[str, Any]) -> None:
    """Refuse what can be seen to be wrong without importing the algorithm or the Trainer."""
    for name in config:
        check_section(name, "")
    for name in ("model", "trainer", "run"):
        if not isinstance(config.get(name, {}), Mapping):
            raise SettingError(name, f"should be a mapping of settings, not {config[name]!r:.200}")
    seed = config.get("seed_everything")
    if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**32):
        problem = f"should be a whole number from 0 to {2**32 - 1}, or true, not {seed!r:.200}"
        raise SettingError("seed_everything", problem)
    for key, kind in (("ckpt_path", "a path or last"), ("init_from", "a checkpoint's path")):
        if not isinstance(config.get(key), str | PurePath | None):
            raise SettingError(key, f"should be {kind}, not {config[key]!r:.200}")
    frozen_parts(config)
    RunConfig.of(config)
