"""Small tables of logged steps, and policies to read them for."""

import numpy as np
from gymnasium import spaces

from rl_lightning import NetworkConfig, Policy
from rl_lightning.experience.logged.reading import read_steps
from rl_lightning.networks.heads import StochasticHead
from rl_lightning.spaces.actions import describe_actions
from rl_lightning.spaces.observations import describe_observations

PLANE, FORCE = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-2, 2, (1,))


def policy_for(observations=PLANE, actions=FORCE, masked=False, **network):
    fields, _ = describe_observations(observations)
    config = NetworkConfig(hidden_sizes=[4], **network)
    return Policy(fields, describe_actions(actions), config, StochasticHead, masked)


def table(steps=40, length=5):
    """Observations are (episode, time), and a reward is its row. Odd episodes are truncated."""
    episode, time = np.divmod(np.arange(steps), length)
    is_last = time == length - 1
    return {
        "observations": np.stack([episode, time], 1).astype(np.float32),
        "actions": np.random.default_rng(0).uniform(-2, 2, (steps, 1)).astype(np.float32),
        "rewards": np.arange(steps, dtype=np.float32),
        "next_observations": np.stack([episode, time + 1], 1).astype(np.float32),
        "terminations": is_last & (episode % 2 == 0),
        "truncations": is_last & (episode % 2 == 1),
    }


def saved(folder, arrays, name="steps.npz"):
    np.savez(folder / name, **arrays)
    return str(folder / name)


def read(folder, arrays, policy=None, transitions=True):
    return read_steps([saved(folder, arrays)], policy or policy_for(), transitions=transitions)
