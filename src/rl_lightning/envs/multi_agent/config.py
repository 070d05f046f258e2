"""The `env.agents` group of settings."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_lightning.core.validation import (
    Count,
    Fixed,
    FixedOnOrOff,
    Fraction,
    NonNegativeInt,
    SettingError,
    as_plain,
    group,
)


@group
class PlayerConfig:
    """A player that does not learn. `random`, a `.ckpt` path or a function alone will do."""

    checkpoint: str | Path | None = None
    """A trained policy. With neither this nor `function`, the player makes random legal moves."""
    function: str | Callable[..., Any] | None = None
    """`f(observation)` or its dotted path. It gets `agent`, `info` and `rng` if it names them."""
    sample: bool = False
    """Sample the checkpoint's actions instead of taking the greedy one."""
    trust_code: bool = False
    """Import any encoder, memory or head that the checkpoint names."""

    @staticmethod
    def from_shorthand(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return {"checkpoint": value}
        if not isinstance(value, str):
            return {"function": value} if callable(value) else value
        if value == "random":
            return {}
        if value.endswith(".ckpt") or "/" in value:
            return {"checkpoint": value}
        if "." not in value:
            raise ValueError("should be random, a .ckpt file, or the dotted path of a function")
        return {"function": value}

    def __post_init__(self) -> None:
        if self.checkpoint is not None and self.function is not None:
            raise SettingError("function", "contradicts checkpoint; set one of them to null")
        if self.sample and self.checkpoint is None:
            raise SettingError("sample", "applies only to a checkpoint")

    @property
    def name(self) -> str:
        return as_plain(self.checkpoint or self.function or "random")


@group
class SelfPlayConfig:
    """The policy takes one seat in each game, and a past or present copy of it takes the others."""

    window: Count = 10
    """How many past policies the pool keeps."""
    save_every: Count = 10_000
    """The policy joins the pool after this many of its moves in one training process."""
    newest_share: Fraction = 0.5
    """The share of games against the policy as it is now. The rest draw from the pool."""
    opening_moves: NonNegativeInt = 0
    """Each training game opens with from none to this many random moves, for varied positions."""


@group
class AgentsConfig:
    """Who plays which agent of a PettingZoo environment."""

    fixed: Fixed[dict[str, PlayerConfig]] = dataclasses.field(default_factory=dict)
    """Players by agent name or pattern, such as `adversary_*`. The policy plays the others."""
    identity: Fixed[bool] = False
    """Tell the policy which agent it is playing, as the observation key `agent_id`."""
    self_play: FixedOnOrOff[SelfPlayConfig | None] = None
    """Train against a pool of past policies."""
    opponents: tuple[PlayerConfig, ...] | None = None
    """Whom evaluation plays. Null: `random` in self-play or a zero-sum game, or else nobody."""
