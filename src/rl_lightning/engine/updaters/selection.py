"""The one place where a fit's updater is chosen. Nothing is timed, and no cache is looked in."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from rl_lightning.core.distributed import notify
from rl_lightning.engine.graphs.build_cache import why_cannot_build
from rl_lightning.engine.graphs.optimizer_steps import can_trace
from rl_lightning.engine.updaters.eager import DirectUpdater, Updater
from rl_lightning.engine.updaters.observers import who_counts_batches, who_needs_lightnings_step
from rl_lightning.engine.updaters.traced import TracedUpdater
from rl_lightning.experience.collect.actors import is_small
from rl_lightning.networks.customization import Seal, is_stock

if TYPE_CHECKING:
    from rl_lightning.engine.algorithm import Algorithm

UPDATES_TO_REPAY_A_BUILD = 30_000


class UpdatePath(NamedTuple):
    make: Callable[["Algorithm[Any]"], Updater]
    takes_whole_epochs: bool
    description: str


def _why_no_graph(algorithm: "Algorithm[Any]") -> str | None:
    config, device = algorithm.optimizer_config, algorithm.trainer.strategy.root_device.type
    if not can_trace(config.optimizer_class(), config.kwargs):
        return f"a graph cannot step {config.name} with these settings"
    if any(isinstance(part, nn.RNNBase) for part in algorithm.modules()):
        return "an encoder has one of torch's recurrent layers"
    if device != "cpu":
        return None if device == "cuda" else f"graphs are not built for {device}"
    return why_cannot_build()


def _why_not_by_itself(algorithm: "Algorithm[Any]") -> str | None:
    """Why `auto` leaves an update eager."""
    if (earlier := algorithm.rank_state.compiles) is not None:
        return None if earlier else "the run began with them"
    updates, policy = algorithm.dataset.planned_updates, algorithm.policy
    enough = UPDATES_TO_REPAY_A_BUILD * algorithm.graphs_to_build
    reasons = {
        "runtime.compile: true would trace this subclass": not algorithm.is_built_in,
        "on a GPU, graphs are opt-in": algorithm.trainer.strategy.root_device.type != "cpu",
        "the networks have parts of your own": not (
            is_stock(algorithm) and Seal(algorithm).holds()
        ),
        "this is a fast_dev_run": getattr(algorithm.trainer, "fast_dev_run", False),
        "a large network gains little from a build": not is_small(policy),
        f"{updates:,} would not repay a build": updates < enough,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def choose_updater(algorithm: "Algorithm[Any]", base: type) -> UpdatePath:
    wanted, state = algorithm.runtime.compile, algorithm.rank_state
    observer = who_needs_lightnings_step(algorithm, base)
    by_epoch = observer is None and who_counts_batches(algorithm.trainer) is None
    reason = None if wanted else "runtime.compile is false"
    reason = reason or (_why_not_by_itself(algorithm) if wanted == "auto" else None)
    reason = reason or (observer and f"{observer} needs Lightning's own step")
    reason = reason or _why_no_graph(algorithm)
    if reason and state.compiles and wanted:
        notify(f"This run began with compiled updates, so rounding will differ: {reason}.")
    state.compiles = reason is None
    if reason is None:
        why = "runtime.compile is true" if wanted is True else "the budget repays the build"
        return UpdatePath(TracedUpdater, by_epoch, f"compiled updates ({why})")
    if wanted is True:
        return UpdatePath(
            partial(Updater, compiles_loss=True), False, f"a compiled loss ({reason})"
        )
    if by_epoch and algorithm.is_built_in:  # a subclass's loss may call `self.log`
        return UpdatePath(DirectUpdater, True, f"eager updates ({reason})")
    return UpdatePath(Updater, False, f"eager updates ({reason})")
