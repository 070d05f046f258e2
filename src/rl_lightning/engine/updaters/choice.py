"""The one place where a fit's updater is chosen."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from rl_lightning.engine.updaters.eager import DirectUpdater, Updater
from rl_lightning.engine.updaters.observers import who_counts_batches, who_needs_lightnings_step

if TYPE_CHECKING:
    from rl_lightning.engine.algorithm import Algorithm


class UpdatePath(NamedTuple):
    make: Callable[["Algorithm[Any]"], Updater]
    takes_whole_epochs: bool
    description: str


def choose_updater(algorithm: "Algorithm[Any]", base: type) -> UpdatePath:
    observer = who_needs_lightnings_step(algorithm, base) or who_counts_batches(algorithm.trainer)
    if algorithm.runtime.compile:
        return UpdatePath(partial(Updater, compiles_loss=True), False, "loss under torch.compile")
    if observer or not algorithm.is_built_in:  # a subclass's loss may call `self.log`
        return UpdatePath(Updater, False, "eager updates")
    return UpdatePath(DirectUpdater, True, "eager updates")
