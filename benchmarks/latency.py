"""Microseconds for one action: `Policy.act` against Stable-Baselines3's `predict`."""

import argparse
from collections.abc import Iterator

from benchmarks import harness
from benchmarks.harness import Contender
from benchmarks.workloads import WORKLOADS

HEADER = ("Policy", "Action", "act µs", "SB3 predict µs", "Times faster")


def rows(ours: Contender, sb3: Contender) -> Iterator[list[str]]:
    for title in ("ppo-narrow", "sac"):
        act, predict = (contender.run("latency", WORKLOADS[title]) for contender in (ours, sb3))
        for mode in act:
            times = [f"{seconds[mode] * 1e6:.0f}" for seconds in (act, predict)]
            yield [title, mode, *times, f"{predict[mode] / act[mode]:.1f}"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    harness.python_for("sb3")
    harness.pin_to_one_core()
    with (
        harness.scratch_folder() as folder,
        Contender("ours", folder) as ours,
        Contender("sb3", folder) as sb3,
    ):
        harness.print_table(HEADER, rows(ours, sb3))


if __name__ == "__main__":
    main()
