"""A policy as plain data in a checkpoint, and back."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rl_lightning.checkpoints.format import SECTION, read_checkpoint
from rl_lightning.checkpoints.overlay import StoredValues
from rl_lightning.core.errors import InputError
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.heads import HEADS, Head
from rl_lightning.networks.policy import Policy
from rl_lightning.settings.encoding import SettingsEncoder, decode, references_in, refuse_missing
from rl_lightning.settings.history import saved_group
from rl_lightning.spaces.actions import Part
from rl_lightning.spaces.fields import Field


def name_of_head(head: type[Head]) -> str:
    """Refuses any other head, a subclass too, since no checkpoint could rebuild it."""
    for name, known in HEADS.items():
        if head is known:
            return name
    raise InputError(f"{head.__name__} is not one of the built-in heads")


def _describe(entry: Field | Part, encoder: SettingsEncoder) -> dict[str, Any]:
    """A Dict space's keys, which make up the path, may be of any type."""
    described = {field.name: getattr(entry, field.name) for field in dataclasses.fields(entry)}
    return described | {"key": str(entry.key), "path": tuple(map(encoder.value, entry.path))}


def describe_policy(policy: Policy[Any]) -> dict[str, Any]:
    encoder = SettingsEncoder()
    return {
        "fields": [_describe(field, encoder) for field in policy.fields],
        "actions": [_describe(part, encoder) for part in policy.actions.parts],
        "network": encoder.setting(policy.config, type(policy.config)),
        "head": name_of_head(type(policy.head)),
        "masked": policy.masked,
    }


def _restored(
    checkpoint: Mapping[str, Any], name: object, trust_code: bool
) -> tuple[list[Field], list[Part], NetworkConfig]:
    description, blobs = checkpoint[SECTION]["policy"], StoredValues(checkpoint)
    entries = [*description["fields"], *description["actions"]]
    saved = {"network": description["network"], "keys": [list(each["path"]) for each in entries]}
    fix = "give it again with load_from_checkpoint(PATH, network=...), whose result has a .policy"
    refuse_missing(saved, blobs, name, fix)
    if not trust_code:
        _refuse_imports(
            name, [n for _, kind, n in references_in(saved, blobs) if kind == "imported"]
        )
    values = decode(saved, blobs)
    config = saved_group(NetworkConfig, values["network"])
    if not trust_code:
        _refuse_imports(name, [f"the custom encoder {e.name}" for e in config.custom_encoders])
    entries = [
        each | {"path": tuple(path)} for each, path in zip(entries, values["keys"], strict=True)
    ]
    count = len(description["fields"])
    return [Field(**e) for e in entries[:count]], [Part(**e) for e in entries[count:]], config


def _refuse_imports(name: object, needed: list[str]) -> None:
    if needed:
        raise InputError(
            f"{name} needs to import {', '.join(dict.fromkeys(needed))}; if you trust it, "
            "pass trust_code=True, or --trust_code on the command line"
        )


def saved_weights(checkpoint: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The state dict, in which the policy's pruned or parametrised layers have plain weights."""
    weights = dict(checkpoint["state_dict"])
    for name, value in checkpoint[SECTION].get("computed_weights", {}).items():
        layer, _, attribute = f"policy.{name}".rpartition(".")
        sources = (f"{layer}.{attribute}_", f"{layer}.parametrizations.{attribute}.")
        weights = {key: each for key, each in weights.items() if not key.startswith(sources)}
        weights[f"policy.{name}"] = value
    return weights


def policy_in(checkpoint: Mapping[str, Any], name: object, *, trust_code: bool) -> Policy[Any]:
    """As `load_policy`, for a checkpoint that has been read from the file called `name`."""
    try:
        description = checkpoint[SECTION]["policy"]
        fields, parts, config = _restored(checkpoint, name, trust_code)
        head, masked = HEADS[description["head"]], description["masked"]
        weights = {
            key.removeprefix("policy."): weight
            for key, weight in saved_weights(checkpoint).items()
            if key.startswith("policy.")
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{name} is damaged: {error!r}") from None
    with torch.random.fork_rng(devices=[]):
        policy = Policy(fields, parts, config, head, masked)
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"the weights in {name} do not fit its network: {error}") from None
    return policy.eval()


def load_policy(path: str | os.PathLike[str], *, trust_code: bool = False) -> Policy[Any]:
    """The policy in a checkpoint, on the CPU. It needs no environment and no config file.

    Args:
        path: A `last.ckpt`, a `best.ckpt`, or any checkpoint that a Trainer saved.
        trust_code: Import the custom encoder that the file names, which runs that module's code.
    """
    policy = policy_in(read_checkpoint(path), path, trust_code=trust_code)
    vars(policy)["loaded_from"] = Path(path).expanduser().absolute()  # `evaluate` finds its env
    return policy
