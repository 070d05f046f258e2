"""One optimizer for all of an algorithm's networks, with a parameter group for each role."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning.schedules import Schedule
from rl_lightning.settings import Positive, SettingError, group, import_object, suggestion

# These treat every number alike, so they can step one flat tensor in place of many small ones.
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)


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
        if self.kwargs:
            try:
                cls([nn.Parameter(torch.zeros(1, 1))], lr=1.0, **self.kwargs)  # type: ignore[call-arg]
            except (TypeError, ValueError, RuntimeError) as error:
                raise SettingError("kwargs", str(error)) from None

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


class _Flat:
    """One tensor of weights and one of gradients, which a group's parameters become views of."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.weights = nn.Parameter(torch.cat([each.detach().flatten() for each in parameters]))
        self.gradients = torch.zeros_like(self.weights)
        sizes = [each.numel() for each in parameters]
        self._views = []
        for parameter, weights, gradients in zip(
            parameters, self.weights.data.split(sizes), self.gradients.split(sizes), strict=True
        ):
            parameter.data = weights.view_as(parameter)
            parameter.grad = gradients.view_as(parameter)
            self._views.append((parameter, parameter.grad))

    def gather_gradients(self) -> None:
        """Backward adds into the views, unless DDP or a callback has replaced one."""
        for parameter, view in self._views:
            if parameter.grad is not view:
                view.zero_() if parameter.grad is None else view.copy_(parameter.grad)
                parameter.grad = view
        self.weights.grad = self.gradients


class Optimization:
    def __init__(
        self, config: OptimizerConfig, roles: Mapping[str, Iterable[nn.Parameter]], mixed: bool
    ) -> None:
        """`roles` are "actor", "critic" and "other"; `mixed` is whether precision is mixed."""
        cls, kwargs = config.optimizer_class(), dict(config.kwargs)
        if mixed and kwargs.get("fused"):
            raise SettingError("optimizer.kwargs.fused", "rules out clipping in mixed precision")
        trained = {role: [p for p in each if p.requires_grad] for role, each in roles.items()}
        groups = {role: parameters for role, parameters in trained.items() if parameters}
        self._flats = {}
        if cls in _ELEMENTWISE:
            self._flats = {role: _Flat(parameters) for role, parameters in groups.items()}
            groups = {role: [flat.weights] for role, flat in self._flats.items()}
            can_fuse = "fused" in inspect.signature(cls).parameters and "foreach" not in kwargs
            if can_fuse and not mixed:
                kwargs.setdefault("fused", True)
        self._groups = groups
        self._clips = {"actor": config.actor_clip, "critic": config.critic_clip}
        # The rates are set before each cycle, from their schedules.
        with_names = [{"params": parameters, "name": role} for role, parameters in groups.items()]
        self.optimizer = cls(with_names, lr=1.0, **kwargs)  # type: ignore[call-arg]

    def set_rates(self, lr: float, critic_lr: float) -> None:
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] = critic_lr if parameter_group["name"] == "critic" else lr

    def zero_gradients(self) -> None:
        if not self._flats:
            self.optimizer.zero_grad()
        for flat in self._flats.values():
            flat.gradients.zero_()

    def gather_gradients(self) -> None:
        for flat in self._flats.values():
            flat.gather_gradients()

    def rest(self, role: str) -> None:
        """Leave a group out of this step. A zero gradient would still let momentum move it."""
        for parameter in self._groups[role]:
            parameter.grad = None

    def clip_by_role(self) -> Tensor:
        """Returns the norm of the whole gradient before any clipping."""
        norms = []
        for role, parameters in self._groups.items():
            own = [torch.linalg.vector_norm(p.grad) for p in parameters if p.grad is not None]
            if own and (limit := self._clips.get(role)):
                nn.utils.clip_grads_with_norm_(parameters, limit, torch.stack(own).norm())
            norms += own
        return torch.linalg.vector_norm(torch.stack(norms))
