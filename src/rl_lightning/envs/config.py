"""The `env` group of settings, with those of its agents and its lessons."""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator

from rl_lightning.core.components import Component
from rl_lightning.core.errors import InputError
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import (
    Count,
    Fixed,
    FixedOnOrOff,
    Fraction,
    NonNegativeInt,
    Positive,
    Real,
    SettingError,
    as_plain,
    fields_of,
    group,
)
from rl_lightning.settings.merge import ENV_KEYS, names_an_env
from rl_lightning.spaces.controller import ControllerConfig
from rl_lightning.spaces.observations import Reading

TASK_BACKENDS = ("mjlab", "playground", "isaaclab")
SOLVER_FAILED = "solver_failed"
"""The key of an FMU's `info` that is 1 at a step which its solver could not take."""
_TAKEN_NAMES = (
    "episode_return",
    "episode_length",
    "mean_return",
    "std_return",
    "mean_length",
    "worst_tenth",
)


def is_metric_name(key: str) -> bool:
    """Return whether a key can be part of a metric's name in MLflow."""
    return bool(re.fullmatch(r"[\w-]+([ ./][\w-]+)*", key))


def _without_nulls(entries: object) -> Any:
    """Drop the null entries. Configs merge mappings, so only a null can remove one, or all."""
    if isinstance(entries, dict):
        return {name: entry for name, entry in entries.items() if entry is not None}
    return {} if entries is None else entries


Removable = BeforeValidator(_without_nulls)


def _with_text_keys(entries: object) -> Any:
    """Turn the keys into text, as YAML reads an agent that is a number as one."""
    return {str(key): x for key, x in entries.items()} if isinstance(entries, dict) else entries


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
    def from_shorthand(value: object) -> Any:
        """Read `random`, a checkpoint's path or a function as this group's keys."""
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
        """The player's name in messages."""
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
    """A training game opens with from none to this many random moves, for varied positions."""
    opening_share: Fraction = 1.0
    """The share of games that draw such an opening. The others begin at the real start."""


@group
class AgentsConfig:
    """Who plays which agent of a PettingZoo environment."""

    fixed: Fixed[Annotated[dict[str, PlayerConfig], BeforeValidator(_with_text_keys)]] = (
        dataclasses.field(default_factory=dict)
    )
    """Players by agent name or pattern, such as `adversary_*`. The policy plays the others."""
    policies: Fixed[Annotated[dict[str, tuple[str | int, ...]], Removable]] = dataclasses.field(
        default_factory=dict
    )
    """By a team's name, its agents or their patterns. The rest share a policy with their like."""
    from_tuples: Fixed[bool] = False
    """Read a `gymnasium.Env` whose spaces are Tuples as agents `agent_0`, `agent_1` and so on."""
    identity: Fixed[bool] = False
    """Tell the policy which agent it is playing, as the observation key `agent_id`."""
    self_play: FixedOnOrOff[SelfPlayConfig | None] = None
    """Train against a pool of past policies."""
    opponents: tuple[PlayerConfig, ...] | None = None
    """Whom evaluation plays. Null: `random` in self-play or between rivals, or else nobody."""

    def __post_init__(self) -> None:
        for name, agents in self.policies.items():
            if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and agents):
                raise SettingError(
                    f"policies.{name}", "needs agents, and a name of letters, digits, _ and -"
                )


@group
class Lessons:
    """A curriculum's stages: values of an attribute, each until a metric passes a threshold."""

    values: tuple[Any, ...]
    """From the first lesson to the last, which lasts to the end."""
    metric: str = "rollout/success_rate"
    """The name of a logged metric, for which higher is better."""
    threshold: Real | tuple[Real, ...]
    """The value that ends a lesson, or one for each lesson but the last."""
    min_steps: NonNegativeInt = 0
    """Env steps that a lesson lasts at least."""

    def __post_init__(self) -> None:
        if len(self.values) < 2:
            raise SettingError("values", "should list at least two lessons")
        if isinstance(self.threshold, tuple) and len(self.threshold) != len(self.values) - 1:
            raise SettingError("threshold", f"should be one number or {len(self.values) - 1}")


_Ranges: TypeAlias = Annotated[dict[str, Real | tuple[Real, Real]], Removable]


