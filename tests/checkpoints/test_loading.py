import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from rl_lightning import PPO, InputError, load_policy
from rl_lightning.checkpoints.format import FORMAT_VERSION, read_checkpoint
from tests.algorithms.running import fit, variant
from tests.checkpoints.fixtures import FORMATS

FIXTURE = FORMATS / "1-ppo.ckpt"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["ppo", "a2c", "dqn", "sac"])
def test_every_format_loads_and_resumes(version, name):
    """Each fixture is two epochs of that variant. They are never written again."""
    path = FORMATS / f"{version}-{name}.ckpt"
    assert torch.load(path)["rl_lightning"]["format"] == version
    assert read_checkpoint(path)["rl_lightning"]["format"] == FORMAT_VERSION
    policy, model = load_policy(path), variant(name)
    assert policy.actions.parts == model.policy.actions.parts
    assert policy.normalizer.moments[0].count == 64
    assert fit(model, ckpt_path=path).steps == [96, 128]


def test_loading_and_acting_import_neither_lightning_nor_mlflow():
    program = (
        "import sys, rl_lightning\n"
        "assert 'torch' not in sys.modules\n"
        "assert rl_lightning.load_policy(sys.argv[1]).act([0, 0, 0, 0]) in (0, 1)\n"
        "assert not {'lightning', 'mlflow', 'numba'} & set(sys.modules)\n"
    )
    assert subprocess.run([sys.executable, "-c", program, FIXTURE], check=False).returncode == 0


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_file_cannot_run_code(tmp_path, monkeypatch):
    checkpoint, marker = torch.load(FIXTURE), tmp_path / "ran"
    torch.save(checkpoint | {"extra": Touch(marker)}, tmp_path / "pickled.ckpt")
    for load in (load_policy, PPO.load_from_checkpoint):
        with pytest.raises(InputError, match="unsafe"):
            load(tmp_path / "pickled.ckpt")

    (tmp_path / "named_in_a_file.py").write_text(f"open({str(marker)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    network = checkpoint["rl_lightning"]["policy"]["network"]
    network["encoder"] = {"class_path": "named_in_a_file.Encoder"}
    torch.save(checkpoint, tmp_path / "named.ckpt")
    with pytest.raises(InputError, match="trust_code"):
        load_policy(tmp_path / "named.ckpt")
    assert not marker.exists()


def edited(section):
    checkpoint = torch.load(FIXTURE)
    return checkpoint | {"rl_lightning": checkpoint["rl_lightning"] | section}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "is missing"),
        (Path.mkdir, "is a folder"),
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:2000]), "is truncated"),
        (lambda path: path.write_text("model: {}"), "not a checkpoint"),
        (lambda path: torch.save({"state_dict": {}}, path), "not an rl_lightning checkpoint"),
        (lambda path: torch.save(edited({"format": 99}), path), "format 99.*upgrade"),
        (lambda path: torch.save(edited({"policy": {}}), path), "is damaged"),
    ],
)
def test_a_bad_file_is_explained(write, message, tmp_path):
    write(tmp_path / "bad.ckpt")
    with pytest.raises(InputError, match=message):
        load_policy(tmp_path / "bad.ckpt")


@pytest.mark.parametrize("part", ["data/0", "data.pkl"])
def test_a_change_to_any_part_is_found_by_its_checksum(part, tmp_path):
    content = bytearray(FIXTURE.read_bytes())
    with zipfile.ZipFile(FIXTURE) as archive:
        name = next(name for name in archive.namelist() if name.endswith(part))
        stored = archive.read(name)
        content[content.index(stored, archive.getinfo(name).header_offset) + len(stored) // 2] ^= 1
    (tmp_path / "bad.ckpt").write_bytes(content)
    with pytest.raises(InputError, match=f"is damaged: its part .*{part} does not match"):
        load_policy(tmp_path / "bad.ckpt")
