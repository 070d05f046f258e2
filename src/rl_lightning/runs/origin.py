"""The checkpoint that a run resumes from."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from rl_lightning.checkpoints.format import SECTION, read_checkpoint
from rl_lightning.core.errors import InputError
from rl_lightning.runs.folder import LAST, METRICS, ROOT, run_folder_of

RUN_KEY = "run"
"""Where `fit` keeps a run's id, folder, config and latest score in a checkpoint."""
EVALUATION_KEY = "evaluation"
"""Where it keeps all metrics of the latest evaluation."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a checkpoint says about the run that saved it."""

    path: Path
    env_steps: int
    run_id: str | None
    folder: str | None
    score: float | None
    evaluation: dict[str, float] = dataclasses.field(default_factory=dict)
    other_ids: tuple[str, ...] = ()
    """Of the same run in other stores, the latest first."""

    @property
    def ids(self) -> list[str]:
        """The run's ids in every store that it was logged to, the latest first."""
        return [each for each in (self.run_id, *self.other_ids) if each]

    @classmethod
    def of(cls, path: Path, checkpoint: Mapping[str, Any]) -> Self:
        """Take it from a checkpoint that has been read."""
        run = checkpoint.get(RUN_KEY, {})  # a plain Trainer's checkpoint has none
        steps = checkpoint[SECTION]["env_steps"]
        score = run.get("score")
        evaluation = checkpoint.get(EVALUATION_KEY, {})
        others = tuple(run.get("other_ids", ()))
        return cls(path, steps, run.get("id"), run.get("folder"), score, evaluation, others)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read it from a file."""
        return cls.of(path, read_checkpoint(path, verify=False))

    def newest_in(self, folder: Path) -> "Origin | None":
        """Return the last.ckpt in `folder`, if it is of the run that saved this checkpoint."""
        if (folder / LAST).resolve() == self.path.resolve():
            return self
        try:
            newest = Origin.read(folder / LAST)
        except InputError:  # its damage may be the very reason for resuming from another file
            return None
        return newest if set(newest.ids) & set(self.ids) else None

    def newest_of_its_run(self) -> "Origin | None":
        """Return its run's last.ckpt: beside it in a run's folder, or else where it was saved."""
        if run_folder_of(self.path) or self.path.with_name(METRICS).is_file():
            return self.newest_in(self.path.parent)
        home = Path(self.folder or ROOT)
        return self.newest_in(home) if run_folder_of(home / LAST) else None

    def is_also_in(self, other: str | None, folder: Path) -> bool:
        """Return whether `other` is a second folder of this run, so that `folder` is a copy."""
        is_second = other is not None and Path(other).resolve() != folder.resolve()
        return is_second and self.newest_in(Path(str(other))) is not None
