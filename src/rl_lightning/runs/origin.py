"""The checkpoint that a run resumes from."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from rl_lightning.checkpoints.format import SECTION, read_checkpoint
from rl_lightning.core.errors import InputError
from rl_lightning.runs.folder import LAST, ROOT, run_folder_of

RUN_KEY = "run"
"""Where `fit` keeps a run's id, folder, config and latest score in a checkpoint."""
EVALUATION_KEY = "evaluation"
"""Where it keeps all metrics of the latest evaluation. The first release had only the score."""


@dataclasses.dataclass(frozen=True)
class Origin:
    path: Path
    env_steps: int
    run_id: str | None
    folder: str | None
    score: float | None
    evaluation: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, path: Path, checkpoint: Mapping[str, Any]) -> Self:
        run = checkpoint.get(RUN_KEY, {})  # a plain Trainer's checkpoint has none
        steps = checkpoint[SECTION]["env_steps"]
        score = run.get("score")
        evaluation = checkpoint.get(EVALUATION_KEY, {} if score is None else {"mean_return": score})
        return cls(path, steps, run.get("id"), run.get("folder"), score, evaluation)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.of(path, read_checkpoint(path, verify=False))

    def newest_of_its_run(self) -> "Origin | None":
        """The last.ckpt of the run that saved this checkpoint, if that run's folder is here."""
        if self.path.name == LAST and run_folder_of(self.path):
            return self
        last = Path(self.folder or ROOT) / LAST
        if not (self.run_id and last.is_file() and run_folder_of(last)):
            return None
        try:
            newest = Origin.read(last)
        except InputError:  # its damage may be the very reason for resuming from another file
            return None
        return newest if newest.run_id == self.run_id else None
