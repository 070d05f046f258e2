"""The part of an algorithm that steps its optimizer. Lightning's hooks lead to the updater."""

from abc import abstractmethod
from typing import Any

import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning.core.schedules import value_at
from rl_lightning.engine.config import OptimizerConfig
from rl_lightning.engine.learner import Batch, Learner
from rl_lightning.engine.lightning_internals import callbacks_of
from rl_lightning.engine.optimization import Optimization
from rl_lightning.engine.updaters import Updater


class Stepping(Learner[Batch]):
    """A learner with an optimizer and schedules. Lightning's hooks lead to its updater."""

    # These two exist from the start of a fit.
    optimization: Optimization
    updater: Updater

    def __init__(self, optimizer: OptimizerConfig, total_steps: int) -> None:
        super().__init__()
        self.optimizer_config, self.total_steps = optimizer, total_steps
        self.schedules["learning_rate"] = optimizer.lr
        if optimizer.critic_lr is not None:
            self.schedules["critic_learning_rate"] = optimizer.critic_lr

    @property
    @abstractmethod
    def env_steps(self) -> int:
        """The env steps so far, which schedules follow."""

    # The optimizer and its learning rates

    def _make_optimization(self, *, flat_weights: bool) -> Optimization:
        has_role_rates = any(key.endswith("_learning_rate") for key in self.scheduled_values())
        return Optimization(
            self.optimizer_config,
            self,
            self.parameters_by_role(),
            group_by_role=self.roles_may_rest or has_role_rates,
            has_scaler=getattr(self.trainer, "scaler", None) is not None,
            flat_weights=flat_weights,
        )

    def configure_optimizers(self) -> Optimizer:
        # cuDNN moves an nn.LSTM's weights elsewhere, and fine-tuning looks the optimizer's up.
        parts = [*self.modules(), *callbacks_of(self.trainer)]
        is_flat = not any(isinstance(part, nn.RNNBase | BaseFinetuning) for part in parts)
        self.optimization = self._make_optimization(flat_weights=is_flat)
        self.optimization.set_learning_rates(self.scheduled_values())
        return self.optimization.optimizer

    def _adopt_optimizer(self) -> None:
        if "optimization" not in vars(self):  # a subclass made its own optimizer
            self.optimization = self._make_optimization(flat_weights=False)
        self.optimization.optimizer = self.trainer.optimizers[0]

    def scheduled_values(self) -> dict[str, float]:
        """Return the learning rates and other scheduled values for this iteration."""
        steps = self.env_steps, self.total_steps
        return {key: value_at(schedule, *steps) for key, schedule in self.schedules.items()}

    def follow_schedules(self) -> dict[str, float]:
        """Set the learning rates, unless a torch scheduler does. Returns what now holds."""
        has_scheduler = bool(self.trainer.lr_scheduler_configs)
        return self.optimization.set_learning_rates(
            self.scheduled_values(), has_scheduler=has_scheduler
        )

    # Lightning's hooks for one update, in the order of their calls

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        """Return the batch as it is, since the dataset has moved it already."""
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

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        self.updater.backward(loss, *args, **kwargs)

    def on_after_backward(self) -> None:
        self.optimization.flat.gather_gradients()

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        self.updater.clip(gradient_clip_val, gradient_clip_algorithm == "value")

    def on_train_batch_end(self, outputs: object, batch: Batch, batch_idx: int) -> None:
        self.updater.after_batch(batch)