@group
class FmuConfig:
    """A co-simulation FMU as the environment."""

    path: str | Path
    """The `.fmu` file."""
    step: Positive
    """The model's time from one action to the next."""
    stop: Positive
    """The model's time at which an episode ends."""
    reward: str | Callable[..., Any]
    """A function, or its dotted path. It gets `outputs`, `inputs`, `references`, `time` by name."""
    inputs: tuple[str, ...] | dict[str, tuple[Real, Real]] | None = None
    """The variables to act on, or by name their `[low, high]`. Null: all inputs not in `start`."""
    outputs: tuple[str, ...] | None = None
    """The variables to observe. Null: all outputs."""
    start: _Ranges = dataclasses.field(default_factory=dict)
    """By variable, its value as an episode starts, or `[low, high]` to draw that from."""
    references: _Ranges = dataclasses.field(default_factory=dict)
    """By output, the value that it should hold, or `[low, high]` to draw from for each episode."""
    substeps: Count = 1
    """Calls of the FMU's solver in each step, for one that diverges on long steps."""

    def __post_init__(self) -> None:
        if self.stop < self.step:
            raise SettingError("stop", f"is less than one step of {self.step:g}")
        for key in ("inputs", "start", "references"):
            if not isinstance(entries := getattr(self, key), dict):
                continue
            for name, ends in entries.items():
                if isinstance(ends, tuple) and ends[0] > ends[1]:
                    raise SettingError(f"{key}.{name}", f"should be [low, high], not {list(ends)}")


