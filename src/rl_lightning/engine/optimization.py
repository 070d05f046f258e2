"""One optimizer for all of an algorithm's networks, with a parameter group for each role."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning.core.components import import_object
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.settings import (
    Fixed,
    FixedOnOrOff,
    Positive,
    SettingError,
    group,
    suggestion,
)
from rl_lightning.engine.direct_adam import step_directly
from rl_lightning.engine.flat_parameters import FlatParameters

# These treat every number alike, so they can step one flat tensor in place of many small ones.
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)
_FUSED = (torch.optim.Adam, torch.optim.AdamW)


@group
class OptimizerConfig:
    """The optimizer. `trainer.gradient_clip_val` clips all of its gradients together."""

    name: Fixed[str] = "Adam"
    """A class in `torch.optim`, or the dotted path of another optimizer."""
    lr: Positive | Schedule = 3e-4
    """The learning rate."""
    critic_lr: FixedOnOrOff[Positive | Schedule | None] = None
    """A rate of the critic's own; null for `lr`."""
    actor_clip: Positive | None = None
    """Clip the norm of the actor's gradient alone."""
    critic_clip: Positive | None = None
    """Clip the norm of the critic's gradient alone."""
    kwargs: Fixed[dict[str, Any]] = dataclasses.field(default_factory=dict)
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
    """The optimizer, its rates and the clipping of its gradients."""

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
        self.flat = flat = FlatParameters(trained, move_weights=flat_weights)
        spans, limits = flat.spans, {"actor": config.actor_clip, "critic": config.critic_clip}
        self._role_clips = [(flat.gradients[spans[r]], x) for r, x in limits.items() if x]

        if not apart and config.critic_lr is None:
            spans = {"all": slice(None)}
            trained = {"all": [parameter for each in trained.values() for parameter in each]}
        steps_flat = flat_weights and config.optimizer_class() in _ELEMENTWISE
        self._groups = {
            role: [flat.parameter_over(span)] if steps_flat else trained[role]
            for role, span in spans.items()
        }
        self.optimizer = _make_optimizer(config, self._groups, has_scaler)
        is_fused_adam = type(self.optimizer) in _FUSED and self.optimizer.defaults["fused"]
        if steps_flat and is_fused_adam and flat.gradients.is_cpu:
            step_directly(cast(torch.optim.Adam, self.optimizer))

    def set_rates(self, lr: float, critic_lr: float) -> None:
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] = critic_lr if parameter_group["name"] == "critic" else lr

    def rest(self, role: str) -> None:
        """Leave a group out of this step. A zero gradient would still let momentum move it."""
        for parameter in self._groups[role]:
            parameter.grad = None

    def clip(self, limit: float | None, by_value: bool) -> Tensor:
        """Clip each role, then the whole. Returns the norm of the whole before any clipping."""
        unclipped = norm = torch.linalg.vector_norm(self.flat.gradients)
        if self._role_clips:
            for gradients, role_limit in self._role_clips:
                _clip_norm(gradients, torch.linalg.vector_norm(gradients), role_limit)
            norm = torch.linalg.vector_norm(self.flat.gradients)
        if limit and by_value:
            self.flat.gradients.clamp_(-limit, limit)
        elif limit:
            _clip_norm(self.flat.gradients, norm, limit)
        return unclipped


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
