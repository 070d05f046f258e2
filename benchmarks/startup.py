"""Seconds from launching a process to a solved CartPole, and to build graphs, cold and warm."""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import harness
from benchmarks.harness import TITLES, Contender
from benchmarks.workloads import NARROW, WORKLOADS

LIBRARIES = ["ours", "sb3", "rejax"]
HEADER = ("Library", "Caches", "Seed", "Solved after s", "Steps")


def cache_variables(folder: Path) -> dict[str, str]:
    return {
        "NUMBA_CACHE_DIR": str(folder / "numba"),
        "RL_LIGHTNING_CACHE_DIR": str(folder / "graphs"),
        "JAX_COMPILATION_CACHE_DIR": str(folder / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def solve(name: str, caches: str, seed: int, folder: Path) -> list[str]:
    with Contender(name, folder, **cache_variables(folder)) as contender:
        result = contender.run("solve", NARROW, seed)

    def since_launch(moment: float | None, otherwise: str) -> str:
        return f"{moment - contender.launched_at:.1f}" if moment else otherwise

    return [
        TITLES[name],
        caches,
        str(seed),
        since_launch(result["solved_at"], "not solved"),
        f"{result['steps']:,}",
    ]


def rows(names: list[str], rounds: int, folder: Path) -> Iterator[list[str]]:
    for name in names:
        if name != "sb3":  # it compiles nothing
            yield solve(name, "cold", 0, folder)
    for seed in range(rounds):
        for name in names:
            yield solve(name, "none" if name == "sb3" else "warm", seed, folder)


def build_rows(folder: Path) -> Iterator[list[str]]:
    for title in ("ppo-narrow", "sac-small"):
        results = []
        for _ in ("cold", "warm"):
            with Contender("ours", folder, **cache_variables(folder)) as contender:
                results.append(contender.run("prepare", WORKLOADS[title]))
        cold, warm = results
        yield [
            title,
            f"{cold['seconds']:.0f}",
            f"{warm['seconds']:.1f}",
            f"{cold['megabytes']:,.0f}",
        ]


def seconds_to_import_lightning() -> float:
    start = time.perf_counter()
    # Leave without the interpreter's shutdown, which is no part of the import.
    code = "import os, lightning; os._exit(0)"
    subprocess.run([sys.executable, "-c", code], check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--rounds", type=harness.positive, default=3, help="one seed each")
    args = parser.parse_args()

    for name in args.libraries:
        harness.python_for(name)
    harness.pin_to_one_core()
    with harness.scratch_folder() as folder:
        harness.print_table(HEADER, rows(args.libraries, args.rounds, folder))
        if "ours" in args.libraries:
            header = ("Graphs of", "Cold s", "Warm s", "Builder's peak MB")
            harness.print_table(header, build_rows(folder))
    seconds = median(seconds_to_import_lightning() for _ in range(args.rounds))
    print(f"`import lightning` alone: {seconds:.1f} s")


if __name__ == "__main__":
    main()
