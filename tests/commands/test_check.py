import re
from pathlib import Path

import pytest

from rl_lightning.__main__ import main
from rl_lightning.config.command_line import read_config
from rl_lightning.runs.training import resolve

pytestmark = pytest.mark.usefixtures("empty_folder")

FLAWED = "tests.diagnosis.flawed:Flawed-v0"


@pytest.mark.parametrize(
    ("env", "lines"),
    [
        ("Pendulum-v1", ["Algorithms PPO, A2C, SAC, TD3", "Fast path yes", "Exact resume yes"]),
        ("Taxi-v4", ['masked by info["action_mask"]', "Fast path no:"]),
        (FLAWED, ["Random return 6, std 0", "Exact resume no: Flawed has no state_dict"]),
    ],
)
def test_report(env, lines, capsys):
    assert main(["check", "--steps", "300", env]) == 0
    output = re.sub(" +", " ", capsys.readouterr().out)
    for line in [*lines, "Seeding reproduces", "No problems found"]:
        assert line in output
    assert not list(Path().iterdir())


def test_writes_a_config_that_fit_and_check_accept(capsys):
    arguments = [FLAWED, "--model.env.kwargs.flaw=zero", "--steps=30", "--output=first.yaml"]
    assert main(["check", *arguments, "--algorithm=dqn"]) == 0
    model = resolve(read_config(Path("first.yaml")))["model"]
    assert model["class_path"] == "rl_lightning.DQN"
    assert model["init_args"]["env"]["kwargs"] == {"flaw": "zero"}
    assert model["init_args"]["network"]["normalize_observations"]
    assert main(["check", "--config", "first.yaml", "--steps=30"]) == 0
    assert capsys.readouterr().out.count("Every reward was 0") == 2
    assert main(["check", *arguments]) == 2
    assert "first.yaml exists" in capsys.readouterr().err


def test_a_problem_fails_the_check_and_writes_no_config():
    assert main(["check", FLAWED, "--model.env.kwargs.flaw=nan", "--output=first.yaml"]) == 1
    assert not Path("first.yaml").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name an environment"),
        (["CartPol-v1"], "CartPole"),
        ([FLAWED, "--steps=0"], "--steps"),
        ([FLAWED, "--model.env.kwarg={}"], "did you mean kwargs"),
        ([FLAWED, "--algorithm=td3", "--output=first.yaml"], "TD3"),
    ],
)
def test_bad_input(arguments, message, capsys):
    assert main(["check", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_config_for_a_vector_reward_trains():
    env = "--model.env={factory: tests.toys.Constant, kwargs: {reward: [1, 2], length: 3}}"
    assert main(["check", "--steps=20", env, "--output=env.yaml"]) == 0
    assert len(resolve(read_config(Path("env.yaml")))["model"]["init_args"]["streams"]) == 2
