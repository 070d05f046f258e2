"""Untrained policies whose outputs vary as a trained one's do."""

import numpy as np
import torch

from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.heads import StochasticHead
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.actions import describe_actions
from rl_lightning.spaces.observations import describe_observations


def make_policy(observations, actions, kind=StochasticHead, masked=False, **network):
    torch.manual_seed(0)
    fields, _ = describe_observations(observations)
    config = NetworkConfig(hidden_sizes=[16], image_features=8, memory_size=8, **network)
    policy = Policy(fields, describe_actions(actions), config, kind, masked)
    torch.nn.init.normal_(policy.network.output.weight)
    for moments in policy.normalizer.moments:
        moments.update(np.random.default_rng(0).normal(0.5, 0.3, (50, *moments.mean.shape)))
    return policy.eval()
