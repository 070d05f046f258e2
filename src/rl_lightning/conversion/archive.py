"""What Stable-Baselines3 saves: a zip, read by the summaries beside its pickles, and statistics."""

import base64
import contextlib
import dataclasses
import io
import json
import pickle
import pickletools
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import memory_limit
from rl_lightning.networks.normalization import ObservationNormalizer

_FAMILIES = {"common": "PPO", "dqn": "DQN", "sac": "SAC", "td3": "TD3"}
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu", "GELU": "gelu", "SiLU": "silu"}
_PICKLE_FRAMING = ("PROTO", "FRAME", "BINGET", "BINPUT")
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")


@dataclasses.dataclass(frozen=True)
class Agent:
    """The settings and weights in a zip that Stable-Baselines3 saved."""

    path: Path
    algorithm: str
    data: dict[str, Any]
    weights: dict[str, Tensor]
    variables: dict[str, Tensor]

    @property
    def is_on_policy(self) -> bool:
        """Whether it has PPO's kind of networks."""
        return self.algorithm in ("PPO", "A2C")

    @property
    def name(self) -> str:
        """Its algorithm's name. TRPO has PPO's networks, and goes on training as that."""
        return "TRPO" if "cg_max_steps" in self.data else self.algorithm

    @property
    def steps(self) -> int:
        """The env steps that it was trained for."""
        return int(self.number("num_timesteps") or 0)

    def number(self, key: str) -> float | None:
        """Return a saved setting, unless it is absent or is a function."""
        entry = self.data.get(key)
        if isinstance(entry, dict):
            return _pickled_number(entry)
        return entry if isinstance(entry, int | float) else None

    def array_bytes(self, key: str) -> list[bytes]:
        """Return the bytes of a saved array, or of each in a dict. The pickle is read, not run."""
        with contextlib.suppress(ValueError, TypeError, LookupError):
            operations = pickletools.genops(base64.b64decode(self.data[key][":serialized:"]))
            found = [value for _, value, _ in operations if isinstance(value, bytes | bytearray)]
            return [bytes(each) for each in found if each != b"b"]  # NumPy's placeholder
        return []

    @property
    def policy_kwargs(self) -> dict[str, Any]:
        """The arguments that its policy was built with."""
        return self.data["policy_kwargs"]

    @property
    def activation(self) -> str:
        """Our name for its activation function."""
        if "activation_fn" not in self.policy_kwargs:
            return "tanh" if self.is_on_policy else "relu"
        name = class_name(self.policy_kwargs["activation_fn"])
        module, _, short = name.rpartition(".")
        if not (module.startswith("torch.nn.") and short in _ACTIVATIONS):
            raise self.refusal(f"activation_fn {name}", f"only {', '.join(_ACTIVATIONS)} can")
        return _ACTIVATIONS[short]

    def refusal(self, what: str, why: str = "") -> InputError:
        """Return the error for something that cannot be converted."""
        problem = f"cannot convert {self.path}: it uses {what}"
        return InputError(f"{problem}; {why}" if why else problem)


def class_name(summary: object) -> str:
    """Return the dotted name in a text such as `<class 'torch.nn.ReLU'>`."""
    found = re.fullmatch(r"<class '([\w.<>]+)'>", str(summary))
    return found[1] if found else f"{summary!r:.80}"


def _pickled_number(entry: dict[str, Any]) -> float | None:
    """Read a NumPy scalar, a constant schedule or a frequency from a pickle, without running it."""
    kind = class_name(entry.get(":type:"))
    if found := re.fullmatch(
        r"ConstantSchedule\(val=([\d.e+-]+)\)", str(entry.get("value_schedule"))
    ):
        return float(found[1])
    with contextlib.suppress(ValueError, TypeError, LookupError, StopIteration):
        operations = pickletools.genops(base64.b64decode(entry[":serialized:"]))
        values = [value for code, value, _ in operations if code.name not in _PICKLE_FRAMING]
        if re.fullmatch(r"numpy\.(float|u?int)\d+", kind):
            content = next(value for value in values if isinstance(value, bytes))
            return np.frombuffer(content, kind.removeprefix("numpy.")).item()
        if kind.endswith(".TrainFreq") and "step" in values:
            return next(value for value in values if isinstance(value, int))
    return None


def _tensors(archive: zipfile.ZipFile, name: str) -> dict[str, Tensor]:
    content = torch.load(io.BytesIO(archive.read(name)), map_location="cpu", weights_only=True)
    return {key: value.detach().float() for key, value in content.items() if torch.is_tensor(value)}


def _contents(path: Path) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Tensor]]:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if "data" not in names or "policy.pth" not in names:
            raise ValueError("it has no policy.pth")
        if sum(entry.file_size for entry in archive.infolist()) > memory_limit() / 2:
            raise InputError(f"{path} unpacks to more than the limit, half this machine's memory")
        has_variables = "pytorch_variables.pth" in names
        return (
            dict(json.loads(archive.read("data"))),
            _tensors(archive, "policy.pth"),
            _tensors(archive, "pytorch_variables.pth") if has_variables else {},
        )


