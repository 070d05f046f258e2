"""The `evaluation` group of settings."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator

from rl_lightning.core.validation import Count, Positive, Real, SettingError, group
from rl_lightning.envs.config import PlayerConfig, Removable, is_metric_name

_CAP_WITHOUT_TIME_LIMIT = _AUTO_INTERVAL = 10_000

Baseline: TypeAlias = Literal["random", "constant", "controller"] | PlayerConfig
DEFAULT_BASELINES: tuple[Baseline, ...] = ("random", "constant")
NAMED_PLAYERS = (*DEFAULT_BASELINES, "controller")


def _as_players(given: object) -> object:
    """Read one player or several as a list, and refuse an unknown word."""
    players = given if isinstance(given, list | tuple | None) else [given]
    for each in players or ():
        if isinstance(each, str) and each.isidentifier() and each not in NAMED_PLAYERS:
            raise ValueError("should list random, constant, .ckpt files or functions' dotted paths")
    return players


def _with_metric_names(limits: dict[str, float]) -> dict[str, float]:
    for key in limits:
        if not is_metric_name(key):
            raise ValueError(f"should have keys that can name a metric, unlike {key!r}")
    return limits


CostLimits: TypeAlias = Annotated[dict[str, Real], Removable, AfterValidator(_with_metric_names)]


@group
class EvaluationConfig:
    """How the policy is scored during and after training."""

    every: Count | Literal["auto"] | None = "auto"
    """Env steps between evaluations, or null for none. `auto`: 10,000, or more if costly."""
    episodes: Count = 10
    """Episodes in an evaluation."""
    deterministic: bool = True
    """Take the greedy action instead of sampling."""
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Replace these entries of `env.kwargs`, for instance to score on held-out data."""
    max_episode_steps: Count | None = None
    """Cut episodes here. Null: the environment's own time limit, or else 10,000 steps."""
    metric: str = "mean_return"
    """The name under `eval/` that ranks policies, such as `worst_tenth`. Higher is better."""
    limits: CostLimits = dataclasses.field(default_factory=dict)
    """As `model.limits`, and over those, but only to rank and judge policies by."""
    references: Annotated[dict[str, Real | str], Removable] = dataclasses.field(
        default_factory=dict
    )
    """By a variable, its setpoint. Each is a key of `info`, or an entry such as `observation.0`."""
    max_share: Positive | None = None
    """The most to play, as a share of training. Null: no bound, or 0.2 of a tensor simulator's."""
    stop_at: Real | None = None
    """End the run at the first evaluation whose `metric` reaches this, within any limits."""
    baselines: Annotated[tuple[Baseline, ...] | None, BeforeValidator(_as_players)] = None
    """Whom to beat. Null: `random` and `constant`, unless there is `max_open` or a controller."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "metric", self.metric.removeprefix("eval/"))
        if self.stop_at is not None and self.every is None:
            raise SettingError("stop_at", "needs evaluations, but evaluation.every is null")
        if self.baselines and self.every is None:
            raise SettingError("baselines", "needs evaluations, but evaluation.every is null")

    @property
    def interval(self) -> int | None:
        """The fewest env steps between two evaluations, or None if there are none."""
        return _AUTO_INTERVAL if self.every == "auto" else self.every

    def episode_cap(self, time_limit: int | None) -> int:
        """Return the step at which an evaluation's episodes are cut."""
        return self.max_episode_steps or time_limit or _CAP_WITHOUT_TIME_LIMIT


def with_limits(config: EvaluationConfig, trained: Mapping[str, float] | None) -> EvaluationConfig:
    """Add the cost limits that a policy is trained under to those that it is judged by."""
    return dataclasses.replace(config, limits={**trained, **config.limits}) if trained else config
