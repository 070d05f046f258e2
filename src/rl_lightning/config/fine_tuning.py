"""The top-level keys `init_from` and `freeze`."""

from collections.abc import Mapping
from typing import Any

from rl_lightning.core.settings import SettingError, suggestion

FREEZABLE = ("encoder", "hidden")

POLICY_SHAPE = (
    *("hidden_sizes", "activation", "layer_norm", "normalize_observations", "observation_keys"),
    *("encoder", "encoders", "image_features", "memory", "memory_size"),
)
"""The keys of `network` that give a policy's weights their meaning, under any algorithm."""


def frozen_parts(config: Mapping[str, Any]) -> list[str]:
    given = config.get("freeze") or []
    parts = list(given) if isinstance(given, list | tuple) else [given]
    for part in parts:
        if part not in FREEZABLE:
            raise SettingError(
                "freeze", f"no part {part!s:.40}; {suggestion(str(part), FREEZABLE)}"
            )
    return [part for part in FREEZABLE if part in parts]


def without_network(config: Mapping[str, Any]) -> dict[str, Any]:
    """A packaged config's network is only a default, so it gives way to a parent's."""
    model = config.get("model", {})
    arguments = model.get("init_args", {})
    if not isinstance(arguments.get("network"), dict):
        return dict(config)
    yielding = (*POLICY_SHAPE, "initial_std", "shared", "critic_hidden_sizes")
    network = {key: value for key, value in arguments["network"].items() if key not in yielding}
    return {**config, "model": {**model, "init_args": {**arguments, "network": network}}}