def read_agent(path: Path) -> Agent:
    """Read a zip, and refuse by name an agent whose actions no policy of ours could repeat."""
    if not path.is_file() and (with_suffix := Path(f"{path}.zip")).is_file():
        path = with_suffix
    if not path.is_file():
        raise InputError(f"{path} is {'a folder' if path.is_dir() else 'missing'}: no agent")
    try:
        data, weights, variables = _contents(path)
        module = str(data["policy_class"]["__module__"])
        for key in ("observation_space", "action_space", "policy_kwargs"):
            data[key] = dict(data[key])
    except InputError:
        raise
    except Exception as error:  # of zipfile, json or torch
        is_unsafe = "weights_only" in str(error).replace(" ", "_").lower()
        cause = "its weights are not plain tensors" if is_unsafe else f"{error!s:.100}"
        raise InputError(
            f"{path} is damaged, or is no agent of Stable-Baselines3: {cause}"
        ) from None
    family = re.fullmatch(r"stable_baselines3\.(\w+)\.policies", module)
    algorithm = _FAMILIES.get(family[1], "") if family else ""
    if algorithm == "PPO" and not {"clip_range", "cg_max_steps"} & data.keys():
        algorithm = "A2C"
    agent = Agent(path, algorithm, data, weights, variables)
    if not algorithm:
        known = "only Stable-Baselines3's own policies for PPO, A2C, DQN, SAC, TD3 and DDPG can"
        raise agent.refusal(f"a policy class from {module:.80}", known)
    kwargs = agent.policy_kwargs
    if (data.get("use_sde") or kwargs.get("use_sde")) and not agent.is_on_policy:
        raise agent.refusal("gSDE (use_sde), which clips SAC's mean", "only PPO's and A2C's can")
    if kwargs.get("squash_output"):
        raise agent.refusal("squash_output")
    if "features_extractor_class" in kwargs:
        name = class_name(kwargs["features_extractor_class"])
        if name.removeprefix("stable_baselines3.common.torch_layers.") not in _EXTRACTORS:
            raise agent.refusal(f"the custom features_extractor_class {name}")
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise agent.refusal("weights that are not finite")
    return agent


def is_statistics(path: Path) -> bool:
    """Return whether VecNormalize saved this file. The pickle is read, not run."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return b"VecNormalize" in file.read(256)
    return False


class _Attributes:
    """Stands in for a class of a library that need not be installed."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_unneeded = module.startswith(
            ("stable_baselines3.", "gym.", "gymnasium.", "numpy.random")
        )
        return _Attributes if is_unneeded else super().find_class(module, name)


class Statistics:
    """The observation statistics in a file that VecNormalize saved."""

    def __init__(self, path: Path) -> None:
        """This runs whatever code the file names."""
        self.path = path
        self.are_of_one_frame = False
        """Whether VecFrameStack was outside VecNormalize. Known after `fill`."""
        try:
            with path.open("rb") as file:
                self._saved = saved = _Unpickler(file).load()
            self.has_observations = bool(saved.norm_obs)
            self.reward_scale = float(self._std(saved.ret_rms)) if saved.norm_reward else 1.0
            """What the agent's rewards were divided by."""
            self.clip = float(saved.clip_obs) if np.isfinite(saved.clip_obs) else None
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except Exception as error:  # a pickle can fail in any way
            raise InputError(f"{path} is not a file of VecNormalize: {error!r:.100}") from None

    def _std(self, moments: Any) -> np.ndarray:
        return np.sqrt(moments.var + self._saved.epsilon)

    def fill(self, normalizer: ObservationNormalizer) -> None:
        """Copy them into one of our normalisers."""
        ours, theirs = normalizer.by_key(), self._saved.obs_rms
        theirs = theirs if isinstance(theirs, dict) else {"observation": theirs}
        if ours.keys() != theirs.keys():
            raise InputError(
                f"cannot convert {self.path}: it normalises {list(theirs)} (norm_obs_keys), but a "
                f"policy here normalises all vectors and no image, which is {list(ours)}"
            )
        for key, moments in ours.items():
            mean = torch.tensor(theirs[key].mean)
            std = torch.tensor(self._std(theirs[key]))
            if mean.numel() == moments.mean.numel():
                mean, std = mean.view_as(moments.mean), std.view_as(moments.std)
            elif mean.shape == moments.mean.shape[1:]:
                self.are_of_one_frame = True
            else:
                raise InputError(
                    f"{self.path} has statistics of shape {tuple(mean.shape)} for {key}, "
                    f"and the environment's is {tuple(moments.mean.shape)}"
                )
            moments.mean.copy_(mean)
            moments.std.copy_(std)
            moments.count.fill_(round(theirs[key].count))
