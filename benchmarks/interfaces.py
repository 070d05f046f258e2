"""Seconds of each command and public Python call, on an input and on one ten times as large.

python -m benchmarks.interfaces [WORD ...]

Words pick the rows whose titles hold one of them. A command's time is that of its whole process.
"""

import argparse
import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import requests

import rl_lightning
from benchmarks import harness
from rl_lightning import analysis
from tests.envs import tanks_fmu

ENV = "InvertedPendulum-v5"
TANKS = "--model.env.id=examples.two_tanks:TwoTanks-v0"
Job = Callable[[], object]


class Case(NamedTuple):
    title: str
    size: int
    unit: str
    prepare: Callable[[int], Job]
    """Makes an input of a size, and returns the call to time."""


def command(*words: object) -> Job:
    whole = [sys.executable, "-m", "rl_lightning", *map(str, words)]
    return partial(subprocess.run, whole, check=True, stdout=subprocess.DEVNULL)


def fit(*words: str, config: str = "ppo.yaml") -> Callable[[int], Job]:
    return lambda steps: command("fit", "-c", config, *words, f"--model.total_steps={steps}")


def settings(steps: int, *words: str) -> dict[str, Any]:
    common = ["--config=ppo.yaml", f"--model.env.id={ENV}", f"--model.total_steps={steps}"]
    return rl_lightning.load_config([*common, *words])


@cache
def checkpoint(width: int = 64) -> Path:
    """Return one whose episodes mostly last their 1,000 steps, if it has the default width."""
    steps = 50_000 if width == 64 else 1_024
    return harness.train(
        settings(steps, f"--model.network.hidden_sizes=[{width},{width}]")
    ).checkpoint


@cache
def logs(episodes: int) -> str:
    rl_lightning.record(checkpoint(), episodes=episodes, epsilon=0.02, output=f"{episodes}.npz")
    return f"{episodes}.npz"


@cache
def experiment(runs: int) -> str:
    for seed in range(runs):
        words = f"--seed_everything={seed // 2}", f"--model.gamma={0.98 + seed % 2 / 100}"
        harness.train(settings(2_048, f"--run.experiment=of-{runs}", *words))
    return f"of-{runs}"


def mirror(observations: Any, actions: Any) -> tuple[Any, Any]:
    return -observations, -actions


def proportional(observation: np.ndarray) -> float:
    return 0.55 + 5 * float(observation[-1])


