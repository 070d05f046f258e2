"""Random shifts of the images in a training batch (Yarats et al., 2022)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rl_lightning.core.randomness import DeviceRng
from rl_lightning.core.validation import SettingError
from rl_lightning.experience.iterations import Graphed
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.normalization import Tensors
from rl_lightning.spaces.fields import Field

_LARGEST_SHIFT = 4 / 84  # of a side


def images_to_shift(config: NetworkConfig, fields: Sequence[Field]) -> list[Field]:
    """Return the images that `network.augment` applies to. It is refused where there are none."""
    if config.augment is None:
        return []
    if not (images := [field for field in fields if field.kind == "image"]):
        raise SettingError("network.augment", "shifts images, and no observation is read as one")
    return images


def shift(images: Tensor, draws: Tensor, axes: Sequence[int]) -> Tensor:
    """Move each image along two axes, repeating its edge. `draws` is [batch, 2], in [0, 1)."""
    for axis, draw in zip(axes, draws.T, strict=True):
        side = images.shape[axis]
        most = max(round(_LARGEST_SHIFT * side), 1)
        offsets = (draw * (2 * most + 1)).long().clamp(max=2 * most) - most
        sources = (torch.arange(side, device=images.device) + offsets[:, None]).clamp(0, side - 1)
        shape = [len(images), *(side if each == axis else 1 for each in range(1, images.ndim))]
        images = images.gather(axis, sources.view(shape).expand_as(images))
    return images


class RandomShifts:
    """Shifts each sample's images by offsets of their own, in their stored type and layout."""

    def __init__(self, images: Sequence[Field], rng: DeviceRng) -> None:
        self._axes = {field.key: [axis + 1 for axis in field.axes[-2:]] for field in images}
        self.is_on, self._rng = bool(images), rng
        self._shift: Callable[[Tensors, Tensor], Tensors] = self._shift_all

    def use_graphs(self, graphed: Graphed) -> None:
        """Run the shifts as a CUDA graph."""
        if self.is_on:
            self._shift = graphed(self._shift_all, "shifting images")

    def __call__(self, inputs: Tensors) -> Tensors:
        if not (images := {key: inputs[key] for key in self._axes if key in inputs}):
            return inputs
        some = next(iter(images.values()))
        draws = self._rng.uniform(len(images), len(some), 2).to(some.device)
        return inputs | self._shift(images, draws)

    def _shift_all(self, images: Tensors, draws: Tensor) -> Tensors:
        return {
            key: shift(rows, own, self._axes[key])
            for (key, rows), own in zip(images.items(), draws, strict=True)
        }
