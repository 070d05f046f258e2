"""Env steps a second on one core, against Stable-Baselines3, rejax, SBX and RLtools."""

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import harness
from benchmarks.harness import TITLES, Contender
from benchmarks.workloads import WORKLOADS, Workload

HEADER = (
    "Workload",
    "Library",
    "Steps/s",
    "Range",
    "× SB3",
    "Return",
    "Peak MB",
    "Warm-up s",
    "Steps",
    "Updates",
    "Weights",
)
Result = dict[str, Any]


def can_run(name: str, workload: Workload) -> bool:
    if name == "rejax":
        return workload.algorithm == "PPO" and workload.compiled
    return name not in ("sbx", "rltools") or (workload.algorithm, *workload.hidden_sizes) == (
        "SAC",
        64,
        64,
    )


def race(
    workload: Workload, names: list[str], rounds: int, folder: Path
) -> tuple[dict[str, Result], dict[str, list[Result]]]:
    """Each contender's warm-up and rounds. They take turns, so that all meet the same drift."""
    with ExitStack() as stack:
        contenders, warm_ups = {}, {}
        for name in names:
            contenders[name] = stack.enter_context(Contender(name, folder))
            warm_ups[name] = contenders[name].run("warm_up", workload)
        results: dict[str, list[Result]] = {name: [] for name in names}
        for seed in range(rounds):
            for name, contender in contenders.items():
                results[name].append(contender.run("train", workload, seed))
    return warm_ups, results


def rows(args: argparse.Namespace, folder: Path, versions: dict[str, str]) -> Iterator[list[str]]:
    for title in args.workloads:
        workload = WORKLOADS[title].scaled(args.budget)
        able = [name for name in args.libraries if can_run(name, workload)]
        warm_ups, results = race(workload, able, args.rounds, folder)
        rates = {name: [run["steps"] / run["seconds"] for run in results[name]] for name in able}
        for name in able:
            versions[name] = warm_ups[name]["version"]
            rate, first = median(rates[name]), results[name][0]
            yield [
                title,
                TITLES[name],
                f"{rate:,.0f}",
                f"{min(rates[name]):,.0f} to {max(rates[name]):,.0f}",
                f"{rate / median(rates['sb3']):.2f}" if "sb3" in able else "",
                f"{median(run['return'] for run in results[name]):.0f}",
                f"{first['megabytes']:,.0f}",
                f"{warm_ups[name]['seconds']:.1f}",
                *(
                    f"{first[count]:,}" if first[count] else ""
                    for count in ("steps", "updates", "parameters")
                ),
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--libraries", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--rounds", type=harness.positive, default=3, help="one seed each")
    parser.add_argument("--budget", type=float, default=1.0, help="factor on the steps of a round")
    parser.add_argument("--eager", action="store_true", help="leave our updates uncompiled")
    args = parser.parse_args()
    os.environ["BENCHMARK_COMPILE"] = "false" if args.eager else "true"

    for name in args.libraries:
        harness.python_for(name)
    harness.pin_to_one_core()
    versions: dict[str, str] = {}
    with harness.scratch_folder() as folder:
        harness.print_table(HEADER, rows(args, folder, versions))
    print("; ".join(f"{TITLES[name]} {version}" for name, version in versions.items()))


if __name__ == "__main__":
    main()
