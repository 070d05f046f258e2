"""What each fast path earns: a packaged config's training time without it, over that with it."""

import argparse
import contextlib
import logging
import time
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import lightning
import torch

import rl_lightning
from benchmarks import harness

EAGER, COMPILED = "--model.runtime.compile=false", "--model.runtime.compile=true"


class FastPath(NamedTuple):
    title: str
    config: str
    steps: int
    flags: tuple[str, ...] = (EAGER,)
    flags_without: tuple[str, ...] = ()
    patch: tuple[str, Any] | None = None
    """What to replace under `rl_lightning`, and by what, where no setting switches the path off."""


def _unflattened(algorithm: Any) -> Any:
    algorithm.optimization = algorithm._make_optimization(flat_weights=False)
    return algorithm.optimization.optimizer


_TORCH_ACTOR = "experience.collect.rollout.why_not_compiled", lambda policy: "the benchmark"
_TORCH_MLP = "fast.mlp.is_plain_mlp", lambda network: False
_SEPARATE_WEIGHTS = "engine.stepping.Stepping.configure_optimizers", _unflattened

PATHS = [
    FastPath("Graph", "ppo.yaml", 40_000, (COMPILED,), (EAGER,)),
    FastPath(
        "Whole epochs",
        "ppo.yaml",
        40_000,
        patch=("engine.selection.who_counts_batches", lambda trainer: "the benchmark"),
    ),
    FastPath(
        "Compiled environment",
        "pqn/acrobot.yaml",
        40_000,
        (EAGER,),
        ("--model.env.compiled=false",),
    ),
    FastPath(
        "Fused rollout",
        "a2c.yaml",
        100_000,
        (COMPILED,),
        patch=("experience.collect.rollout._has_plain_actions", lambda actions: False),
    ),
    FastPath("Compiled actor", "ppo/hopper.yaml", 20_000, (COMPILED,), patch=_TORCH_ACTOR),
    FastPath("Compiled actor", "ppo/lunar_lander.yaml", 40_000, patch=_TORCH_ACTOR),
    FastPath("MLP node", "sac.yaml", 2_500, patch=_TORCH_MLP),
    FastPath("MLP node", "ppo.yaml", 40_000, patch=_TORCH_MLP),
    FastPath("Flat weights", "ppo.yaml", 40_000, patch=_SEPARATE_WEIGHTS),
    FastPath("Flat weights", "sac.yaml", 2_500, patch=_SEPARATE_WEIGHTS),
]


class Stopwatch(lightning.Callback):
    def on_train_start(self, trainer: lightning.Trainer, algorithm: Any) -> None:
        self._began = time.perf_counter()

    def on_train_end(self, trainer: lightning.Trainer, algorithm: Any) -> None:
        preparing = getattr(algorithm.updater, "seconds_preparing", 0.0)
        self.seconds = time.perf_counter() - self._began - preparing


def seconds(path: FastPath, seed: int, *, is_on: bool) -> float:
    flags = [f"--config={path.config}", f"--seed_everything={seed}", *path.flags]
    flags += [f"--model.total_steps={path.steps}", "--model.evaluation.every=null"]
    with contextlib.ExitStack() as stack:
        if not is_on:
            flags += path.flags_without
            if path.patch:
                stack.enter_context(mock.patch(f"rl_lightning.{path.patch[0]}", path.patch[1]))
        rl_lightning.train(
            rl_lightning.load_config(flags), callbacks=[watch := Stopwatch()], quiet=True
        )
    return watch.seconds


def rows(paths: list[FastPath], rounds: int) -> Iterator[list[str]]:
    for path in paths:
        # The first pair makes every first call, and is left out.
        pairs = [
            [seconds(path, seed, is_on=x) for x in (False, True)] for seed in range(rounds + 1)
        ]
        gains = [without / with_it for without, with_it in pairs[1:]]
        updates = "compiled" if COMPILED in path.flags else "eager"
        spread = f"{min(gains):.2f} to {max(gains):.2f}"
        yield [
            path.title,
            f"`{path.config}`",
            f"{path.steps:,}",
            updates,
            f"{median(gains):.2f}",
            spread,
        ]


def main() -> None:
    titles = list(dict.fromkeys(path.title for path in PATHS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", nargs="+", choices=titles, default=titles)
    parser.add_argument("--rounds", type=harness.positive, default=5, help="one seed each")
    args = parser.parse_args()
    harness.pin_to_one_core()
    torch.set_num_threads(1)  # torch is imported already
    logging.disable(logging.WARNING)
    header = "Path", "Config", "Steps", "Updates", "Times faster", "Range"
    with harness.scratch_folder() as folder, contextlib.chdir(folder):
        harness.print_table(header, rows([x for x in PATHS if x.title in args.paths], args.rounds))


if __name__ == "__main__":
    main()
