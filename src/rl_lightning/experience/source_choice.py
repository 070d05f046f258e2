"""The one place that decides which kind of source an `env` group is."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from rl_lightning.checkpoints.format import to_plain
from rl_lightning.checkpoints.loading import load_policy
from rl_lightning.core.errors import RunError
from rl_lightning.core.validation import SettingError, check_memory
from rl_lightning.envs.attributes import for_training, with_kwargs
from rl_lightning.envs.batched.source import BatchedSource
from rl_lightning.envs.config import AgentsConfig, EnvConfig, PlayerConfig
from rl_lightning.envs.curriculum import check_settable
from rl_lightning.envs.make import creator, wrapped
from rl_lightning.envs.multi_agent.source import MultiAgentSource
from rl_lightning.envs.single.attached import AttachedSource
from rl_lightning.envs.single.source import SingleSource
from rl_lightning.envs.source import EnvInfo, Source
from rl_lightning.networks.policy import PolicyActor

# The first that accepts is chosen. Many batches are also a `gymnasium.Env`.
_SOURCES: tuple[type[Source], ...] = (MultiAgentSource, BatchedSource, AttachedSource, SingleSource)
_BYTES_OF_COMPILED_ENV, _BYTES_OF_PYTHON_ENV = 200, 2_000
_EXPECTED = "a gymnasium.Env, a gymnasium.vector.VectorEnv, an EnvPool pool or a PettingZoo env"


@contextmanager
def first_copy(config: EnvConfig, *, may_keep: bool = False) -> Iterator[tuple[Source, Any]]:
    """Open one copy of the env with its wrappers, and yield its source and the copy.

    If the source `may_keep` the copy, close the source later.
    """
    if config.id is not None:  # the id's batch would be allocated before it could be described
        check_memory("env.num_envs", config.num_envs * _BYTES_OF_COMPILED_ENV)
    copy = creator(config)()
    try:
        _kind_of(copy)  # before a wrapper stumbles over it
        copy = wrapped(copy, config.wrappers)
        source = (MultiAgentSource if config.agents.from_tuples else _kind_of(copy))(config)
        _refuse_what_it_lacks(source)
        copy = source.adopt(copy)
        yield source, copy
        if may_keep:
            released, copy = copy, None
            source.release(released)
    finally:
        if hasattr(copy, "close"):
            copy.close()


def _refuse_what_it_lacks(source: Source) -> None:
    config, is_game = source.config, isinstance(source, MultiAgentSource)
    if config.agents != AgentsConfig() and not is_game:
        raise SettingError("env.agents", "is for a PettingZoo environment")
    if config.duration is not None and is_game:
        raise SettingError("env.duration", "is not for a PettingZoo environment")
    for key, value in {
        "controller": config.controller,
        "env.step_seconds": config.step_seconds,
    }.items():
        if value is not None and not isinstance(source, SingleSource):
            raise SettingError(key, "is for a single Gymnasium env, not a batch or a game")


def _kind_of(made: object) -> type[Source]:
    kind = next((each for each in _SOURCES if each.accepts(made)), None)
    if kind is None:
        raise SettingError("env.factory", f"returned {type(made).__name__}, not {_EXPECTED}")
    return kind


def _load_actor(config: PlayerConfig) -> PolicyActor:
    assert config.checkpoint is not None
    policy = load_policy(config.checkpoint, trust_code=config.trust_code)
    return PolicyActor(policy, sample=config.sample)


def describe_copy(source: Source, copy: object) -> EnvInfo:
    """Inspect an open copy: its spaces, its limits and whether it can be saved."""
    info = replace(source.describe(copy, _load_actor), source=source)
    try:
        to_plain(info.controller_state)
    except RunError:
        reason = "the controller holds objects, and has no state_dict and load_state_dict methods"
        return replace(info, inexact_because=info.inexact_because or reason)
    return info


def inspect_env(config: EnvConfig, *, also_evaluated: bool = False) -> EnvInfo:
    """Describe the environment that training will use, and see that enough copies can open."""
    needs_second = also_evaluated or config.factory is not None or config.num_envs > 1
    with first_copy(for_training(config), may_keep=True) as (source, copy):
        info = describe_copy(source, copy)
        check_settable(source, copy)
        # Evaluation has its own check, which spares building a tensor simulator once more.
        if needs_second and config.max_open is None and info.device is None:
            check_second_copy(source, copy)
    source.spare_copies(info, world_size=1)
    state_bytes = _BYTES_OF_COMPILED_ENV if info.compiled else _BYTES_OF_PYTHON_ENV
    check_memory("env.num_envs", info.rows * (info.observation_bytes + state_bytes))
    return info


def describe_source(config: EnvConfig, extra_kwargs: dict[str, Any]) -> EnvInfo:
    """Open a copy with these extra arguments, and inspect it."""
    with first_copy(with_kwargs(config, extra_kwargs), may_keep=True) as (source, copy):
        return describe_copy(source, copy)


def check_second_copy(source: Source, first: object) -> None:
    """Refuse an env of which two copies cannot be open at once."""
    with closing(source.maker()()) as second:
        source.check_apart(first, second)
        try:
            describe_copy(source, second)  # some connect only when they are reset
        except Exception as error:
            raise source.second_copy_failed(error) from None
