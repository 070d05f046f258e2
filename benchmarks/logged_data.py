"""Trains the recipes for logged data beside their controls, and measures the memory that data
takes. Prints the tables of docs/results.md.

python -m benchmarks.logged_data [STUDY ...] [--seeds N] [--first_seed N]
"""

import contextlib
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, Trainer

from benchmarks.harness import ROOT, chosen_studies, print_table, progress, scratch_folder, train
from examples.controllers import record_datasets
from rl_lightning import BC, IQL, evaluate, load_config

Rows = Iterator[tuple[str, float]]
FIRST_EPISODE_SEED = 1_000_000
EPISODES = 50
UNWATCHED = "--model.evaluation.every=null"


class Evaluations(Callback):
    def __init__(self) -> None:
        self.returns: list[float] = []

    def on_report(self, trainer: Trainer, algorithm: Any, metrics: Mapping[str, float]) -> None:
        self.returns += [metrics["eval/mean_return"]] if "eval/mean_return" in metrics else []


def fit(name: str, seed: int, *overrides: str, watch: Evaluations | None = None) -> Path:
    words = ["--config", name, f"--seed_everything={seed}", *overrides]
    config = load_config(words if watch else [*words, UNWATCHED])
    return train(config, callbacks=[watch] if watch else []).checkpoint


def score(checkpoint: Path) -> float:
    return evaluate(checkpoint, episodes=EPISODES, seed=FIRST_EPISODE_SEED).mean_return


def cloning(seed: int, data: dict[str, float]) -> Rows:
    yield "the 10 episodes", data["cartpole"]
    clone = fit("recipes/cloning.yaml", seed)
    yield "the clone, before any env step", score(clone)
    for name, overrides in {
        "PPO from the clone": [f"--init_from={clone}"],
        "the same without the cloning term": [f"--init_from={clone}", "--model.data=null"],
        "PPO from scratch": ["--model.data=null"],
    }.items():
        watch = Evaluations()
        yield name, score(fit("recipes/after_cloning.yaml", seed, *overrides, watch=watch))
        yield f"{name}: its worst evaluation", min(watch.returns)


def offline(seed: int, data: dict[str, float]) -> Rows:
    yield "the data's mean", (data["pendulum_random"] + data["pendulum_middling"]) / 2
    yield "its middling half", data["pendulum_middling"]
    yield "IQL", score(fit("recipes/offline.yaml", seed))
    sources = "--model.data.source=[data/pendulum_random.npz, data/pendulum_middling.npz]"
    alike = sources, "--model.env.id=Pendulum-v1", "--model.total_steps=4_000"
    yield "BC on the same data", score(fit("bc.yaml", seed, *alike))


def gail(seed: int, data: dict[str, float]) -> Rows:
    yield "the 20 episodes", data["pendulum"]
    yield "GAIL", score(fit("recipes/gail.yaml", seed))
    random_play = "--model.data.source=data/pendulum_random.npz"
    yield "GAIL on random episodes", score(fit("recipes/gail.yaml", seed, random_play))


def demonstrations(seed: int, data: dict[str, float]) -> Rows:
    yield "the 5 episodes", data["mountain_car"]
    yield "SAC with them", score(fit("recipes/demonstrations.yaml", seed))
    yield "SAC alone", score(fit("recipes/demonstrations.yaml", seed, "--model.data=null"))


STUDIES = {study.__name__: study for study in (cloning, offline, gail, demonstrations)}


def run_study(name: str, seeds: range) -> None:
    """Each seed records data of its own."""
    scores: dict[str, list[float]] = defaultdict(list)
    with scratch_folder() as folder, contextlib.chdir(folder):
        for seed in seeds:
            for old in Path("data").glob("*.npz"):
                old.unlink()
            for row, value in STUDIES[name](seed, record_datasets(seed)):
                progress(f"{name}, seed {seed}: {row} {value:.1f}")
                scores[row].append(value)
    rows = (
        [row, f"{statistics.mean(each):.1f}", ", ".join(f"{value:.1f}" for value in each)]
        for row, each in scores.items()
    )
    print_table([name, "Mean return", "By seed"], rows)


def write_steps(path: str, steps: int, shape: tuple[int, ...], dtype: type) -> int:
    """Episodes of 1,000 steps. Returns the bytes of the arrays, which are all that each needs."""
    rng = np.random.default_rng(0)
    observations = rng.integers(256, size=(steps + 1, *shape), dtype=np.uint8).astype(dtype)
    arrays = {"observations": observations[:-1], "actions": rng.random((steps, 3), np.float32)}
    if dtype is np.float32:
        arrays |= {
            "rewards": rng.random(steps, np.float32),
            "next_observations": observations[1:],
            "terminations": np.zeros(steps, bool),
            "truncations": np.arange(steps) % 1_000 == 999,
        }
    np.savez(path, **arrays)
    return sum(array.nbytes for array in arrays.values())


def resident_bytes(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(key)).split()[1])


def print_added_memory(algorithm: str, warm_up: str, source: str) -> None:
    """The peak of reading and training, above what a run on a little data has left resident."""

    def run(data: str) -> None:
        model = {"BC": BC, "IQL": IQL}[algorithm](data=data, total_steps=20)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        Trainer(accelerator="cpu", enable_model_summary=False, **quiet).fit(model)

    run(warm_up)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = resident_bytes("VmRSS")
    run(source)
    print(resident_bytes("VmHWM") - before)


def memory_rows() -> Iterator[list[str]]:
    kinds = {"IQL": ("11 floats", (11,), np.float32), "BC": ("32×32 pixels", (32, 32), np.uint8)}
    for algorithm, (label, shape, dtype) in kinds.items():
        write_steps("little.npz", 5_000, shape, dtype)
        for steps in (100_000, 1_000_000):
            size = write_steps("steps.npz", steps, shape, dtype)
            files = [str(Path(name).absolute()) for name in ("little.npz", "steps.npz")]
            call = f"import {__spec__.name} as it; it.print_added_memory{(algorithm, *files)}"
            done = subprocess.run(
                [sys.executable, "-c", call], cwd=ROOT, capture_output=True, text=True, check=True
            )
            added = int(done.stdout)
            megabytes = (f"{each / 1e6:,.1f}" for each in (size, added))
            yield [f"{algorithm}, {label}", f"{steps:,}", *megabytes, f"{added / size:.2f}"]


def main() -> None:
    names, seeds = chosen_studies([*STUDIES, "memory"], __doc__)
    for name in names:
        if name in STUDIES:
            run_study(name, seeds)
            continue
        with scratch_folder() as folder, contextlib.chdir(folder):
            print_table(["Run", "Steps", "Data, MB", "Added peak, MB", "Ratio"], memory_rows())


if __name__ == "__main__":
    main()
