"""All that a GPU host should be tried on, with no network: checks, rsl_rl beside us, and sizes.

Each job is a process of its own, so one failure does not hide the rest. The checks take at most 15
minutes. The comparison needs `pip install rsl-rl-lib==6.1.0`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks import harness

TOTAL_SECONDS, TEST_SECONDS, TRAINING_SECONDS = 900, 400, 8
PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
ALGORITHM_TESTS = "tests/algorithms/test_every_algorithm.py"
GRAPH_TESTS = "tests/engine/graphs/test_cuda_graphs.py"
# By title: the file, the tests to run on a GPU, and those that stand in for them on the CPU.
TESTS = {
    "Every algorithm trains and resumes": (ALGORITHM_TESTS, "cuda", "resume and a2c and not cuda"),
    "Graphs match eager steps": (GRAPH_TESTS, "test_cuda_graphs_learn", "as_graphs and td3"),
}
# By device: the envs and simulator calls of each comparison, and the sizes to time.
WORK = {
    "cuda": {"PPO": (4096, 9600), "SAC": (1024, 4000)},
    "cpu": {"PPO": (16, 960), "SAC": (16, 320)},
}
SIZES = {"cuda": (256, 4096, 32768), "cpu": (64,)}
JOB_SECONDS = 400
PARTS = ("checks", "rsl_rl", "sizes")
_INTERFACES = ("rate", "evaluate", "act_batch")


class Row(NamedTuple):
    check: str
    passed: bool
    result: str


def trainings(device: str) -> dict[str, list[str]]:
    """By title, the flags of `fit`."""
    envs, pixels, width, batch = (4096, 64, 1024, 1024) if device == "cuda" else (64, 36, 32, 32)
    tasks = {
        f"PPO, tensor simulator of {envs:,} envs": [
            "--config=ppo/point_mass.yaml",
            f"--model.env.num_envs={envs}",
        ],
        f"PPO, images of {pixels}×{pixels}": [
            "--config=ppo.yaml",
            "--model.env.id=examples.catch:Catch-v0",
            f"--model.env.kwargs.size={pixels}",
            f"--model.rollout={{epochs: 1, steps: {batch // 8}}}",
        ],
        f"SAC, 2 layers of {width:,}": [
            "--config=sac.yaml",
            f"--model.network.hidden_sizes=[{width}, {width}]",
            f"--model.replay={{batch_size: {batch}, warmup_steps: 50}}",
            "--model.runtime.epoch_steps=100",
        ],
    }
    eager = "--model.runtime.compile=false"
    jobs = {
        f"{title}, {precision}": [*flags, eager, f"--trainer.precision={precision}"]
        for title, flags in tasks.items()
        for precision in PRECISIONS
    }
    simulator, _, sac = tasks
    jobs[f"{simulator}, resumed"] = [*jobs[f"{simulator}, {PRECISIONS[0]}"], "--ckpt_path=0.ckpt"]
    jobs[f"{sac}, as one graph"] = [*tasks[sac], "--model.runtime.compile=true"]
    for precision in PRECISIONS[:2]:
        flags = ["--model.runtime.compile=true", f"--trainer.precision={precision}"]
        jobs[f"{simulator}, {precision}, as graphs"] = [*tasks[simulator], *flags]
    return jobs


def train_one(device: str, number: int) -> str:
    """Trains for some seconds, evaluates, and keeps the checkpoint as NUMBER.ckpt."""
    import lightning
    import torch

    import rl_lightning

    class Pace(lightning.Callback):
        """The first epoch makes every first call, and is left out."""

        def __init__(self) -> None:
            self.rates: list[float] = []
            self.first_step = 0

        def on_report(self, trainer: Any, algorithm: Any, metrics: dict[str, float]) -> None:
            assert algorithm.policy.device.type == device, f"trained on {algorithm.policy.device}"
            if not self.rates:
                self.began, self.first_step = time.monotonic(), algorithm.env_steps
            self.rates.append(metrics["time/steps_per_second"])
            self.updater = type(algorithm.updater).__name__
            is_time = device == "cpu" or time.monotonic() - self.began > TRAINING_SECONDS
            trainer.should_stop |= is_time and len(self.rates) > 1

    flags = [*list(trainings(device).values())[number], f"--trainer.accelerator={device}"]
    flags += ["--model.total_steps=1e10", "--model.evaluation.every=null"]
    flags += ["--model.runtime.epoch_steps=100"] if device == "cpu" else []
    run = rl_lightning.train(
        rl_lightning.load_config(flags), callbacks=[pace := Pace()], quiet=True
    )
    assert "--model.runtime.compile=true" not in flags or pace.updater == "TracedUpdater"
    Path(f"{number}.ckpt").write_bytes(run.checkpoint.read_bytes())
    score = rl_lightning.evaluate(run.checkpoint, episodes=5, trust_code=True).mean_return
    memory = f", {torch.cuda.max_memory_allocated() / 2**20:,.0f} MB" if device == "cuda" else ""
    steps = f"steps {pace.first_step:,} to {run.env_steps:,}"
    return f"{median(pace.rates[1:]):,.0f} steps/s, {steps}, return {score:.3g}{memory}"


def run_check(check: str, command: list[str], folder: Path, seconds: float) -> Row:
    path = os.pathsep.join([str(harness.ROOT), os.environ.get("PYTHONPATH", "")])
    try:
        done = subprocess.run(
            [sys.executable, "-m", *command],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
            timeout=max(seconds, 0.1),
        )
    except subprocess.TimeoutExpired:
        return Row(check, False, f"stopped after {max(seconds, 0):.0f} s")
    last = (done.stdout.strip() or done.stderr.strip() or "no output").splitlines()[-1]
    # Pytest also succeeds if it skips every test. The graph gives way to eager updates with a note.
    passed = (
        done.returncode == 0
        and " skipped" not in last
        and not re.search("eagerly|not fused", done.stderr)
    )
    if not passed:
        harness.progress(f"== {check}\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return Row(check, passed, last[:200].replace("|", "/"))


def run_checks(device: str, folder: Path) -> Iterator[Row]:
    deadline = time.monotonic() + TOTAL_SECONDS

    def test(title: str) -> Row:
        file, on_gpu, on_cpu = TESTS[title]
        command = ["pytest", "-q", "--tb=short", file, "-k", on_gpu if device == "cuda" else on_cpu]
        return run_check(title, command, harness.ROOT, TEST_SECONDS)

    with ThreadPoolExecutor() as pool:  # these are not timed
        yield from pool.map(test, TESTS)
    titles = list(trainings(device))
    for number, title in enumerate(titles):
        left = deadline - time.monotonic()
        command = ["benchmarks.gpu", f"--device={device}", f"--only={number}"]
        yield run_check(title, command, folder, min(left, 2 * left / (len(titles) - number)))


def measure(folder: Path, *arguments: object) -> dict[str, Any] | str:
    """Figures from `benchmarks.locomotion`, or why there are none."""
    words = " ".join(map(str, arguments)).split()
    row = run_check(" ".join(words), ["benchmarks.locomotion", *words], folder, JOB_SECONDS)
    return json.loads(row.result) if row.passed else row.result


def comparison(device: str, folder: Path) -> Iterator[list[str]]:
    """rsl_rl's figures are those of its fastest settings."""
    from benchmarks.locomotion import RSL_RL_SETTINGS

    for algorithm, work in WORK[device].items():
        ours = measure(folder, "ours", algorithm, device, *work)
        settings = RSL_RL_SETTINGS[algorithm][: None if device == "cuda" else 1]
        tried = {
            each: measure(folder, "rsl_rl", algorithm, device, *work, each) for each in settings
        }
        ran = {name: each for name, each in tried.items() if isinstance(each, dict)}
        best = max(ran, key=lambda name: ran[name]["rate"], default=settings[0])
        title = f"{algorithm}, {work[0]:,} envs"
        for what, key in (("steps/s", "rate"), ("peak MB", "megabytes"))[: 1 + (device == "cuda")]:
            figures = [each if isinstance(each, str) else each[key] for each in (ours, tried[best])]
            cells = [each if isinstance(each, str) else f"{each:,.0f}" for each in figures]
            ratio = "" if str in map(type, figures) else f"{figures[0] / figures[1]:.2f}"
            yield [f"{title}, {what}", *cells, best, ratio]


