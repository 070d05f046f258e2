"""One optimizer for all of an algorithm's networks, with a parameter group for each role."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning.algorithms.direct_adam import step_directly
from rl_lightning.components import import_object
from rl_lightning.schedules import Schedule
from rl_lightning.settings import Positive, SettingError, group, suggestion

# These treat every number alike, so they can step one flat tensor in place of many small ones.
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)
_FUSED = (torch.optim.Adam, torch.optim.AdamW)


@group
class OptimizerConfig:
    """The optimizer. `trainer.gradient_clip_val` clips all of its gradients together."""

    name: str = "Adam"
    """A class in `torch.optim`, or the dotted path of another optimizer."""
    lr: Positive | Schedule = 3e-4
    """The learning rate."""
    critic_lr: Positive | Schedule | None = None
    """A rate of the critic's own; null for `lr`."""
    actor_clip: Positive | None = None
    """Clip the norm of the actor's gradient alone."""
    critic_clip: Positive | None = None
    """Clip the norm of the critic's gradient alone."""
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Further arguments, such as `eps`, `weight_decay` or `amsgrad`."""

    def __post_init__(self) -> None:
        if "lr" in self.kwargs:
            raise SettingError("kwargs.lr", "belongs in optimizer.lr")
        cls = self.optimizer_class()
        if issubclass(cls, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise SettingError("name", f"{self.name} cannot learn from dense minibatch gradients")
        if self.kwargs or cls not in _ELEMENTWISE:
            trial = [nn.Parameter(torch.zeros(shape)) for shape in ((1, 1), (1,))]
            try:
                cls(trial, lr=1.0, **self.kwargs)  # type: ignore[call-arg]
            except (TypeError, ValueError, RuntimeError) as error:
                raise SettingError("kwargs" if self.kwargs else "name", str(error)) from None

    def optimizer_class(self) -> type[Optimizer]:
        cls = (
            import_object(self.name) if "." in self.name else getattr(torch.optim, self.name, None)
        )
        if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
            names = (name for name in dir(torch.optim) if name[0].isupper())
            raise SettingError(
                "name", f"{self.name} is no optimizer; {suggestion(self.name, names)}"
            )
        return cls


class Optimization:
    """Parameters and their gradients become views of two flat tensors.

    Zeroing, measuring, clipping and stepping then each cost one operation, not one a parameter.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        roles: Mapping[str, Iterable[nn.Parameter]],
        *,
        apart: bool,
        has_scaler: bool,
        flat_weights: bool,
    ) -> None:
        """`roles` are "actor", "critic" and "other". With `apart`, each is always a group."""
        trained = {role: [p for p in each if p.requires_grad] for role, each in roles.items()}
        parameters = [parameter for each in trained.values() for parameter in each]
        weights = parameters[0].new_zeros(sum(map(_padded_size, parameters)))
        self._weights, self._gradients = weights, torch.zeros_like(weights)
        self._starts: dict[Tensor, int] = {}
        self._views: list[tuple[Tensor, Tensor]] = []
        spans, end = {}, 0
        for role, members in trained.items():
            start = end
            for parameter in members:
                span, end = slice(end, end + parameter.numel()), end + _padded_size(parameter)
                if flat_weights:
                    parameter.data = weights[span].view_as(parameter).copy_(parameter.data)
                    self._starts[parameter] = span.start
                self._views.append((parameter, self._gradients[span].view_as(parameter)))
            if members:
                spans[role] = slice(start, end)
        limits = {"actor": config.actor_clip, "critic": config.critic_clip}
        self._role_clips = [(self._gradients[spans[r]], x) for r, x in limits.items() if x]

        if not apart and config.critic_lr is None:
            spans, trained = {"all": slice(end)}, {"all": parameters}
        self._groups = {role: trained[role] for role in spans}
        if flat_weights and config.optimizer_class() in _ELEMENTWISE:
            for role, span in spans.items():
                self._groups[role] = [self._parameter_over(span)]
        self.optimizer = _make_optimizer(config, self._groups, has_scaler)
        is_fused_adam = type(self.optimizer) in _FUSED and self.optimizer.defaults["fused"]
        if flat_weights and is_fused_adam and weights.is_cpu:
            step_directly(cast(torch.optim.Adam, self.optimizer))

    def _parameter_over(self, span: slice) -> nn.Parameter:
        parameter = nn.Parameter(self._weights[span])
        self._views.append((parameter, self._gradients[span]))
        return parameter

    def join(self, parameters: Sequence[Tensor]) -> Tensor | None:
        """One parameter over all of these, if they lie one after another in the flat tensors."""
        start = end = self._starts.get(parameters[0], 0)
        for parameter in parameters:
            if self._starts.get(parameter) != end:
                return None
            end += _padded_size(parameter)
        return self._parameter_over(slice(start, end))

    def set_rates(self, lr: float, critic_lr: float) -> None:
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] = critic_lr if parameter_group["name"] == "critic" else lr

    def zero_gradients(self) -> None:
        self._gradients.zero_()
        for parameter, view in self._views:
            if parameter.grad is not view:
                parameter.grad = view

    def gather_gradients(self) -> None:
        """Backward adds into the views, unless DDP or a callback has replaced one."""
        for parameter, view in self._views:
            if parameter.grad is not view:
                if parameter.grad is not None:
                    view.copy_(parameter.grad)
                parameter.grad = view

    def rest(self, role: str) -> None:
        """Leave a group out of this step. A zero gradient would still let momentum move it."""
        for parameter in self._groups[role]:
            parameter.grad = None

    def clip(self, limit: float | None, by_value: bool) -> Tensor:
        """Clip each role, then the whole. Returns the norm of the whole before any clipping."""
        unclipped = norm = torch.linalg.vector_norm(self._gradients)
        if self._role_clips:
            for gradients, role_limit in self._role_clips:
                _clip_norm(gradients, torch.linalg.vector_norm(gradients), role_limit)
            norm = torch.linalg.vector_norm(self._gradients)
        if limit and by_value:
            self._gradients.clamp_(-limit, limit)
        elif limit:
            _clip_norm(self._gradients, norm, limit)
        return unclipped


def _padded_size(parameter: Tensor) -> int:
    """Keeps each view aligned as a tensor of its own is, so that products round alike in both."""
    return -(-parameter.numel() // 16) * 16


def _clip_norm(gradients: Tensor, norm: Tensor, limit: float) -> None:
    # Only on the CPU is the norm there to be read without waiting.
    if not norm.is_cpu:
        gradients.div_((norm / limit).clamp_(min=1))
    elif (length := norm.item()) > limit:
        gradients.mul_(limit / length)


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
    return cls(named, lr=1.0, **kwargs)  # type: ignore[call-arg]  # each cycle sets the rates
