"""All that an updater sees of an algorithm: its networks, its loss, and what surrounds a step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from lightning import LightningModule
from torch import Tensor, nn

from rl_lightning.core.schedules import Schedule
from rl_lightning.networks.normalization import Tensors

Batch = TypeVar("Batch")


class Learner(LightningModule, ABC, Generic[Batch]):
    """The part of an algorithm that defines an update: its loss, and the hooks around it."""

    graphs_to_build = 1
    """How many kinds of update there are, which `runtime.compile: auto` weighs."""
    roles_may_rest = False
    """Set where `resting_roles` is overridden."""

    def __init__(self) -> None:
        super().__init__()
        self.schedules: dict[str, float | Schedule] = {}
        """Values to follow and log. The loss reads this iteration's from `now`."""
        self.now: dict[str, Any] = {}
        self.feedback: Tensors = {}
        """What the loss leaves for the dataset, such as the errors that set priorities."""

    @property
    def is_built_in(self) -> bool:
        """Whether it is one of this package's algorithms, and not a subclass of a user's."""
        return type(self).__module__.startswith("rl_lightning.algorithms.")

    @abstractmethod
    def loss(self, batch: Batch) -> tuple[Tensor, Tensors]:
        """Return the loss to minimise, and a dict of scalar tensors to log."""

    def to_log(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Return this update's metrics, under each name that they have."""
        return metrics

    def for_graph(self, batch: Batch) -> tuple[Batch, tuple[str, ...]]:
        """Let updates that differ only in what they log share a graph.

        Returns the batch that stands for this one, and the metrics that this one does not have.
        """
        return batch, ()

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        """Return the weights of the "actor" and the "critic". The rest are trained as "other"."""
        return {}

    def before_update(self, batch: Batch) -> None:
        """Run before each loss, as plain Python even where the update is compiled."""

    def resting_roles(self) -> tuple[str, ...]:
        """Return the roles that this optimizer step must not move."""
        return ()

    def update_targets(self) -> None:
        """Move the target networks. It runs after each optimizer step."""

    def after_update(self, batch: Batch) -> None:
        """Run after each update, as plain Python even where the update is compiled."""
