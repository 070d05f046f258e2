"""A policy as plain data in a checkpoint, and back."""

import dataclasses
import os
from typing import Any

import torch

from rl_lightning.checkpoints.format import SECTION, read_checkpoint
from rl_lightning.core.errors import InputError
from rl_lightning.core.saved_settings import saved_group
from rl_lightning.core.settings import as_plain
from rl_lightning.envs.actions import Part
from rl_lightning.envs.observations import Field
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.heads import DeterministicHead, Head, QHead, SquashedHead, StochasticHead
from rl_lightning.networks.policy import Policy

# A file chooses among these by name; it never names something to import.
_HEADS: dict[str, type[Head]] = {
    "stochastic": StochasticHead,
    "q": QHead,
    "squashed": SquashedHead,
    "deterministic": DeterministicHead,
}


def name_of_head(head: type[Head]) -> str:
    """Refuses any other head, a subclass too, since no checkpoint could rebuild it."""
    for name, known in _HEADS.items():
        if head is known:
            return name
    raise InputError(f"{head.__name__} is not one of the built-in heads")


def describe_policy(policy: Policy[Any]) -> dict[str, Any]:
    return {
        "fields": [dataclasses.asdict(field) for field in policy.fields],
        "actions": [dataclasses.asdict(part) for part in policy.actions.parts],
        "network": as_plain(policy.config),
        "head": name_of_head(type(policy.head)),
        "masked": policy.masked,
    }


def load_policy(path: str | os.PathLike[str], *, trust_code: bool = False) -> Policy[Any]:
    """The policy in a checkpoint, on the CPU. It needs no environment and no config file.

    Args:
        path: A `last.ckpt`, a `best.ckpt`, or any checkpoint that a Trainer saved.
        trust_code: Import the custom encoder that the file names, which runs that module's code.
    """
    checkpoint = read_checkpoint(path)
    try:
        description = checkpoint[SECTION]["policy"]
        config = saved_group(NetworkConfig, description["network"])
        fields = [Field(**field) for field in description["fields"]]
        parts = [Part(**part) for part in description["actions"]]
        head, masked = _HEADS[description["head"]], description["masked"]
        weights = {
            name.removeprefix("policy."): weight
            for name, weight in checkpoint["state_dict"].items()
            if name.startswith("policy.")
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None
    if config.custom_encoders and not trust_code:
        names = ", ".join(encoder.name for encoder in config.custom_encoders)
        raise InputError(
            f"{path} needs to import the custom encoder {names}; if you trust it, "
            "pass trust_code=True, or --trust_code on the command line"
        )
    with torch.random.fork_rng(devices=[]):
        policy = Policy(fields, parts, config, head, masked)
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"the weights in {path} do not fit its network: {error}") from None
    return policy.eval()
