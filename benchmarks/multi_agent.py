"""Train and score the tasks of docs/multi-agent.md, and print their scores as table rows.

python -m benchmarks.multi_agent FOLDER [TASK ...]

The runs go to FOLDER/mlruns, and each run's scores to FOLDER. Run again, it carries on from there.
"""

import argparse
import contextlib
import copy
import time
from functools import partial
from pathlib import Path

import numpy as np
from mpe2.simple_spread import simple_spread
from pettingzoo.classic.tictactoe.tictactoe import raw_env

from benchmarks.harness import kept, train
from examples.board_players import best_moves, perfect_tic_tac_toe, win_or_block
from rl_lightning import evaluate, load_config, load_policy
from rl_lightning.analysis.statistics import estimate

SEEDS = 5
# No config may be tuned on these. One that is changed after it was scored moves on by 100.
FIRST_SEEDS = {"tic_tac_toe": 300, "spread": 200, "spread_central": 200, "connect_four": 200}
FIRST_EPISODE = 1_000_000
SPREAD_EPISODES = 200
CENTRAL = "--model.network.critic_observation_keys=[observation, state]"


def can_lose(policy, game, seat):
    """Whether any line of perfect play beats the greedy policy from this position."""
    if any(game.terminations.values()):
        return game.rewards[seat] < 0
    observation = game.observe(game.agent_selection)
    moves = [policy.act(observation)] if game.agent_selection == seat else best_moves(observation)
    for move in moves:
        branch = copy.deepcopy(game)
        branch.step(move)
        if can_lose(policy, branch, seat):
            return True
    return False


def against(path, opponent, rate):
    return evaluate(path, episodes=1000, seed=FIRST_EPISODE, opponent=opponent).metrics[rate]


def score_tic_tac_toe(path):
    policy, game = load_policy(path), raw_env()
    game.reset()
    return {
        "never loses to perfect play": not any(can_lose(policy, game, s) for s in game.agents),
        "losses to perfect play": against(path, perfect_tic_tac_toe, "loss_rate"),
        "wins against random": against(path, "random", "win_rate"),
    }


def score_connect_four(path):
    return {
        "wins against random": against(path, "random", "win_rate"),
        "wins against win_or_block": against(path, win_or_block, "win_rate"),
    }


def score_spread(path):
    result = evaluate(path, episodes=SPREAD_EPISODES, seed=FIRST_EPISODE)
    return {"return of an agent": result.mean_return}


def random_spread():
    """An agent's mean return in the same episodes, when all move at random."""
    env, rng, total = simple_spread.parallel_env(), np.random.default_rng(0), 0.0
    for seed in range(FIRST_EPISODE, FIRST_EPISODE + SPREAD_EPISODES):
        env.reset(seed=seed)
        while env.agents:
            actions = {agent: rng.integers(env.action_space(agent).n) for agent in env.agents}
            total += np.mean(list(env.step(actions)[1].values()))
    return total / SPREAD_EPISODES


TASKS = {
    "tic_tac_toe": (["self_play.yaml"], score_tic_tac_toe),
    "spread": (["ppo/simple_spread.yaml"], score_spread),
    "spread_central": (["ppo/simple_spread.yaml", CENTRAL], score_spread),
    "connect_four": (["ppo/connect_four.yaml"], score_connect_four),
}


def measure(task, seed):
    (arguments, score), began = TASKS[task], time.process_time()
    path = train(load_config(["--config", *arguments, f"--seed_everything={seed}"])).checkpoint
    minutes = (time.process_time() - began) / 60
    return score(path) | {"CPU minutes": minutes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=SEEDS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(options.folder):
        print("| Task | Score | Mean, with its 95% interval | By seed |\n|---|---|---|---|")
        for task in options.tasks:
            first = FIRST_SEEDS[task]
            seeds = range(first, first + options.seeds)
            runs = [kept(f"{task}-{seed}", partial(measure, task, seed)) for seed in seeds]
            for name in runs[0]:
                values = [float(run[name]) for run in runs]
                mean, low, high = estimate(lambda each: np.mean(each, -1), values)
                interval = "" if low is None else f" ({low:.3g} to {high:.3g})"
                each = ", ".join(f"{value:.3g}" for value in values)
                print(f"| {task} | {name} | {mean:.3g}{interval} | {each} |", flush=True)
    if "spread" in options.tasks:
        print(f"| spread | return of a random agent | {random_spread():.3g} | |")


if __name__ == "__main__":
    main()
