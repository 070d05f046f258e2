"""There is no GPU here, so these tests only say what torch would report."""

import pytest

from rl_lightning import PPO, InputError
from rl_lightning.runs import hardware
from rl_lightning.runs.parent import Notes
from tests import toys
from tests.algorithms.running import small, toy

CPU = {"accelerator": "cpu", "devices": 1}


@pytest.fixture
def choose(monkeypatch):
    def choose(model, *, gpus=("cuda", 1), problem=None, **given):
        monkeypatch.setattr(hardware, "_gpus", lambda: gpus)
        monkeypatch.setattr(hardware, "_why_unusable", lambda device: problem)
        notes = Notes()
        chosen = hardware.choose_device({"accelerator": "auto", "devices": 1} | given, model, notes)
        return chosen, " ".join(notes.facts + notes.warnings)

    return choose


@pytest.fixture(scope="module")
def with_images():
    return small(PPO, env=toy(toys.Everything))


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_small_network_stays_on_the_cpu_and_says_why(choose, kind):
    chosen, said = choose(small(PPO), gpus=(kind, 1))
    assert chosen == CPU
    assert "faster than a GPU for a small network" in said


def test_the_gpu_is_taken_where_it_pays_or_is_asked_for(choose, with_images):
    wide = small(
        PPO, network={"hidden_sizes": [256, 256]}, rollout={"steps": 2048, "minibatch_size": 4096}
    )
    assert choose(with_images) == choose(wide) == ({}, "")
    for given in ({"accelerator": "gpu"}, {"devices": [0]}, {"precision": "16-mixed"}):
        assert choose(small(PPO), **given) == ({}, "")
    assert choose(small(PPO), gpus=("cuda", 0)) == ({}, "")


def test_a_gpu_that_does_not_work_is_passed_over_unless_it_was_asked_for(choose, with_images):
    chosen, said = choose(with_images, problem="The NVIDIA driver on your system is too old")
    assert chosen == CPU
    assert "too old); to use it, update the NVIDIA driver" in said
    with pytest.raises(InputError, match=r"no kernel image.* or use --trainer\.accelerator cpu"):
        choose(with_images, problem="no kernel image", accelerator="gpu")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"devices": 2}, "is 2, but this machine has 1 GPU; use --trainer.devices 1, or"),
        ({"devices": [1]}, "has 1 GPU, number 0"),
        ({"accelerator": "gpu", "gpus": ("cuda", 0)}, "finds no such GPU"),
    ],
)
def test_devices_that_are_not_there_are_refused_with_the_fix(choose, with_images, given, message):
    with pytest.raises(InputError, match=message):
        choose(with_images, **given)


def test_a_device_is_tried_with_real_work():
    assert hardware._why_unusable(hardware.torch.device("cpu")) is None
    assert hardware._why_unusable(hardware.torch.device("cuda", 99))