def sizes(device: str, folder: Path) -> Iterator[list[str]]:
    for envs in SIZES[device]:
        found = measure(folder, "ours", "PPO", device, envs, WORK[device]["PPO"][1] // 4)
        rates = (found if isinstance(found, str) else f"{found[key]:,.0f}" for key in _INTERFACES)
        yield [f"{envs:,}", *rates]


def describe_machine(device: str) -> str:
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU; --device cpu rehearses the checks without one")
    name = torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on the CPU"
    return f"{name}, with torch {torch.__version__} and Python {sys.version.split()[0]}\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", type=int, metavar="N", help="run one training here, from 0")
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=PARTS)
    args = parser.parse_args()
    if args.only is not None:
        print(train_one(args.device, args.only))
        return 0
    print(describe_machine(args.device), flush=True)
    rows: list[Row] = []

    def table(folder: Path) -> Iterator[list[str]]:
        for row in run_checks(args.device, folder):
            rows.append(row)
            yield [row.check, "yes" if row.passed else "**no**", row.result]

    with harness.scratch_folder() as folder:
        tables = {
            "checks": (("Check", "Passed", "Result"), table(folder)),
            "rsl_rl": (
                ("Work", "rl_lightning", "rsl_rl", "Its settings", "× rsl_rl"),
                comparison(args.device, folder),
            ),
            "sizes": (
                ("Envs", "`fit`, steps/s", "`evaluate`, steps/s", "`act_batch`, rows/s"),
                sizes(args.device, folder),
            ),
        }
        for part in args.parts:
            harness.print_table(*tables[part])
    return 0 if all(row.passed for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
