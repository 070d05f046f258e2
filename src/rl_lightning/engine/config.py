"""The `optimizer` and `runtime` groups of settings."""

import dataclasses
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from rl_lightning.core.components import import_object
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import (
    Count,
    Fixed,
    FixedOnOrOff,
    Positive,
    SettingError,
    group,
    suggestion,
)

ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)
"""These treat every number alike, so they can step one flat tensor in place of many small ones."""


@group
class OptimizerConfig:
    """The optimizer. `trainer.gradient_clip_val` clips all of its gradients together."""

    name: Fixed[str] = "Adam"
    """A class in `torch.optim`, or the dotted path of another optimizer."""
    lr: Positive | Schedule = 3e-4
    """The learning rate."""
    critic_lr: FixedOnOrOff[Positive | Schedule | None] = None
    """The critic's own learning rate; null for `lr`."""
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
        if self.kwargs or cls not in ELEMENTWISE:
            trial = [nn.Parameter(torch.zeros(shape)) for shape in ((1, 1), (1,))]
            try:
                cls(trial, lr=1.0, **self.kwargs)  # type: ignore[call-arg]
            except (TypeError, ValueError, RuntimeError) as error:
                raise SettingError("kwargs" if self.kwargs else "name", str(error)) from None

    def optimizer_class(self) -> type[Optimizer]:
        """Return the class that `name` stands for."""
        cls = (
            import_object(self.name) if "." in self.name else getattr(torch.optim, self.name, None)
        )
        if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
            names = (name for name in dir(torch.optim) if name[0].isupper())
            raise SettingError(
                "name", f"{self.name} is no optimizer; {suggestion(self.name, names)}"
            )
        return cls


@group
class RuntimeConfig:
    """How the work is run. None of this changes what is learned, rounding aside."""

    epoch_steps: Count = 4096
    """Env steps in an epoch, the unit of logging, saving and stopping. More on a GPU simulator."""
    threads: Count | None = None
    """Torch's CPU threads. Null: 1 for small networks, unless you have set a number elsewhere."""
    compile: bool | Literal["auto"] = "auto"
    """Run each update as one built graph: always, never, or with `auto` if that repays it."""
    matmul_precision: Literal["highest", "high", "medium"] | None = None
    """Passed to `torch.set_float32_matmul_precision`. Null: `high`, which is TF32, on a GPU."""
