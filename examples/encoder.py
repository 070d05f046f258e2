"""A custom encoder: `class_path: examples.encoder.Silhouettes`."""

import torch
from torch import Tensor, nn


class Silhouettes(nn.Module):
    """Describes an image by how strongly each filter responds in each row and in each column.

    Args:
        shape: One image's (channels, height, width). The library passes it.
        filters: Number of convolution filters, from `init_args`.
    """

    def __init__(self, shape: tuple[int, ...], filters: int = 4) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(shape[0], filters, kernel_size=3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        """From floats in [0, 1] of shape [batch, *shape] to [batch, features]."""
        responses = self.convolution(images)
        return torch.cat([responses.amax(2), responses.amax(3)], dim=2).flatten(1)
