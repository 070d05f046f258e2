"""The `data` group of settings, as each kind of algorithm takes it."""

import os
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import Count, Fixed, Fraction, NonNegative, SettingError, group


def _as_names(given: object) -> Any:
    """Read one column name or several as a list of text, as YAML reads 1 as a number."""
    return [str(name) for name in (given if isinstance(given, list | tuple) else [given])]


_Names: TypeAlias = Annotated[tuple[str, ...], BeforeValidator(_as_names)]


@group
class ColumnsConfig:
    """What the columns of a CSV or Parquet file mean. A row is one step."""

    observations: _Names
    """The columns that the policy sees, in the order in which it takes them."""
    actions: _Names
    """The columns of the action that was taken on that observation."""
    reward: str | None = None
    """What that action earned. Cloning can do without."""
    episode: str | None = None
    """Any label that the rows of one episode share. Null: the file is one series."""
    terminated: str | None = None
    """True where the action ended the episode for good. Any other end counts as a time limit."""
    time: str | None = None
    """A number or a date that orders the rows of an episode. Null: the file's order."""

    def __post_init__(self) -> None:
        for key in ("observations", "actions"):
            if not getattr(self, key):
                raise SettingError(key, "should name at least one column")


@group
class SourceConfig:
    """Where the logged steps are."""

    source: str | Path | tuple[str | Path, ...]
    """An `.npz`, HDF5, CSV or Parquet file, or a Minari dataset's id or folder. Or a list."""
    columns: Fixed[ColumnsConfig | None] = None
    """For CSV and Parquet."""

    @staticmethod
    def from_shorthand(value: object) -> Any:
        """Read a bare path, or a list of paths, as the `source`."""
        return {"source": value} if isinstance(value, str | os.PathLike | list | tuple) else value

    def __post_init__(self) -> None:
        if not all(self.sources or [""]):
            raise SettingError("source", "should name a file or a Minari dataset")

    @property
    def sources(self) -> list[str]:
        """The sources, as a list of strings."""
        given = self.source if isinstance(self.source, tuple) else [self.source]
        return [str(each) for each in given]


@group
class DataConfig(SourceConfig):
    """The logged steps that BC and IQL learn from."""

    batch_size: Fixed[Count] = 256
    """Steps in an update."""
    held_out: Fixed[Fraction] = 0.1
    """The share of the episodes that is kept from training, to measure `loss/held_out`."""
    sequence_length: Fixed[Count] = 16
    """With memory: steps that gradients flow back through. It should divide `batch_size`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.held_out > 0.5:
            raise SettingError("held_out", f"should be at most 0.5, not {self.held_out}")


@group
class DemonstrationsConfig(SourceConfig):
    """Demonstrations that an off-policy algorithm replays beside its own experience."""

    share: Fraction | Schedule = 0.25
    """The share of each batch that is drawn from them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        share = self.share
        if (max(share.start, share.end) if isinstance(share, Schedule) else share) >= 1:
            raise SettingError("share", "should stay below 1; IQL learns from data alone")


@group
class ImitationConfig(SourceConfig):
    """Demonstrations for PPO and A2C: for a cloning term, or a stream with `source: imitation`."""

    cloning_weight: NonNegative | Schedule = 0.0
    """Weight of −log π(a | s) on the demonstrations."""
