"""RLtools through its Python package, on Gymnasium's environment, for the small SAC workload."""

import functools
import time
from importlib.metadata import version
from typing import Any

import gymnasium
import numpy as np
import rltools
from gymnasium.wrappers import RescaleAction

from benchmarks import workloads
from benchmarks.contenders.interface import Trained, Until
from benchmarks.workloads import Workload

VERSION = version("rltools")


def make_env(name: str) -> gymnasium.Env:
    env = RescaleAction(gymnasium.make(name), np.float32(-1), np.float32(1))
    env.reset(seed=0)
    return env


@functools.cache
def built(env: str, width: int, batch_size: int, lr: float, warmup: int, capacity: int) -> Any:
    return rltools.SAC(
        functools.partial(make_env, env),
        interface_name=f"width{width}",
        enable_evaluation=False,
        GAMMA=workloads.GAMMA,
        ACTOR_HIDDEN_DIM=width,
        CRITIC_HIDDEN_DIM=width,
        ACTOR_BATCH_SIZE=batch_size,
        CRITIC_BATCH_SIZE=batch_size,
        N_WARMUP_STEPS=warmup,
        STEP_LIMIT=capacity,
        OPTIMIZER_ALPHA=lr,
    )


def train(workload: Workload, seed: int, until: Until | None = None) -> Trained:
    w = workload
    state = built(w.env, w.hidden_sizes[0], w.batch_size, w.lr, w.random_steps, w.capacity).State(
        seed
    )
    start = time.perf_counter()
    for _ in range(w.total_steps):
        state.step()
    seconds, bound = time.perf_counter() - start, gymnasium.make(w.env).action_space.high
    # Its interface reports neither count, so the updates are those that the settings ask for.
    return Trained(
        act=lambda observation, greedy: bound * state.action(observation),
        seconds=seconds,
        steps=w.total_steps,
        updates=w.total_steps - w.random_steps,
        parameters=0,
    )
