import signal

import lightning
import pytest

from rl_lightning.runs.training import train
from tests.fitting import EPOCH, assert_same_weights, saved_step, stored_runs, tiny

pytestmark = pytest.mark.usefixtures("folder_with_store")


class Send(lightning.Callback):
    def __init__(self, *signals):
        self.signals = signals

    def on_train_batch_start(self, trainer, algorithm, batch, index):
        if (trainer.current_epoch, index) == (1, 0):
            for number in self.signals:
                signal.raise_signal(number)


@pytest.mark.parametrize("signals", [[signal.SIGINT], [signal.SIGTERM, signal.SIGTERM]])
def test_a_signal_finishes_the_epoch_and_saves(signals):
    handler = signal.getsignal(signals[0])
    stopped = train(tiny("--trainer.min_epochs=3"), callbacks=[Send(*signals)])
    assert (stopped.stopped_by, saved_step(stopped.checkpoint)) == (signals[0], 2 * EPOCH)
    assert stored_runs()[0].info.status == "KILLED"
    assert signal.getsignal(signals[0]) is handler
    resumed = train(tiny(f"--ckpt_path={stopped.checkpoint}"))
    assert_same_weights(resumed.checkpoint, train(tiny()).checkpoint)


def test_a_second_ctrl_c_quits_without_saving():
    with pytest.raises(SystemExit, match="130"):
        train(tiny(), callbacks=[Send(signal.SIGINT, signal.SIGINT)])
    assert saved_step("mlruns/CartPole-v1/ppo-seed0/last.ckpt") == EPOCH
