"""What an environment is like, and what training, evaluation and `check` ask of any kind."""

import dataclasses
import functools
import math
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import gymnasium
import numpy as np

from rl_lightning.actors import Actor, LearningActor
from rl_lightning.core.errors import InputError, RunError, describe_error
from rl_lightning.core.validation import SettingError, suggestion
from rl_lightning.envs.compiled.interface import CompiledEnv
from rl_lightning.envs.config import EnvConfig, PlayerConfig
from rl_lightning.envs.env_batch import EnvBatch, EpisodeBatch, attribute_holder
from rl_lightning.envs.episode_metrics import SUCCESS_KEY, metric_names
from rl_lightning.envs.make import creator, wrapped
from rl_lightning.spaces.actions import (
    Actions,
    allows_simplex,
    describe_actions,
    with_controller,
    with_max_change,
    within_bounds,
)
from rl_lightning.spaces.description import Spaces
from rl_lightning.spaces.entities import DEFAULT_CAPACITY, EntityField
from rl_lightning.spaces.fields import CONTROLLER, MASK, PREVIOUS, Field
from rl_lightning.spaces.layout import Layout, MaskSource
from rl_lightning.spaces.observations import describe_observations

_DEEPEST, _MOST_ITEMS = 6, 2_000
T = TypeVar("T")
Copy = TypeVar("Copy", bound="_Closable")

GOAL_METHODS = ("compute_reward", "compute_terminated")
_MOST_CHANNELS, _LEAST_PIXELS = 4, 32
_WIDE = 16
SEED_LIMIT = 2**31
"""Seeds stay below this, as a simulator may keep its seed in a C `int`."""

ActorLoader = Callable[[PlayerConfig], LearningActor]
"""Gives the actor in a player's checkpoint."""


def table_checksums(value: object, key: str, depth: int = _DEEPEST) -> Iterator[tuple[str, int]]:
    """Yield a checksum of each table in a value, with its dotted key and its type."""
    if (pandas := sys.modules.get("pandas")) is None or not depth:
        return
    if isinstance(value, pandas.DataFrame | pandas.Series):
        table = pandas.DataFrame(value)
        try:
            rows = pandas.util.hash_pandas_object(table)
        except TypeError:  # cells such as lists
            rows = pandas.util.hash_pandas_object(table.astype(str))
        names = zlib.crc32(repr([*map(str, table.columns)]).encode())
        yield f"{key} ({type(value).__name__})", zlib.crc32(rows.to_numpy().tobytes(), names)
        return
    if isinstance(value, functools.partial):
        value = dict(enumerate(value.args)) | value.keywords
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Mapping | list | tuple) and len(value) <= _MOST_ITEMS:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for name, item in items:
            yield from table_checksums(item, f"{key}.{name}", depth - 1)


class _Closable(Protocol):
    def close(self) -> object: ...


class ObservationGroups(NamedTuple):
    """The keys that each network reads, where a simulator has some that no robot could measure."""

    actor: tuple[str, ...]
    critic: tuple[str, ...]


