"""An algorithm's environment, probed before anything is built."""

import logging
import os
from collections.abc import Container, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import torch

from rl_lightning.actors import RandomActor
from rl_lightning.core.distributed import notify
from rl_lightning.core.randomness import globals_preserved, seed_globals
from rl_lightning.core.validation import SettingError, suggestion
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.episode_metrics import COST
from rl_lightning.envs.make import takes_a_device
from rl_lightning.envs.placement import DEVICE, device_for, local_rank
from rl_lightning.envs.source import EnvInfo
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.evaluation.score import WORST_TENTH
from rl_lightning.experience.source_choice import describe_source, inspect_env
from rl_lightning.networks.policy import Policy

_EPISODES_TO_FIND_A_COST, _STEPS_TO_FIND_A_COST = 20, 2_000


@contextmanager
def _seeded_by_rank() -> Iterator[None]:
    """Seed the global generators by rank.

    A simulator that is kept draws its masses and frictions now, and each rank needs its own.
    """
    with globals_preserved():
        if rank := int(os.environ.get("RANK") or local_rank() or 0):
            seed_globals((torch.initial_seed() + rank) % 2**32)
        yield


def inspect_and_check(env: EnvConfig, evaluation: EvaluationConfig) -> EnvInfo:
    """Inspect the environment, and refuse settings that do not fit it."""
    with _seeded_by_rank():
        info = inspect_env(env, also_evaluated=evaluation.every is not None)
        # A mistake there should not wait for the fit, unless finding it takes a long build.
        if evaluation.env_kwargs and info.device is None:
            describe_source(env, evaluation.env_kwargs)
        if env.training_wrappers and describe_source(env, {}).spaces != info.spaces:
            problem = "change the spaces, which the policy needs everywhere; use env.wrappers"
            raise SettingError("env.training_wrappers", problem)
    _check_metric_names(env, evaluation, info)
    if env.duration is not None and not (env.duration in info.info_keys or info.is_attached):
        known = [*map(str, info.info_keys)]
        hint = suggestion(env.duration, known) if known else "it is empty"
        raise SettingError("env.duration", f"the first step's info has no {env.duration}; {hint}")
    if reason := info.not_compiled_because:
        return without_compiled(env, info, reason)
    return info


def on_run_device(env: EnvConfig, info: EnvInfo) -> EnvInfo:
    """Rebuild a simulator on the run's device, as it is first built before there is a Trainer."""
    if info.device is None or info.source is None or not takes_a_device(env):
        return info
    if torch.device(device_for(env.kwargs.get(DEVICE))) == torch.device(info.device):
        return info
    info.source.close()
    with _seeded_by_rank():
        moved = inspect_env(env)
    return replace(info, source=moved.source, device=moved.device)


def _check_metric_names(env: EnvConfig, evaluation: EvaluationConfig, info: EnvInfo) -> None:
    reported = [] if info.source is None else info.source.metric_names(info)
    reported += [COST + key for key in evaluation.limits]
    known = {
        "eval": ["mean_return", "std_return", "mean_length", WORST_TENTH, *reported],
        "rollout": ["episode_return", "episode_length", *reported],
    }
    wanted = {"evaluation.metric": f"eval/{evaluation.metric}"}
    wanted |= {f"env.lessons.{name}.metric": each.metric for name, each in env.lessons.items()}
    for key, metric in wanted.items():
        family, slash, name = metric.partition("/")
        if not slash:
            raise SettingError(key, f"should be a whole name, such as rollout/{metric}")
        if family in known and name not in known[family]:
            in_info = f"add {name} to env.info_metrics" if name in info.info_keys else None
            hint = in_info or suggestion(name, known[family])
            raise SettingError(key, f"no {metric} is logged; {hint}")
        if family == "eval" and key != "evaluation.metric" and evaluation.every is None:
            raise SettingError(key, "needs evaluations, but evaluation.every is null")


def check_costs(
    env: EnvConfig,
    info: EnvInfo,
    evaluation: EvaluationConfig,
    trained: Container[str],
    policy: Policy,
) -> None:
    """Refuse a limit on a key that the env never reports, which would always be met.

    Some are reported only at times, so this plays episodes: at random, unless the env may be a
    machine, which only the policy moves.
    """
    missing = [key for key in evaluation.limits if key not in info.info_keys]
    if not missing or info.is_attached:  # which checks its first step
        return
    env.require("for evaluation.limits")
    config = replace(evaluation, limits=dict.fromkeys(missing, 0.0), env_kwargs={}, episodes=1)
    with closing(Evaluator(env, config)) as evaluator:
        is_machine = env.max_open is not None
        actor = (
            evaluator.actor_for(policy, sample=True) if is_machine else RandomActor(info.actions)
        )
        for seed in range(_EPISODES_TO_FIND_A_COST):
            metrics = evaluator.run(actor, [seed]).metrics
            if not (missing := [key for key in missing if not metrics[COST + key]]):
                return
            if evaluator.steps >= _STEPS_TO_FIND_A_COST:
                break
    key, known = missing[0], [*map(str, info.info_keys)]
    hint = suggestion(key, known) if known else "its info is empty"
    problem = f"{env.name} reported no {key} in {evaluator.steps:,} random steps; {hint}"
    raise SettingError(f"{'' if key in trained else 'evaluation.'}limits.{key}", problem)


def without_compiled(env: EnvConfig, info: EnvInfo, reason: str) -> EnvInfo:
    """Return the description of the Python environment, where its numba version cannot be used."""
    if env.compiled is True:
        raise SettingError("env.compiled", f"is true, but {reason}")
    if info.compiled is None:
        return info
    with globals_preserved():
        return replace(
            describe_source(replace(env, compiled=False), {}), not_compiled_because=reason
        )


def say_how_env_is_used(info: EnvInfo, policy: Policy) -> None:
    """Tell the user about seats, images and devices that they may not expect."""
    if info.source is not None and (seats := info.source.describe_seats()):
        notify(seats, logging.INFO)
    if info.source is not None and not policy.has_own_parts:
        as_read = replace(info, fields=tuple(policy.fields))
        for hint in as_read.image_hints(info.source.config.read_as):
            notify(hint)
    if info.device is not None and torch.device(info.device) != policy.device:
        notify(
            f"The simulator is on {info.device} and the networks are on {policy.device}, so "
            "tensors cross at every step; trainer.accelerator and trainer.devices move them."
        )
