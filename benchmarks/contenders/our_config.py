"""A workload as a config for `fit`."""

from typing import Any

from benchmarks import workloads
from benchmarks.workloads import Workload


def settings(workload: Workload) -> dict[str, Any]:
    common = {
        "env": {
            "id": workload.env,
            "num_envs": workload.num_envs,
            "compiled": workload.compiled,
        },
        "total_steps": workload.total_steps,
        "gamma": workloads.GAMMA,
        "network": {
            "hidden_sizes": list(workload.hidden_sizes),
            "activation": workload.activation,
            "normalize_observations": False,
            "unit_free": False,
        },
        "optimizer": {"name": "Adam", "lr": workload.lr},
        "evaluation": {"every": None},
        "runtime": {"epoch_steps": 4096},
    }
    rollout = {
        "steps": workload.steps,
        "epochs": workload.epochs,
        "minibatch_size": workload.batch_size,
        "gae_lambda": workloads.GAE_LAMBDA,
        "normalize_advantages": workload.algorithm == "PPO",
        "normalize_returns": False,
        "scale_rewards": False,
    }
    replay = {
        "capacity": workload.capacity,
        "warmup_steps": workload.random_steps,
        "batch_size": workload.batch_size,
        "steps": workload.steps,
        "updates": workload.updates,
        "n_steps": 1,
    }
    on_policy = {"rollout": rollout, "value_weight": workloads.VALUE_WEIGHT}
    epsilon = {
        "start": 1.0,
        "end": workloads.FINAL_EPSILON,
        "fraction": workloads.EXPLORATION_SHARE,
    }
    own = {
        "PPO": {"clip_range": workloads.CLIP_RANGE},
        "A2C": {},
        "DQN": {"double": False, "target_every": workload.cycle_steps, "epsilon": epsilon},
        "SAC": {"tau": workloads.TARGET_TAU},
    }
    return (
        common | (on_policy if workload.on_policy else {"replay": replay}) | own[workload.algorithm]
    )


def config(workload: Workload, seed: int) -> dict[str, Any]:
    clip = workloads.GRADIENT_CLIP[workload.algorithm]
    return {
        "seed_everything": seed,
        "model": {
            "class_path": f"rl_lightning.{workload.algorithm}",
            "init_args": settings(workload),
        },
        "trainer": {"accelerator": "cpu", "gradient_clip_val": clip},
    }
