from pathlib import Path

import pytest

from rl_lightning.checkpoints.trust import check_trusted
from rl_lightning.core.errors import InputError


@pytest.fixture(autouse=True)
def own_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_own_envs.py").write_text("raise AssertionError('only to be found')")


@pytest.mark.parametrize(
    "settings",
    [
        {"id": "CartPole-v1", "factory": None},
        {"id": "my_own_envs:Maze-v0"},
        {"factory": "my_own_envs.make"},
        {"evaluation": {"baselines": ["random", "constant", "my_own_envs.rule"]}},
        {"factory": "pettingzoo.classic.tictactoe_v3.env", "agents": {"opponents": ["random"]}},
        {"env": {"kwargs": {"factory": "north", "id": "a:b", "goal": "py:(3, 0)"}}},
        {"wrappers": [{"class_path": "gymnasium.wrappers.TimeLimit"}]},
        {"strategy": "ddp", "callbacks": [{"class_path": "my_own_envs.Callback"}]},
    ],
)
def test_our_classes_and_the_users_own_code_need_no_flag(settings):
    assert check_trusted(settings, Path("x.ckpt")) is None


@pytest.mark.parametrize(
    "settings",
    [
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
