"""What an update is made of, and Lightning's hooks for one, which all lead to the updater."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning.engine.updaters.eager import Updater
from rl_lightning.networks.normalization import Tensors

Batch = TypeVar("Batch")


class Stepping(LightningModule, ABC, Generic[Batch]):
    updater: Updater
    """Chosen at the start of each fit."""
    roles_may_rest = False
    """Set where `resting_roles` is overridden."""

    # What a subclass defines

    @abstractmethod
    def loss(self, batch: Batch) -> tuple[Tensor, Tensors]:
        """The sum to minimise, and scalars to log."""

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        """Of the "actor" and the "critic". Any weight left out is trained as "other"."""
        return {}

    def before_update(self, batch: Batch) -> None:
        """Plain Python, also where the update is compiled."""

    def resting_roles(self) -> tuple[str, ...]:
        """The roles that this optimizer step must not move."""
        return ()

    def update_targets(self) -> None:
        """Called after each optimizer step."""

    def after_update(self, batch: Batch) -> None:
        """Plain Python, also where the update is compiled."""

    # Lightning's hooks, in the order of their calls

    def transfer_batch_to_device(self, batch: Batch, device: Any, dataloader_idx: int) -> Batch:
        """The dataset has moved it already, along with the rest of its cycle."""
        return batch

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.updater.before_batch(batch)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        self.updater.optimizer_step(optimizer, optimizer_closure)

    def training_step(self, batch: Batch) -> Tensor:
        return self.updater.training_step(batch)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        self.updater.zero_gradients()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.updater.backward(loss, *args, **kwargs)

    def on_after_backward(self) -> None:
        self.updater.optimization.flat.gather_gradients()

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        self.updater.clip(gradient_clip_val, gradient_clip_algorithm == "value")

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self.updater.after_batch(batch)
