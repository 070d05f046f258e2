import lightning
import pytest

from tests.algorithms.running import assert_same_weights, fit, variant
from tests.pretend_accelerator import PretendAccelerator

STACKED = [
    {"class_path": "gymnasium.wrappers.FrameStackObservation", "init_args": {"stack_size": 3}}
]


class KeepOnDevice(lightning.Callback):
    def on_train_start(self, trainer, model):
        model.dataset.keep_on_device()
        model.dataset.ring.read = None  # so that a batch from the host's copy would fail


@pytest.mark.parametrize(
    ("name", "env"), [("dqn", {"wrappers": STACKED}), ("qrdqn-dueling-lstm-masks", {})]
)
def test_it_gives_the_same_batches_after_the_ring_wraps_and_a_resume(name, env, tmp_path):
    path, options = tmp_path / "half.ckpt", PretendAccelerator().trainer_options
    with PretendAccelerator() as device:
        fit(on_host := variant(name, env=env), **options())
        fit(variant(name, env=env), KeepOnDevice(), max_epochs=2, save_to=path, **options())
        fit(on_device := variant(name, env=env), KeepOnDevice(), ckpt_path=path, **options())
    assert_same_weights(on_device, on_host)
    assert not device.faults
