"""The usual locomotion recipes, by us and by rsl_rl. Each call times one thing and prints JSON.

Rates leave out the first iterations, in which both libraries compile.
"""

import contextlib
import io
import json
import sys
import time
from typing import Any

import torch

from benchmarks.joints import JOINTS, Joints

LAYERS = [512, 256, 128]
STEPS = {"PPO": 24, "SAC": 8}
"""Of each env in an iteration."""
WARM_UP_CALLS = 240
RSL_RL_SETTINGS = {
    "PPO": ("tf32", "tf32 compile", "bf16 compile"),
    "SAC": ("tf32 graph", "bf16 compile graph"),
}


def _now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _megabytes(device: str) -> float | None:
    return torch.cuda.max_memory_reserved() / 2**20 if device == "cuda" else None


def our_config(algorithm: str, device: str, envs: int, calls: int) -> dict[str, Any]:
    network = {"hidden_sizes": LAYERS, "activation": "elu", "normalize_observations": True}
    rollout = {"steps": 24, "epochs": 5, "minibatch_size": 6 * envs, "normalize_returns": True}
    replay = {"capacity": 2000 * envs, "batch_size": 2 * envs, "warmup_steps": 10 * envs}
    own = {
        "PPO": {"value_weight": 1.0, "rollout": rollout, "optimizer": {"lr": 1e-3}},
        "SAC": {
            "gamma": 0.98,
            "tau": 0.01,
            "replay": replay | {"steps": 8, "updates": 16, "n_steps": 3},
            "network": network | {"unit_free": True, "atoms": 101},
        },
    }
    env = {"factory": "benchmarks.joints.Joints", "kwargs": {"num_envs": envs}}
    settings = {"env": env, "total_steps": calls * envs, "network": network} | own[algorithm]
    return {
        "model": {"class_path": f"rl_lightning.{algorithm}", "init_args": settings},
        "trainer": {
            "accelerator": device,
            "gradient_clip_val": 1.0 if algorithm == "PPO" else None,
        },
    }


def ours(algorithm: str, device: str, envs: int, calls: int) -> dict[str, Any]:
    """With every default: evaluation, the verdict, MLflow and checkpoints."""
    import lightning

    import rl_lightning

    class Start(lightning.Callback):
        mark: tuple[float, int] | None = None

        def on_train_epoch_start(self, trainer: Any, model: Any) -> None:
            if self.mark is None and model.env_steps >= min(WARM_UP_CALLS, calls // 4) * envs:
                self.mark = _now(device), model.env_steps

    config = our_config(algorithm, device, envs, calls)
    run = rl_lightning.train(config, callbacks=[start := Start()], quiet=True)
    assert start.mark is not None
    rate = (run.env_steps - start.mark[1]) / (_now(device) - start.mark[0])
    result = {"rate": rate, "megabytes": _megabytes(device), "score": run.score}

    began = _now(device)
    scored = rl_lightning.evaluate(run.checkpoint, episodes=envs, trust_code=True)
    result["evaluate"] = envs * scored.mean_length / (_now(device) - began)
    policy = rl_lightning.load_policy(run.checkpoint).to(device)
    observations, _ = Joints(envs, device).reset()
    policy.act_batch(observations)
    began = _now(device)
    for _ in range(20):
        policy.act_batch(observations)
    return result | {"act_batch": 20 * envs / (_now(device) - began)}


def rsl_rl(algorithm: str, device: str, envs: int, calls: int, *options: str) -> dict[str, Any]:
    """With its logging, and no evaluation, as it has none."""
    from rsl_rl import runners
    from tensordict import TensorDict

    class AsVecEnv:
        def __init__(self) -> None:
            self.num_envs, self.num_actions, self.device, self.cfg = envs, JOINTS, device, {}
            self._env = Joints(envs, device)

        def get_observations(self) -> TensorDict:
            return TensorDict({"state": self._env.reset()[0]}, [envs])

        def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
            seen, rewards, terminated, truncated, info = self._env.step(actions)
            finals = TensorDict({"state": info["final_obs"]}, [envs])
            extras = {"time_outs": truncated & ~terminated, "final_obs": finals}
            return TensorDict({"state": seen}, [envs]), rewards, terminated | truncated, extras

    torch.set_float32_matmul_precision("high")
    is_ppo, steps = algorithm == "PPO", STEPS[algorithm]
    own = (
        {"entropy_coef": 0.0, "rnd_cfg": None}
        if is_ppo
        else {
            "num_warmup_transitions": 10 * envs,
            "replay_buffer_capacity": 2000 * envs,
            "batch_size": 2 * envs,
            "use_cuda_graph": "graph" in options and device == "cuda",
        }
    )
    network = {"hidden_dims": LAYERS, "activation": "elu", "obs_normalization": True}
    distribution = {"class_name": f"{'' if is_ppo else 'Squashed'}GaussianDistribution"}
    config = {
        "num_steps_per_env": steps,
        "save_interval": calls,
        "obs_groups": {"actor": ["state"], "critic": ["state"]},
        "torch_compile_mode": "default" if "compile" in options else None,
        "algorithm": own
        | {"class_name": algorithm, "symmetry_cfg": None, "use_mixed_precision": "bf16" in options},
        "actor": network | {"class_name": "MLPModel", "distribution_cfg": distribution},
        "critic": network | {"class_name": "MLPModel" if is_ppo else "QMLPModel"},
    }
    times: list[float] = []
    with contextlib.redirect_stdout(io.StringIO()):
        kind = runners.OnPolicyRunner if is_ppo else runners.OffPolicyRunner
        runner = kind(AsVecEnv(), config, "rsl_rl_logs", device)
        runner.iteration_callbacks.append(lambda *_: times.append(time.perf_counter()))
        runner.learn(calls // steps)
    timed = times[min(WARM_UP_CALLS, calls // 4) // steps :]
    rate = (len(timed) - 1) * steps * envs / (_now(device) - timed[0])
    return {"rate": rate, "megabytes": _megabytes(device)}


if __name__ == "__main__":
    library, name, place, size, length, *flags = sys.argv[1:]
    measure = {"ours": ours, "rsl_rl": rsl_rl}[library]
    print(json.dumps(measure(name, place, int(size), int(length), *flags)))