@dataclass(frozen=True)
class EnvInfo:
    """What an environment is like: its spaces, its limits, and how it can be stepped."""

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
    stays_on_device: bool = False
    """Whether it also resets its envs itself, so that the host need not see each step."""
    groups: ObservationGroups | None = None
    """They apply unless `network.observation_keys` is set."""
    has_inferred_bounds: bool = False
    """Whether the action range is our reading of the simulator, which takes any other too."""
    reward_clip: float | None = None
    """What the simulator would have clipped its rewards to, had it not been asked for scores."""
    is_attached: bool = False
    """Whether a simulator owns the loop, so that no step could be tried to learn its `info`."""
    controller_state: Any = dataclasses.field(default=None, compare=False)
    """What a controller would save, after one step."""
    teams: "dict[str, TeamInfo]" = dataclasses.field(default_factory=dict)
    """With several policies, what each one's agents are like. The spaces above join all theirs."""

    @property
    def reports_success(self) -> bool:
        """Whether its `info` has `is_success`."""
        return SUCCESS_KEY in self.info_keys

    @property
    def is_wide(self) -> bool:
        """Whether it is a tensor simulator whose cost is in its calls, however few envs count."""
        return self.stays_on_device and self.rows >= _WIDE

    @property
    def observation_bytes(self) -> int:
        """The size of one observation, with all of its keys."""
        return sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in self.fields)

    @property
    def spaces(self) -> Spaces:
        """Its observations and actions, to compare with a policy's."""
        return Spaces(self.fields, self.actions.parts, self.mask_source is not None)

    def layout(self, fields: Sequence[Field], actions: Actions) -> Layout:
        """Return what to read at each step, for these fields and actions."""
        return Layout(
            tuple(fields),
            actions,
            self.mask_source,
            self.reward_size,
            keeps_original=actions.controller is not None,
        )

    def layout_for(self, actor: Actor) -> Layout:
        """Return what to read at each step, for this actor."""
        fields = actor.fields
        if (key := actor.actions.choose_from) and not fields:  # chance picks among those there are
            fields = self.choosing_from(key).select_fields([key])
        layout = self.layout(fields, actor.actions)
        return replace(layout, keeps_original=layout.keeps_original or actor.reads_original)

    def as_trained(self, trained: Spaces, keep_reading: Container[str] = ()) -> "EnvInfo":
        """Return the description as weights that were trained for these spaces expect it."""
        spaces = self.with_bounds_of(trained).arranged_like(trained, keep_reading)
        groups = self.groups
        read = {
            str(field.path[0])
            for field in trained.fields
            if field.origin != "action" and field.path
        }
        if groups is not None and read >= {*groups.actor, *groups.critic}:
            groups = None  # as when every group was read by default
        if spaces == self.spaces and groups == self.groups:
            return self
        return replace(self, fields=spaces.fields, actions=Actions(spaces.parts), groups=groups)

    def with_bounds_of(self, trained: Spaces) -> Spaces:
        """Return its spaces, with a trained policy's action range in place of an inferred one."""
        ours, theirs = self.actions.parts, trained.parts
        if not (self.has_inferred_bounds and len(ours) == len(theirs) == 1):
            return self.spaces
        if ours[0].shape != theirs[0].shape or ours[0].sizes or theirs[0].sizes:
            return self.spaces
        return replace(
            self.spaces, parts=(replace(ours[0], low=theirs[0].low, high=theirs[0].high),)
        )

    def choosing_from(self, key: str | None) -> "EnvInfo":
        """Return the description in which the action picks among this key's entities."""
        if key is None:
            return self
        setting, (part, *others) = "network.choose_from", self.actions.parts
        tables = {field.key: field for field in self.fields if isinstance(field, EntityField)}
        if self.teams:
            raise SettingError(setting, "cannot be combined with a policy for each team")
        if key not in tables:
            how = "it takes a Sequence, a Graph, or a table that env.read_as reads as entities"
            raise SettingError(
                setting, f"no entities in {key}; {suggestion(key, tables) if tables else how}"
            )
        if others or len(part.sizes) != 1:
            raise SettingError(setting, "needs one Discrete action")
        if tables[key].form == "table" and tables[key].capacity != part.sizes[0]:
            problem = (
                f"{key} has {tables[key].capacity} rows, but the action has {part.sizes[0]} values"
            )
            raise SettingError(setting, problem)
        choosing = replace(self.spaces, parts=(replace(part, choose_from=key),))
        spaces = choosing.resized_like(self.spaces)
        return replace(self, fields=spaces.fields, actions=Actions(spaces.parts))

    def image_hints(self, read_as: Collection[str]) -> list[str]:
        """Return a hint for each key that has a camera's shape, but is read as a vector."""
        return [
            f"{field.key} has the shape of an image, {field.shape}, but its bounds make it a "
            f"vector. If it is a camera, set env.read_as to {{{field.key}: image}}."
            for field in self.fields
            if field.kind == "vector" and field.key not in read_as and len(field.shape) == 3
            if min(field.shape) <= _MOST_CHANNELS and sorted(field.shape)[1] >= _LEAST_PIXELS
        ]

    def select_fields(self, keys: Sequence[str] | None) -> tuple[Field, ...]:
        """Return the fields under the given keys. By default, all that a policy may read."""
        keys = self.groups.actor if keys is None and self.groups else keys
        setting = "network.observation_keys"
        known = [field.key for field in self.fields]

        def is_under(key: str, chosen: str) -> bool:
            return f"{key}.".startswith(f"{chosen}.")

        for key, space in self.unsupported.items():
            if keys is None or any(is_under(key, chosen) for chosen in keys):
                fix = f"leave it out with {setting}: {known}" if known else "wrap the environment"
                raise InputError(f"no algorithm can read {key}, a {space} space; {fix}")
        for chosen in keys or ():
            if not any(is_under(key, chosen) for key in known):
                raise SettingError(setting, f"no key {chosen}; {suggestion(chosen, known)}")

        def is_chosen(field: Field) -> bool:
            if keys is None:
                return field.origin != "state"
            return field.origin == "action" or any(is_under(field.key, key) for key in keys)

        fields = tuple(filter(is_chosen, self.fields))
        if not fields:
            raise SettingError(setting, "leaves the policy nothing to observe")
        return fields


