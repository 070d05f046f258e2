"""An algorithm's arguments in a checkpoint: writing them, and getting them back."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rl_lightning.checkpoints.format import SECTION, check_format
from rl_lightning.checkpoints.trust import check_trusted
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import Parameters, as_plain
from rl_lightning.envs.config import EnvConfig
from rl_lightning.settings.arguments import Arguments
from rl_lightning.settings.encoding import SavedArguments, decode, refuse_missing, saved_arguments
from rl_lightning.settings.history import changes, complete, saved_group
from rl_lightning.settings.notation import PREFIX

BLOBS = "stored_values"
"""Format 1 has no such key, and holds tuples and arrays as lists."""
Changes = dict[str, tuple[Any, Any]]

_INSTEAD = "; to start a new run from its weights, use --init_from in place of --ckpt_path"
_FIX = (
    "give a kwarg with --env_kwargs '{NAME: VALUE}', or give the environment from Python, as in "
    "rl_lightning.evaluate(PATH, env=make_env)"
)


class StoredValues(Mapping[str, bytes]):
    """The values that were too long for the settings. Each is read when it is asked for."""

    def __init__(self, checkpoint: Mapping[str, Any]) -> None:
        self._tensors = checkpoint[SECTION].get(BLOBS, {})

    def __getitem__(self, digest: str) -> bytes:
        return self._tensors[digest].numpy(force=True).tobytes()

    def __contains__(self, digest: object) -> bool:
        return digest in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def save_arguments(checkpoint: dict[str, Any], saved: SavedArguments) -> None:
    """Add them to a checkpoint that has our section."""
    checkpoint["hyper_parameters"] = saved.settings
    checkpoint[SECTION][BLOBS] = {
        digest: torch.frombuffer(bytearray(content), dtype=torch.uint8)
        for digest, content in saved.blobs.items()
    }
    if saved.init_args != saved.settings:
        checkpoint[SECTION]["init_args"] = saved.init_args


def saved_init_args(checkpoint: Mapping[str, Any], parameters: Parameters) -> dict[str, Any]:
    """The arguments that build a checkpoint's algorithm as it was trained, still encoded.

    They are its settings, unless a subclass chose some of those for its parent.
    """
    saved = checkpoint[SECTION].get("init_args", checkpoint["hyper_parameters"])
    return complete(parameters, saved, with_defaults=False)


def restore(
    saved: dict[str, Any],
    checkpoint: Mapping[str, Any],
    name: object,
    fix: str,
    *,
    trust_code: bool,
) -> dict[str, Any]:
    """Settings from the checkpoint called `name`, as the values that they were.

    Leave out those that the user gives again. `fix` says how to give one that is missing.
    """
    blobs = StoredValues(checkpoint)
    refuse_missing(saved, blobs, name, fix)
    if not trust_code:
        check_trusted(saved, name, blobs)
    return decode(saved, blobs)


def restored_init_args(
    checkpoint: Mapping[str, Any],
    name: object,
    parameters: Parameters,
    given: Mapping[str, Any],
    *,
    trust_code: bool,
) -> dict[str, Any]:
    """Keyword arguments for the constructor. A group given as a dict changes only its own keys."""
    saved = saved_init_args(checkpoint, parameters)
    saved_env, env = saved.get("env"), given.get("env")
    if isinstance(saved_env, dict) and (isinstance(env, str) or callable(env)):
        given = {**given, "env": {"id": env} if isinstance(env, str) else {"factory": env}}
    kept, changes = split_overrides(saved, given)
    fix = "pass it to load_from_checkpoint, as in env={'kwargs': {NAME: VALUE}} or env=FACTORY"
    return overlaid(restore(kept, checkpoint, name, fix, trust_code=trust_code), changes)


def split_overrides(
    saved: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The saved settings that `given` leaves in force, and `given` as it applies to them."""
    kept, changes = dict(saved), dict(given)
    if {"id", "factory"} <= kept.keys() and (given.get("id") or given.get("factory")):
        changes = {"id": None, "factory": None} | changes
    for key, value in changes.items():
        if type(value) is dict and type(kept.get(key)) is dict:
            if key in ("kwargs", "env_kwargs"):  # each entry is one value of the user's
                kept[key] = {name: item for name, item in kept[key].items() if name not in value}
            else:
                kept[key], changes[key] = split_overrides(kept[key], value)
        else:
            kept.pop(key, None)
    return kept, changes


def overlaid(kept: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Join the two halves that `split_overrides` gave."""
    return dict(kept) | {
        key: overlaid(kept[key], value) if key in kept else value for key, value in changes.items()
    }


def check_resume(checkpoint: Mapping[str, Any], class_path: str, arguments: Arguments) -> Changes:
    """The settings that differ from the checkpoint's. Refuses those that cannot."""
    check_format(checkpoint, "the checkpoint")
    if (saved := checkpoint[SECTION]["algorithm"]) != class_path:
        raise InputError(f"the checkpoint is of {saved}, not of {class_path}{_INSTEAD}")
    if not checkpoint[SECTION]["ranks"]:
        raise InputError(
            f"the checkpoint holds weights only, so training cannot resume from it{_INSTEAD}"
        )
    old = checkpoint["hyper_parameters"]
    is_exact = BLOBS in checkpoint[SECTION]
    settings = saved_arguments(arguments).settings if is_exact else as_plain(arguments.values)
    # Format 1 does not hold what a subclass chooses for its parent.
    chosen = {name: value for name, value in settings.items() if name not in arguments.init_args}
    found = list(
        changes(arguments.parameters, complete(arguments.parameters, chosen | old), settings)
    )
    for key, before, after, is_allowed in found:
        if not is_allowed:
            raise InputError(
                f"{key} cannot change on resume: the checkpoint has {before!r:.200}, "
                f"and this run {after!r:.200}{_INSTEAD}"
            )
    return {change.key: (change.old, change.new) for change in found}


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
