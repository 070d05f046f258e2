"""An algorithm's environment: probed before anything is built, and opened for a fit."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rl_lightning.core.randomness import globals_preserved
from rl_lightning.core.settings import SettingError
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.info import EnvInfo, inspect_env
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.experience.collect.collector import Collector

if TYPE_CHECKING:
    from rl_lightning.engine.algorithm import Algorithm


def probe(env: EnvConfig, evaluation: EvaluationConfig) -> EnvInfo:
    with globals_preserved():
        info = inspect_env(env)
        if evaluation.env_kwargs:  # a mistake there should not wait for the first evaluation
            inspect_env(env, **evaluation.env_kwargs)
    if reason := info.not_compiled_because:
        return without_compiled(env, info, reason)
    return info


def without_compiled(env: EnvConfig, info: EnvInfo, reason: str) -> EnvInfo:
    """The description of the Python environment, where its numba version cannot be used."""
    if env.compiled is True:
        raise SettingError("env.compiled", f"is true, but {reason}")
    if info.compiled is None:
        return info
    with globals_preserved():
        return replace(inspect_env(replace(env, compiled=False)), not_compiled_because=reason)


def open_collector(algorithm: "Algorithm[Any]") -> Collector:
    """This rank's training environments."""
    ranks = algorithm.trainer.global_rank, algorithm.trainer.world_size
    seed = algorithm.rank_state.begin(*ranks)
    policy, env, info = algorithm.policy, algorithm.env, algorithm.env_info
    return Collector(policy, env, info, algorithm.env_layout(), seed, *ranks)
