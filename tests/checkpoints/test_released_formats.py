"""The fixtures were written by their releases, and are never written again."""

import json

import pytest

from rl_lightning.checkpoints.format import FORMAT_VERSION
from tests.algorithms.running import fit
from tests.checkpoints.fixtures import FORMATS, first_actions, model_of

ACTIONS = {
    f"{version}-{name}": actions
    for version in range(1, FORMAT_VERSION + 1)
    for name, actions in json.loads((FORMATS / f"{version}-actions.json").read_text()).items()
}


@pytest.mark.parametrize("fixture", ACTIONS)
def test_a_released_checkpoint_acts_as_it_did_and_resumes(fixture, monkeypatch):
    monkeypatch.chdir(FORMATS)
    path, name = f"{fixture}.ckpt", fixture.partition("-")[2]
    for action, expected in zip(first_actions(path, name), ACTIONS[fixture], strict=True):
        assert action == pytest.approx(expected, abs=1e-5)
    steps = fit(model_of(name), ckpt_path=path).steps
    assert steps == ([24, 32] if name in ("bc", "iql") else [96, 128])
