"""The example environments keep Gymnasium's contract and pose the tasks they say they do."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

from examples import maze, order_execution, portfolio
from rl_lightning.envs.compiled.parity import check_compiled

CATCH = "examples.catch:Catch-v0"
CUE_RECALL = "examples.cue_recall:CueRecall-v0"
DOCKING = "examples.docking:Docking-v0"
MAZE = "examples.maze:Maze-v0"
ORDER_EXECUTION = "examples.order_execution:OrderExecution-v0"
PORTFOLIO = "examples.portfolio:Portfolio-v0"
ALL = [CATCH, CUE_RECALL, DOCKING, MAZE, ORDER_EXECUTION, PORTFOLIO]


def play(env, act, seed):
    """One episode's rewards and infos."""
    observation, _ = env.reset(seed=seed)
    rewards, infos, ended = [], [], False
    while not ended:
        observation, reward, terminated, truncated, info = env.step(act(observation))
        assert observation in env.observation_space
        rewards.append(reward)
        infos.append(info)
        ended = terminated or truncated
    return rewards, infos


def mean_return(env, act, episodes=100):
    return np.mean([sum(play(env, act, seed)[0]) for seed in range(episodes)])


def random_policy(env):
    env.action_space.seed(0)
    return lambda observation: env.action_space.sample()


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("env_id", ALL)
def test_passes_gymnasiums_checks(env_id):
    assert check_env(gymnasium.make(env_id).unwrapped, skip_render_check=True) is None


@pytest.mark.parametrize("env_id", ALL)
def test_the_state_hook_carries_an_episode_over(env_id):
    env, resumed = (gymnasium.make(env_id).unwrapped for _ in range(2))
    act = random_policy(env)
    env.reset(seed=1)
    env.step(act(None))
    resumed.load_state_dict(copy.deepcopy(env.state_dict()))
    resumed.np_random = copy.deepcopy(env.np_random)
    for _ in range(5):
        action = act(None)
        assert data_equivalence(env.step(action), resumed.step(action), exact=True)


def test_order_return_is_the_proceeds_above_the_average_price():
    env = gymnasium.make(ORDER_EXECUTION)
    act = random_policy(env)
    for seed in range(20):
        rewards, infos = play(env, act, seed)
        sold = np.array([info["sold"] for info in infos])
        prices = 10 * np.cumsum([0, *env.unwrapped.moves[2:-1]])
        assert sold.sum() == pytest.approx(1)
        assert sum(rewards) == pytest.approx(sold @ (prices - 10 * sold) - prices.mean())


def test_even_selling_pays_only_for_impact():
    rewards, _ = play(gymnasium.make(ORDER_EXECUTION), order_execution.even_selling, seed=0)
    assert rewards == pytest.approx([-10 / 64] * 8)


def test_future_moves_are_worth_more_than_past_ones():
    env = gymnasium.make(ORDER_EXECUTION)
    seer = mean_return(env, lambda seen: 0 if seen["future"][0] > 0 else 3)
    follower = mean_return(env, lambda seen: 0 if seen["past"][-1] > 0 else 3)
    assert seer > follower > mean_return(env, order_execution.even_selling)


def test_holding_one_asset_earns_its_returns_less_one_trade():
    env = gymnasium.make(PORTFOLIO, cost=0.01)
    rewards, _ = play(env, lambda observation: np.float32([1, 0, 0]), seed=0)
    day = env.unwrapped.day
    fee = 100 * np.log(1 - 0.01 * 4 / 3)
    assert sum(rewards) == pytest.approx(env.unwrapped.returns[day - 50 : day, 0].sum() + fee)


def test_the_portfolio_observation_shows_no_future_price():
    env = gymnasium.make(PORTFOLIO).unwrapped
    observation, _ = env.reset(seed=0)
    env.returns = env.returns.copy()
    env.returns[env.day :] = 0
    np.testing.assert_array_equal(env.reset(seed=0)[0], observation)


def test_the_price_history_ends_in_a_truncation():
    env = gymnasium.make(PORTFOLIO).unwrapped
    env.load_state_dict({"day": portfolio.DAYS - 1, "weights": np.full(3, 1 / 3)})
    _, reward, *ending, _ = env.step(np.zeros(3, dtype=np.float32))
    assert np.isfinite(reward)
    assert ending == [False, True]


def test_held_out_prices_are_new_and_have_trends_too():
    seen, held_out = gymnasium.make(PORTFOLIO), gymnasium.make(PORTFOLIO, price_seed=1)
    histories = [env.unwrapped.returns.ravel() for env in (seen, held_out)]
    assert abs(np.corrcoef(histories)[0, 1]) < 0.05

    def follow(observation):
        return np.eye(3, dtype=np.float32)[observation[3:6].argmax()]

    assert mean_return(held_out, follow, 40) > mean_return(held_out, portfolio.equal_weights, 40)


def test_every_ball_can_be_caught_and_the_streams_sum_to_the_reward():
    def chase(seen):
        return 1 + np.sign(seen["image"].any(axis=(0, 2)).argmax() - seen["paddle"].argmax())

    env = gymnasium.make(CATCH)
    for seed in range(50):
        rewards, infos = play(env, chase, seed)
        assert [info["catch"] for info in infos] == [0, 0, 0, 0, 0, 1]
        assert rewards == [info["catch"] + info["effort"] for info in infos]


def test_the_maze_can_be_solved_but_hardly_by_chance():
    env = gymnasium.make(MAZE)
    route = iter("urdl".index(move) for move in "dddrrrruurrdrrruur")
    assert play(env, lambda cell: next(route), seed=0)[0] == [0] * 17 + [1]

    walk = np.zeros((len(maze.CELLS),) * 2)
    for cell in (cell for cell, mark in enumerate(maze.CELLS) if mark in "S."):
        for action in range(4):
            env.unwrapped.load_state_dict({"cell": cell})
            walk[cell, env.unwrapped.step(action)[0]] += 1 / 4
    start, goal = maze.CELLS.index("S"), maze.CELLS.index("G")
    walk[goal, goal] = 1
    assert np.linalg.matrix_power(walk, env.spec.max_episode_steps)[start, goal] < 1 / 1_000


def test_the_cue_shows_once_and_only_naming_it_pays():
    env = gymnasium.make(CUE_RECALL)
    for answer in range(4):
        cue, _ = env.reset(seed=0)
        steps = [env.step(answer)[:3] for _ in range(7)]
        assert steps == [(4, 0, False)] * 5 + [(5, 0, False), (5, answer == cue, True)]


def test_docking_matches_its_compiled_version():
    assert check_compiled(gymnasium.make(DOCKING)) is None
