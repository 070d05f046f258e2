"""Copying a checkpoint's weights into an algorithm whose settings, or whose kind, may differ."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning.checkpoints.format import SECTION
from rl_lightning.checkpoints.loading import (
    describe_policy,
    saved_spaces,
    saved_weights,
    split_by_team,
)
from rl_lightning.core.errors import InputError
from rl_lightning.networks.freezing import reset_targets, targets_in
from rl_lightning.networks.heads import HEADS, bounded_log_std, free_std_for
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.description import TO_TAKE_WEIGHTS, Misfit

Weights = dict[str, Tensor]

_BODY = {
    "policy.network.encoder": "encoder",
    "policy.network.hidden": "hidden layers",
    "policy.network.memory": "memory",
    "policy.network.pointer": "pointer",
}
_OUTPUT, _STD = "policy.network.output", "policy.head.spread"
_LABELS = {
    "streams": "reward statistics",
    "reward_unit": "unit of rewards",
    "log_temperature": "temperature",
    "critic_normalizer": "critic's normaliser",
}
# The first outputs of these heads decide the greedy action, one for each choice or dimension.
_DIRECT_HEADS = ("stochastic", "q", "quantile", "squashed", "deterministic")
_TANH_HEADS = ("squashed", "deterministic")


@dataclasses.dataclass
class Transfer:
    """Which parts of a parent's weights were taken, for the user to read."""

    taken: list[str] = dataclasses.field(default_factory=list)
    left: list[str] = dataclasses.field(default_factory=list)
    """What starts afresh."""
    warnings: list[str] = dataclasses.field(default_factory=list)


class _OutputKind(NamedTuple):
    head: str
    """A word of `HEADS`, or the path of a class of the user's."""
    variant: str
    quantiles: int


def _output_kind(policy: Mapping[str, Any]) -> _OutputKind:
    head, network = policy["head"], policy["network"]
    quantiles = network["quantiles"] if head == "quantile" else 1
    if isinstance(own := network["head"], Mapping):
        return _OutputKind(own["class_path"], "standard", quantiles)
    return _OutputKind(head["class_path"] if isinstance(head, Mapping) else head, own, quantiles)


def _under(weights: Mapping[str, Tensor], prefix: str) -> Weights:
    return {key: value for key, value in weights.items() if f"{key}.".startswith(f"{prefix}.")}


def _shapes(weights: Weights) -> dict[str, torch.Size]:
    # Running statistics save their remainder only when they have one.
    return {key: value.shape for key, value in weights.items() if not key.endswith(".remainder")}


class _WeightTransfer:
    def __init__(self, algorithm: nn.Module, checkpoint: Mapping[str, Any]) -> None:
        self.policy: Policy = algorithm.policy  # type: ignore[assignment]
        self.ours = describe_policy(self.policy)
        self.theirs = checkpoint[SECTION]["policy"]
        self.weights = {key: value.clone() for key, value in algorithm.state_dict().items()}
        self.saved, self.report = saved_weights(checkpoint), Transfer()
        self._action_scale = torch.ones(())

    def take(self, prefix: str, label: str, is_valid: bool = True) -> bool:
        ours = _under(self.weights, prefix)
        theirs = _under(self.saved, prefix)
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
            fits &= self.ours["network"]["activation"] == self.theirs["network"]["activation"]
        return fits

    def take_output(self, body_fits: bool) -> bool:
        new, old = _output_kind(self.ours), _output_kind(self.theirs)
        heads = new.head, old.head
        is_direct = set(heads) <= set(_DIRECT_HEADS) and "simplex" not in (new.variant, old.variant)
        if new == old or not (body_fits and is_direct):
            fits = self.take(_OUTPUT, "output layer", body_fits and new == old)
            return fits if new.head in HEADS else self.take("policy.head", "head", fits)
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
        """Rescale the output layer to new action bounds, so that actions keep their values."""
        actions = self.policy.actions
        pairs = zip(actions.parts, self.theirs["actions"], strict=True)
        parts = [dataclasses.replace(ours, low=old["low"], high=old["high"]) for ours, old in pairs]
        old = torch.from_numpy(Actions(parts, actions.simplex).transform).float()
        new = torch.from_numpy(actions.transform).float()
        if old.equal(new) or actions.choose_from:
            return
        count = actions.continuous_size
        is_linear = _output_kind(self.ours).head == "stochastic"
        is_linear &= not (actions.simplex or actions.controller)
        if not (is_linear and count and old[:, :-count].equal(new[:, :-count])):
            self.report.warnings.append(
                "The action bounds differ from the parent's, and its actions now span the new ones."
            )
            return
        scale = old[0, -count:] / new[0, -count:]
        shift = ((old[1] - new[1]) / new[0])[-count:]
        weight, bias = (self.weights[f"{_OUTPUT}.{name}"] for name in ("weight", "bias"))
        weight[-count:] *= scale[:, None]
        bias[-count:] = bias[-count:] * scale + shift
        self._action_scale = scale
        self.report.warnings.append(
            "The action bounds differ from the parent's. Its actions keep their values, within the "
            "new bounds."
        )

    def take_std(self, is_wanted: bool) -> None:
        if _STD in self.weights and _STD in self.saved and is_wanted:
            old, new = (each["network"]["initial_std"] for each in (self.theirs, self.ours))
            std = self.saved[_STD]
            if old != new or (self._action_scale != 1).any():
                log_std = bounded_log_std(std, math.log(old)) + self._action_scale.log()
                std = free_std_for(log_std, new)
            self.weights[_STD] = std
            self.report.taken.append("actions' standard deviation")
        elif _STD in self.weights:
            self.weights[_STD] = self.policy.state_dict()["head.spread"].clone()
            self.report.left.append("actions' standard deviation")


