"""All that is known of a run before it starts."""

import dataclasses
from typing import Any

from rl_lightning.algorithms.base import Algorithm
from rl_lightning.tracking.config import RunConfig
from rl_lightning.tracking.origin import Origin


@dataclasses.dataclass(frozen=True)
class Plan:
    algorithm: Algorithm
    config: dict[str, Any]
    """With every default of the algorithm filled in."""
    yaml: str
    """The text of config.yaml."""
    run: RunConfig
    origin: Origin | None
    changes: dict[str, tuple[Any, Any]]
    """The old and new value of each setting that differs from the origin's."""

    @property
    def name(self) -> str:
        default = f"{type(self.algorithm).__name__.lower()}-seed{self.config['seed_everything']}"
        return self.run.name or default

    @property
    def params(self) -> dict[str, Any]:
        return {
            **self.algorithm.settings,
            "algorithm": type(self.algorithm).__name__,
            "seed": self.config["seed_everything"],
            "trainer": self.config["trainer"],
        }
