"""The checkpoints and the run store that each format version keeps.

Run this module once to write a new version's.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

from gymnasium.spaces import flatten

from rl_lightning import PPO, EnvConfig, load_policy, record, train
from rl_lightning.checkpoints.format import FORMAT_VERSION
from rl_lightning.envs.make import make_env
from tests.algorithms import offline_runs
from tests.algorithms.running import GRU, fit, small, toy, variant
from tests.envs.multi_agent.toy_games import Nim
from tests.fitting import tiny

FORMATS = Path(__file__).with_name("formats")
LOG = "2-pendulum.npz"  # named from inside FORMATS, so that no checkpoint holds a machine's path
LOGGED_ENV = EnvConfig(id="Pendulum-v1")
NIM = toy("tests.envs.multi_agent.toy_games.Nim", stones=4)
NAMES = [
    *("ppo", "a2c", "dqn", "sac", "ppo-privileged-critic-gru", "dqn-hindsight", "pqn-gru-masks"),
    *("qrdqn-dueling-lstm-masks", "tqc-gru-pink-noise", "self-play", "bc", "iql"),
]


def model_of(name):
    """Its budget is four epochs, and a fixture holds the first two."""
    if name == "self-play":
        return small(PPO, env=NIM | {"agents": {"self_play": {"save_every": 16}}}, network=GRU)
    return offline_runs.variant(name, LOG) if name in offline_runs.VARIANTS else variant(name)


def first_actions(path, name):
    """On the first observations of 8 episodes. Any memory is carried from each to the next."""
    policy = load_policy(path)
    if name == "self-play":
        games = [Nim(stones=1 + index % 4) for index in range(8)]
        for game in games:
            game.reset()
        return [[int(policy.act(game.last()[0]))] for game in games]
    env, actions = make_env(LOGGED_ENV if name in offline_runs.VARIANTS else variant(name).env), []
    for seed in range(8):
        observation, info = env.reset(seed=seed)
        action = policy.act(observation, action_mask=info["action_mask"] if policy.masked else None)
        actions.append(flatten(env.action_space, action).tolist())
    return actions


def write_checkpoints():
    actions = {}
    with Path(f"{FORMAT_VERSION}-actions.json").open("x") as file:
        if not Path(LOG).exists():
            options = {"episodes": 10, "max_episode_steps": 8, "epsilon": 1.0, "output": LOG}
            record(lambda _: None, LOGGED_ENV.id, **options)
        for name in NAMES:
            path = f"{FORMAT_VERSION}-{name}.ckpt"
            fit(model_of(name), max_epochs=2, save_to=path)
            actions[name] = first_actions(path, name)
        json.dump(actions, file)


def write_store():
    """Three runs of `tiny` with the seeds 0 to 2, the last stopped after two epochs."""
    for options in (["0"], ["1"], ["2", "--trainer.max_epochs=2"]):
        train(tiny("--seed_everything", *options), quiet=True)
    shutil.make_archive(f"{FORMATS}/{FORMAT_VERSION}-mlruns", "zip", base_dir="mlruns")


if __name__ == "__main__":
    with contextlib.chdir(FORMATS):
        write_checkpoints()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_store()
