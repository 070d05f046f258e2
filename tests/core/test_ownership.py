from pathlib import Path

import pytest

from rl_lightning import train
from rl_lightning.__main__ import main
from rl_lightning.core.errors import InputError
from rl_lightning.core.ownership import signature, writing_output
from tests.fitting import tiny


def write(path, content):
    with writing_output(path) as file:
        file.write(content)


def test_an_output_is_replaced_until_someone_changes_it(tmp_path):
    path = tmp_path / "policy.h"
    write(path, b"first")
    write(path, b"second")
    path.write_bytes(b"second, edited")
    with pytest.raises(InputError, match=r"policy\.h exists"):
        write(path, b"third")
    assert path.read_bytes() == b"second, edited"


@pytest.mark.usefixtures("folder_with_store")
def test_no_command_replaces_a_file_of_the_users(capsys):
    checkpoint = str(train(tiny(), quiet=True).checkpoint)
    commands = {
        "mine.h": ["export", "--ckpt_path", checkpoint, "--output", "mine.c"],
        "mine.onnx": ["export", "--ckpt_path", checkpoint, "--output", "mine.onnx"],
        "mine.md": ["compare", "--output", "mine.md"],
        "mine.gif": ["evaluate", checkpoint, "--video", "mine.gif"],
        "mine.png": ["evaluate", checkpoint, "--grid", "gravity=9,10", "--picture", "mine.png"],
    }
    for name, command in commands.items():
        Path(name).write_text("mine")
        assert main(command) == 2
        assert f"{name} exists" in capsys.readouterr().err
        assert Path(name).read_text() == "mine"
    assert not Path("mine.c").exists()


def test_each_user_signs_differently(tmp_path, monkeypatch):
    ours = signature(b"settings")
    assert ours == signature(b"settings") != signature(b"others")
    monkeypatch.setenv("RL_LIGHTNING_STATE_DIR", str(tmp_path))
    assert signature(b"settings") not in (ours, None)
    monkeypatch.setenv("RL_LIGHTNING_STATE_DIR", str(tmp_path / "key" / "not a folder"))
    assert signature(b"settings") is None
