"""A contender's process: reads jobs and writes their results, one JSON line each.

It runs in the contender's own Python environment, so that all are measured by the same code.
"""

import importlib
import json
import os
import re
import resource
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

from benchmarks.contenders.interface import Act
from benchmarks.workloads import Workload

EPISODES = 10
SOLVED = 475
SOLVE_LIMIT = 512_000
ACT_CALLS = 2000


def peak_megabytes() -> float:
    # getrusage would count the parent's memory at the time of the fork.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def mean_return(env_id: str, act: Act, greedy: bool) -> float:
    env, total = gymnasium.make(env_id), 0.0
    for episode in range(EPISODES):
        observation, _ = env.reset(seed=10_000 + episode)
        done = False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(act(observation, greedy))
            total += float(reward)
            done = terminated or truncated
    return total / EPISODES


def warm_up(contender: ModuleType, workload: Workload, seed: int) -> dict[str, Any]:
    start = time.perf_counter()
    contender.train(workload.scaled(0), seed)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "megabytes": peak_megabytes(), "version": contender.VERSION}


def prepare(contender: ModuleType, workload: Workload, seed: int) -> dict[str, Any]:
    seconds = contender.train(workload.scaled(0), seed).seconds_preparing
    return {
        "seconds": seconds,
        "megabytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024,
    }


def train(contender: ModuleType, workload: Workload, seed: int) -> dict[str, Any]:
    trained = contender.train(workload, seed)
    return {
        "seconds": trained.seconds,
        "steps": trained.steps,
        "updates": trained.updates,
        "parameters": trained.parameters,
        "megabytes": peak_megabytes(),
        "return": mean_return(workload.env, trained.act, greedy=workload.algorithm == "DQN"),
    }


def solve(contender: ModuleType, workload: Workload, seed: int) -> dict[str, Any]:
    solved_at = None

    def solved(act: Act) -> bool:
        nonlocal solved_at
        if mean_return(workload.env, act, greedy=True) >= SOLVED:
            solved_at = time.time()
        return solved_at is not None

    workload = replace(workload, cycles=SOLVE_LIMIT // workload.cycle_steps)
    trained = contender.train(workload, seed, until=solved)
    return {
        "solved_at": solved_at,
        "steps": trained.steps,
    }


def latency(contender: ModuleType, workload: Workload, seed: int) -> dict[str, Any]:
    act = contender.train(workload.scaled(0), seed).act
    observation, _ = gymnasium.make(workload.env).reset(seed=seed)

    def seconds(greedy: bool) -> float:
        start = time.perf_counter()
        act(observation, greedy)
        return time.perf_counter() - start

    return {
        mode: statistics.median(seconds(mode == "greedy") for _ in range(ACT_CALLS))
        for mode in ("greedy", "sampled")
    }


JOBS = {"warm_up": warm_up, "prepare": prepare, "train": train, "solve": solve, "latency": latency}


def main(name: str) -> None:
    # Whatever a library prints goes to the log, not into the results.
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    contender = importlib.import_module(f"benchmarks.contenders.{name}")
    for line in sys.stdin:
        job, fields, seed = json.loads(line)
        workload = Workload(**fields | {"hidden_sizes": tuple(fields["hidden_sizes"])})
        print(json.dumps(JOBS[job](contender, workload, seed)), file=results, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