@group
class EnvConfig:
    """Which environment to train on, and how to step it."""

    id: Fixed[str | None] = None
    """A Gymnasium id, or `my_module:MyEnv-v0` to import a module first."""
    factory: Fixed[str | Callable[..., Any] | None] = None
    """Instead of `id`: a function or class, or its dotted path, that returns an env or a batch."""
    fmu: Fixed[FmuConfig | None] = None
    """Instead of `id`: a model from Modelica, Simulink or the like."""
    backend: Fixed[Literal["gymnasium", "vector", "envpool", "mjlab", "playground", "isaaclab"]] = (
        "gymnasium"
    )
    """What makes the `id`: `gymnasium.make`, the id's own vector entry point, or that library."""
    kwargs: Fixed[dict[str, Any]] = dataclasses.field(default_factory=dict)
    """Keyword arguments for `gymnasium.make` or the factory, or entries of a task's config."""
    wrappers: Fixed[tuple[Component, ...]] = ()
    """Wrappers, innermost first: classes or functions that take an env and return one."""
    training_wrappers: Fixed[tuple[Component, ...]] = ()
    """More wrappers, outside the others, which evaluation leaves out. They keep the spaces."""
    randomize: Fixed[Annotated[dict[str, tuple[Real, Real]], Removable]] = dataclasses.field(
        default_factory=dict
    )
    """Domain randomisation: by attribute of the training envs, `[low, high]` to draw at a reset."""
    num_envs: Fixed[Count] = 1
    """Copies of the environment in each training process. A factory's batch has its own size."""
    max_open: Count | None = None
    """The most copies that may be open at once, a batch being one copy; null for no limit."""
    workers: NonNegativeInt = 0
    """Subprocesses that share the copies with the training process."""
    compiled: bool | Literal["auto"] = "auto"
    """Use the numba version: `auto` where there is one, `true` or fail, `false` never."""
    read_as: Fixed[dict[str, Reading]] = dataclasses.field(default_factory=dict)
    """By observation key: `vector`, `image`, `channels_first`, `channels_last` or `entities`."""
    max_entities: Fixed[Count | None] = None
    """The most in a Sequence or Graph. Null: 32, or the size of a larger Discrete action."""
    action_bounds: Fixed[Positive | tuple[Real, Real] | None] = None
    """Narrow Box actions to ± this, or to `[low, high]`. SAC, TD3 and TQC need finite bounds."""
    max_action_change: Fixed[Positive | tuple[Positive, ...] | None] = None
    """The most that a Box action may move in a step, in its own units; or a list by entry."""
    step_seconds: FixedOnOrOff[Positive | None] = None
    """Run the env in real time, at this period. Acting then never waits for learning."""
    duration: Fixed[str | None] = None
    """The key of `info` with each step's length. `gamma` is then for one unit of that time."""
    action_masks: Fixed[bool] = True
    """Use the environment's action masks, if it has any."""
    reward_clip: Positive | None = None
    """Learn from rewards clipped to this size. Logged returns stay unclipped."""
    agents: AgentsConfig = AgentsConfig()
    """For a PettingZoo environment: who plays which agent."""
    info_metrics: tuple[str, ...] = ()
    """Keys of `info` to read at each episode's end, and log as `rollout/KEY` and `eval/KEY`."""
    schedules: Annotated[dict[str, Schedule], Removable] = dataclasses.field(default_factory=dict)
    """By the name of an attribute of the training envs, the schedule that it follows."""
    lessons: Annotated[dict[str, Lessons], Removable] = dataclasses.field(default_factory=dict)
    """By the name of an attribute of the training envs, the lessons that it goes through."""

    def __post_init__(self) -> None:
        if len(given := [key for key in ENV_KEYS if getattr(self, key) is not None]) > 1:
            raise SettingError(given[1], f"contradicts {given[0]}; set one of them to null")
        if self.fmu is not None and self.backend != "gymnasium":
            raise SettingError("backend", "is for an id, and not for an FMU")
        if self.step_seconds is not None:
            self._as_one_machine()
        if self.workers > self.num_envs:
            raise SettingError("workers", f"is more than num_envs, {self.num_envs}")
        if self.workers and self.compiled is True:
            raise SettingError("workers", "contradicts compiled: true, which steps in-process")
        if self.backend != "gymnasium" and self.factory is not None:
            raise SettingError("backend", "is for an id; a factory makes its batch itself")
        if self.backend == "isaaclab":
            if self.max_open not in (None, 1):
                raise SettingError("max_open", "contradicts isaaclab, which opens one scene")
            object.__setattr__(self, "max_open", 1)
        if in_both := self.schedules.keys() & self.lessons.keys():
            name = min(in_both)
            raise SettingError(f"lessons.{name}", f"contradicts schedules.{name}")
        for name, (low, high) in self.randomize.items():
            if low > high:
                raise SettingError(f"randomize.{name}", f"should be [low, high], not {[low, high]}")
            if name in self.schedules or name in self.lessons:
                raise SettingError(f"randomize.{name}", "contradicts its schedule or lessons")
        for key in self.info_metrics:
            if not is_metric_name(key) or key in _TAKEN_NAMES:
                raise SettingError("info_metrics", f"{key!r} cannot be the name of a metric")

    def _as_one_machine(self) -> None:
        """Hold a real-time env to one copy, as two would both command the same plant."""
        for key, wanted in {"num_envs": 1, "workers": 0}.items():
            if getattr(self, key) != wanted:
                raise SettingError(key, f"should be {wanted}, as step_seconds runs one plant")
        if self.max_open not in (None, 1):
            raise SettingError("max_open", "should be 1, as step_seconds runs one plant")
        object.__setattr__(self, "max_open", 1)

    @property
    def controller(self) -> ControllerConfig | None:
        """The controller that bounds every action in it. `beside_controller` adds one."""
        return None

    @property
    def is_given(self) -> bool:
        """Whether it names an env. A run that learns from a dataset may have none."""
        return names_an_env(vars(self))

    @property
    def reported_keys(self) -> tuple[str, ...]:
        """The keys of `info` that are logged at each episode's end."""
        return (*self.info_metrics, SOLVER_FAILED) if self.fmu else self.info_metrics

    def require(self, purpose: str) -> None:
        """Refuse to go on without an env, and say what one is needed for."""
        if not self.is_given:
            raise InputError(f"there is no env {purpose}; set env.id or env.factory")

    @property
    def name(self) -> str:
        """A short name of the env, for folders, experiments and messages."""
        if self.id is not None:
            return self.id.rpartition(":")[2]
        if self.fmu is not None:
            return Path(self.fmu.path).stem
        if isinstance(self.factory, str):
            module, _, name = self.factory.rpartition(".")
        else:
            module = getattr(self.factory, "__module__", None) or ""
            name = getattr(self.factory, "__name__", type(self.factory).__name__)
        # PettingZoo gives the same names to the functions of every game.
        is_generic = name in ("env", "raw_env", "parallel_env")
        is_a_game = module.startswith(("pettingzoo", "mpe2"))
        return module.rpartition(".")[2] if is_generic and is_a_game else name


@group
class _ControlledEnv(EnvConfig):
    controller: ControllerConfig | None = None


def env_settings(config: EnvConfig) -> dict[str, Any]:
    """Return its values, by the keys of the `env` group."""
    return {key: getattr(config, key) for key in fields_of(EnvConfig)}


def beside_controller(config: EnvConfig, controller: Any) -> EnvConfig:
    """Return the env with `model.controller`, which then reaches whatever opens it."""
    if controller is None:
        return EnvConfig(**env_settings(config)) if config.controller else config
    if config.workers:
        raise SettingError("controller", "cannot be combined with env.workers")
    return _ControlledEnv(**env_settings(config), controller=controller)


def _env_id(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("should be an id, or a function that makes a new environment at each call")
    return value


EnvLike: TypeAlias = EnvConfig | Annotated[str, BeforeValidator(_env_id)] | Callable[..., Any]


def as_env_config(env: EnvLike, num_envs: int) -> EnvConfig:
    """Turn an id or a factory into the `env` group, with so many copies."""
    if isinstance(env, EnvConfig):
        return beside_controller(env, None)
    if isinstance(env, str):
        return EnvConfig(id=env, num_envs=num_envs)
    return EnvConfig(factory=env, num_envs=num_envs)
