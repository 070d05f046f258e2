from pathlib import Path

import pytest

from rl_lightning.core.errors import InputError
from rl_lightning.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_a_taken_name_is_numbered():
    names = [RunFolder.create("ALE/Pong-v5", "ppo").path.as_posix() for _ in range(3)]
    assert names == [f"mlruns/ALE-Pong-v5/ppo{suffix}" for suffix in ("", "-2", "-3")]


@pytest.mark.parametrize("name", ["..", "../../up", "/root", "a'b\"<c>", "=1+1", "é" * 250])
def test_any_name_stays_inside_mlruns(name):
    path = RunFolder.create(name, name).path
    assert path.is_dir()
    assert path.resolve().parent.parent == Path("mlruns").resolve()


def test_a_folder_has_one_holder_at_a_time():
    folder = RunFolder.create("Env-v0", "ppo")
    with pytest.raises(InputError, match="another process is still training"):
        RunFolder(folder.path)
    folder.release(used=True)
    RunFolder(folder.path).release(used=False)
    assert folder.path.is_dir()
