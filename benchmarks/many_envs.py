"""Learning curves on EnvPool's MuJoCo tasks, by us and by rsl_rl. Each call prints one as JSON.

python -m benchmarks.many_envs LEARNER TASK STEPS SEED [OPTION ...]

Both libraries step the same pool, and are scored greedily on the same episodes of another.
"""

import contextlib
import io
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import envpool
import numpy as np
import torch

from benchmarks.locomotion import LAYERS

ENVS, EPISODES, POINTS = 256, 16, 10
SAC_UPDATES = 8
"""For each step of the pool, as in sac/locomotion.yaml."""

Curve = list[tuple[int, int]]
"""Env steps, and the mean return after them."""


def score(task: str, act: Callable[[np.ndarray], np.ndarray]) -> int:
    pool = envpool.make_gymnasium(task, num_envs=EPISODES, num_threads=1, seed=10**6)
    (seen, _), returns, is_running = pool.reset(), np.zeros(EPISODES), np.ones(EPISODES, bool)
    while is_running.any():
        seen, rewards, terminated, truncated, _ = pool.step(act(seen))
        returns += rewards * is_running
        is_running &= ~(terminated | truncated)
    return round(returns.mean())


def ours(config: str, task: str, steps: int, seed: int, *options: str) -> Curve:
    import lightning

    import rl_lightning

    curve: Curve = []

    class Scores(lightning.Callback):
        def on_report(self, trainer: Any, algorithm: Any, metrics: Any) -> None:
            if algorithm.env_steps >= (len(curve) + 1) * steps / POINTS:
                curve.append((algorithm.env_steps, score(task, algorithm.policy.act_batch)))

    env = {"id": task, "backend": "envpool", "num_envs": ENVS, "kwargs": {"num_threads": 1}}
    words = [
        *("--config", config, f"--model.env={json.dumps(env)}", f"--seed_everything={seed}"),
        *(f"--model.total_steps={steps}", "--model.evaluation.every=null"),
        *("--trainer.logger=false", "--trainer.enable_checkpointing=false", *options),
    ]
    rl_lightning.train(rl_lightning.load_config(words), callbacks=[Scores()], quiet=True)
    return curve


class AsVecEnv:
    """A pool that resets within the step, as rsl_rl needs."""

    def __init__(self, task: str, seed: int) -> None:
        self._pool = envpool.make_gymnasium(task, num_envs=ENVS, num_threads=1, seed=seed)
        self.num_envs, self.num_actions = ENVS, self._pool.action_space.shape[0]
        self.device, self.cfg, self.max_episode_length = "cpu", {}, 1_000

    @staticmethod
    def grouped(observations: np.ndarray) -> Any:
        from tensordict import TensorDict

        return TensorDict({"state": torch.tensor(observations).float()}, [len(observations)])

    def get_observations(self) -> Any:
        return self.grouped(self._pool.reset()[0])

    def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
        seen, rewards, terminated, truncated, _ = self._pool.step(actions.clamp(-1, 1).numpy())
        extras = {"time_outs": torch.tensor(truncated & ~terminated)}
        extras["final_obs"] = self.grouped(seen)
        if (ended := terminated | truncated).any():
            seen[ended] = self._pool.reset(np.flatnonzero(ended).astype(np.int32))[0]
        return self.grouped(seen), torch.tensor(rewards).float(), torch.tensor(ended), extras


def _rsl_rl_config(algorithm: str) -> dict[str, Any]:
    """Its own defaults. SAC gets our batch size, updates and widths, so the work is equal."""
    network: dict[str, Any] = {"hidden_dims": LAYERS, "obs_normalization": True}
    if algorithm == "PPO":
        own, steps = {"rnd_cfg": None}, 24
        actor = network | {"distribution_cfg": {"class_name": "GaussianDistribution"}}
        critic = network | {"class_name": "MLPModel"}
    else:
        own = {"num_updates": SAC_UPDATES * (steps := 8), "batch_size": ENVS}
        own |= {"num_warmup_transitions": 10_000, "replay_buffer_capacity": 2_000_000}
        blocks = {"class_name": "ResidualMLP", "hidden_dim": 128}
        actor = {"distribution_cfg": {"class_name": "SquashedGaussianDistribution"}}
        actor["network_cfg"] = blocks | {"num_blocks": 1, "expansion": 1}
        critic = {"class_name": "QMLPModel"}
        critic["network_cfg"] = blocks | {"num_blocks": 1, "expansion": 2}
    return {
        "num_steps_per_env": steps,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["state"], "critic": ["state"]},
        "algorithm": own | {"class_name": algorithm, "symmetry_cfg": None},
        "actor": actor | {"class_name": "MLPModel"},
        "critic": critic,
    }


def rsl_rl(algorithm: str, task: str, steps: int, seed: int) -> Curve:
    from rsl_rl import runners

    torch.manual_seed(seed)
    config, curve = _rsl_rl_config(algorithm), Curve()
    iteration_steps = ENVS * config["num_steps_per_env"]
    done = 0

    def act(observations: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return policy(AsVecEnv.grouped(observations)).clamp(-1, 1).numpy()

    def after_iteration(*_: Any) -> None:
        nonlocal done
        if (done := done + iteration_steps) >= (len(curve) + 1) * steps / POINTS:
            runner.alg.eval_mode()
            curve.append((done, score(task, act)))
            runner.alg.train_mode()

    with contextlib.redirect_stdout(io.StringIO()):
        kind = runners.OnPolicyRunner if algorithm == "PPO" else runners.OffPolicyRunner
        runner = kind(AsVecEnv(task, seed), config, None, "cpu")
        policy = runner.alg.get_policy()
        runner.iteration_callbacks.append(after_iteration)
        runner.learn(-(-steps // iteration_steps))
    return curve


if __name__ == "__main__":
    learner, name, budget, first, *flags = sys.argv[1:]
    torch.set_num_threads(1)
    measure = ours if learner.endswith(".yaml") else rsl_rl
    points = measure(learner, name, int(budget), int(first), *flags)
    print(json.dumps({"curve": points, "minutes": round(time.process_time() / 60, 1)}))
