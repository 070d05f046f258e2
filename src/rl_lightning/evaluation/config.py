"""The `evaluation` group of settings."""

import dataclasses
from typing import Any

from rl_lightning.core.validation import Count, Real, SettingError, group

_CAP_WITHOUT_TIME_LIMIT = 10_000


@group
class EvaluationConfig:
    """How the policy is scored during and after training."""

    every: Count | None = 10_000
    """Env steps between evaluations, and there is one at the end; null for none."""
    episodes: Count = 10
    """Episodes in an evaluation."""
    deterministic: bool = True
    """Take the greedy action instead of sampling."""
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Replace these entries of `env.kwargs`, for instance to score on held-out data."""
    max_episode_steps: Count | None = None
    """Cut episodes here. Null: the environment's own time limit, or else 10,000 steps."""
    metric: str = "mean_return"
    """The name under `eval/` that ranks policies, such as `success_rate`. Higher is better."""
    stop_at: Real | None = None
    """End the run at the first evaluation whose `metric` reaches this."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "metric", self.metric.removeprefix("eval/"))
        if self.stop_at is not None and self.every is None:
            raise SettingError("stop_at", "needs evaluations, but evaluation.every is null")

    def episode_cap(self, time_limit: int | None) -> int:
        return self.max_episode_steps or time_limit or _CAP_WITHOUT_TIME_LIMIT
