"""Follows each page of the manual in an empty folder, as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?:as `(\w+\.py)`:\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:rl-lightning|python control)(?:.*\\\n)*.*", re.MULTILINE)
# These need a GPU, another host, a GPU simulator or the reader's own files, or they never end.
CANNOT_RUN = re.compile(
    r"accelerator gpu|example\.com|backend: |model_1500|my_module|^rl-lightning ui"
)
UNINSTALLED = 'hash rl-lightning 2>&- || rl-lightning() { python -m rl_lightning "$@"; }\n'


def run(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-ec", UNINSTALLED + command],
        env=os.environ | {"PATH": path},
        text=True,
        capture_output=True,
    )
    print("$", command, f"\n{result.stdout}{result.stderr}")
    assert result.returncode == 0
    return result.stdout


def commands_of(text, *, with_python=True):
    """The commands in order. A file that the page names is saved when it is reached."""
    for name, language, code in BLOCK.findall(text):
        if header := re.match(r"# (\w+\.\w+)\n", code):
            name = header[1]
        if name:
            Path(name).write_text(code, "utf-8")
        elif language == "python" and with_python:
            Path("snippet.py").write_text(code, "utf-8")
            yield "python snippet.py"
        elif language in ("sh", "bash"):
            yield from (line for line in COMMAND.findall(code) if not CANNOT_RUN.search(line))


def follow(text, **options):
    assert [run(command) for command in commands_of(text, **options)]


def page(name):
    return (ROOT / name).read_text("utf-8")


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/auto.md",
        "docs/commands.md",
        "docs/environments.md",
        "docs/equipment.md",
        "docs/evaluation.md",
        "docs/extending.md",
        "docs/fine-tuning.md",
        "docs/from-rsl-rl.md",
        "docs/from-stable-baselines3.md",
        "docs/index.md",
        "docs/logged-data.md",
        "docs/recipes.md",
        "docs/results.md",
        "docs/robots.md",
        "docs/scaling.md",
        "docs/simulators.md",
        "docs/tracking.md",
    ],
)
def test_every_command_runs(name, empty_folder):
    follow(page(name))


def test_the_commands_for_several_agents_run(empty_folder):
    follow(page("docs/multi-agent.md"), with_python=False)  # its Python is a fragment


def test_the_experiments_run_with_a_smaller_budget(empty_folder):
    # A file in the working folder is found before the packaged config of its name.
    Path("ppo.yaml").write_text(page("configs/ppo.yaml").replace("100_000", "2_048"))
    follow(page("docs/experiments.md").replace("--trials 30", "--trials 3"))
    assert Path("results.md").stat().st_size > 0
    assert Path("curves.png").stat().st_size > 0


def test_a_trained_policy_is_deployed(empty_folder):
    run("rl-lightning fit --config ppo.yaml --model.total_steps 2048")
    follow(page("docs/deployment.md"), with_python=False)  # its Python is fragments
    assert Path("policy.onnx").stat().st_size > 0
    assert Path("policy.h").stat().st_size > 0
    assert Path("clip.mp4").stat().st_size > 0


def test_the_tutorial_ends_with_a_working_controller(empty_folder):
    verdicts = []
    for command in commands_of(page("docs/tutorial.md")):
        if command.startswith("python"):  # the last step promises to need neither
            for module in ("torch", "rl_lightning"):
                Path(f"{module}.py").write_text("raise ImportError")
        output = run(command)
        verdicts += re.findall(r"Verdict: +(\w+)", output)

    cold, right, warm = map(float, re.findall(r"([\d.]+) kW", output))
    assert 5 >= cold > right > warm >= 0
    assert verdicts == ["better", *re.findall(r"Verdict: +(\w+)", page("docs/tutorial.md"))]
    assert Path("final.mp4").stat().st_size > 0
