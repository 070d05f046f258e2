import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
import yaml

from rl_lightning.__main__ import main
from rl_lightning.settings.syntax import dump_yaml
from tests.fitting import FOLDER, TINY, assert_same_weights, saved, stored_runs, tiny

pytestmark = pytest.mark.usefixtures("folder_with_store")

HEAD = """\
model:
  class_path: rl_lightning.PPO
  init_args:
    env: CartPole-v1
    total_steps: 64
"""


def test_the_summary_says_what_to_do_next(capsys):
    assert main(["fit", *TINY]) == 0
    output = capsys.readouterr().out
    assert "Finished at step 256." in output
    assert f"evaluate --ckpt_path {FOLDER}/best.ckpt" in output
    assert "256 to train, and " in output
    assert output.endswith("python -m rl_lightning ui\n")


def test_a_windows_file_gives_the_same_run_as_a_clean_one():
    clean = dump_yaml(tiny("--model.optimizer.lr=0.0003"))
    typed = clean.replace("0.0003", "3e-4").replace("256", "2.56e2").replace("128", "1_28")
    Path("clean.yaml").write_text(clean)
    Path("réglages 2.yaml").write_text(typed, encoding="utf-16", newline="\r\n")
    assert main(["fit", "--config", "clean.yaml"]) == main(["fit", "-c", "réglages 2.yaml"]) == 0
    assert_same_weights(FOLDER / "last.ckpt", f"{FOLDER}-2/last.ckpt")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEAD}    gama: 0.9\n", "model.gama: unknown setting; did you mean gamma?"),
        (f"{HEAD}    gamma: 1.5\n", "model.gamma"),
        (f"{HEAD}    gamma:\n", "line 6: gamma has no value"),
        (f"{HEAD}    env: Acrobot-v1\n", "line 6: env is already set"),
        (f"{HEAD}\tgamma: 0.9\n", "line 6"),
        (f"{HEAD}    optimizer: {{lr: .nan}}\n", "model.optimizer.lr"),
        (f"{HEAD}    optimizer: {{lr: -1e-3}}\n", "model.optimizer.lr"),
        (f"{HEAD}trainer: {{precision: 16-true}}\n", "precision"),
        (f"{HEAD}trainer: {{max_epoch: 1}}\n", "did you mean max_epochs?"),
        (f"{HEAD}ckpt_path: gone.ckpt\n", "gone.ckpt"),
        (f"{HEAD}modle: 1\n", "did you mean model?"),
        (HEAD.replace("CartPole", "CartPool"), "CartPole"),
        (HEAD.replace("PPO", "POP"), "did you mean PPO?"),
        (HEAD.replace("rl_lightning.PPO", "os.getpid"), "not an algorithm"),
        (HEAD.replace("PPO", "DQN") + "    replay: {capacity: 1e13}\n", "memory"),
        ("trainer: {devices: 1}\n", "model.class_path"),
        ("", "empty"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_run(capsys, text, message):
    Path("bad.yaml").write_text(text)
    assert main(["fit", "--config", "bad.yaml"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert stored_runs() == []
    assert not list(Path("mlruns").glob("*/*"))


def test_a_bug_in_the_users_env_keeps_its_traceback():
    Path("buggy_env.py").write_text(
        "import gymnasium\n"
        "class Buggy(gymnasium.Wrapper):\n"
        "    calls = 0\n"
        "    def step(self, action):\n"
        "        self.calls += 1\n"
        "        if self.calls == 50:\n"
        "            raise ValueError('my bug')\n"
        "        return super().step(action)\n"
    )
    with pytest.raises(ValueError, match="my bug") as bug:
        main(["fit", *TINY, "--model.env.wrappers+=buggy_env.Buggy"])
    assert bug.traceback[-1].path.name == "buggy_env.py"
    assert stored_runs()[0].info.status == "FAILED"


def test_a_checkpoint_cannot_choose_code_to_run(capsys):
    main(["fit", *TINY])
    checkpoint = saved(FOLDER / "last.ckpt")
    call = {"id": None, "factory": "os.mkdir", "kwargs": {"path": "planted"}}
    checkpoint["hyper_parameters"]["env"] |= call
    torch.save(checkpoint, "gift.ckpt")
    for command in ("fit", "evaluate"):
        assert main([command, "--ckpt_path", "gift.ckpt"]) == 2
        assert "os.mkdir; if you trust the file, add --trust_code" in capsys.readouterr().err
    assert not Path("planted").exists()


def test_the_git_commit_is_recorded():
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "Start", "--allow-empty", "--no-gpg-sign"], check=True)
    main(["fit", *TINY])
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert stored_runs()[0].data.tags["mlflow.source.git.commit"] == commit


def test_print_config_fills_in_defaults_and_makes_no_run(capsys):
    assert main(["fit", "--config", "ppo.yaml", "--print_config", "--model.gamma", "0.5"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["model"]["init_args"]["gamma"] == 0.5
    assert config["model"]["init_args"]["env"]["workers"] == 0
    assert (config["trainer"]["devices"], stored_runs()) == (1, [])


def test_help_describes_every_setting(capsys):
    main(["fit", "--config", "ppo.yaml", "--model.help"])
    assert "--model.env.workers 0\n      Subprocesses that" in capsys.readouterr().out
    main(["fit", "--trainer.help"])
    assert "--trainer.devices 1\n      The devices to use" in capsys.readouterr().out


@pytest.mark.parametrize("needs_trust", [True, False])
def test_the_printed_command_works(needs_trust, capsys, monkeypatch):
    if needs_trust:  # no key can be kept to sign with
        monkeypatch.setenv("RL_LIGHTNING_STATE_DIR", os.devnull)
    env = "--model.env={id: null, factory: gymnasium.make, kwargs: {id: CartPole-v1}}"
    assert main(["fit", *TINY, "--trainer.logger=false", env]) == 0
    command = shlex.split(capsys.readouterr().out.partition("Evaluate:")[2].splitlines()[0])
    assert ("--trust_code" in command) == needs_trust
    assert main(command[command.index("evaluate") :]) == 0


def test_a_run_gives_the_size_of_a_factorys_batch_and_what_only_the_critic_reads(capsys):
    env = "{factory: examples.blind_point_mass.BlindPointMass, kwargs: {num_envs: 4}, num_envs: 16}"
    assert main(["fit", *TINY, f"--model.env={env}"]) == 0
    output = "".join(capsys.readouterr())
    assert "The factory's batch has 4 envs, whatever env.num_envs is" in output
    assert "The policy itself does not read privileged." in output


def test_a_factory_that_is_given_as_an_id_is_told_its_key(capsys):
    assert main(["fit", *TINY, "--model.env.id=tests.toys.Constant"]) == 2
    assert "--model.env.factory" in capsys.readouterr().err
