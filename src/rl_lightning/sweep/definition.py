"""What a sweep is asked to do, and the values that it may give a setting."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import (
    Count,
    NonNegative,
    NonNegativeInt,
    Positive,
    as_plain,
    group,
    qualified_name,
)
from rl_lightning.settings.encoding import encode_config
from rl_lightning.settings.merge import merge
from rl_lightning.settings.syntax import parse_value

Point = dict[str, Any]
"""Values by dotted key, such as `{"model.gamma": 0.98}`."""

_SCALES = ("uniform", "log", "int")


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, on the scale `uniform`, `log` or `int`."""

    scale: str
    low: float
    high: float

    def __post_init__(self) -> None:
        ends = (self.low, self.high)
        kinds = (int,) if self.scale == "int" else (int, float)
        if self.scale not in _SCALES:
            raise InputError(f"a range is one of {', '.join(_SCALES)}, not {self.scale}")
        if not all(type(end) in kinds and math.isfinite(end) for end in ends):
            raise InputError(f"the ends of the range should be {kinds[-1].__name__}s")
        if self.low >= self.high:
            raise InputError("the low end of the range should be below the high end")
        if self.scale == "log" and self.low <= 0:
            raise InputError("a log range should start above 0")


Space = Mapping[str, Range | Sequence[Any]]


def _parse_values(text: str, option: str) -> Range | list[Any]:
    scale, is_range, ends = text.partition(":")
    if not (is_range and scale in _SCALES):
        return list(parse_value(f"[{text}]", option))
    if ends.count(":") != 1:
        raise InputError(f"{option}: write the range as {scale}:LOW:HIGH")
    low, high = (parse_value(end, option) for end in ends.split(":"))
    try:
        return Range(scale, low, high)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None


def parse_space(option: str, arguments: Iterable[str]) -> Space:
    """Read arguments such as `model.gamma=0.98,0.99` and `model.optimizer.lr=log:1e-5:1e-2`."""
    space: dict[str, Range | list[Any]] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        if not text.strip():
            raise InputError(f"{option} {argument}: write KEY=VALUES, as in model.gamma=0.98,0.99")
        if key in space:
            raise InputError(f"{option} {key} is given twice")
        space[key] = _parse_values(text, f"{option} {key}")
    return space


def grid_points(grid: Mapping[str, Sequence[Any]]) -> list[Point]:
    """Return every combination. An empty grid has one point, which changes nothing."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def corners(space: Space) -> list[Point]:
    """Return two points: every setting at its first value, and every setting at its last."""
    ends = {k: (v.low, v.high) if isinstance(v, Range) else v for k, v in space.items()}
    return [{key: values[end] for key, values in ends.items()} for end in (0, -1)]


def describe_point(point: Point) -> str:
    """Put a point's settings into one short line."""

    def short(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value).replace(" ", "")

    return " ".join(f"{key.removeprefix('model.')}={short(value)}" for key, value in point.items())


def brief_point(point: Point) -> str:
    """Describe a point for a narrow column, by each key's last name where that is clear."""
    names = [re.sub(r".*\.(?!(start|end|kind|steps|fraction|id)$)", "", key) for key in point]
    is_clear = len(set(names)) == len(names)
    return describe_point(dict(zip(names, point.values(), strict=True)) if is_clear else point)


def _as_json(value: object) -> object:
    plain = as_plain(value)
    is_only_its_type = isinstance(plain, str) and plain == qualified_name(type(value))
    return encode_config(value) if is_only_its_type else plain


def digest(data: object) -> str:
    """Return a short name for settings, which is also safe in an MLflow filter."""
    try:
        text = json.dumps(data, sort_keys=True, default=_as_json)
    except TypeError:  # keys that JSON cannot hold or sort
        text = repr(encode_config([_as_json(data), data]))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@group
