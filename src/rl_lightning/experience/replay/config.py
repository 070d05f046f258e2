"""The `replay` group of settings."""

from dataclasses import replace
from typing import Literal, Self

from rl_lightning.core.schedules import Schedule, value_at
from rl_lightning.core.validation import (
    Count,
    Fixed,
    FixedOnOrOff,
    Fraction,
    NonNegativeInt,
    Positive,
    PositiveFraction,
    SettingError,
    check_memory,
    group,
)


@group
class ReplayConfig:
    """The replay buffer. Each iteration collects `steps` from every env, then makes `updates`."""

    capacity: Fixed[Count] = 100_000
    """Transitions kept by each training process."""
    batch_size: Count = 256
    """Transitions in an update."""
    batch_per_env: Positive | None = None
    """Raise `batch_size` to this many transitions for each env, where that is more."""
    warmup_steps: NonNegativeInt = 1_000
    """Env steps of uniformly random actions before learning starts."""
    early_episode_steps: Count | None = None
    """In a run's first half, restart episodes of this many steps or a tenth of the env's so far."""
    steps: Count = 1
    """Steps per env per iteration."""
    updates: Count = 1
    """Updates per iteration."""
    n_steps: Count | Schedule = 1
    """Rewards summed in a target before it bootstraps. A schedule's values are rounded."""
    prioritized: Fixed[bool] = False
    """Sample in proportion to the TD error, with importance weights."""
    priority_exponent: Fixed[Fraction] = 0.6
    """α: 0 is uniform, 1 is proportional."""
    importance_exponent: Fraction | Schedule = Schedule(start=0.4, end=1.0)
    """β: 1 removes the bias of prioritised sampling."""
    hindsight: FixedOnOrOff[PositiveFraction | None] = None
    """The share of each batch that gets a goal reached later in its episode; 0.8 is usual."""
    noise_steps: Fixed[Count | None] = None
    """Box actions: explore with noise that lasts for up to this many steps."""
    noise: Fixed[Literal["pink", "held"]] = "pink"
    """With `noise_steps`: noise that drifts, or draws that are each repeated for a random time."""
    sequence_length: Count = 16
    """With memory: consecutive steps that are learned from together."""
    burn_in: NonNegativeInt = 8
    """With memory: steps before each sequence that only set the memory; at least any window."""

    def __post_init__(self) -> None:
        if min(self._n_steps_ends) < 1:
            raise SettingError("n_steps", "should start and end at 1 or more")
        if self.noise != "pink" and self.noise_steps is None:
            raise SettingError("noise", "needs noise_steps, the longest that it lasts")

    def for_envs(self, envs: int) -> Self:
        """Return these settings with the batch size that so many envs give."""
        return replace(
            self, batch_size=max(self.batch_size, round((self.batch_per_env or 0) * envs))
        )

    @property
    def _n_steps_ends(self) -> tuple[float, float]:
        n = self.n_steps
        return (n.start, n.end) if isinstance(n, Schedule) else (n, n)

    @property
    def most_n_steps(self) -> int:
        """The largest n that the n-step returns reach in a run."""
        return round(max(self._n_steps_ends))

    def n_steps_at(self, step: int, total_steps: int) -> int:
        """Return the n of the n-step returns at this env step."""
        return round(value_at(self.n_steps, step, total_steps))

    def check_size(self, bytes_per_step: int, bytes_per_row: int) -> None:
        """Refuse a buffer or a batch that would not fit in memory."""
        check_memory("replay.capacity", self.capacity * (bytes_per_step + 32 * self.prioritized))
        check_memory("replay.batch_size", 2 * self.batch_size * bytes_per_row)

    def check_fits(self, envs: int, frame_stack: int, memory: bool) -> None:
        """Refuse a capacity or a batch that is too small for these envs."""
        least = envs * (2 * self.steps + frame_stack + 2)
        if self.capacity < least:
            raise SettingError(
                "replay.capacity", f"should be at least {least} to hold an iteration of {envs} envs"
            )
        if not memory:
            return
        if self.hindsight is not None:
            raise SettingError("replay.hindsight", "cannot be combined with network.memory")
        if self.batch_size < self.sequence_length:
            problem = f"is less than a sequence of {self.sequence_length} steps"
            raise SettingError("replay.batch_size", problem)
        least = envs * (self.burn_in + self.sequence_length + self.most_n_steps)
        if self.capacity < least:
            problem = f"should be at least {least} to hold a sequence and its burn-in for each env"
            raise SettingError("replay.capacity", problem)