class Lengths(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, info | {"seconds": 1 + abs(float(action[0]))}


def fit_fmu(steps: int) -> Job:
    path = "Tanks.fmu" if Path("Tanks.fmu").exists() else tanks_fmu.build(".")
    return fit(f"--model.env={{id: null, fmu: {tanks_fmu.settings(path)}}}")(steps)


def convert(width: int) -> Job:
    from stable_baselines3 import PPO

    PPO("MlpPolicy", ENV, policy_kwargs={"net_arch": [width, width]}).save(f"sb3-{width}.zip")
    return command("convert", f"--sb3=sb3-{width}.zip", f"--env={ENV}")


def serve_ui() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [sys.executable, "-m", "rl_lightning", "ui", f"--port={port}"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        while server.poll() is None:
            with contextlib.suppress(requests.ConnectionError):
                requests.get(f"http://127.0.0.1:{port}/health")
                server.terminate()
                return
            time.sleep(0.05)
    sys.exit("ui failed")


def attach(steps: int) -> None:
    env = gymnasium.make(ENV)
    config = settings(steps, "--model.env.num_envs=1")
    with rl_lightning.attach(config, env.observation_space, env.action_space, quiet=True) as agent:
        while not agent.finished:
            action = agent.act(env.reset()[0])
            while action is not None:
                action = agent.act(*env.step(action))


def act(calls: int) -> Job:
    policy, observation = rl_lightning.load_policy(checkpoint()), np.zeros(4)
    return lambda: [policy.act(observation) for _ in range(calls)]


def compare(runs: int) -> Job:
    name, store = experiment(runs), rl_lightning.open_store()
    return lambda: analysis.as_text(analysis.compare(analysis.find_runs(store, experiments=[name])))


ON_ENV = f"--model.env.id={ENV}"
CONTROLLED = TANKS, f"--model.controller.player={__spec__.name}.proportional"
UNEQUAL = f"--model.env.wrappers=[{__spec__.name}.Lengths]", "--model.env.duration=seconds"
CASES = [
    Case("`fit`, PPO", 10_000, "steps", fit(ON_ENV)),
    Case(
        "`fit`, with `symmetry`",
        10_000,
        "steps",
        fit(ON_ENV, f"--model.symmetry={__spec__.name}.mirror"),
    ),
    Case(
        "`fit`, with `env.duration`", 10_000, "steps", fit(ON_ENV, *UNEQUAL, "--model.gamma=0.99")
    ),
    Case("`fit`, with `controller`", 10_000, "steps", fit(*CONTROLLED)),
    Case("`fit`, with `env.fmu`", 10_000, "steps", fit_fmu),
    Case("`fit`, DQN", 2_000, "steps", fit("--model.env.id=Acrobot-v1", config="dqn.yaml")),
    Case(
        "`fit`, `auto.yaml`", 5_000, "steps", fit("--model.env.id=Acrobot-v1", config="auto.yaml")
    ),
    Case(
        "`fit`, BC",
        10,
        "logged episodes",
        lambda n: fit(f"--model.data.source={logs(n)}", config="bc.yaml")(2_000),
    ),
    Case(
        "`sweep`",
        1,
        "runs",
        lambda n: command(
            "sweep",
            "--config=ppo.yaml",
            ON_ENV,
            "--model.total_steps=4096",
            f"--seeds={n}",
            f"--name=of-{n}-seeds",
        ),
    ),
    Case(
        "`evaluate`", 10, "episodes", lambda n: command("evaluate", checkpoint(), f"--episodes={n}")
    ),
    Case(
        "`record`",
        10,
        "episodes",
        lambda n: command(
            "record", f"--ckpt_path={checkpoint()}", f"--episodes={n}", f"--output=recorded-{n}.npz"
        ),
    ),
    Case("`check`", 1_000, "steps", lambda n: command("check", ENV, f"--steps={n}")),
    Case("`compare`", 4, "runs", lambda n: command("compare", f"--experiment={experiment(n)}")),
    Case(
        "`export`, ONNX",
        50,
        "units a layer",
        lambda n: command("export", f"--ckpt_path={checkpoint(n)}"),
    ),
    Case(
        "`export`, C",
        50,
        "units a layer",
        lambda n: command("export", f"--ckpt_path={checkpoint(n)}", f"--output=policy_{n}.c"),
    ),
    Case("`convert`", 50, "units a layer", convert),
    Case("`ui`, until it answers", 4, "runs", lambda n: experiment(n) and serve_ui),
    Case("`train()`", 10_000, "steps", lambda n: partial(harness.train, settings(n))),
    Case("`attach()`", 2_000, "steps", lambda n: partial(attach, n)),
    Case(
        "`load_config()`",
        10,
        "flags",
        lambda n: partial(settings, 1, *(f"--run.tags.t{x}={x}" for x in range(n))),
    ),
    Case(
        "`load_policy()`",
        50,
        "units a layer",
        lambda n: partial(rl_lightning.load_policy, checkpoint(n)),
    ),
    Case("`Policy.act()`", 2_000, "calls", act),
    Case(
        "`evaluate()`",
        10,
        "episodes",
        lambda n: partial(rl_lightning.evaluate, checkpoint(), episodes=n),
    ),
    Case(
        "`record()`",
        10,
        "episodes",
        lambda n: partial(rl_lightning.record, checkpoint(), episodes=n, output=f"called-{n}.npz"),
    ),
    Case(
        "`estimate()`",
        10,
        "logged episodes",
        lambda n: partial(rl_lightning.estimate, checkpoint(), logs(n)),
    ),
    Case(
        "`check_compiled()`",
        1_000,
        "steps",
        lambda n: partial(rl_lightning.check_compiled, gymnasium.make("Acrobot-v1"), steps=n),
    ),
    Case("`analysis.compare()`", 4, "runs", compare),
]


def seconds(job: Job) -> str:
    began = time.perf_counter()
    job()
    return f"{time.perf_counter() - began:.2f}"


def rows(words: list[str]) -> Iterator[list[str]]:
    for case in CASES:
        if not words or any(word in case.title for word in words):
            times = [seconds(case.prepare(size)) for size in (case.size, 10 * case.size)]
            yield [case.title, f"{case.size:,} {case.unit}", *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    words = parser.parse_args().words
    harness.pin_to_one_core()
    harness.share_checkout()
    with harness.scratch_folder() as folder, contextlib.chdir(folder):
        checkpoint()  # this also fills numba's cache, and makes the store
        harness.print_table(["Interface", "Input", "Seconds", "At ten times that"], rows(words))


if __name__ == "__main__":
    main()
