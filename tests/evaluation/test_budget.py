import pytest
import torch
from gymnasium import spaces

import rl_lightning

ROWS, LIMIT = 64, 10


class Wide:
    """Pays most for the constant action 0.5."""

    num_envs, max_episode_length = ROWS, LIMIT
    single_observation_space = single_action_space = spaces.Box(-1.0, 1.0, (1,))

    def __init__(self, made):
        self.calls = 0
        made().append(self)

    def reset(self, *, seed=None):
        self.time = 0
        return torch.zeros(ROWS, 1), {}

    def step(self, actions):
        self.calls, self.time = self.calls + 1, (self.time + 1) % LIMIT
        cut = torch.full((ROWS,), not self.time)
        return torch.zeros(ROWS, 1), -(actions[:, 0] - 0.5).abs(), cut & False, cut, {}


def run(calls, **evaluation):
    made = []
    settings = {
        "env": {"factory": lambda: Wide(lambda: made)},
        "total_steps": calls * ROWS,
        "rollout": {"steps": 10, "epochs": 1, "minibatch_size": None},
        "evaluation": {"every": 10 * ROWS, **evaluation},
    }
    config = {"model": {"class_path": "rl_lightning.PPO", "init_args": settings}}
    outcome = rl_lightning.train(config | {"trainer": {"logger": False}}, quiet=True)
    training, evaluating = made
    assert training.calls == calls + 1  # with the step that it was inspected with
    assert outcome.evaluation_steps == (evaluating.calls - 1) * ROWS
    return outcome, evaluating.calls


@pytest.mark.parametrize(("share", "expected"), [(None, 0.2), (0.5, 0.5)])
def test_evaluation_and_the_verdict_keep_to_their_share_of_the_calls(share, expected):
    outcome, calls = run(500, max_share=share)
    assert 0.7 * expected * 500 < calls <= expected * 500 + 1
    assert outcome.baselines["constant"].score > -1  # doing nothing scores -5
    assert outcome.baselines["random"].score == pytest.approx(-6.25, abs=1)


def test_a_short_run_plays_one_round_to_evaluate_and_one_for_the_verdict():
    outcome, calls = run(20)
    assert calls <= 2 * LIMIT + 3
    assert outcome.baselines["constant"].score == -5
