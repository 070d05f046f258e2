"""Refusing a sweep before any run exists. It has a process of its own, as it opens environments."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rl_lightning.algorithms.offline import Offline
from rl_lightning.analysis.logged_run import MINUS_HELD_OUT_LOSS
from rl_lightning.core.errors import InputError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.runs.plan import make_plan
from rl_lightning.runs.training import resolve
from rl_lightning.sweep.definition import Point, Sweep
from rl_lightning.sweep.executor import Ask
from rl_lightning.sweep.job import Overview, visible_gpus
from rl_lightning.sweep.sources import loaded_sources


def check_trainer_for_sweep(trainer: Mapping[str, Any], who: str = "a sweep") -> None:
    """Refuse several devices, and a Trainer without a logger or checkpoints."""
    devices = trainer["devices"]
    is_single = len(devices) == 1 if isinstance(devices, list) else str(devices) == "1"
    if not is_single or trainer.get("num_nodes", 1) != 1:
        fix = "; use --workers to run several" if who == "a sweep" else ""
        raise InputError(f"{who} trains each run on one device{fix}")
    is_off = False in (trainer.get("logger"), trainer.get("enable_checkpointing"))
    if is_off or trainer.get("barebones") or trainer.get("fast_dev_run"):
        raise InputError(f"{who} needs the trainer's logger and checkpoints; leave them on")


def _gpus_to_share(trainers: Sequence[Mapping[str, Any]], workers: int) -> list[str]:
    """There are none where there is nothing to spread, or where the user named a device."""
    is_named = any(isinstance(trainer["devices"], list) for trainer in trainers)
    may_use_gpu = any(trainer["accelerator"] in ("auto", "gpu", "cuda") for trainer in trainers)
    is_spread = workers > 1 and may_use_gpu and not is_named
    return visible_gpus(torch.cuda.device_count) if is_spread else []


def _objective(algorithm: Algorithm, is_tuning: bool) -> str:
    """The metric that scores a run. An offline algorithm may have no environment to play."""
    if not isinstance(algorithm, Offline) or algorithm.has_env:
        return algorithm.evaluation.metric
    if not algorithm.data.held_out:
        raise InputError(
            "a sweep needs something to score; set model.env.id or model.data.held_out"
        )
    if is_tuning and not algorithm.held_out_loss_is_comparable:
        raise InputError(
            f"the held-out loss of {type(algorithm).__name__} does not say which settings are "
            "better; set model.env.id to score them"
        )
    return MINUS_HELD_OUT_LOSS


def check_configs(task: tuple[Sweep, Sequence[Point]], ask: Ask) -> Overview:
    """Refuse a sweep whose config is bad at any of these points."""
    sweep, points = task
    trainers, algorithms, envs, metrics, configs = [], [], [], set(), []
    for config in map(sweep.config_at, points):
        plan = make_plan(config)
        with contextlib.closing(plan.algorithm) as algorithm:
            metrics.add(_objective(algorithm, is_tuning=bool(sweep.grid or sweep.search)))
        algorithms.append(type(algorithm).__name__)
        envs.append(algorithm.env)
        configs.append(plan.config)
        if algorithm.env.max_open is not None and sweep.workers > 1:
            raise InputError(
                f"model.env.max_open limits the copies of the environment, and {sweep.workers} "
                "runs at a time would each open their own; use --workers 1, and no cluster"
            )
        if plan.config["trainer"] not in trainers:
            trainers.append(resolve(config)["trainer"])
            check_trainer_for_sweep(trainers[-1])
    if len(metrics) > 1:
        raise InputError("the runs of a sweep need the same model.evaluation.metric")
    gpus = [] if sweep.cluster else _gpus_to_share(trainers, sweep.workers)
    names = [env.name for env in envs]
    return Overview(algorithms[0], names, metrics.pop(), gpus, loaded_sources(envs, configs))
