import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from examples.two_tanks import PI, TwoTanks
from rl_lightning import SAC, EnvConfig, InputError, evaluate, load_config, train
from rl_lightning.__main__ import main
from rl_lightning.envs.make import make_env
from tests.algorithms.running import assert_same_weights, fit, small
from tests.envs import tanks_fmu

pytestmark = pytest.mark.usefixtures("folder_with_store")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tanks_fmu.build(tmp_path_factory.mktemp("fmu"))


def env_of(path, **changes):
    return {"id": None, "fmu": tanks_fmu.settings(path, **changes)}


def test_it_steps_as_the_same_model_in_python_and_leaves_no_folder(path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with closing(make_env(EnvConfig(**env_of(path)))) as env:
        assert (env.action_space.low, env.action_space.high) == (0, 1)
        starts = [env.reset(seed=seed)[0] for seed in (1, 2, 1)]
        assert starts[0].tolist() == starts[2].tolist() != starts[1].tolist()
        twin = TwoTanks()
        twin.upper, twin.lower, twin.setpoint = starts[0][:3].tolist()
        for step in range(100):
            action = np.float32([step % 7 / 6])
            ours, theirs = env.step(action), twin.step(action)
            assert [*ours[0], ours[1]] == pytest.approx([*theirs[0], theirs[1]], abs=1e-6)
            assert ours[2:4] == (False, step == 99)
    assert not list(tmp_path.glob("fmu-*"))


@pytest.mark.parametrize("bursts_at", [0.301, 0.6])
def test_a_failure_of_the_solver_ends_the_episode_is_counted_and_never_pays(path, bursts_at):
    env = env_of(path, start={"bursts_at": bursts_at}, references={"lower": 0.3})
    failing, idle = (evaluate(lambda seen, pump=pump: pump, env, 2) for pump in (1.0, 0.0))
    assert failing.mean_length < idle.mean_length == 100
    assert (failing.metrics["solver_failed"], idle.metrics["solver_failed"]) == (1, 0)
    assert failing.mean_return < idle.mean_return + 3 * (bursts_at > 0.5)


def test_a_run_resumes_exactly_and_not_on_another_model(path, tmp_path):
    copy = tanks_fmu.rewritten(path, tmp_path / "Tanks.fmu", lambda name, content: content)
    settings = {"env": env_of(copy, stop=100), "controller": PI}
    fit(whole := small(SAC, **settings))
    fit(small(SAC, **settings), max_epochs=2, save_to="half.ckpt")
    fit(resumed := small(SAC, **settings), ckpt_path="half.ckpt")
    assert_same_weights(whole, resumed)
    tanks_fmu.rewritten(
        path, copy, lambda name, content: content.replace(b"0.04 * self.pump", b"0.05 * self.pump")
    )
    with pytest.raises(InputError, match=r"env\.fmu\.path"):
        fit(small(SAC, **settings), ckpt_path="half.ckpt")


def test_it_replaces_a_configs_env_and_the_verdict_shows_its_responses(path, as_another_user):
    words = [
        *(
            "--config=plant.yaml",
            "--model.controller.player=examples.two_tanks.PI",
            f"--model.env.fmu={tanks_fmu.settings(path, stop=80)}",
        ),
        *("--model.total_steps=64", "--model.evaluation={episodes: 2, max_share: null}"),
    ]
    outcome = train(load_config(words), quiet=True)
    assert outcome.folder == Path("mlruns/Tanks/sac-seed0")
    assert "lower, controller: overshoot" in outcome.findings["Response"]
    assert evaluate(outcome.checkpoint, episodes=1).mean_length == 20
    assert evaluate(outcome.checkpoint, "examples.two_tanks:TwoTanks-v0", 1).mean_length == 100
    assert main(["check", *words, "--steps=50"]) == 0
    as_another_user()
    with pytest.raises(InputError, match=r"Tanks\.fmu.*trust"):
        train({"ckpt_path": str(outcome.checkpoint)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outputs": ["lowr"]}, "outputs: Tanks.fmu has no variable lowr; did you mean lower"),
        ({"inputs": {"valve": [0, 1]}}, "inputs: Tanks.fmu has no variable valve"),
        ({"inputs": ["upper"]}, "inputs: upper is no real input"),
        ({"start": {"level": 1}}, "start: Tanks.fmu has no variable level"),
        ({"start": {"start_level": [2, 1]}}, r"should be \[low, high\]"),
        ({"references": {"pump": 1}}, "references: pump is no output"),
        ({"reward": lambda state: 0}, "reward: .* may take outputs, inputs"),
        ({"path": "missing.fmu"}, "path: there is no file missing.fmu"),
        ({"path": __file__}, "is no FMU"),
    ],
)
def test_a_mistake_is_one_line(path, changes, message):
    with pytest.raises(InputError, match=message) as caught:
        small(SAC, env={"id": None, "fmu": tanks_fmu.settings(path) | changes})
    assert "\n" not in str(caught.value)


def test_so_is_an_fmu_for_another_platform(path, tmp_path):
    def for_windows(name, content):
        return None if name.startswith("binaries/") and "win64" not in name else content

    other = tanks_fmu.rewritten(path, tmp_path / "other.fmu", for_windows)
    with pytest.raises(InputError, match=r"has no binary for \w+; it has"):
        small(SAC, env=env_of(other))
