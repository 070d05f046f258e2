"""The `rollout` and `streams` groups of settings."""

from dataclasses import replace
from typing import Literal, Self

from rl_lightning.core.validation import (
    Count,
    Fixed,
    Fraction,
    NonNegativeInt,
    Positive,
    Real,
    SettingError,
    group,
)
from rl_lightning.networks.config import NetworkConfig


@group
class RolloutConfig:
    """Each iteration collects a rollout, estimates its advantages, and learns from it."""

    steps: Count = 128
    """Steps per env per rollout."""
    epochs: Count = 4
    """Passes over the rollout."""
    minibatch_size: Count | None = 256
    """Most samples in an update; null for all of them. An uneven split is spread evenly."""
    minibatch_per_env: Positive | None = None
    """Raise `minibatch_size` to this many samples for each env, where that is more."""
    window: Fixed[Count | None] = None
    """Learn from the last this many samples, each with the log-probability it was collected at."""
    updates: Count | None = None
    """Instead of `epochs`: this many random minibatches an iteration."""
    gae_lambda: Fraction = 0.95
    """λ: 0 gives one-step targets, 1 Monte Carlo returns up to the rollout's end."""
    n_steps: Count | None = None
    """Bootstrap after at most this many steps. With `gae_lambda: 1`, the n-step target."""
    normalize_advantages: bool = True
    """Standardise advantages over the rollout or window."""
    normalize_returns: Fixed[bool] = False
    """The critic predicts standardised returns, by their running mean and deviation."""
    scale_rewards: Fixed[bool] = False
    """Divide rewards by the running deviation of their discounted sum, and clip to ±10."""
    sequence_length: Fixed[Count] = 16
    """With memory: steps that gradients flow back through. It should divide `steps`."""

    @property
    def reusing_key(self) -> str | None:
        """The setting by which a sample is learned from more than once, if there is one."""
        reuse = {"epochs": self.epochs > 1, "window": self.window, "updates": self.updates}
        return next((key for key, reuses in reuse.items() if reuses), None)

    def for_envs(self, envs: int) -> Self:
        """Return these settings with the minibatch size that so many envs give."""
        if self.minibatch_size is None or self.minibatch_per_env is None:
            return self
        size = max(self.minibatch_size, round(self.minibatch_per_env * envs))
        return replace(self, minibatch_size=size)

    def length_for(self, network: NetworkConfig) -> int:
        """Return the length of a training sequence, which is at least any attention window."""
        if network.memory is None:
            return 1
        return max(min(self.sequence_length, self.steps), network.window)


@group
class RewardStream:
    """A reward with a value head and advantages of its own."""

    source: Fixed[Literal["reward", "info", "curiosity", "imitation"]] = "reward"
    """The env's reward, an entry of `info`, novelty, or likeness to demonstrations."""
    index: Fixed[NonNegativeInt | None] = None
    """For `reward`: which entry of a vector reward."""
    key: Fixed[str | None] = None
    """For `info`: which entry; null for the stream's name. Steps that lack it count as 0."""
    weight: Real = 1.0
    """Its share in the advantage, A = Σ weightₖ Aₖ."""
    gamma: Fraction | None = None
    """Its discount; null for the algorithm's."""
    episodic: Fixed[bool | None] = None
    """Whether termination ends its return. Null: yes, except for curiosity."""

    def __post_init__(self) -> None:
        if self.index is not None and self.source != "reward":
            raise SettingError("index", f"contradicts source: {self.source}")
        if self.key is not None and self.source != "info":
            raise SettingError("key", f"contradicts source: {self.source}")
