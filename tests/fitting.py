"""A run small enough to train in a moment, and ways to look at what it left."""

from pathlib import Path

import torch

from rl_lightning.config.command_line import load_config
from rl_lightning.runs.tracking.store import open_store

EPOCH = 64
TINY = [
    "--model=rl_lightning.PPO",
    "--model.env.id=CartPole-v1",
    "--model.env.num_envs=2",
    "--model.total_steps=256",
    "--model.optimizer.lr=3e-4",
    "--model.network.hidden_sizes=[8]",
    "--model.rollout={steps: 32, epochs: 1, minibatch_size: 32}",
    f"--model.evaluation={{every: {2 * EPOCH}, episodes: 2}}",
    f"--model.runtime.epoch_steps={EPOCH}",
    "--trainer.accelerator=cpu",
]
FOLDER = Path("mlruns/CartPole-v1/ppo-seed0")


def tiny(*overrides):
    return load_config([*TINY, *overrides])


def stored_runs():
    """Oldest first."""
    client = open_store()
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(experiments, order_by=["start_time"])


def curve(run_id, key="loss/total"):
    history = open_store().get_metric_history(run_id, key)
    return sorted((metric.step, metric.value) for metric in history)


def steps(run_id, key="loss/total"):
    return [step for step, _ in curve(run_id, key)]


def saved(path):
    return torch.load(path, weights_only=True)


def saved_step(path):
    return saved(path)["rl_lightning"]["env_steps"]


def assert_same_weights(one, other):
    torch.testing.assert_close(saved(one)["state_dict"], saved(other)["state_dict"], rtol=0, atol=0)
