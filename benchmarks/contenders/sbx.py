"""SBX, which is Stable-Baselines3's interface on JAX, for the small SAC workload."""

import time

import jax
import sbx
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.contenders.interface import Trained, Until
from benchmarks.contenders.sb3 import settings
from benchmarks.workloads import Workload

VERSION = f"{sbx.__version__}, jax {jax.__version__}"


def train(workload: Workload, seed: int, until: Until | None = None) -> Trained:
    envs = make_vec_env(workload.env, workload.num_envs, seed, env_kwargs={"render_mode": None})
    network = {"policy_kwargs": {"net_arch": list(workload.hidden_sizes)}}  # ReLU by default
    model = sbx.SAC("MlpPolicy", envs, seed=seed, **settings(workload) | network)
    # JAX compiles again for each new model, so the first update is left out of the clock.
    model.learn(workload.random_steps + 2)
    before, start = model.num_timesteps, time.perf_counter()
    model.learn(workload.total_steps - before, reset_num_timesteps=False)
    policy = model.policy
    weights = jax.block_until_ready(
        jax.tree.leaves((policy.actor_state.params, policy.qf_state.params))
    )
    return Trained(
        act=lambda observation, greedy: model.predict(observation, deterministic=greedy)[0],
        seconds=time.perf_counter() - start,
        steps=model.num_timesteps,
        updates=int(policy.qf_state.step),
        parameters=sum(weight.size for weight in weights) + 1,  # with the temperature
    )
