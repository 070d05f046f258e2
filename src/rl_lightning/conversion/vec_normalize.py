"""The statistics in a `VecNormalize` file, which is a pickle."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rl_lightning.core.errors import InputError
from rl_lightning.networks.normalization import CLIP, ObservationNormalizer


class _Attributes:
    """Stands in for a class of a library that need not be installed."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_unneeded = module.startswith(
            ("stable_baselines3.", "gym.", "gymnasium.", "numpy.random")
        )
        return _Attributes if is_unneeded else super().find_class(module, name)


class Statistics:
    def __init__(self, path: Path) -> None:
        """This runs whatever code the file names."""
        self.path = path
        try:
            with path.open("rb") as file:
                self._saved = saved = _Unpickler(file).load()
            self.has_observations = bool(saved.norm_obs)
            self.reward_scale = float(self._std(saved.ret_rms)) if saved.norm_reward else 1.0
            """What the agent's rewards were divided by."""
            clip = saved.clip_obs
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except Exception as error:  # a pickle can fail in any way
            raise InputError(f"{path} is not a file of VecNormalize: {error!r:.100}") from None
        if self.has_observations and clip != CLIP:
            raise InputError(f"cannot convert {path}: it uses clip_obs {clip:g}; only {CLIP:g} can")

    def _std(self, moments: Any) -> np.ndarray:
        return np.sqrt(moments.var + self._saved.epsilon)

    def fill(self, normalizer: ObservationNormalizer) -> None:
        ours, theirs = normalizer.by_key(), self._saved.obs_rms
        theirs = theirs if isinstance(theirs, dict) else {"observation": theirs}
        if ours.keys() != theirs.keys():
            raise InputError(
                f"cannot convert {self.path}: it normalises {list(theirs)} (norm_obs_keys), but a "
                f"policy here normalises all vectors and no image, which is {list(ours)}"
            )
        for key, moments in ours.items():
            if theirs[key].mean.size != moments.mean.numel():
                raise InputError(
                    f"{self.path} has statistics of shape {theirs[key].mean.shape} for {key}, "
                    f"and the environment's is {tuple(moments.mean.shape)}"
                )
            moments.mean.copy_(torch.tensor(theirs[key].mean).view_as(moments.mean))
            moments.std.copy_(torch.tensor(self._std(theirs[key])).view_as(moments.std))
            moments.count.fill_(round(theirs[key].count))
