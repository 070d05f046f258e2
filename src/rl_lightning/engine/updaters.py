"""The updater seam, and the two updaters that run the loss as plain PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningModule
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.optim import Optimizer

from rl_lightning.core.errors import RunError
from rl_lightning.engine.learner import Learner
from rl_lightning.engine.lightning_internals import update_counter
from rl_lightning.engine.monitoring import EpochMetrics
from rl_lightning.engine.optimization import Optimization
from rl_lightning.experience.iterations import IterationDataset
from rl_lightning.fast.mlp import Join, use_fast_mlps
from rl_lightning.networks.customization import no_user_code
from rl_lightning.networks.layers import full_precision

_LARGE_BLOCK = 24 * 2**20


class Fit(NamedTuple):
    """What an updater works on."""

    learner: Learner[Any]
    optimization: Optimization
    dataset: IterationDataset[Any]
    metrics: EpochMetrics


class Updater:
    """Turns batches into updates. This base class leaves each step to Lightning."""

    def __init__(self, fit: Fit, *, compiles_loss: bool = False) -> None:
        self.learner, self.optimization, self.dataset, self.metrics = fit
        self._compiled_loss = torch.compile(self.learner.loss) if compiles_loss else None
        self._is_distributed = self.learner.trainer.world_size > 1

    def start(self, resources: ExitStack) -> None:
        """Prepare for a fit, once the weights are loaded and in their final place."""
        if self._compiled_loss is None:  # DDP or a user may want each weight's own gradient
            resources.enter_context(fast_cpu_path(self.learner, lambda weights: None))

    def start_epoch(self) -> None:
        """Take up any changes that callbacks have made to the networks."""
        self.optimization.flat.reclaim_weights()
        self.optimization.adopt_unfrozen()
        if self.optimization.unfrozen and self._is_distributed:
            raise RunError(
                "weights cannot be unfrozen during a DDP run, which would not share them"
            )

    def end_epoch(self) -> None:
        """Hand the reporter any metrics that it does not have yet."""

    def scheduled(self, values: dict[str, float]) -> dict[str, Any]:
        """Return this iteration's scheduled values, as the loss is to read them."""
        if self._compiled_loss is None:
            return values
        # The loss would be compiled again for each new float.
        return {key: torch.tensor(x, device=self.learner.device) for key, x in values.items()}

    def loss(self, batch: object) -> Tensor:
        """Compute the loss, record its metrics, and pass its feedback to the dataset."""
        learner = self.learner
        loss, metrics = (self._compiled_loss or learner.loss)(batch)
        self.metrics.record({"loss/total": loss, **learner.to_log(metrics)})
        if learner.feedback:
            self.dataset.take_feedback(dict(learner.feedback))
            learner.feedback.clear()
        return loss

    def clip(self, limit: float | None, by_value: bool) -> None:
        """Drop the gradients of resting roles, clip the rest, and record their norm."""
        for role in self.learner.resting_roles():
            self.optimization.skip_step(role)
        norm = self.optimization.clip(limit, by_value)
        self.metrics.record({"optimizer/gradient_norm": norm})

    # Lightning's hooks, in the order of their calls

    def before_batch(self, batch: object) -> None:
        """Run the algorithm's `before_update`."""
        self.optimization.flat.reclaim_weights()
        self.learner.before_update(batch)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], float]) -> None:
        """Step the optimizer, and then the target networks."""
        with self.optimization.holding_frozen():
            optimizer.step(closure=closure)
        self.learner.update_targets()

    def training_step(self, batch: object) -> Tensor:
        """Return the loss for Lightning to differentiate."""
        loss = self.loss(batch)
        if self._is_distributed:  # DDP waits for a gradient of every weight, used or not
            weights = self.optimization.flat.parameters
            loss = loss + 0.0 * torch.stack([weight.view(-1)[0] for weight in weights]).sum()
        return loss

    def zero_gradients(self) -> None:
        """Clear the gradients."""
        self.optimization.zero_gradients()

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        """Compute the gradients."""
        loss.backward(*args, **kwargs)

    def after_batch(self, batch: object) -> None:
        """Run the algorithm's `after_update`."""
        self.learner.after_update(batch)


class DirectUpdater(Updater):
    """Makes its updates inside `training_step`, which saves a quarter of a small one.

    A Lightning batch is either one batch, or an iterator over all the batches of an epoch.
    """

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        trainer = self.learner.trainer
        self._counter = update_counter(trainer)
        is_mixed = trainer.precision != "32-true"
        self._precision = trainer.precision_plugin.forward_context if is_mixed else nullcontext
        self.clipping = trainer.gradient_clip_val, trainer.gradient_clip_algorithm == "value"

    def start(self, resources: ExitStack) -> None:
        resources.enter_context(fast_cpu_path(self.learner, self.optimization.flat.join))

    def update(self, batch: object) -> Tensor:
        """Make one whole update: loss, backward, clipping, step and targets."""
        optimization = self.optimization
        with self._precision():
            loss = self.loss(batch)
        optimization.zero_gradients()
        loss.backward()
        optimization.flat.gather_gradients()
        self.clip(*self.clipping)
        with optimization.holding_frozen():
            optimization.optimizer.step()
        self.learner.update_targets()
        return loss

    def training_step(self, batch: object) -> Tensor:
        learner, loss = self.learner, None
        is_epoch = isinstance(batch, Iterator)
        batches = batch if isinstance(batch, Iterator) else [batch]
        with (
            no_user_code() if is_epoch and learner.is_built_in else nullcontext(),
            full_precision(learner.device.type),  # of all that happens here, only losses are mixed
        ):
            for each in batches:
                learner.before_update(each)
                loss = self.update(each)
                self._count(1)
                learner.after_update(each)
        return torch.zeros((), device=learner.device) if loss is None else loss.detach()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], float]) -> None:
        closure()
        self._count(-1)  # Lightning counts its batch as one more

    def _count(self, updates: int) -> None:
        self._counter.ready += updates
        self._counter.completed += updates

    def _done_already(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, as `training_step` does this for each update."""

    before_batch = zero_gradients = backward = after_batch = _done_already


@contextmanager
def fast_cpu_path(module: LightningModule, join: Join) -> Iterator[None]:
    """Run MLPs through `FastMLP` where it applies, with numpy on one thread as torch is."""
    is_plain = module.trainer.precision == "32-true"
    if not (is_plain and module.device.type == "cpu" and torch.get_num_threads() == 1):
        yield
        return
    # Once glibc has seen a block this large freed, it stops handing smaller ones back to the
    # system, which would have to fault their pages in again for every rollout.
    np.empty(_LARGE_BLOCK, np.uint8)
    use_fast_mlps(module, True, join)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        use_fast_mlps(module, False)
