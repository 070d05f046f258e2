"""A user's heads, memory and joint encoder."""

import math

import torch
from torch import nn

from examples.expected_sarsa import ExpectedSarsa
from rl_lightning import A2C, DQN, PPO, SAC
from rl_lightning.extending import Gaussian, QHead, StochasticHead
from tests import toys
from tests.algorithms.running import SEQUENCES, merged, small, toy


class SpreadByState(StochasticHead):
    def __init__(self, actions, config, gain=1.0):
        super().__init__(actions, config)
        self.gain = nn.Parameter(torch.tensor(gain))

    @property
    def output_size(self):
        return 2 * self.actions.continuous_size

    def distribution(self, outputs, mask):
        mean, log_std = outputs.chunk(2, 1)
        return Gaussian(self.gain * mean, log_std)


class Costs(QHead):
    """Its outputs are minus the values, so a kernel that took it for a `QHead` would act badly."""

    def values(self, outputs):
        return -outputs


class Leaky(nn.Module):
    """It keeps its last inputs too, and drops some out while it learns."""

    def __init__(self, inputs, width, rate=0.5, dropout=0.0):
        super().__init__()
        self.width, self.rate, self.state_size = width, rate, width + inputs
        self.layer = nn.Sequential(nn.Dropout(dropout), nn.Linear(2 * inputs, width), nn.Tanh())

    def forward(self, inputs, state):
        new = self.layer(torch.cat([inputs, state[:, self.width :]], 1))
        return torch.cat([self.rate * new + (1 - self.rate) * state[:, : self.width], inputs], 1)


class Product(nn.Module):
    def __init__(self, shapes, width=8):
        super().__init__()
        self.shapes = shapes
        self.layers = nn.ModuleDict({k: nn.Linear(math.prod(x), width) for k, x in shapes.items()})

    def forward(self, inputs):
        return math.prod(1 + self.layers[key](each.flatten(1)) for key, each in inputs.items())


class CostSarsa(ExpectedSarsa):
    def build(self, network, replay, head):
        super().build(network, replay, Costs)


def named(cls, **init_args):
    return {"class_path": f"{__name__}.{cls.__name__}", "init_args": init_args}


PENDULUM = {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 9}}
LEAKY = {"memory": named(Leaky, rate=0.3), "memory_size": 4}
OWN = {
    "head": (PPO, {"env": PENDULUM, "network": {"head": named(SpreadByState, gain=2.0)}}),
    "q-head": (DQN, {"network": {"head": f"{__name__}.Costs"}}),
    "built-head": (CostSarsa, {}),
    "memory": (A2C, {"network": LEAKY}),
    "replayed-memory": (SAC, {"env": PENDULUM, "network": LEAKY, "replay": SEQUENCES}),
    "joint-encoder": (PPO, {"env": toy(toys.Everything), "network": {"joint_encoder": Product}}),
}


def with_own(name, seed=0, **changes):
    algorithm, settings = OWN[name]
    return small(algorithm, seed, **merged(settings, changes))
