"""A policy as plain data in a checkpoint, and back."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rl_lightning.checkpoints.format import SECTION, read_checkpoint
from rl_lightning.checkpoints.saved_settings import StoredValues, environment_name
from rl_lightning.checkpoints.trust import is_own
from rl_lightning.core.components import Component
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import qualified_name
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.heads import HEADS, Head
from rl_lightning.networks.policy import Policy
from rl_lightning.networks.team_policies import TeamPolicies
from rl_lightning.settings.encoding import SettingsEncoder, decode, references_in, refuse_missing
from rl_lightning.settings.history import saved_group
from rl_lightning.spaces.actions import Part, with_controller
from rl_lightning.spaces.controller import ControllerConfig
from rl_lightning.spaces.description import Spaces
from rl_lightning.spaces.entities import EntityField
from rl_lightning.spaces.fields import Field


def _describe_head(kind: type[Head]) -> str | dict[str, str]:
    words = {known: word for word, known in HEADS.items()}
    return words.get(kind) or {"class_path": qualified_name(kind)}


def _describe(entry: Field | Part, encoder: SettingsEncoder) -> dict[str, Any]:
    """Return a field or an action part as plain data.

    A Dict space's keys, which make up the path, may be of any type.
    """
    described = {field.name: getattr(entry, field.name) for field in dataclasses.fields(entry)}
    if described.pop("controller", None):
        described["controller"] = encoder.setting(entry.controller, ControllerConfig)  # type: ignore[union-attr]
    return described | {"key": str(entry.key), "path": tuple(map(encoder.value, entry.path))}


def describe_policy(policy: Policy) -> dict[str, Any]:
    """Return the plain data from which a policy can be built again."""
    encoder = SettingsEncoder()
    teams: dict[str, Any] = {}
    if isinstance(policy, TeamPolicies):
        members = policy.by_team.items()
        teams["teams"] = {k: describe_policy(x) | {"agents": policy.agents[k]} for k, x in members}
    return teams | {
        "fields": [_describe(field, encoder) for field in policy.fields],
        "actions": [_describe(part, encoder) for part in policy.actions.parts],
        "network": encoder.setting(policy.config, type(policy.config)),
        "head": _describe_head(policy.head_kind),
        "masked": policy.masked,
    }


def saved_spaces(checkpoint: Mapping[str, Any]) -> Spaces:
    """Return a checkpoint's spaces, only to compare: unusual keys stay text, with no controller."""
    saved = checkpoint[SECTION]["policy"]
    fields = [EntityField(**x) if x["kind"] == "entities" else Field(**x) for x in saved["fields"]]
    parts = [Part(**each | {"controller": None}) for each in saved["actions"]]
    return Spaces(tuple(fields), tuple(parts), saved["masked"])


def _restored(
    checkpoint: Mapping[str, Any], name: object, trust_code: bool
) -> tuple[list[Field], list[Part], NetworkConfig, type[Head]]:
    description = checkpoint[SECTION]["policy"]
    blobs = StoredValues(checkpoint)
    spaces = saved_spaces(checkpoint)
    saved = {key: description[key] for key in ("network", "head")}
    saved["keys"] = [[list(each.path) for each in kind] for kind in (spaces.fields, spaces.parts)]
    saved["controller"] = description["actions"][0].get("controller")
    fix = "give it again to the algorithm's load_from_checkpoint, whose result has a .policy"
    refuse_missing(saved, blobs, name, fix)
    if not trust_code:
        _refuse_imports(
            name, [n for _, kind, n in references_in(saved, blobs) if kind == "imported"]
        )
    values = decode(saved, blobs)
    config = saved_group(NetworkConfig, values["network"])
    head = values["head"]
    own_head = [] if isinstance(head, str) else [Component(**head)]
    controller = values["controller"] and saved_group(ControllerConfig, values["controller"])
    if not trust_code:
        named = *config.own_parts, *own_head, *([controller.player] if controller else [])
        _refuse_imports(name, [each.name for each in named])

    def with_paths(entries: Sequence[Any], paths: list[list[Any]]) -> list[Any]:
        return [replace(each, path=tuple(path)) for each, path in zip(entries, paths, strict=True)]

    fields, parts = map(with_paths, (spaces.fields, spaces.parts), values["keys"])
    parts = list(with_controller(parts, controller))
    return fields, parts, config, own_head[0].resolve(Head) if own_head else HEADS[head]


def _refuse_imports(name: object, needed: list[str]) -> None:
    if needed:
        raise InputError(
            f"{name} needs to import {', '.join(dict.fromkeys(needed))}; if you trust it, "
            "pass trust_code=True, or --trust_code on the command line"
        )


def saved_weights(checkpoint: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return the state dict, with plain weights for pruned or parametrised layers."""
    weights = dict(checkpoint["state_dict"])
    for name, value in checkpoint[SECTION]["computed_weights"].items():
        layer, _, attribute = f"policy.{name}".rpartition(".")
        sources = (f"{layer}.{attribute}_", f"{layer}.parametrizations.{attribute}.")
        weights = {key: each for key, each in weights.items() if not key.startswith(sources)}
        weights[f"policy.{name}"] = value
    return weights


def policy_weights(checkpoint: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return the policy's part of the state dict."""
    weights = saved_weights(checkpoint).items()
    return {key.removeprefix("policy."): x for key, x in weights if key.startswith("policy.")}


def split_by_team(checkpoint: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Return a checkpoint for each team, as if it had trained alone, or none without teams."""
    section = checkpoint[SECTION]
    weights = saved_weights(checkpoint)
    parts: dict[str, Mapping[str, Any]] = {}
    for index, (team, policy) in enumerate(section["policy"].get("teams", {}).items()):
        starts = {f"policy._members.{index}.": "policy.", f"_teams.{index}.": ""}
        own = {
            new + key.removeprefix(old): value
            for key, value in weights.items()
            for old, new in starts.items()
            if key.startswith(old)
        }
        parts[team] = {
            **checkpoint,
            "state_dict": own,
            SECTION: section | {"policy": policy, "computed_weights": {}},
        }
    return parts


def policy_in(checkpoint: Mapping[str, Any], name: object, *, trust_code: bool) -> Policy:
    """Build the policy in a checkpoint that has been read from the file called `name`."""
    try:
        trust_code = trust_code or is_own(checkpoint)
        if teams := split_by_team(checkpoint):
            members = {k: policy_in(x, name, trust_code=trust_code) for k, x in teams.items()}
            agents = {k: x[SECTION]["policy"]["agents"] for k, x in teams.items()}
            return TeamPolicies(members, agents).eval()
        fields, parts, config, head = _restored(checkpoint, name, trust_code)
        masked = checkpoint[SECTION]["policy"]["masked"]
        weights = policy_weights(checkpoint)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{name} is damaged: {error!r}") from None
    with torch.random.fork_rng(devices=[]):
        policy = Policy(fields, parts, config, head, masked)
    policy.has_inferred_spaces = environment_name(checkpoint) is None
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"the weights in {name} do not fit its network: {error}") from None
    return policy.eval()


def load_policy(path: str | os.PathLike[str], *, trust_code: bool = False) -> Policy:
    """Load the policy in a checkpoint, on the CPU. It needs no environment and no config file.

    Args:
        path: A `last.ckpt`, a `best.ckpt`, or any checkpoint that a Trainer saved.
        trust_code: Import any encoder, memory, head or controller that someone else's file names.
    """
    policy = policy_in(read_checkpoint(path), path, trust_code=trust_code)
    vars(policy)["loaded_from"] = Path(path).expanduser().absolute()  # `evaluate` finds its env
    return policy
