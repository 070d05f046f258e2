import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rl_lightning
from rl_lightning.__main__ import main
from rl_lightning.runs.training import train
from tests.fitting import tiny


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("run"))
        return str(train(tiny("--trainer.logger=false"), quiet=True).checkpoint.resolve())


@pytest.fixture
def evaluate(checkpoint, capsys, empty_folder):
    def run(*options):
        assert main(["evaluate", "--ckpt_path", checkpoint, "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_score_is_that_of_a_plain_gymnasium_loop(checkpoint, evaluate):
    policy, env, returns = rl_lightning.load_policy(checkpoint), gymnasium.make("CartPole-v1"), []
    for seed in (7, 8, 9):
        (observation, _), total, ended = env.reset(seed=seed), 0, []
        while not any(ended):
            observation, reward, *ended, _ = env.step(policy.act(observation))
            total += reward
        returns.append(total)
    result = evaluate("--episodes", "3", "--seed", "7")
    assert result["episodes"] == 3
    assert result["mean_return"] == pytest.approx(np.mean(returns))
    assert result["std_return"] == pytest.approx(np.std(returns))
    assert not list(Path().iterdir())


def test_sampling_is_seeded_and_differs_from_greedy(evaluate):
    sampled = evaluate("--sample", "--episodes=5")
    assert sampled == evaluate("--sample", "--episodes=5")
    assert sampled["mean_return"] != evaluate("--episodes=5")["mean_return"]


def test_env_kwargs_and_the_cap_apply(evaluate):
    assert evaluate("--env_kwargs", "{sutton_barto_reward: true}")["max_return"] <= 0
    capped = evaluate("--max_episode_steps", "3")
    assert (capped["mean_return"], capped["capped_episodes"]) == (3, 2)


def test_the_command_and_the_function_agree_on_another_id(checkpoint, evaluate):
    printed = evaluate("--env", "CartPole-v0", "--episodes=2")
    assert printed["env"] == "CartPole-v0"
    assert printed == vars(rl_lightning.evaluate(checkpoint, "CartPole-v0", episodes=2))


def test_render_opens_a_window(evaluate, monkeypatch):
    pygame = pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    shown = []
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(pygame.display.get_surface()))
    evaluate("--render", "--episodes=1", "--max_episode_steps=3")
    assert len(shown) >= 3
    assert None not in shown


def test_a_video_scores_the_same(evaluate):
    pytest.importorskip("imageio")
    options = ("--episodes=1", "--max_episode_steps=12")
    assert evaluate("--video", "clip.gif", *options) == evaluate(*options)
    assert Path("clip.gif").read_bytes().startswith(b"GIF")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--episodes", "0"], "--episodes: should be greater"),
        (["--episodes", "some"], "--episodes: should be a valid integer"),
        (["--seed", "-1"], "--seed"),
        (["--env_kwargs", "3"], "--env_kwargs"),
        (["--env_kwargs", "{gravty: 1}"], "gravty"),
        (["--ckpt_path", "gone.ckpt"], "gone.ckpt is missing"),
        (["--ckpt_path", __file__], "not a checkpoint"),
    ],
)
def test_bad_input_is_one_line(checkpoint, capsys, options, message):
    assert main(["evaluate", "--ckpt_path", checkpoint, *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
