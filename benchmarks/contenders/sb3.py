"""Stable-Baselines3, with its defaults wherever a workload says nothing."""

import time
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import workloads
from benchmarks.contenders.interface import CHECK_EVERY, Act, Trained, Until
from benchmarks.workloads import Workload

VERSION = f"{stable_baselines3.__version__}, torch {torch.__version__}"


class StopWhen(BaseCallback):
    def __init__(self, until: Until, act: Act) -> None:
        super().__init__()
        self.until, self.act, self.done = until, act, False

    def _on_rollout_start(self) -> None:
        steps = self.model.num_timesteps
        self.done = steps > 0 and steps % CHECK_EVERY == 0 and self.until(self.act)

    def _on_step(self) -> bool:
        return not self.done


def settings(workload: Workload) -> dict[str, Any]:
    network = {
        "net_arch": list(workload.hidden_sizes),
        "activation_fn": {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[workload.activation],
    }
    common = {"learning_rate": workload.lr, "gamma": workloads.GAMMA, "policy_kwargs": network}
    clip = workloads.GRADIENT_CLIP[workload.algorithm]
    on_policy = {
        "n_steps": workload.steps,
        "gae_lambda": workloads.GAE_LAMBDA,
        "vf_coef": workloads.VALUE_WEIGHT,
        "max_grad_norm": clip,
    }
    off_policy = {
        "buffer_size": workload.capacity,
        "learning_starts": workload.random_steps - 1,  # it waits for more than this
        "batch_size": workload.batch_size,
        "train_freq": workload.steps,
        "gradient_steps": workload.updates,
    }
    own = {
        "PPO": {
            "n_epochs": workload.epochs,
            "batch_size": workload.batch_size,
            "clip_range": workloads.CLIP_RANGE,
        },
        "A2C": {"use_rms_prop": False},
        "DQN": {
            "max_grad_norm": clip,
            "target_update_interval": workload.cycle_steps,
            "exploration_fraction": workloads.EXPLORATION_SHARE,
            "exploration_final_eps": workloads.FINAL_EPSILON,
        },
        "SAC": {"tau": workloads.TARGET_TAU},
    }
    return common | (on_policy if workload.on_policy else off_policy) | own[workload.algorithm]


def train(workload: Workload, seed: int, until: Until | None = None) -> Trained:
    envs = make_vec_env(workload.env, workload.num_envs, seed, env_kwargs={"render_mode": None})
    algorithm = getattr(stable_baselines3, workload.algorithm)
    model = algorithm("MlpPolicy", envs, seed=seed, device="cpu", **settings(workload))

    def act(observation: Any, greedy: bool) -> Any:
        return model.predict(observation, deterministic=greedy)[0]

    start = time.perf_counter()
    model.learn(workload.total_steps, callback=StopWhen(until, act) if until else None)
    seconds = time.perf_counter() - start

    optimizer = (model.actor if workload.algorithm == "SAC" else model.policy).optimizer
    weights = [weight for name, weight in model.policy.named_parameters() if "target" not in name]
    if workload.algorithm == "SAC":
        weights.append(model.log_ent_coef)
    return Trained(
        act=act,
        seconds=seconds,
        steps=model.num_timesteps,
        updates=int(next(iter(optimizer.state.values()))["step"]),
        parameters=sum(weight.numel() for weight in weights),
    )
