"""The environment that a checkpoint was trained on."""

from collections.abc import Mapping
from typing import Any

from rl_lightning.checkpoints.saved_arguments import overlaid, restore, split_overrides
from rl_lightning.core.errors import InputError
from rl_lightning.core.literals import PREFIX
from rl_lightning.core.saved_settings import saved_group
from rl_lightning.envs.config import EnvConfig

_FIX = (
    "give a kwarg with --env_kwargs '{NAME: VALUE}', or give the environment from Python, as in "
    "rl_lightning.evaluate(PATH, env=make_env)"
)


def saved_environment(
    checkpoint: Mapping[str, Any],
    name: object,
    *,
    env: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    fix: str = _FIX,
) -> tuple[EnvConfig, dict[str, Any]]:
    """The `env` group, and the keys of the `evaluation` group, as the user gave them.

    What the checkpoint could not hold is refused by name, unless it is given again.

    Args:
        checkpoint: From `read_checkpoint`.
        name: Its path, for messages.
        env: Keys of the `env` group to change, such as `factory`.
        env_kwargs: Entries to add to `evaluation.env_kwargs`.
        trust_code: Follow any name of code in the saved settings.
        fix: How to give what is missing, for the message.
    """
    settings = checkpoint["hyper_parameters"]
    if not (environment_name(checkpoint) or any(map((env or {}).get, ("id", "factory")))):
        raise InputError(f"{name} was trained without an environment, so give one")
    saved = {"env": settings.get("env") or {}, "evaluation": settings.get("evaluation", {})}
    given = {"env": dict(env or {}), "evaluation": {"env_kwargs": dict(env_kwargs or {})}}
    kept, changes = split_overrides(saved, given)
    # A kwarg that evaluation replaces anyway need not be there.
    replaced = overlaid(kept["evaluation"], changes["evaluation"])["env_kwargs"]
    kwargs = kept["env"].get("kwargs", {})
    lost = [key for key in kwargs if key in replaced and _is_notation(kwargs[key])]
    kept["env"]["kwargs"] = {key: value for key, value in kwargs.items() if key not in lost}
    values = overlaid(restore(kept, checkpoint, name, fix, trust_code=trust_code), changes)
    env_values, evaluation = values["env"], values["evaluation"]
    env_values["kwargs"] = env_values["kwargs"] | {
        key: evaluation["env_kwargs"][key] for key in lost
    }
    return saved_group(EnvConfig, env_values), evaluation


def _is_notation(value: Any) -> bool:
    return PREFIX in repr(value)


def environment_name(checkpoint: Mapping[str, Any]) -> str | None:
    """For labels. It imports nothing, and needs none of the kwargs."""
    env = checkpoint["hyper_parameters"].get("env") or {}
    factory = env.get("factory")
    if factory is not None and factory.startswith(PREFIX):
        factory = factory.partition("'")[2].partition("'")[0]
    return EnvConfig(id=env.get("id"), factory=factory).name if factory or env.get("id") else None