def take_weights(
    algorithm: nn.Module, checkpoint: Mapping[str, Any], name: object, **how: Any
) -> Transfer:
    """Load a parent's weights. Each policy takes from its namesake, or the first that fits."""
    parents = split_by_team(checkpoint)
    teams = getattr(algorithm, "teams", {})
    if not (parents or teams):
        return _take_weights(algorithm, checkpoint, name, **how)
    learners: dict[str, nn.Module] = {
        k: nn.ModuleDict({"policy": x.policy, **dict(x.named_children())}) for k, x in teams.items()
    }
    report, errors = Transfer(), []
    for team, learner in (learners or {"the policy": algorithm}).items():
        candidates = [parents[team]] if team in parents else parents.values()
        for parent in candidates or [checkpoint]:
            try:
                own = _take_weights(learner, parent, name, **how)
            except InputError as error:
                errors.append(error)
                continue
            report.taken += [f"{team}'s {label}" for label in own.taken]
            report.left += [f"{team}'s {label}" for label in own.left]
            report.warnings += own.warnings
            break
        else:
            report.warnings.append(f"{team} starts afresh: {errors[-1]}.")
    if not report.taken:
        raise errors[0]
    return report


def _take_weights(
    algorithm: nn.Module,
    checkpoint: Mapping[str, Any],
    name: object,
    *,
    with_std: bool = True,
    with_critics: bool = True,
    value_scale: float = 1.0,
) -> Transfer:
    """Fill a new algorithm with all that fits it. A policy that takes nothing is refused.

    `value_scale` turns the values that the checkpoint's critics give into the algorithm's units.
    """
    transfer = _WeightTransfer(algorithm, checkpoint)
    targets = targets_in(algorithm)
    report = transfer.report
    ours = transfer.policy.spaces
    misfits = saved_spaces(checkpoint).resized_like(ours).check_fit(ours, TO_TAKE_WEIGHTS, name)
    report.warnings += [
        f"{misfits[kind]}." for kind in (Misfit.RANGE, Misfit.UNKNOWN_AGENTS) if kind in misfits
    ]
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
    transfer.take_std(with_std and is_whole)
    trained = [
        key for key, weight in algorithm.named_parameters(recurse=False) if weight.requires_grad
    ]
    for part in [*dict(algorithm.named_children()), *trained]:
        if part != "policy" and part not in targets:
            # An objective's state, such as what curiosity has seen, belongs to its own run.
            is_valid = body_fits and with_critics and part != "objectives"
            is_taken = transfer.take(part, _LABELS.get(part, part.replace("_", " ")), is_valid)
            if is_taken and part in ("critics", "value"):
                for key, weight in _under(transfer.weights, part).items():
                    if ".output." in key:
                        weight *= value_scale
    algorithm.load_state_dict(transfer.weights)
    reset_targets(algorithm)
    return report
