"""Time and memory at ten times the envs, the rollout and the replay."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Contender
from benchmarks.workloads import DQN, NARROW, WIDE, Workload

HEADER = ("Workload", "Steps", "Seconds", "µs a step", "Peak MB", "MB above warm-up")

# Each size gets the same number of rollouts, or of steps that fill its replay once.
PPO = replace(WIDE, cycles=8)
REPLAY = replace(DQN, num_envs=64, steps=64, updates=8, idle_cycles=1, cycles=25, capacity=102_400)
CASES = {
    "PPO, 64 envs × 128 steps": PPO,
    "PPO, 640 envs × 128 steps": replace(PPO, num_envs=640, updates=160),
    "PPO, 64 envs × 1,280 steps": replace(PPO, steps=1280, updates=160),
    "DQN, replay of 102,400": REPLAY,
    "DQN, replay of 1,024,000": replace(REPLAY, cycles=250, capacity=1_024_000),
}


def smallest(workload: Workload) -> Workload:
    return NARROW if workload.on_policy else replace(REPLAY, capacity=3 * REPLAY.cycle_steps)


def rows(folder: Path) -> Iterator[list[str]]:
    for workload in (PPO, REPLAY):  # compiling takes memory, so fill numba's cache apart
        with Contender("ours", folder) as ours:
            ours.run("warm_up", workload)
    for title, workload in CASES.items():
        with Contender("ours", folder) as ours:
            before = ours.run("warm_up", smallest(workload))
            result = ours.run("train", workload)
        yield [
            title,
            f"{result['steps']:,}",
            f"{result['seconds']:.2f}",
            f"{result['seconds'] / result['steps'] * 1e6:.1f}",
            f"{result['megabytes']:,.0f}",
            f"{result['megabytes'] - before['megabytes']:,.0f}",
        ]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    harness.pin_to_one_core()
    with harness.scratch_folder() as folder:
        harness.print_table(HEADER, rows(folder))


if __name__ == "__main__":
    main()
