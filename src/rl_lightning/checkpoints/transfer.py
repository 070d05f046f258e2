"""Copying a checkpoint's weights into an algorithm whose settings, or whose kind, may differ."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning.checkpoints.format import SECTION
from rl_lightning.checkpoints.loading import describe_policy, saved_weights
from rl_lightning.core.errors import InputError
from rl_lightning.networks.config import LOG_STD_BOUNDS
from rl_lightning.networks.heads import bounded_log_std
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.actions import Actions

Weights = dict[str, Tensor]

_BODY = {
    "policy.network.encoder": "encoder",
    "policy.network.hidden": "hidden layers",
    "policy.network.memory": "memory",
}
_OUTPUT, _SPREAD = "policy.network.output", "policy.head.spread"
_LABELS = {
    "streams": "reward statistics",
    "log_temperature": "temperature",
    "critic_normalizer": "critic's normaliser",
}
# The first outputs of these heads decide the greedy action, one for each choice or dimension.
_DIRECT_HEADS = ("stochastic", "q", "quantile", "squashed", "deterministic")
_TANH_HEADS = ("squashed", "deterministic")


def _layout(entries: list[dict[str, Any]], *keys: str) -> str:
    def show(entry: dict[str, Any]) -> str:
        size = f"of {list(entry['sizes'])} values" if entry["sizes"] else str(list(entry["shape"]))
        return " ".join([*(str(entry[key]) for key in keys), size])

    return "; ".join(map(show, entries))


def check_spaces(theirs: Mapping[str, Any], ours: Mapping[str, Any], name: object) -> list[str]:
    """Refuse described policies that cannot share weights. Returns warnings about the rest."""
    observed, offered = (_layout(each["fields"], "key", "kind") for each in (theirs, ours))
    if observed != offered:
        keys = [field["key"] for field in theirs["fields"]]
        has_more = set(keys) < {field["key"] for field in ours["fields"]}
        fix = f"; leave the others out with network.observation_keys: {keys}" if has_more else ""
        raise InputError(
            f"{name} does not fit this observation space: it reads {observed}, "
            f"and the environment gives {offered}{fix}"
        )
    given, wanted = (_layout(each["actions"], "key") for each in (theirs, ours))
    if given != wanted:
        raise InputError(
            f"{name} does not fit this action space: it gives {given}, "
            f"and the environment takes {wanted}"
        )
    return [
        f"The range of {old['key']} differs from the parent's, so its encoder sees other values."
        for old, new in zip(theirs["fields"], ours["fields"], strict=True)
        if (old["starts"], old["brightest"]) != (new["starts"], new["brightest"])
    ]


@dataclasses.dataclass
class Transfer:
    taken: list[str] = dataclasses.field(default_factory=list)
    left: list[str] = dataclasses.field(default_factory=list)
    """What starts afresh."""
    warnings: list[str] = dataclasses.field(default_factory=list)


class _OutputKind(NamedTuple):
    head: str
    variant: str
    quantiles: int


def _output_kind(policy: Mapping[str, Any]) -> _OutputKind:
    head, network = policy["head"], policy["network"]
    return _OutputKind(head, network["head"], network["quantiles"] if head == "quantile" else 1)


def spread_for(log_std: Tensor, initial_std: float) -> Tensor:
    """The free parameter of a stochastic head with this log standard deviation, or the nearest."""
    low, high = LOG_STD_BOUNDS
    at_zero = torch.tensor((math.log(initial_std) - low) / (high - low))
    return torch.logit((log_std - low) / (high - low), eps=1e-4) - torch.logit(at_zero)


def _under(weights: Mapping[str, Tensor], prefix: str) -> Weights:
    return {key: value for key, value in weights.items() if f"{key}.".startswith(f"{prefix}.")}


def _shapes(weights: Weights) -> dict[str, torch.Size]:
    # Running statistics save their remainder only when they have one.
    return {key: value.shape for key, value in weights.items() if not key.endswith(".remainder")}


def frozen_copies(algorithm: nn.Module) -> dict[str, nn.Module]:
    """Target networks by name, each with the network that it was made as a copy of."""

    def are_equal(one: nn.Module, other: nn.Module) -> bool:
        ours, theirs = one.state_dict(), other.state_dict()
        return ours.keys() == theirs.keys() and all(ours[k].equal(theirs[k]) for k in ours)

    def is_trained(module: nn.Module) -> bool:
        return any(weight.requires_grad for weight in module.parameters())

    modules = {name: each for name, each in algorithm.named_modules() if list(each.parameters())}
    return {
        name: source
        for name, target in modules.items()
        if not is_trained(target)
        for source in modules.values()
        if is_trained(source) and are_equal(target, source)
    }


class _WeightTransfer:
    def __init__(self, algorithm: nn.Module, checkpoint: Mapping[str, Any]) -> None:
        self.policy: Policy[Any] = algorithm.policy  # type: ignore[assignment]
        self.ours, self.theirs = describe_policy(self.policy), checkpoint[SECTION]["policy"]
        self.weights = {key: value.clone() for key, value in algorithm.state_dict().items()}
        self.saved, self.report = saved_weights(checkpoint), Transfer()
        self._action_scale = torch.ones(())

    def take(self, prefix: str, label: str, is_valid: bool = True) -> bool:
        ours, theirs = _under(self.weights, prefix), _under(self.saved, prefix)
        fits = is_valid and _shapes(ours) == _shapes(theirs)
        if fits:
            self.weights |= {key: value.clone() for key, value in theirs.items()}
        if ours:
            (self.report.taken if fits else self.report.left).append(label)
        return fits

    def take_body(self) -> bool:
        """Layers after the first that differs would read features that they never saw."""
        fits = self.take("policy.normalizer", "observation normaliser")
        for prefix, label in _BODY.items():
            fits = self.take(prefix, label, fits)
            fits = (
                fits and self.ours["network"]["activation"] == self.theirs["network"]["activation"]
            )
        return fits

    def take_output(self, body_fits: bool) -> bool:
        new, old = _output_kind(self.ours), _output_kind(self.theirs)
        heads = new.head, old.head
        is_direct = set(heads) <= set(_DIRECT_HEADS) and "simplex" not in (new.variant, old.variant)
        if new == old or not (body_fits and is_direct):
            return self.take(_OUTPUT, "output layer", body_fits and new == old)
        count = self.policy.actions.noise_size
        for key, weight in _under(self.weights, _OUTPUT).items():
            rows = self.saved[key].unflatten(0, (-1, old.quantiles)).mean(1)
            if old.variant == "dueling":
                rows = rows[-1:] + rows[:-1] - rows[:-1].mean(0, keepdim=True)
            rows = rows[:count]
            if new.variant == "dueling":
                rows = torch.cat([rows, rows.mean(0, keepdim=True)])
            weight[: len(rows) * new.quantiles] = rows.repeat_interleave(new.quantiles, 0)
        self.report.taken.append("the output layer's greedy actions")
        if (heads[0] in _TANH_HEADS) != (heads[1] in _TANH_HEADS):
            self.report.warnings.append(
                "One of the two algorithms squashes actions with tanh and the other clips them, "
                "so large actions differ from the parent's by up to an eighth of their range."
            )
        return True

    def keep_actions(self) -> None:
        """Where bounds differ. Raw actions span them, so the same outputs would act otherwise."""
        actions = self.policy.actions
        pairs = zip(actions.parts, self.theirs["actions"], strict=True)
        parts = [dataclasses.replace(ours, low=old["low"], high=old["high"]) for ours, old in pairs]
        old = torch.from_numpy(Actions(parts, actions.simplex).transform).float()
        new = torch.from_numpy(actions.transform).float()
        if old.equal(new):
            return
        count = actions.continuous_size
        is_linear = self.ours["head"] == "stochastic" and not actions.simplex
        if not (is_linear and count and old[:, :-count].equal(new[:, :-count])):
            self.report.warnings.append(
                "The action bounds differ from the parent's, and its actions now span the new ones."
            )
            return
        scale, shift = old[0, -count:] / new[0, -count:], ((old[1] - new[1]) / new[0])[-count:]
        weight, bias = (self.weights[f"{_OUTPUT}.{name}"] for name in ("weight", "bias"))
        weight[-count:] *= scale[:, None]
        bias[-count:] = bias[-count:] * scale + shift
        self._action_scale = scale
        self.report.warnings.append(
            "The action bounds differ from the parent's. Its actions keep their values, within the "
            "new bounds."
        )

    def take_spread(self, is_wanted: bool) -> None:
        if _SPREAD in self.weights and _SPREAD in self.saved and is_wanted:
            old, new = (each["network"]["initial_std"] for each in (self.theirs, self.ours))
            spread = self.saved[_SPREAD]
            if old != new or (self._action_scale != 1).any():
                log_std = bounded_log_std(spread, math.log(old)) + self._action_scale.log()
                spread = spread_for(log_std, new)
            self.weights[_SPREAD] = spread
            self.report.taken.append("action spread")
        elif _SPREAD in self.weights:
            self.report.left.append("action spread")


def take_weights(
    algorithm: nn.Module,
    checkpoint: Mapping[str, Any],
    name: object,
    *,
    with_spread: bool = True,
    with_critics: bool = True,
) -> Transfer:
    """Fill a new algorithm with all that fits it. A policy that takes nothing is refused."""
    transfer, copies = _WeightTransfer(algorithm, checkpoint), frozen_copies(algorithm)
    report = transfer.report
    report.warnings += check_spaces(transfer.theirs, transfer.ours, name)
    body_fits = transfer.take_body()
    is_whole = transfer.take_output(body_fits)
    if not is_whole:
        old, new = transfer.theirs["network"], transfer.ours["network"]
        differences = ", ".join(
            f"network.{key} is {old[key]} there and {new[key]} here"
            for key in new
            if key in old and old[key] != new[key] and not key.startswith(("initial", "critic"))
        )
        cause = differences or "the two algorithms have other kinds of output"
        if not {*report.taken} & {*_BODY.values()}:
            raise InputError(f"none of the weights in {name} fit this network: {cause}")
        report.warnings.append(f"The policy does not act as its parent did: {cause}.")
    else:
        transfer.keep_actions()
    transfer.take_spread(with_spread and is_whole)
    trained = [
        key for key, weight in algorithm.named_parameters(recurse=False) if weight.requires_grad
    ]
    for part in [*dict(algorithm.named_children()), *trained]:
        if part != "policy" and part not in copies:
            # An objective's state, such as what curiosity has seen, belongs to its own run.
            is_valid = body_fits and with_critics and part != "objectives"
            transfer.take(part, _LABELS.get(part, part.replace("_", " ")), is_valid)
    algorithm.load_state_dict(transfer.weights)
    for target, source in copies.items():
        algorithm.get_submodule(target).load_state_dict(source.state_dict())
    return report
