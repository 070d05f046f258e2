"""What batched simulators and env workers give: rates of collection, growth, and a whole run."""

import argparse
import contextlib
import logging
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch

import rl_lightning
from benchmarks import harness
from rl_lightning.experience.collect.collector import Collector

REPEATS = 7
CHEETAH = {"id": "HalfCheetah-v5", "num_envs": 8}
POOL = CHEETAH | {"backend": "envpool"}
POINT_MASS = {"id": "examples.point_mass:PointMass-v0", "num_envs": 4096}
PIXELS = {"hidden_sizes": [], "shared": True}
# The env, the network, and the steps of a rollout.
BATCHES: dict[str, tuple[dict[str, Any], dict[str, Any], int]] = {
    "EnvPool HalfCheetah, 8 envs": (POOL, {}, 256),
    "EnvPool Pong, 8 envs": (POOL | {"id": "Pong-v5"}, PIXELS, 64),
    "ALE Pong, 8 envs": ({"id": "ALE/Pong-v5", "backend": "vector", "num_envs": 8}, PIXELS, 64),
    "PointMass in torch, 4,096 envs": (POINT_MASS, {}, 16),
}
GROWING = {
    "PointMass in torch": POINT_MASS,
    "EnvPool HalfCheetah": POOL | {"num_envs": 64},
    "Gymnasium's vector CartPole": {"id": "CartPole-v1", "backend": "vector", "num_envs": 1024},
}


def ppo(env: dict[str, Any], **settings: Any) -> rl_lightning.PPO:
    lightning.seed_everything(0, verbose=False)
    defaults = {"total_steps": 1, "evaluation": {"every": None}, "runtime": {"compile": False}}
    return rl_lightning.PPO(env=env, **defaults | settings)


def open_collector(model: rl_lightning.PPO) -> contextlib.closing[Collector]:
    return contextlib.closing(
        Collector(model.policy, model.env, model.env_info, model.env_layout(), seed=0)
    )


def seconds_of(work: Callable[[], Any], clock: Callable[[], float]) -> float:
    began = clock()
    work()
    return clock() - began


def workers(clock: Callable[[], float]) -> Iterator[list[str]]:
    rates: list[float] = []
    for count in (0, 1, 2):
        with open_collector(ppo(CHEETAH | {"workers": count})) as collector:
            times = [seconds_of(lambda: collector.collect(256), clock) for _ in range(REPEATS + 1)]
        rates.append(256 * 8 / statistics.median(times[1:]))
        yield [str(count), f"{rates[-1]:,.0f}", f"{rates[-1] / rates[0]:.2f}"]


class Stopwatch:
    """Adds up the time that is spent inside one method of an object."""

    def __init__(self, owner: Any, method: str, clock: Callable[[], float]) -> None:
        self._call, self._clock, self.seconds = getattr(owner, method), clock, 0.0
        setattr(owner, method, self)

    def __call__(self, *arguments: Any) -> Any:
        began = self._clock()
        result = self._call(*arguments)
        self.seconds += self._clock() - began
        return result


def collection(clock: Callable[[], float]) -> Iterator[list[str]]:
    """By turns: a rollout, then the bare simulator with the same actions."""
    for title, (env, network, steps) in BATCHES.items():
        model = ppo(env, network=network)
        with open_collector(model) as collector:
            on_device = model.env_info.device is not None
            acting = (model.policy, "forward") if on_device else (collector.actor, "act")
            forward, simulator = Stopwatch(*acting, clock), collector.rank_envs.batch().simulator
            actions, bare, ours = model.policy.actions, [], []
            for _ in range(3 * REPEATS):
                began, forward.seconds = clock(), 0.0
                rollout = collector.collect(steps)
                collector.take_metrics()
                ours.append(clock() - began - forward.seconds)
                taken = [
                    actions.unpack_batch(actions.values(raw)) for raw in np.asarray(rollout.actions)
                ]
                taken = list(map(simulator.as_native, taken))
                began = clock()
                for batch in taken:
                    simulator.env.step(batch)
                bare.append(clock() - began)
        own, collected = (steps * collector.num_envs / statistics.median(t) for t in (bare, ours))
        yield [title, f"{own:,.0f}", f"{collected:,.0f}", f"{collected / own:.0%}"]


def _megabytes(entry: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(entry)) / 1024


def _fit_iterations(env: dict[str, Any], clock: Callable[[], float]) -> tuple[float, float]:
    """Seconds, and the growth of peak memory, for six iterations of PPO."""
    before, rows = _megabytes("VmRSS"), 16 * env["num_envs"]
    rollout = {"steps": 16, "epochs": 1, "minibatch_size": 1024}
    model = ppo(env, total_steps=6 * rows, rollout=rollout)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", enable_model_summary=False, **quiet)
    return seconds_of(lambda: trainer.fit(model), clock), _megabytes("VmHWM") - before


def _quieten() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)


def growth(clock: Callable[[], float]) -> Iterator[list[str]]:
    for title, env in GROWING.items():
        results = []
        for count in (env["num_envs"], 10 * env["num_envs"]):
            # A fork could inherit a lock that one of EnvPool's threads holds.
            with multiprocessing.get_context("spawn").Pool(1, _quieten) as pool:
                pool.apply(_fit_iterations, (env | {"num_envs": 2}, clock))  # which loads all code
                results.append(pool.apply(_fit_iterations, (env | {"num_envs": count}, clock)))
        (seconds, memory), (more_seconds, more_memory) = results
        sizes = f"{env['num_envs']:,} to {10 * env['num_envs']:,}"
        yield [title, sizes, f"{more_seconds / seconds:.1f}", f"{more_memory / memory:.1f}"]


def learning(clock: Callable[[], float], seeds: int) -> Iterator[list[str]]:
    """Both policies are scored on Gymnasium's HalfCheetah."""
    for name in ("ppo/half_cheetah.yaml", "ppo/half_cheetah_envpool.yaml"):
        seconds, returns = [], []
        for seed in range(100, 100 + seeds):
            options = [f"--seed_everything={seed}", "--model.evaluation.every=null"]
            config = rl_lightning.load_config(
                ["--config", name, "--trainer.logger=false", *options]
            )
            began = clock()
            checkpoint = rl_lightning.train(config, quiet=True).checkpoint
            seconds.append(clock() - began)
            returns.append(rl_lightning.evaluate(checkpoint, CHEETAH, episodes=10).mean_return)
        scores = ", ".join(f"{each:,.0f}" for each in returns)
        yield [name, scores, f"{statistics.median(seconds):.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ("growth", "workers", "collection", "learning")
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--seeds", type=harness.positive, default=1, help="of each learning run")
    parser.add_argument(
        "--cpu_time", action="store_true", help="of this process, on a busy machine"
    )
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])
    _quieten()
    tables = {
        "growth": (("Simulator", "Envs", "× time", "× memory"), growth(clock)),
        "workers": (("`env.workers`", "Steps/s", "× one process"), workers(time.perf_counter)),
        "collection": (
            ("Simulator", "Alone, steps/s", "Collected, steps/s", "Share"),
            collection(clock),
        ),
        "learning": (("Config", "Return of each seed", "Seconds"), learning(clock, options.seeds)),
    }
    with harness.scratch_folder() as folder, contextlib.chdir(folder):
        for part in options.only:
            harness.print_table(*tables[part])


if __name__ == "__main__":
    main()