class TeamInfo(NamedTuple):
    """The agents of one team, and what the env is like for them."""

    agents: tuple[Hashable, ...]
    info: EnvInfo


def entity_capacity(config: EnvConfig, action_space: gymnasium.Space[Any]) -> int:
    """Return the most entities that an observation may hold."""
    choices = int(action_space.n) if isinstance(action_space, gymnasium.spaces.Discrete) else 0
    return config.max_entities or max(DEFAULT_CAPACITY, choices)


def describe_spaces(
    observation_space: gymnasium.Space[Any],
    action_space: gymnasium.Space[Any],
    config: EnvConfig,
    mask_source: MaskSource | None = None,
) -> EnvInfo:
    """Describe an env by its spaces alone. A source replaces what it knows better."""
    capacity = entity_capacity(config, action_space)
    fields, unsupported = describe_observations(observation_space, config.read_as, capacity)
    parts = within_bounds(describe_actions(action_space), config.action_bounds)
    parts = with_controller(with_max_change(parts, config.max_action_change), config.controller)
    actions = Actions(parts)
    for key, setting, is_on in [
        (PREVIOUS, "env.max_action_change", actions.max_change),
        (CONTROLLER, "controller", actions.controller),
    ]:
        if is_on and any(field.key == key for field in fields):
            problem = f"adds the observation key {key}, so rename the environment's own"
            raise SettingError(setting, problem)
        if is_on:
            shape = (actions.continuous_size,)
            fields += (Field(key, (key,), "vector", shape, "float32", origin="action"),)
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


def step_at_rest(
    about: EnvInfo, masks: np.ndarray | None, rows: int, step: Callable[[np.ndarray], T]
) -> tuple[EnvInfo, T]:
    """Take the one step that an env is inspected with. `step` takes `Actions.values`.

    An env that refuses all zeros may want weights that sum to 1, and then its actions are those.
    """
    actions = about.actions
    try:
        return about, step(actions.resting(masks, rows))
    except (AssertionError, ValueError) as error:
        may_be_weights = actions.continuous_size > 1 and allows_simplex(actions.parts)
        is_gated = actions.max_change or actions.controller
        if isinstance(error, InputError) or is_gated or not may_be_weights:
            raise
    weights = Actions(actions.parts, simplex=True)
    return replace(about, actions=weights), step(weights.resting(masks, rows))


