"""Resuming: which settings may change, and the state that each rank carries over."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from rl_lightning.checkpoints.format import SECTION, check_format
from rl_lightning.data.cycles import CycleDataset
from rl_lightning.distributed import gather, notify
from rl_lightning.errors import InputError
from rl_lightning.plain import from_plain, to_plain
from rl_lightning.randomness import global_states, seed_globals, set_global_states

Changes = dict[str, tuple[Any, Any]]

# The saved weights, statistics or data depend on these. Any other change is applied.
_FIXED = (
    *("env.id", "env.factory", "env.kwargs*", "env.wrappers", "env.num_envs", "env.action_masks"),
    *("network.*", "optimizer.name", "optimizer.kwargs*"),
    *("rollout.window", "rollout.sequence_length"),
    *("rollout.normalize_returns", "rollout.scale_rewards"),
    *("streams.*.source", "streams.*.index", "streams.*.key", "streams.*.episodic"),
    *("replay.capacity", "replay.prioritized", "replay.priority_exponent"),
    *("teacher", "teacher.checkpoint", "kl.weight", "temperature", "learn_temperature"),
)
_FIXED_ON_OR_OFF = ("optimizer.critic_lr", "kl.stop_at")


def _differences(old: Any, new: Any, key: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new and repr(old) != repr(new):  # NaN is unequal to itself
        yield key, (old, new)


def check_resume(checkpoint: dict[str, Any], class_path: str, settings: dict[str, Any]) -> Changes:
    """The settings that differ from the checkpoint's. Refuses those that cannot."""
    check_format(checkpoint, "the checkpoint")
    if (saved := checkpoint[SECTION]["algorithm"]) != class_path:
        raise InputError(f"the checkpoint is of {saved}, not of {class_path}")
    if not checkpoint[SECTION]["ranks"]:
        raise InputError("the checkpoint holds weights only, so training cannot resume from it")
    changes = dict(_differences(checkpoint["hyper_parameters"], settings, ""))
    for key, (old, new) in changes.items():
        adds_or_drops_a_stream = key.startswith("streams.") and key.count(".") == 1
        switches = key in _FIXED_ON_OR_OFF and None in (old, new)
        if (
            adds_or_drops_a_stream
            or switches
            or any(fnmatchcase(key, pattern) for pattern in _FIXED)
        ):
            raise InputError(
                f"{key} cannot change on resume: the checkpoint has {old!r:.200}, "
                f"and this run {new!r:.200}"
            )
    return changes


class RankState:
    """One rank's place in a run: live in a dataset during a fit, and plain data between fits."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.elapsed = 0.0
        self.dataset: CycleDataset[Any] | None = None
        self._saved: dict[str, Any] | None = None

    @property
    def env_steps(self) -> int:
        if self.dataset is not None:
            return self.dataset.collector.env_steps
        return 0 if self._saved is None else self._saved["env_steps"]

    def load(self, ranks: list[Any], rank: int, world_size: int) -> None:
        if len(ranks) != world_size:
            raise InputError(
                f"trainer.devices and trainer.num_nodes cannot change on resume: the checkpoint "
                f"is of {len(ranks)} processes, and this run has {world_size}"
            )
        self._saved = saved = from_plain(ranks[rank])
        self.seed, self.elapsed = saved["seed"], saved["elapsed"]

    def begin(self, rank: int, world_size: int) -> int:
        """The run's seed. `seed_everything` gives all ranks one stream, so this parts them."""
        if world_size > 1:
            seed_globals(int(np.random.SeedSequence([self.seed, rank, 1]).generate_state(1)[0]))
        return self.seed

    def attach(self, dataset: CycleDataset[Any]) -> None:
        self.dataset, saved, self._saved = dataset, self._saved, None
        if saved is None:
            return
        dataset.collector.env_steps = saved["env_steps"]
        if reason := dataset.collector.restore(saved["collector"]):
            notify(f"Episodes restart, and all else is kept: {reason}.")
        dataset.restore(saved["dataset"], episodes_continue=reason is None)
        set_global_states(saved["generators"])

    def _capture(self, with_replay: bool) -> dict[str, Any] | None:
        if self.dataset is None:
            return self._saved
        return {
            "seed": self.seed,
            "elapsed": self.elapsed,
            "env_steps": self.env_steps,
            "collector": self.dataset.collector.snapshot(),
            "dataset": self.dataset.snapshot(with_replay),
            "generators": global_states(),
        }

    def snapshots(self, with_replay: bool) -> list[Any]:
        """Of all ranks, which must call this together."""
        return [to_plain(state) for state in gather(self._capture(with_replay))]

    def park(self) -> None:
        """Keep the state, so that a checkpoint can be saved once the environments are closed."""
        self._saved = self._capture(with_replay=True)

    def detach(self) -> None:
        dataset, self.dataset = self.dataset, None
        if dataset is not None:
            dataset.collector.close()
