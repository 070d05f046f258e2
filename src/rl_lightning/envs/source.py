"""What an environment is like, and what training, evaluation and `check` ask of any kind."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import gymnasium
import numpy as np

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.validation import SettingError, suggestion
from rl_lightning.envs.batch import EnvBatch
from rl_lightning.envs.compiled.interface import CompiledEnv
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.episode_metrics import Report, metric_names
from rl_lightning.envs.make import creator
from rl_lightning.spaces.actions import Actions, Part, allows_simplex, describe_actions
from rl_lightning.spaces.fields import MASK, Arrays, Field, describe_observations
from rl_lightning.spaces.layout import Layout, MaskSource

GOAL_METHODS = ("compute_reward", "compute_terminated")
SEED_LIMIT = 2**31
"""Seeds stay below this, as a simulator may keep its seed in a C `int`."""


@dataclass(frozen=True)
class EnvInfo:
    fields: tuple[Field, ...]
    unsupported: dict[str, str]
    actions: Actions
    mask_source: MaskSource | None
    reward_size: int
    info_keys: tuple[str, ...]
    """The entries of `info` after the first step."""
    max_episode_steps: int | None
    frame_stack: int
    """How many frames each observation stacks on its first axis, the newest last."""
    compiled: CompiledEnv | None
    not_compiled_because: str | None
    inexact_because: str | None
    rows: int = 1
    """Of the batch that each training process acts in."""
    goal_methods: tuple[str, ...] = ()
    """Which of `GOAL_METHODS` the environment has."""
    has_invalid_rows: bool = False
    """Whether some steps of some rows are no transitions."""
    source: "Source | None" = dataclasses.field(default=None, compare=False)
    """Opens the environment. None where there are only spaces, as for a dataset."""
    device: str | None = None
    """Where a tensor simulator keeps its tensors."""
    reward_clip: float | None = None
    """What the simulator would have clipped its rewards to, had it not been asked for scores."""

    @property
    def observation_bytes(self) -> int:
        return sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in self.fields)

    def layout(self, fields: Sequence[Field], actions: Actions) -> Layout:
        return Layout(tuple(fields), actions, self.mask_source, self.reward_size)

    def select_fields(self, keys: Sequence[str] | None) -> tuple[Field, ...]:
        """The fields under the given keys, or all of them."""
        setting, known = "network.observation_keys", [field.key for field in self.fields]

        def is_under(key: str, chosen: str) -> bool:
            return f"{key}.".startswith(f"{chosen}.")

        for key, space in self.unsupported.items():
            if keys is None or any(is_under(key, chosen) for chosen in keys):
                fix = f"leave it out with {setting}: {known}" if known else "wrap the environment"
                raise InputError(f"no algorithm can read {key}, a {space} space; {fix}")
        for chosen in keys or ():
            if not any(is_under(key, chosen) for key in known):
                raise SettingError(setting, f"no key {chosen}; {suggestion(chosen, known)}")
        fields = tuple(
            field
            for field in self.fields
            if (
                field.origin != "state"
                if keys is None
                else any(is_under(field.key, k) for k in keys)
            )
        )
        if not fields:
            raise SettingError(setting, "leaves the policy nothing to observe")
        return fields

    def check_fits(
        self, fields: Sequence[Field], actions: Actions, who: str, *, exactly: bool = True
    ) -> None:
        """Refuse a trained policy whose spaces are not this environment's.

        Unless they must fit `exactly`, its actions may cover only a part of the space.
        """
        offered = {field.key: field for field in self.fields}
        for field in fields:
            if (found := offered.get(field.key)) is None:
                raise InputError(f"{who} reads {field.key}; the environment has {list(offered)}")
            if not field.fits(found):
                raise InputError(
                    f"{who} reads {field.key} as {field.kind} {field.sizes or field.shape}, "
                    f"but the environment's is {found.kind} {found.sizes or found.shape}"
                )
        ours, has_masks = self.actions.parts, self.mask_source is not None
        lie_within = len(actions.parts) == len(ours) and all(map(_lies_within, actions.parts, ours))
        is_unmasked_part = lie_within and not (has_masks and actions.sizes != self.actions.sizes)
        if actions.parts != ours and (exactly or not is_unmasked_part):
            raise InputError(f"{who} was trained for another action space than the environment's")


def _lies_within(part: Part, other: Part) -> bool:
    kinds = {(each.path, each.shape, each.is_integer, bool(each.sizes)) for each in (part, other)}
    if len(kinds) > 1:
        return False
    return bool(
        np.greater_equal(part.low, other.low).all() & np.less_equal(part.high, other.high).all()
    )


def describe_spaces(
    observation_space: gymnasium.Space[Any],
    action_space: gymnasium.Space[Any],
    config: EnvConfig,
    mask_source: MaskSource | None = None,
) -> EnvInfo:
    """What the spaces alone tell. A source replaces the entries that it knows better."""
    fields, unsupported = describe_observations(observation_space, config.read_as)
    actions = Actions(describe_actions(action_space))
    if not (config.action_masks and actions.sizes):
        mask_source = None
    if mask_source is not None:
        fields = tuple(field for field in fields if field.path[:1] != (MASK,))
    return EnvInfo(
        fields=fields,
        unsupported=unsupported,
        actions=actions,
        mask_source=mask_source,
        reward_size=1,
        info_keys=(),
        max_episode_steps=None,
        frame_stack=1,
        compiled=None,
        not_compiled_because=f"{config.name} has no compiled version",
        inexact_because=f"{config.name} cannot save its state",
        rows=config.num_envs,
    )


def trial_values(actions: Actions, masks: np.ndarray | None, rows: int = 1) -> np.ndarray:
    """A harmless action for each row: the first legal choices, and the middle of the bounds."""
    raw = np.zeros((rows, actions.width))
    if masks is not None:
        for column, legal in enumerate(np.split(masks, np.cumsum(actions.sizes)[:-1], 1)):
            raw[:, column] = legal.argmax(1)
    # Equal weights where the space allows them, as the environment may insist on a sum of 1.
    return Actions(actions.parts, simplex=allows_simplex(actions.parts)).values(raw)


class Player(Protocol):
    """The policy under evaluation, with a memory and a stream of noise for each row."""

    policy: Any

    def begin(self, seeds: Sequence[int]) -> None:
        """Start afresh, with a row for each seed."""

    def act(self, observations: Arrays, rows: Sequence[int]) -> np.ndarray:
        """`Actions.values` for these rows, given their observations alone."""

    def forget(self, rows: Sequence[int]) -> None:
        """Blank the memory of these rows."""


@dataclass
class EpisodeResult:
    total: float = 0.0
    length: int = 0
    ended: bool = False
    """False if it was cut at the cap."""
    report: Report = dataclasses.field(default_factory=dict)


class Arena(Protocol):
    """Environments for evaluation. It opens them when needed, also again after `close`."""

    def play(
        self,
        player: Player,
        seeds: Sequence[int],
        cap: int,
        on_frame: Callable[[Any], None] | None,
    ) -> Iterator[EpisodeResult]:
        """An episode for each seed, in order. `on_frame` gets a frame before each step."""

    def close(self) -> None: ...


class Source(ABC):
    """One kind of environment. A copy is whatever one call of the id or the factory gives."""

    def __init__(self, config: EnvConfig) -> None:
        self.config = config

    @staticmethod
    @abstractmethod
    def accepts(made: Any) -> bool:
        """Whether what the id or the factory gave is of this kind."""

    @abstractmethod
    def wrap(self, made: Any) -> Any:
        """Apply `env.wrappers`. The result is a copy, and has a `close` method."""

    @abstractmethod
    def describe(self, copy: Any) -> EnvInfo:
        """May reset the copy and step it."""

    @abstractmethod
    def open(self, info: EnvInfo, layout: Layout, rank: int = 0, policy: Any = None) -> EnvBatch:
        """The `info.rows` rows that one process trains on. `policy` is the live one, if any."""

    @abstractmethod
    def arena(self, layout: Layout, copies: int, render_mode: str | None = None) -> Arena:
        """It may keep up to `copies` copies open. With a render mode, it plays one at a time."""

    def copies(self, info: EnvInfo) -> int:
        """How many copies `open` keeps open."""
        return self.config.num_envs

    def spare_copies(self, info: EnvInfo, world_size: int) -> int | None:
        """How many more each training process may open; None for any number."""
        if (limit := self.config.max_open) is None:
            return None
        if (needed := max(1, self.copies(info)) * world_size) > limit:
            fix = "lower env.num_envs" if self.copies(info) > 1 else "train on fewer devices"
            raise SettingError("env.max_open", f"is {limit}, but training opens {needed}; {fix}")
        return limit // world_size - self.copies(info)

    def metric_names(self, info: EnvInfo) -> list[str]:
        """The names that the reports of its episodes may have."""
        return list(metric_names(self.config.info_metrics))

    def describe_seats(self) -> str | None:
        """Who plays which agent, where there are several."""
        return None

    def describe_path(self, info: EnvInfo) -> str:
        return "subprocess" if self.config.workers else "Python"

    def maker(self, **extra_kwargs: Any) -> Callable[[], Any]:
        """Opens further copies, also in a subprocess."""
        return _Maker(self, creator(self.config, **extra_kwargs))

    def second_copy_failed(self, error: Exception) -> Exception:
        """The first copy has opened, so the likely cause is a port, a licence or a robot."""
        if self.config.max_open is not None or isinstance(error, InputError | RunError):
            return error
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        return InputError(
            f"another copy of {self.config.name} failed to open ({cause:.200}); if only one can "
            "be open at a time, set env.max_open to 1"
            + (" and env.num_envs to 1" if self.config.num_envs > 1 else "")
        )


@dataclass(frozen=True)
class _Maker:
    source: Source
    create: Callable[[], Any]

    def __call__(self) -> Any:
        try:
            made = self.create()
        except Exception as error:
            raise self.source.second_copy_failed(error) from error.__cause__
        return self.source.wrap(made)
