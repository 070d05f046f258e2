"""The state that each rank carries from one fit to the next."""

from typing import Any

import numpy as np

from rl_lightning.checkpoints.plain import from_plain, to_plain
from rl_lightning.core.distributed import gather, notify
from rl_lightning.core.errors import InputError
from rl_lightning.core.randomness import global_states, seed_globals, set_global_states
from rl_lightning.experience.cycles import CycleDataset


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