class Source(ABC, Generic[Copy]):
    """One kind of environment. A copy is whatever one call of the id or the factory gives."""

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        self._tables = dict(table_checksums(config, "env"))  # before episodes can write to them
        if config.fmu is not None:
            model = Path(config.fmu.path).expanduser()
            self._tables["env.fmu.path"] = zlib.crc32(model.read_bytes())

    @staticmethod
    @abstractmethod
    def accepts(made: object) -> bool:
        """Return whether an env, with its wrappers, is of this kind."""

    def adopt(self, made: Any) -> Copy:
        """Turn an env with its wrappers into a copy."""
        return made

    def release(self, copy: Copy) -> None:
        """Take back a copy that has been described."""
        copy.close()

    @property
    def kept(self) -> Copy | None:
        """A released copy that is still open, or None."""
        return None

    def close(self) -> None:
        """Close any copy that is kept."""

    @abstractmethod
    def describe(self, copy: Copy, load_actor: ActorLoader) -> EnvInfo:
        """Inspect a copy, which may reset it and step it."""

    @abstractmethod
    def open(
        self, info: EnvInfo, layout: Layout, rank: int = 0, learner: LearningActor | None = None
    ) -> EnvBatch:
        """Open the rows that one process trains on. `learner` may take other seats too."""

    @abstractmethod
    def open_episodes(
        self, layout: Layout, episodes: int, copies: int, render_mode: str | None = None
    ) -> EpisodeBatch:
        """Open envs to play so many episodes in, with at most `copies` copies."""

    def spaces_of(self, copy: Any) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        """Return one row's observation and action spaces, as the env declares them."""
        return copy.observation_space, copy.action_space

    def holder_of(self, copy: Copy, name: str) -> Any:
        """Return the layer on which this attribute of one env would be set."""
        return attribute_holder(copy, name)

    def plain_env(self, copy: Copy) -> gymnasium.Env | None:
        """Return the copy if it is one plain env, as Gymnasium's and Minari's tools need."""
        return None

    def copies(self, info: EnvInfo) -> int:
        """Return how many copies `open` keeps open."""
        return self.config.num_envs

    def spare_copies(self, info: EnvInfo, world_size: int) -> int | None:
        """Return how many more each training process may open; None for any number."""
        if (limit := self.config.max_open) is None:
            return None
        if (needed := max(1, self.copies(info)) * world_size) > limit:
            fix = "lower env.num_envs" if self.copies(info) > 1 else "train on fewer devices"
            raise SettingError("env.max_open", f"is {limit}, but training opens {needed}; {fix}")
        return limit // world_size - self.copies(info)

    def metric_names(self, info: EnvInfo) -> list[str]:
        """Return the names that the reports of its episodes may have."""
        return list(metric_names(self.config.reported_keys))

    def outside_files(self) -> dict[str, int]:
        """Return a checksum of each file or table that shapes episodes, by its setting."""
        return dict(self._tables)

    def opponents(self) -> list[str]:
        """Return whom evaluation plays against, in a game between rivals."""
        return []

    def describe_seats(self) -> str | None:
        """Say who plays which agent, where there are several."""
        return None

    def describe_path(self, info: EnvInfo) -> str:
        """Say in a word how its envs are stepped."""
        return "subprocess" if self.config.workers else "Python"

    def maker(self, render_mode: str | None = None) -> Callable[[], Copy]:
        """Return a function that opens further copies, also in a subprocess."""
        rendering = {"render_mode": render_mode} if render_mode else {}
        return _Maker(type(self)(self.config), creator(self.config, **rendering))

    def check_apart(self, first: object, second: object) -> None:
        """Refuse a factory that gives the same env twice."""
        if getattr(second, "unwrapped", second) is getattr(first, "unwrapped", first):
            raise SettingError(
                "env.factory",
                "should make a new environment on each call; if there can be only one, set "
                "env.max_open to 1",
            )

    def second_copy_failed(self, error: Exception) -> Exception:
        """Explain why a second copy may not open: a port, a licence or a robot."""
        if self.config.max_open is not None or isinstance(error, InputError | RunError):
            return error
        cause = describe_error(error)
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
        return self.source.adopt(wrapped(made, self.source.config.wrappers))