class Sweep:
    """A hyperparameter sweep: a config, its seeds, and at most one of a grid and a search."""

    config: dict[str, Any]
    """As `fit` reads it."""
    seeds: Count = 5
    """Seeds for each config. A config's score is the mean over them."""
    first_seed: Annotated[NonNegativeInt, Field(lt=2**31)] = 0
    """The others count up from it."""
    episodes: Count = 100
    """Episodes on which each run's last checkpoint is scored."""
    grid: dict[str, Any] = dataclasses.field(default_factory=dict)
    """A list of values for each dotted key. Every combination is trained."""
    search: dict[str, Any] = dataclasses.field(default_factory=dict)
    """A list of values or a `Range` for each dotted key, for Optuna to sample."""
    trials: Count = 20
    """Configs that a search tries, over all its workers."""
    prune: bool = True
    """Stop a trial whose first seed is doing worse than the median of earlier ones."""
    rescore: NonNegativeInt = 5
    """Fresh seeds on which the best config of a grid or search is trained again."""
    workers: Count = 1
    """Runs at a time on this machine. They are spread over its visible GPUs."""
    cluster: str | None = None
    """A Ray cluster's address. Unless `workers` is above 1, as many runs as fit train at once."""
    cpus: Positive = 1.0
    """That each run asks of the cluster."""
    gpus: NonNegative = 0.0
    """Likewise. Runs that ask for a fraction share a GPU."""
    name: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """By default the algorithm and a digest of the settings."""
    storage: str | None = None
    """The database URL of the Optuna study. By default a file in the sweep's folder."""

    def __post_init__(self) -> None:
        if self.grid and self.search:
            raise InputError(
                "give a grid or a search, not both; a search takes lists of values too"
            )
        if self.storage and not self.search:
            raise InputError("a storage holds the study of a search, and there is no search")
        if self.cluster is None and (self.cpus, self.gpus) != (1, 0):
            raise InputError("cpus and gpus are what a run asks of a cluster, and there is none")
        if self.config.get("ckpt_path"):
            raise InputError("a sweep takes no ckpt_path; run the same command again to carry on")
        for key, values in (self.grid | self.search).items():
            if not key.startswith(("model.", "trainer.")):
                raise InputError(f"cannot sweep {key}; keys start with model. or trainer.")
            if key.endswith("evaluation.metric"):
                raise InputError(f"cannot sweep {key}, as it is what the runs are compared by")
            if self.search and re.fullmatch(
                r"model\.(init_args\.)?env(\.id|\.factory|\.fmu\.path)?", key
            ):
                raise InputError(f"cannot search {key}, as envs' scores do not compare; use a grid")
            if isinstance(values, Range) and self.grid:
                raise InputError(f"{key}: a grid takes a list of values; a search takes a range")
            if not isinstance(values, Range) and not (isinstance(values, list | tuple) and values):
                raise InputError(f"{key}: should be a list of values, not {values!r}")

    @property
    def tuning_seeds(self) -> range:
        """The seeds that every config is trained on."""
        return range(self.first_seed, self.first_seed + self.seeds)

    @property
    def fresh_seeds(self) -> range:
        """The seeds that the best config is trained on again."""
        first = self.first_seed + max(1000, self.seeds)
        return range(first, first + self.rescore)

    @property
    def fingerprint(self) -> str:
        """A digest of what must stay the same to carry on. More seeds or trials only extend it."""
        seeds = list(self.tuning_seeds) if self.search else None  # they define a trial's value
        return digest([self.config, self.grid, self.search, self.episodes, seeds])

    def config_at(self, point: Point) -> dict[str, Any]:
        """Return the config with a point's settings laid over it."""
        return merge(merge({}, self.config), point)

    def describe(self) -> str:
        """Say in a few words what it trains."""
        first, last = self.tuning_seeds[0], self.tuning_seeds[-1]
        seeds = f"seed {first}" if first == last else f"seeds {first} to {last}"
        if self.search:
            return f"{self.trials} trials on {seeds}"
        return f"{len(grid_points(self.grid))} grid points on {seeds}" if self.grid else seeds
