"""Retuning a packaged config never changes or stops a run that began under it."""

import zipfile
from pathlib import Path

import pytest

from rl_lightning import load_config, train
from rl_lightning.config.command_line import packaged_configs, read_config
from rl_lightning.config.retuned import former_versions
from rl_lightning.runs.plan import make_plan
from rl_lightning.settings.merge import merge

pytestmark = pytest.mark.usefixtures("empty_folder")

FORMATS = Path(__file__).parents[1] / "checkpoints" / "formats"
SHORT = ["--trainer.max_epochs=1", "--trainer.logger=false", "--model.runtime.epoch_steps=1"]
SHORT += ["--model.runtime.compile=false"]


@pytest.mark.parametrize("release", sorted(FORMATS.glob("*-configs.zip")), ids=lambda x: x.stem)
def test_each_released_config_is_the_present_one_or_is_kept(release):
    zipfile.ZipFile(release).extractall()
    released = sorted(Path("configs").rglob("*.yaml"))
    assert released
    for path in released:
        name, config = path.relative_to("configs").as_posix(), merge({}, read_config(path))
        is_present = config == merge({}, read_config(packaged_configs()[name]))
        assert is_present or (name, config) in former_versions(), f"keep {name} in config/former"


@pytest.mark.parametrize(
    ("release", "name"),
    [
        (1, "ppo/taxi.yaml"),
        (1, "recipes/dqn.yaml"),
        (1, "sac.yaml"),
        (2, "self_play.yaml"),
        (2, "ppo.yaml"),
        (2, "dqn.yaml"),
        (2, "recipes/teacher.yaml"),
    ],
)
def test_a_run_resumes_by_its_original_command_with_its_own_settings(release, name):
    zipfile.ZipFile(FORMATS / f"{release}-configs.zip").extractall("old")
    run = train(load_config([f"--config=old/configs/{name}", *SHORT]), quiet=True)
    for checkpoint in ("last", run.checkpoint):
        plan = make_plan(load_config([f"--config={name}", *SHORT, f"--ckpt_path={checkpoint}"]))
        assert (plan.origin.path, plan.changes) == (run.checkpoint, {})
    fresh = make_plan(load_config([f"--config={name}", *SHORT]))
    assert fresh.config["model"] != plan.config["model"]
