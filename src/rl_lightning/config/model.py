"""The `model` section of a config. The algorithm's constructor checks its own arguments."""

from collections.abc import Mapping
from typing import Any

from rl_lightning.core.components import import_object
from rl_lightning.core.errors import InputError
from rl_lightning.core.literals.decoding import decode, refuse_missing
from rl_lightning.core.settings import SettingError
from rl_lightning.engine.algorithm import Algorithm

HOW_TO_GIVE = (
    "give it again, as in --model.env.kwargs.NAME VALUE or --model.env.factory my_module.make_env, "
    "or under the same keys to rl_lightning.train in Python"
)


def algorithm_class(class_path: Any) -> type[Algorithm]:
    """The class that a path such as `rl_lightning.PPO`, or just `PPO`, names."""
    if not isinstance(class_path, str):
        raise SettingError("model.class_path", "is required; start from --config ppo.yaml")
    try:
        cls = import_object(class_path if "." in class_path else f"rl_lightning.{class_path}")
    except InputError as error:
        raise SettingError("model.class_path", str(error)) from None
    if not (isinstance(cls, type) and issubclass(cls, Algorithm)) or cls is Algorithm:
        raise SettingError("model.class_path", f"{class_path} is not an algorithm such as PPO")
    return cls


def build_algorithm(
    section: Mapping[str, Any], stored: Mapping[str, bytes] | None = None
) -> Algorithm:
    """`stored` has the large values that a checkpoint keeps for its settings."""
    cls = algorithm_class(section.get("class_path"))
    arguments: dict[str, Any] = {}
    for key in ("init_args", "dict_kwargs"):
        given = section.get(key, {})
        if not isinstance(given, Mapping):
            raise SettingError(
                f"model.{key}", f"should be a mapping of settings, not {given!r:.200}"
            )
        arguments |= {str(name): value for name, value in given.items()}
    try:
        refuse_missing(arguments, stored or {}, "the config", HOW_TO_GIVE)
        return cls(**decode(arguments, stored or {}))
    except SettingError as error:
        raise SettingError(f"model.{error.key}", error.problem) from None
