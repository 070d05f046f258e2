"""Stable-Baselines3's zip. Beside each pickle it keeps a readable summary, which is all we need."""

import dataclasses
import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl_lightning.core.errors import InputError
from rl_lightning.core.memory_limit import memory_limit

_FAMILIES = {"common": "PPO", "dqn": "DQN", "sac": "SAC", "td3": "TD3"}
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu", "GELU": "gelu", "SiLU": "silu"}
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")


@dataclasses.dataclass(frozen=True)
class Agent:
    path: Path
    algorithm: str
    data: dict[str, Any]
    weights: dict[str, Tensor]
    variables: dict[str, Tensor]

    @property
    def is_on_policy(self) -> bool:
        return self.algorithm in ("PPO", "A2C")

    @property
    def policy_kwargs(self) -> dict[str, Any]:
        return self.data["policy_kwargs"]

    @property
    def activation(self) -> str:
        if "activation_fn" not in self.policy_kwargs:
            return "tanh" if self.is_on_policy else "relu"
        name = class_name(self.policy_kwargs["activation_fn"])
        module, _, short = name.rpartition(".")
        if not (module.startswith("torch.nn.") and short in _ACTIVATIONS):
            raise self.refusal(f"activation_fn {name}", f"only {', '.join(_ACTIVATIONS)} can")
        return _ACTIVATIONS[short]

    def refusal(self, what: str, why: str = "") -> InputError:
        return InputError(f"cannot convert {self.path}: it uses {what}{'; ' * bool(why)}{why}")


def class_name(summary: Any) -> str:
    """From text such as `<class 'torch.nn.ReLU'>`."""
    found = re.fullmatch(r"<class '([\w.<>]+)'>", str(summary))
    return found[1] if found else f"{summary!r:.80}"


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
    """Refuses, by name, an agent whose actions no policy of ours could repeat."""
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
    if algorithm == "PPO" and "clip_range" not in data:
        algorithm = "A2C"
    agent = Agent(path, algorithm, data, weights, variables)
    if not algorithm:
        known = "only Stable-Baselines3's own policies for PPO, A2C, DQN, SAC, TD3 and DDPG can"
        raise agent.refusal(f"a policy class from {module:.80}", known)
    kwargs = agent.policy_kwargs
    if data.get("use_sde") or kwargs.get("use_sde"):
        raise agent.refusal("gSDE (use_sde)")
    if kwargs.get("squash_output"):
        raise agent.refusal("squash_output")
    if "features_extractor_class" in kwargs:
        name = class_name(kwargs["features_extractor_class"])
        if name.removeprefix("stable_baselines3.common.torch_layers.") not in _EXTRACTORS:
            raise agent.refusal(f"the custom features_extractor_class {name}")
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise agent.refusal("weights that are not finite")
    return agent
