"""Raw actions as the input of a network that judges them."""

import torch
from torch import Tensor

from rl_lightning.networks.policy import Policy


def action_features(raw: Tensor, policy: Policy) -> Tensor:
    """[batch, noise_size]: each choice one-hot, then each value as the environment would get it.

    So a sampled value beyond a bound looks like the bound itself, which is what a log holds.
    """
    actions, choices = policy.actions, len(policy.actions.sizes)
    features = [
        (raw[:, column, None] == torch.arange(size, device=raw.device)).to(raw.dtype)
        for column, size in enumerate(actions.sizes)
    ]
    if actions.continuous_size:
        values = actions.values(raw, policy.transform, torch)
        for part in actions.parts:
            if part.is_integer and not part.sizes:
                place = actions.columns[part.key]
                pieces = values[:, : place.start], values[:, place].round(), values[:, place.stop :]
                values = torch.cat(pieces, 1)
        scale, shift = policy.transform[:2, choices:]
        features.append((values[:, choices:] - shift) / scale.clamp(min=1e-12))
    return features[0] if len(features) == 1 else torch.cat(features, 1)
