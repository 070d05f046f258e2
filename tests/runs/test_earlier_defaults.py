"""A run carries on with the settings that it began with, whatever the defaults are today."""

import zipfile
from pathlib import Path

import pytest
import torch

import rl_lightning
from rl_lightning import InputError, load_config, train
from rl_lightning.config import command_line
from rl_lightning.runs.plan import make_plan
from tests.algorithms.running import fit
from tests.checkpoints.fixtures import FORMATS
from tests.fitting import TINY

pytestmark = pytest.mark.usefixtures("empty_folder")

SHORT = ["--trainer.max_epochs=1", "--trainer.logger=false", "--model.runtime.epoch_steps=1"]
GENERAL = ["ppo", "a2c", "pqn", "dqn", "qrdqn", "sac", "td3", "tqc"]


@pytest.mark.parametrize("name", GENERAL)
def test_a_general_config_is_an_env_and_a_budget(name):
    plan = make_plan(load_config([f"--config={name}.yaml"]))
    bare = getattr(rl_lightning, name.upper())(env=plan.algorithm.env.id, total_steps=1)
    assert bare.settings | {"total_steps": plan.algorithm.total_steps} == plan.algorithm.settings


@pytest.mark.parametrize("name", GENERAL)
def test_an_override_changes_one_part_of_a_general_configs_schedule(name):
    def schedule(*flags):
        plan = make_plan(load_config([f"--config={name}.yaml", *flags]))
        return plan.algorithm.settings["optimizer"]["lr"]

    usual = schedule()
    assert schedule("--model.optimizer.lr.start=0.005") == usual | {"start": 0.005}
    assert schedule("--model.optimizer.lr.end=0.0002") == usual | {"end": 0.0002}


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_run_is_found_and_resumed_by_its_command(version):
    zipfile.ZipFile(FORMATS / f"{version}-mlruns.zip").extractall()
    config = load_config([*TINY, "--seed_everything=2", "--ckpt_path=last"])
    plan = make_plan(config)
    assert plan.origin.env_steps == 128
    assert all(key.startswith(("trainer.", "run.")) for key in plan.changes)
    assert (plan.algorithm.rollout.normalize_returns, plan.algorithm.reward_unit) == (False, None)
    assert train(config, quiet=True).env_steps == 256
    assert make_plan(config).origin.env_steps == 256


@pytest.mark.parametrize("version", [1, 2])
def test_a_plain_trainer_resumes_one_too(version):
    env, network = {"id": "Pendulum-v1", "num_envs": 2}, {"hidden_sizes": [16]}
    model = rl_lightning.SAC(env=env, total_steps=128, network=network)
    fit(model, ckpt_path=FORMATS / f"{version}-sac.ckpt")
    assert (model.env_steps, model.settings["tau"], model.reward_unit) == (128, 0.005, None)


@pytest.fixture
def retune(monkeypatch):
    def write(name="own.yaml", **settings):
        model = {
            "env": {"id": "CartPole-v1"},
            "total_steps": 999,
            "rollout": {"steps": 8},
            **settings,
        }
        Path(f"packaged-{name}").write_text(f"model: {{class_path: PPO, init_args: {model}}}")
        configs[name] = Path(f"packaged-{name}").resolve()

    configs = {}
    monkeypatch.setattr(command_line, "packaged_configs", lambda: configs)
    return write


def test_a_packaged_config_that_was_retuned_changes_nothing_but_an_override_does(retune):
    retune(gamma=0.9, network={"hidden_sizes": [4]})
    run = train(load_config(["--config=own.yaml", *SHORT]), quiet=True)
    retune(gamma=0.8)
    retune("other.yaml", gamma=0.7)
    for checkpoint in ("last", run.checkpoint):
        plan = make_plan(load_config(["--config=own.yaml", *SHORT, f"--ckpt_path={checkpoint}"]))
        assert (plan.origin.path, plan.changes, plan.algorithm.gamma) == (run.checkpoint, {}, 0.9)
    for other in (["--config=other.yaml"], ["--config=own.yaml", "--model.gamma=0.8"]):
        assert make_plan(load_config([*other, *SHORT, "--ckpt_path=last"])).origin is None


def test_runs_that_do_not_say_what_was_given_are_listed_if_several_fit(retune):
    retune()
    for gamma in (0.5, 0.6):
        run = train(
            load_config(["--config=own.yaml", *SHORT, f"--model.gamma={gamma}"]), quiet=True
        )
        checkpoint = torch.load(run.checkpoint)
        del checkpoint["rl_lightning"]["given"]
        torch.save(checkpoint, run.checkpoint)
    with pytest.raises(InputError, match=r"could mean any of .*ppo-seed0.*, .*ppo-seed0"):
        make_plan(load_config(["--config=own.yaml", *SHORT, "--ckpt_path=last"]))


def test_a_later_env_replaces_an_earlier_one():
    config = load_config(["--config=ppo.yaml", "--model.env.factory=tests.toys.Spaces"])
    assert config["model"]["init_args"]["env"]["id"] is None
