"""One optimizer for all of an algorithm's networks, with a parameter group for each role."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning.core.devices import is_on_host
from rl_lightning.core.distributed import notify
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import SettingError
from rl_lightning.engine.config import ELEMENTWISE, OptimizerConfig

Roles = Mapping[str, Iterable[nn.Parameter]]

_FUSED = (torch.optim.Adam, torch.optim.AdamW)
_UNFROZEN = "unfrozen"
"""The key under which a group names its weights, if they were frozen when the fit began."""


class FlatParameters:
    """Gradients, and with `move_weights` the weights, as views of one flat tensor each.

    Zeroing, measuring, clipping and stepping then each cost one operation, not one a parameter.
    """

    def __init__(self, roles: Mapping[str, Sequence[nn.Parameter]], *, move_weights: bool) -> None:
        self.parameters = parameters = [each for members in roles.values() for each in members]
        size = sum(map(_padded_size, parameters))
        self.gradients = parameters[0].new_zeros(size)
        self.spans: dict[str, slice] = {}
        """Where each role that has parameters lies."""
        self.weights = parameters[0].new_zeros(size if move_weights else 0)
        self.starts: dict[Tensor, int] = {}
        self._homes: list[tuple[Tensor, Tensor, int]] = []
        self._views: list[tuple[Tensor, Tensor]] = []
        end = 0
        for role, members in roles.items():
            start = end
            for parameter in members:
                span = slice(end, end + parameter.numel())
                end = end + _padded_size(parameter)
                if move_weights:
                    parameter.data = self.weights[span].view_as(parameter).copy_(parameter.data)
                    self._homes.append((parameter, parameter.data, parameter.data_ptr()))
                self.starts[parameter] = span.start
                self._views.append((parameter, self.gradients[span].view_as(parameter)))
            if members:
                self.spans[role] = slice(start, end)

    def parameter_over(self, span: slice) -> nn.Parameter:
        """Return one parameter whose weights and gradients are a span of the flat tensors."""
        parameter = nn.Parameter(self.weights[span])
        self._views.append((parameter, self.gradients[span]))
        return parameter

    def join(self, parameters: Sequence[Tensor]) -> Tensor | None:
        """Return one parameter over all of these, if they are adjacent in the flat tensors."""
        if not self._homes:
            return None
        start = end = self.starts.get(parameters[0], 0)
        for parameter in parameters:
            if self.starts.get(parameter) != end:
                return None
            end += _padded_size(parameter)
        return self.parameter_over(slice(start, end))

    def laid_out(self, tensors: Sequence[Tensor]) -> Tensor:
        """Join one tensor for each parameter into a new flat one, with the same padding."""
        parts = []
        for tensor in tensors:
            parts.append(tensor.flatten())
            if padding := _padded_size(tensor) - tensor.numel():
                parts.append(tensor.new_zeros(padding))
        return torch.cat(parts)

    def reclaim_weights(self) -> None:
        """Take back any parameter whose `data` was replaced, with its new values."""
        for parameter, home, address in self._homes:
            if parameter.data_ptr() != address:
                parameter.data = home.copy_(parameter.data)

    def zero_gradients(self) -> None:
        """Zero all gradients, and make each a view of the flat tensor again."""
        self.gradients.zero_()
        for parameter, view in self._views:
            if parameter.grad is not view:
                parameter.grad = view

    def gather_gradients(self) -> None:
        """Copy any gradient that DDP or a callback has replaced back into the flat tensor."""
        for parameter, view in self._views:
            if parameter.grad is not view:
                if parameter.grad is not None:
                    view.copy_(parameter.grad)
                parameter.grad = view


def _padded_size(parameter: Tensor) -> int:
    """Keeps each view aligned as a tensor of its own is, so that products round alike in both."""
    return -(-parameter.numel() // 16) * 16


def _kind(role: str) -> str:
    return role.partition("/")[0]


def _trained_by_role(module: nn.Module, roles: Roles) -> dict[str, list[nn.Parameter]]:
    """Return the trained weights by role.

    A weight that has no role counts as "other", and comes after those that have one.
    """
    trained: dict[str, list[nn.Parameter]] = {}
    seen = set()
    for role, weights in [*roles.items(), ("other", module.parameters())]:
        for weight in weights:
            if weight.requires_grad and weight not in seen:
                trained.setdefault(role, []).append(weight)
                seen.add(weight)
    return trained


class Optimization:
    """The optimizer, its learning rates and the clipping of its gradients."""

    def __init__(
        self,
        config: OptimizerConfig,
        module: nn.Module,
        roles: Roles,
        *,
        group_by_role: bool,
        has_scaler: bool,
        flat_weights: bool,
    ) -> None:
        """`roles` are "actor", "critic" and "other", or a team's own, such as "actor/speaker"."""
        self._module, self.roles = module, _trained_by_role(module, roles)
        self.flat = flat = FlatParameters(self.roles, move_weights=flat_weights)
        limits = {"actor": config.actor_clip, "critic": config.critic_clip}
        self.role_clips = [
            (span, x) for role, span in flat.spans.items() if (x := limits.get(_kind(role)))
        ]
        self.group_spans, members = flat.spans, self.roles
        if not group_by_role:
            self.group_spans = {"all": slice(None)}
            members = {"all": flat.parameters}
        self.steps_flat = flat_weights and config.optimizer_class() in ELEMENTWISE
        self._groups = {
            role: [flat.parameter_over(span)] if self.steps_flat else members[role]
            for role, span in self.group_spans.items()
        }
        self.optimizer = _make_optimizer(config, self._groups, has_scaler)
        self.optimizer.register_load_state_dict_pre_hook(self._fit_saved_state)
        self.unfrozen: list[nn.Parameter] = []
        """Trained weights outside the flat tensors."""
        self._lr_is_scheduled = isinstance(config.lr, Schedule)

    def views_of(self, groups: list[Tensor]) -> dict[Tensor, Tensor]:
        """Return each parameter's place in tensors that stand for the groups' flat weights."""
        views: dict[Tensor, Tensor] = {}
        for flat, (role, span) in zip(groups, self.group_spans.items(), strict=True):
            for weight in self.roles.get(role, self.flat.parameters):
                start = self.flat.starts[weight] - (span.start or 0)
                views[weight] = flat[start : start + weight.numel()].view(weight.shape)
        return views

    def set_learning_rates(
        self, values: dict[str, float], *, has_scheduler: bool = False
    ) -> dict[str, float]:
        """Apply the learning rates among the scheduled values, and return all as they now hold.

        A scheduler owns the rates. A group that someone else added has no name, and keeps its own.
        """
        groups, given = self.optimizer.param_groups, dict(values)
        if has_scheduler and self._lr_is_scheduled:
            self._lr_is_scheduled = False
            notify(
                "A torch scheduler sets the learning rate, so optimizer.lr's schedule is not used."
            )
        for group in groups:
            own = f"{_kind(group.get('name', ''))}_learning_rate"
            key = own if own in values else "learning_rate"
            if "name" in group and not has_scheduler:
                group["lr"] = given[key]
            if key == own or group is groups[0]:
                values[key] = float(group["lr"])
        return values

    def adopt_unfrozen(self) -> None:
        """Start to train the weights that were frozen, or absent, when the fit began."""
        known = {*self.flat.parameters, *self.unfrozen}
        weights = self._module.named_parameters()
        new = {name: each for name, each in weights if each.requires_grad and each not in known}
        self.unfrozen += new.values()
        stepped = {each for group in self.optimizer.param_groups for each in group["params"]}
        if names := [name for name, each in new.items() if each not in stepped]:
            self._add_group(names)

    def _add_group(self, names: list[str]) -> None:
        weights = [self._module.get_parameter(name) for name in names]
        group = {"params": weights, "lr": self.optimizer.param_groups[0]["lr"], "name": names[0]}
        self.optimizer.add_param_group(group | {_UNFROZEN: names})

    def _fit_saved_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Allow for groups added during the saved fit, and for weights that it did not train."""
        if saved["param_groups"][0].get("name") == "all" and "all" not in self._groups:
            self._split_by_role(saved)
        groups = saved["param_groups"]
        for group in groups[len(optimizer.param_groups) :]:
            if _UNFROZEN in group:
                self._add_group(group[_UNFROZEN])
        fresh = optimizer.state_dict()
        # Adagrad makes each weight's state when it is built, and not at the weight's first step.
        ours = fresh["param_groups"]
        saved["state"] = fresh["state"] | saved["state"]
        saved["param_groups"] = groups = [*groups, *ours[len(groups) :]]
        if len(groups[-1]["params"]) < len(ours[-1]["params"]):
            groups[-1] = groups[-1] | {"params": ours[-1]["params"]}
        if not self.steps_flat:
            return
        for index, (weights,) in enumerate(self._groups.values()):
            state = saved["state"].get(index, {})
            for key, value in state.items():
                if torch.is_tensor(value) and value.ndim == 1 and len(value) < len(weights):
                    state[key] = nn.functional.pad(value, (0, len(weights) - len(value)))

    def _split_by_role(self, saved: dict[str, Any]) -> None:
        """Share out a state that was saved with one group for all roles."""
        whole, *added = saved["param_groups"]
        ours = self.optimizer.state_dict()["param_groups"][: len(self._groups)]
        by_role = [whole | {"params": x["params"], "name": x["name"]} for x in ours]
        if self.steps_flat:  # one tensor becomes several, so those after it are numbered anew
            state, shift = saved["state"].pop(0, {}), len(ours) - 1
            saved["state"] = {index + shift: each for index, each in saved["state"].items()}
            added = [x | {"params": [index + shift for index in x["params"]]} for x in added]
            for index, span in enumerate(self.group_spans.values()):
                saved["state"][index] = {
                    key: (value[span] if value.ndim else value).clone()
                    for key, value in state.items()
                }
        saved["param_groups"] = by_role + added

    def zero_gradients(self) -> None:
        """Clear the gradients of all weights."""
        self.flat.zero_gradients()
        for weight in self.unfrozen:
            weight.grad = None

    def skip_step(self, role: str) -> None:
        """Leave a role out of this step. A zero gradient would still let momentum move it."""
        for weight in (*self._groups.get(role, ()), *self.roles.get(role, ())):
            weight.grad = None

    @contextmanager
    def holding_frozen(self) -> Iterator[None]:
        """Keep a step's momentum from moving the weights that were frozen during the fit."""
        frozen = [(each, each.clone()) for each in self.flat.parameters if not each.requires_grad]
        yield
        for weight, value in frozen:
            weight.data.copy_(value)

    def clip(self, limit: float | None, by_value: bool) -> Tensor:
        """Clip the gradients, by role and all together, and return their norm."""
        others = [weight.grad for weight in self.unfrozen if weight.grad is not None]
        return clip_gradients([self.flat.gradients, *others], self.role_clips, limit, by_value)


