"""Every algorithm, checked for what a GPU would refuse, without one."""

import pytest
import torch

import rl_lightning
from rl_lightning.engine.algorithm import Algorithm
from tests.algorithms.running import VARIANTS, fit, variant
from tests.pretend_accelerator import DEVICE, PretendAccelerator

EVALUATION = {"every": 64, "episodes": 2, "max_episode_steps": 4, "deterministic": False}
CHECKED_BESIDE_THEIR_DATA = {"BC", "IQL"}


def test_the_pretence_catches_what_a_device_refuses():
    with PretendAccelerator() as device:
        there = torch.zeros(2).to(DEVICE)
        assert (there + 1).device == DEVICE
        there + torch.ones(2), there.numpy(), there.double(), there.sum().item()
    kinds = sorted(kind.split()[0] for kind, _ in device.faults)
    assert kinds == ["float64", "mixed", "numpy"]
    assert {kind for kind, _ in device.transfers} == {"to device", "to host", "wait"}


def test_every_algorithm_has_a_variant():
    public = (getattr(rl_lightning, name) for name in rl_lightning.__all__)
    names = {cls.__name__ for cls in public if isinstance(cls, type) and issubclass(cls, Algorithm)}
    assert names - CHECKED_BESIDE_THEIR_DATA == {cls.__name__ for cls, _ in VARIANTS.values()}


@pytest.mark.parametrize("name", VARIANTS)
def test_training_evaluating_and_resuming_mix_no_devices(name, tmp_path):
    first, second = (variant(name, evaluation=EVALUATION, total_steps=64) for _ in range(2))
    path = tmp_path / "half.ckpt"
    with PretendAccelerator() as device:
        fit(first, max_epochs=1, save_to=path, gradient_clip_val=0.5, **device.trainer_options())
        watch = fit(second, ckpt_path=path, keep_batches=True, **device.trainer_options())
        assert {batch.actions.device for batch in watch.batches} == {DEVICE}
    assert watch.steps[-1] == 64
    assert not device.faults
