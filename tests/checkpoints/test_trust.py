from pathlib import Path

import pytest
import torch

from rl_lightning import PPO, evaluate
from rl_lightning.checkpoints.trust import check_trusted
from rl_lightning.core.errors import InputError
from tests.algorithms.running import fit, small


@pytest.fixture(autouse=True)
def own_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_own_envs.py").write_text("raise AssertionError('only to be found')")


@pytest.mark.parametrize(
    "settings",
    [
        {"id": "CartPole-v1", "factory": None},
        {"evaluation": {"baselines": ["random", "constant"]}},
        {"factory": "pettingzoo.classic.tictactoe_v3.env", "agents": {"opponents": ["random"]}},
        {"env": {"kwargs": {"factory": "north", "id": "a:b", "goal": "py:(3, 0)"}}},
        {"wrappers": [{"class_path": "gymnasium.wrappers.TimeLimit"}]},
        {"strategy": "ddp"},
    ],
)
def test_harmless_names_need_no_flag(settings):
    assert check_trusted(settings, Path("x.ckpt")) is None


@pytest.mark.parametrize(
    "settings",
    [
        {"id": "my_own_envs:Maze-v0"},
        {"factory": "my_own_envs.make"},
        {"evaluation": {"baselines": ["random", "my_own_envs.rule"]}},
        {"callbacks": [{"class_path": "my_own_envs.Callback"}]},
        {"factory": "os.system"},
        {"factory": "subprocess.run"},
        {"factory": "builtins.exec"},
        {"factory": "numpy.load"},
        {"factory": "gymnasium.make"},
        {"factory": "rl_lightning.core.components.import_module"},
        {"id": "this:Env-v0"},
        {"optimizer": {"name": "this.Optimizer"}},
        {"teacher": {"trust_code": True}},
        {"wrappers": [{"class_path": "this.Wrapper"}]},
        {"callbacks": ["this.Callback"]},
        {"wrappers": ["this.Wrapper"]},
        {"env": {"agents": {"fixed": {"a": {"function": "gymnasium.make"}}}}},
        {"env": {"agents": {"opponents": ["os.system"]}}},
        {"factory": "pettingzoo.test.example.env"},
        {"evaluation": {"baselines": ["random", "os.system"]}},
        {"evaluation": {"baselines": [{"function": "gymnasium.make"}]}},
        {"env": {"training_wrappers": ["this.Wrapper"]}},
        {"env": "this:Env-v0"},
        {"factory": b"os.system"},
        {"factory": "py:'os.system'"},
        {"env": "py:{'factory': 'os.system'}"},
        {"wrappers": "py:set(['this.Wrapper'])"},
        {"env": {"kwargs": {"shape": "py:[imported('os.system')]"}}},
        {"callbacks": [{"class_path": "LambdaCallback"}]},
    ],
)
def test_other_code_needs_trust(settings):
    with pytest.raises(InputError, match=r"x\.ckpt asks to run .* --trust_code"):
        check_trusted(settings, Path("x.ckpt"))


def test_a_file_beside_a_checkpoint_cannot_pass_for_a_known_package():
    Path("minigrid.py").write_text("")
    with pytest.raises(InputError, match="asks to run"):
        check_trusted({"id": "minigrid:Maze-v0"}, Path("x.ckpt"))


def test_only_the_user_who_saved_a_checkpoint_needs_no_flag(as_another_user):
    fit(small(PPO, env="examples.cue_recall:CueRecall-v0"), save_to="own.ckpt")
    assert evaluate("own.ckpt", episodes=1).episodes == 1
    content = torch.load("own.ckpt", weights_only=True)
    content["hyper_parameters"]["env"]["id"] = "my_own_envs:CueRecall-v0"
    torch.save(content, "changed.ckpt")
    with pytest.raises(InputError, match="asks to run my_own_envs"):
        evaluate("changed.ckpt")
    as_another_user()
    with pytest.raises(InputError, match="asks to run examples"):
        evaluate("own.ckpt")
    assert evaluate("own.ckpt", episodes=1, trust_code=True).episodes == 1
