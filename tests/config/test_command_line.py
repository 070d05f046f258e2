import shlex

import pytest

from rl_lightning.config.command_line import load_config
from rl_lightning.core.errors import InputError
from rl_lightning.settings.merge import merge

BASE = """
model:
  class_path: rl_lightning.PPO
  init_args:
    env: {id: CartPole-v1, num_envs: 8, kwargs: {old: 1}}
    optimizer: {lr: {kind: linear, start: 1, end: 0}}
trainer:
  callbacks: [{class_path: Timer, init_args: {verbose: false}}]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base.yaml").write_text(BASE)
    return lambda line="": load_config(["--config", "base.yaml", *shlex.split(line)])


@pytest.mark.parametrize(
    "line",
    [
        "--model.env.id Acrobot-v1",
        "--model.env.id=Acrobot-v1",
        "--model.init_args.env.id=Acrobot-v1",
        "--model.env Acrobot-v1",
        "--model.env '{id: Acrobot-v1}'",
        "--model '{init_args: {env: {id: Acrobot-v1}}}'",
        "--model '{env: Acrobot-v1}'",
    ],
)
def test_an_override_changes_only_its_key(load, line):
    expected = load()
    expected["model"]["init_args"]["env"]["id"] = "Acrobot-v1"
    assert load(line) == expected


def test_kwargs_are_replaced_whole_or_changed_by_key(load):
    def kwargs(line):
        return load(line)["model"]["init_args"]["env"]["kwargs"]

    assert kwargs("--model.env.kwargs '{a: 1}'") == {"a": 1}
    assert kwargs("--model.env.kwargs {}") == {}
    assert kwargs("--model.env.kwargs.a -1") == {"old": 1, "a": -1}


def test_a_schedule_can_be_edited_or_replaced_by_a_number(load):
    def rate(line):
        return load(line)["model"]["init_args"]["optimizer"]["lr"]

    assert rate("--model.optimizer.lr.end 1e-5") == {"kind": "linear", "start": 1, "end": 1e-5}
    assert rate("--model.optimizer.lr 1e-3") == 0.001


def test_later_files_and_overrides_win(load, tmp_path):
    (tmp_path / "more.yaml").write_text("model: {gamma: 0.5}\ntrainer.callbacks+: Another\n")
    config = load("--model.gamma 0.1 -c more.yaml --seed_everything 3")
    assert config["model"]["init_args"]["gamma"] == 0.5
    assert config["model"]["init_args"]["env"]["num_envs"] == 8
    assert config["trainer"]["callbacks"][1:] == ["Another"]
    assert config["seed_everything"] == 3


def test_classes_take_their_arguments_as_in_lightning_cli(load):
    config = load(
        "--trainer.callbacks+=EarlyStopping --trainer.callbacks.patience 2 "
        "--trainer.callbacks.init_args.monitor x --trainer.logger A --trainer.logger.save_dir d "
        "--trainer.logger.class_path B --model.env.wrappers+ a.B --model.env.wrappers.n 4"
    )
    assert config["trainer"]["callbacks"] == [
        {"class_path": "Timer", "init_args": {"verbose": False}},
        {"class_path": "EarlyStopping", "init_args": {"patience": 2, "monitor": "x"}},
    ]
    assert config["trainer"]["logger"] == {"class_path": "B"}
    wrappers = config["model"]["init_args"]["env"]["wrappers"]
    assert wrappers == [{"class_path": "a.B", "init_args": {"n": 4}}]


def test_names_and_paths_stay_text(load):
    config = load("--run.name 007 --ckpt_path '[old]/1e6'")
    assert (config["run"]["name"], config["ckpt_path"]) == ("007", "[old]/1e6")


def test_merge_leaves_its_inputs_alone():
    config, settings = {"trainer": {"devices": [0]}}, {"trainer.devices+": [1]}
    assert merge(config, settings) == {"trainer": {"devices": [0, 1]}}
    assert (config, settings) == ({"trainer": {"devices": [0]}}, {"trainer.devices+": [1]})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--modle.gamma 1", "--modle: unknown setting; did you mean model"),
        ("--seed 1", "did you mean seed_everything"),
        ("--total_steps 1", r"did you mean model\.total_steps"),
        ("--model.gamma", "--model.gamma needs a value"),
        ("--model.gamma --trainer.devices 1", "--model.gamma needs a value"),
        ("--model.gamma=", "--model.gamma has no value"),
        ("--model..gamma 1", "unexpected"),
        ("ppo.yaml", "write --config FILE"),
        ("--model.env.kwargs {a:1}", "a:1 has no value"),
        ("--seed_everything -1", "seed_everything: should be a whole number"),
        ("--seed_everything 0.5", "seed_everything: should be a whole number"),
        ("--trainer 3", "trainer: should be a mapping"),
        ("--run.nmae x", r"run\.nmae: unknown setting; did you mean name"),
        ("--run.checkpoint_seconds -1", r"run\.checkpoint_seconds"),
    ],
)
def test_bad_command_lines_are_refused_by_name(load, line, message):
    with pytest.raises(InputError, match=message):
        load(line)
