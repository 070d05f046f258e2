import numpy as np
import pytest
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.tictactoe import tictactoe

from benchmarks.multi_agent import TASKS, can_lose
from examples.board_players import best_moves, win_or_block
from rl_lightning import load_config, train


def after(module, moves):
    game = module.raw_env()
    game.reset()
    for move in moves:
        game.step(move)
    return game


def test_only_the_centre_answers_a_corner():
    assert best_moves(after(tictactoe, [0]).last()[0]) == [4]


def test_the_search_tells_perfect_play_from_poor_play():
    class Policy:
        def __init__(self, act):
            self.act = act

    game = after(tictactoe, [0])
    assert not can_lose(Policy(lambda seen: best_moves(seen)[0]), game, "player_2")
    assert can_lose(Policy(lambda seen: seen["action_mask"].argmax()), game, "player_2")


@pytest.mark.parametrize(
    ("moves", "answer"),
    [([0, 6, 1, 6, 3], 2), ([0, 6, 0, 6, 0, 6], 0), ([0, 1, 1, 2, 3, 2, 2, 3, 6, 3], 3)],
    ids=["blocks a gap", "wins before it blocks", "wins on a diagonal"],
)
def test_win_or_block(moves, answer):
    observation = after(connect_four, moves).last()[0]
    assert {win_or_block(observation, np.random.default_rng(n)) for n in range(9)} == {answer}


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_each_config_of_several_agents_runs(task, folder_with_store):
    short = ["--model.env.num_envs=2", "--model.total_steps=32", "--model.evaluation.episodes=4"]
    assert train(load_config(["--config", *TASKS[task][0], *short]), quiet=True).checkpoint.exists()
