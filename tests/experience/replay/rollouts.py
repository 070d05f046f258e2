import numpy as np
import torch

from rl_lightning.experience.collect.rollout import Rollout


def rollout_of(observations, actions, rewards, terminated, truncated, finals=(), valid=None):
    """From arrays, with the one observation key x."""
    observations, ended = torch.tensor(observations), torch.tensor(terminated | truncated)
    finals = torch.tensor(np.array(finals), dtype=observations.dtype)
    return Rollout(
        {"x": observations},
        torch.tensor(actions).float(),
        torch.tensor(rewards).float()[..., None],
        torch.tensor(terminated),
        torch.tensor(truncated),
        ended,
        {"x": finals.view(-1, *observations.shape[2:])},
        ended.flatten().nonzero()[:, 0],
        None if valid is None else torch.tensor(valid),
    )
