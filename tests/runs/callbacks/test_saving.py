import contextlib
import errno
import os
import signal

import lightning
import numpy as np
import pytest
import torch

from rl_lightning.core.errors import RunError
from rl_lightning.runs.callbacks.saving import AtomicCheckpointIO
from rl_lightning.runs.training import train
from tests.fitting import EPOCH, FOLDER, saved, saved_step, stored_runs, tiny

LAST = FOLDER / "last.ckpt"


@contextlib.contextmanager
def capacity_for(size):
    """The system refuses to write more than this to a file, as a disk that fills up does."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("room", [0, 20_000, 400_500])
def test_a_save_that_runs_out_of_room_keeps_the_previous_checkpoint(tmp_path, room):
    path, saver = tmp_path / "last.ckpt", AtomicCheckpointIO()
    saver.save_checkpoint({"version": 1}, path)
    message = f"cannot write .*last.ckpt: {os.strerror(errno.EFBIG)}"
    with pytest.raises(RunError, match=message), capacity_for(room):
        saver.save_checkpoint({"version": torch.zeros(100_000)}, path)
    assert saved(path) == {"version": 1}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("seconds", "expected"), [(0, [64, 128, 192]), (3600, [64, 64, 64])])
def test_last_is_saved_first_on_the_timer_and_at_the_end(folder_with_store, seconds, expected):
    seen = []

    class Look(lightning.Callback):
        def on_train_epoch_start(self, trainer, algorithm):
            if algorithm.env_steps:
                seen.append(saved_step(LAST))

    train(tiny(f"--run.checkpoint_seconds={seconds}"), callbacks=[Look()])
    assert (seen, saved_step(LAST)) == (expected, 256)


def test_a_non_finite_loss_never_overwrites_a_good_checkpoint(folder_with_store):
    class Poison(lightning.Callback):
        def on_before_optimizer_step(self, trainer, algorithm, optimizer):
            if trainer.current_epoch == 2:
                for parameter in algorithm.parameters():
                    if parameter.grad is not None:
                        parameter.grad.fill_(torch.nan)

    with pytest.raises(RunError, match="finite"):
        train(tiny("--run.checkpoint_seconds=0"), callbacks=[Poison()])
    assert saved_step(LAST) == 2 * EPOCH
    for path in FOLDER.glob("*.ckpt"):
        assert all(weight.isfinite().all() for weight in saved(path)["state_dict"].values())
    assert stored_runs()[0].info.status == "FAILED"


def test_a_callback_cannot_make_checkpoints_unloadable(folder_with_store):
    class Tally(lightning.Callback):
        def state_dict(self):
            return {"mean": np.float64(1)}

    with pytest.raises(RunError, match=r"Tally could not be loaded safely, as it holds numpy"):
        train(tiny(), callbacks=[Tally()])
    assert not LAST.exists()
