import pytest
from lightning import Trainer
from lightning.pytorch.loggers import MLFlowLogger

from rl_lightning.callbacks.video import LogVideo
from rl_lightning.config.assembly import build_algorithm
from rl_lightning.core.errors import InputError
from rl_lightning.runs.tracking.store import DATABASE, open_store, sqlite_uri
from rl_lightning.runs.training import train
from tests.fitting import assert_same_weights, stored_runs, tiny

pytestmark = pytest.mark.usefixtures("folder_with_store")

VIDEO = "--trainer.callbacks+=rl_lightning.callbacks.video.LogVideo"


def test_clips_are_artifacts_and_leave_training_alone(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    filmed = train(tiny(VIDEO, "--trainer.callbacks.every=150"), quiet=True)
    names = [file.path for file in open_store().list_artifacts(filmed.run_id)]
    assert [name for name in names if "mp4" in name] == ["step-0192.mp4", "step-0256.mp4"]
    assert_same_weights(filmed.checkpoint, train(tiny(), quiet=True).checkpoint)


def test_an_environment_that_cannot_render_is_refused_before_training():
    with pytest.raises(InputError, match="rgb_array"):
        train(tiny(VIDEO, "--model.env.id=tests.diagnosis.flawed:Flawed-v0"), quiet=True)
    assert not stored_runs()


def test_a_plain_trainer_gets_the_clip_too():
    logger = MLFlowLogger(tracking_uri=sqlite_uri(DATABASE))
    trainer = Trainer(logger=logger, callbacks=[LogVideo(max_steps=5)], enable_checkpointing=False)
    trainer.fit(build_algorithm(tiny()["model"]))
    assert [file.path for file in logger.experiment.list_artifacts(logger.run_id)] == [
        "step-0256.mp4"
    ]