def _make_optimizer(
    config: OptimizerConfig, groups: Mapping[str, list[nn.Parameter]], has_scaler: bool
) -> Optimizer:
    cls, kwargs = config.optimizer_class(), dict(config.kwargs)
    # A fused step unscales by itself, so clipping would see the scaled gradients.
    if has_scaler and kwargs.get("fused"):
        raise SettingError("optimizer.kwargs.fused", "cannot work with precision 16-mixed")
    if cls in _FUSED and not has_scaler and "foreach" not in kwargs:
        kwargs.setdefault("fused", True)
    named = [{"params": parameters, "name": role} for role, parameters in groups.items()]
    return cls(named, lr=1.0, **kwargs)  # type: ignore[call-arg]


def clip_gradients(
    gradients: list[Tensor], roles: list[tuple[slice, float]], limit: float | None, by_value: bool
) -> Tensor:
    """Clip each role, a span of the first tensor, then the whole. Returns the norm before any."""
    unclipped = norm = _norm(gradients)
    if roles:
        for span, role_limit in roles:
            _clip_norm(gradients[0][span], _norm([gradients[0][span]]), role_limit)
        norm = _norm(gradients)
    for gradient in gradients:
        if limit and by_value:
            gradient.clamp_(-limit, limit)
        elif limit:
            _clip_norm(gradient, norm, limit)
    return unclipped


def _norm(gradients: list[Tensor]) -> Tensor:
    norms = [torch.linalg.vector_norm(gradient) for gradient in gradients]
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))


def _clip_norm(gradients: Tensor, norm: Tensor, limit: float) -> None:
    if not is_on_host(norm):
        gradients.div_((norm / limit).clamp(min=1))
    elif (length := norm.item()) > limit:
        gradients.mul_(limit / length)
