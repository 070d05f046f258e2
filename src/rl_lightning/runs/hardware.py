"""What `trainer.accelerator: auto` means: the device that works here and should be faster."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator

from rl_lightning.core.errors import first_line
from rl_lightning.core.output import counted
from rl_lightning.core.validation import SettingError, flatten
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.envs.placement import local_rank
from rl_lightning.fast.acting import is_small
from rl_lightning.runs.parent import Notes

# Weights times samples in one update. Below this, a GPU spends its time on launching kernels.
_WORK_FOR_A_GPU = 2e8
_BATCH_SIZES = ("rollout.minibatch_size", "replay.batch_size", "data.batch_size")
_INSTALL = "update the NVIDIA driver, or install the build of torch for your card from pytorch.org"


def _gpus() -> tuple[str, int]:
    if MPSAccelerator.is_available():
        return "mps", 1
    return "cuda", CUDAAccelerator.auto_device_count()


def _why_unusable(device: torch.device) -> str | None:
    """Return why a GPU fails, as with too old a driver, no kernels or no free memory, or None."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ones = torch.ones(2, 2, device=device)
            (ones @ ones + 1).cpu()
    except Exception as error:  # torch raises several kinds, AssertionError among them
        return first_line(error).partition(". ")[0].rstrip(".")
    return None


def _suits_the_cpu(algorithm: Algorithm) -> bool:
    settings = flatten(algorithm.settings)
    whole_rollout = (settings.get("rollout.steps") or 1) * (settings.get("env.num_envs") or 1)
    samples = next(filter(None, map(settings.get, _BATCH_SIZES)), whole_rollout)
    weights = sum(weight.numel() for weight in algorithm.parameters() if weight.requires_grad)
    return is_small(algorithm.policy) and weights * samples < _WORK_FOR_A_GPU


def _indices(devices: object) -> list[int] | None:
    """Return the GPUs that `trainer.devices` names, if it names them rather than counting them."""
    if isinstance(devices, str) and "," in devices:
        with contextlib.suppress(ValueError):  # Lightning has a message for that
            return [int(each) for each in devices.split(",") if each.strip()]
    return list(devices) if isinstance(devices, list | tuple) else None


def _chosen_gpus(devices: object, count: int) -> list[int]:
    has = f"this machine has {counted(count, 'GPU')}"
    if (indices := _indices(devices)) is not None:
        if any(index >= count for index in indices):
            numbers = f", numbered from 0 to {count - 1}" if count > 1 else ", number 0"
            raise SettingError("trainer.devices", f"is {devices}, but {has}{numbers}")
        return indices
    wanted = int(str(devices)) if str(devices).isdecimal() else count
    if wanted > count:
        raise SettingError(
            "trainer.devices",
            f"is {wanted}, but {has}; use --trainer.devices {count}, or "
            f"--trainer.accelerator cpu for {wanted} processes on the CPU",
        )
    return list(range(wanted))


def known_device(given: Mapping[str, Any]) -> str | None:
    """Return this process's device, as far as the `trainer` section alone tells."""
    asked = given.get("accelerator", "auto")
    indices = _indices(given.get("devices", 1))
    if asked == "cpu":
        return "cpu"
    if not indices or asked not in ("auto", "gpu", "cuda") or _gpus()[0] != "cuda":
        return None
    index = indices[(local_rank() or 0) % len(indices)]
    return f"cuda:{index}" if index < _gpus()[1] else None


def choose_device(given: Mapping[str, Any], algorithm: Algorithm, notes: Notes) -> dict[str, Any]:
    """Return the Trainer's arguments to change. A choice that the user made is only checked."""
    asked = given.get("accelerator", "auto")
    devices = given.get("devices", 1)
    has_own_strategy = not isinstance(given.get("strategy", "auto"), str)
    if asked not in ("auto", "gpu", "cuda", "mps") or (has_own_strategy and asked == "auto"):
        return {}
    kind, count = _gpus()
    if not count or asked not in ("auto", "gpu", kind):
        if asked == "auto":
            return {}
        fix = "use --trainer.accelerator cpu, or a build of torch with support for your GPU"
        raise SettingError("trainer.accelerator", f"is {asked}, but torch finds no such GPU; {fix}")
    gpus = _chosen_gpus(devices, count)
    is_free = asked == "auto" and len(gpus) == 1 and _indices(devices) is None
    simulator = algorithm.env_info.device
    if is_free and simulator not in (None, "cpu"):
        device = torch.device(simulator)
        notes.facts.append(f"Training on {device}, where the simulator's tensors are.")
        return {"accelerator": device.type, "devices": [device.index] if device.index else 1}
    is_full_precision = str(given.get("precision") or 32).startswith("32")
    if is_free and is_full_precision and _suits_the_cpu(algorithm):
        notes.facts.append(
            "Staying on the CPU, which is faster than a GPU for a small network with environments "
            "on the CPU; --trainer.accelerator gpu overrides that."
        )
        return {"accelerator": "cpu", "devices": 1}
    rank = local_rank() or 0
    if not gpus or not (reason := _why_unusable(torch.device(kind, gpus[rank % len(gpus)]))):
        return {}
    problem = f"torch cannot use the GPU ({reason})"
    fix = "free some of its memory" if "memory" in reason else _INSTALL
    if not is_free:
        raise SettingError(
            "trainer.accelerator", f"{problem}; {fix}, or use --trainer.accelerator cpu"
        )
    notes.warnings.append(f"Training on the CPU, as {problem}; to use it, {fix}.")
    return {"accelerator": "cpu", "devices": 1}
