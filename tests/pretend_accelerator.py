"""A pretend GPU: CPU tensors whose storage is marked, held to the rules of CUDA and MPS.

with PretendAccelerator() as device:
    fit(model, **device.trainer_options())
assert not device.faults
"""

import collections
import contextlib
import inspect

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A CPU build of torch lets this one be named without starting a driver.
DEVICE = torch.device("mps", 0)
aten = torch.ops.aten
_MISSING_ON_MPS = (aten.special_ndtri.default,)
# Their result's size depends on the data, so the host has to wait for it.
_WAITING = (aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


def is_on_device(value):
    return torch.is_tensor(value) and getattr(value.untyped_storage(), "pretends", False)


def _mark(tensor):
    tensor.untyped_storage().pretends = True
    return tensor


def _names_device(value):
    return isinstance(value, str | torch.device) and str(value).startswith(DEVICE.type)


def _caller():
    frame = inspect.currentframe()
    while frame := frame.f_back:
        _, is_ours, name = frame.f_code.co_filename.rpartition("/rl_lightning/")
        if is_ours and not name.startswith((".venv", "tests")):
            return f"{name}:{frame.f_lineno}"
    return "outside"


class _Strategy(SingleDeviceStrategy):
    def setup_environment(self):
        """The CPU accelerator would refuse the device."""


class PretendAccelerator(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.faults = collections.Counter()
        """What a real device would have refused, by kind and line."""
        self.transfers = collections.Counter()
        """Each "to device", "to host" and "wait", by kind and line."""
        self.is_moving = False

    def __enter__(self):
        super().__enter__()
        self.enter_context(_Placement(self))
        self.enter_context(_Operations(self))
        return self

    def trainer_options(self):
        return {"accelerator": CPUAccelerator(), "strategy": _Strategy(DEVICE)}

    def fault(self, kind):
        self.faults[kind, _caller()] += 1

    def transfer(self, kind):
        self.transfers[kind, _caller()] += 1

    def move(self, tensor, to_device):
        if is_on_device(tensor) == to_device:
            return tensor
        if to_device and tensor.dtype == torch.float64:
            self.fault("float64 on the device")
        self.transfer("to device" if to_device else "to host")
        self.is_moving = True
        try:
            return _mark(tensor.clone()) if to_device else tensor.clone()
        finally:
            self.is_moving = False


class _Operations(TorchDispatchMode):
    """A result is on the device if an argument is, and then all of them must be."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
            result = function(*args, **kwargs or {})
            if not self.device.is_moving and any(map(is_on_device, tensors)):
                self._check(function, args, tensors, result)
            return result

    def _check(self, function, args, tensors, result):
        device = self.device
        if function is aten.copy_.default:
            if is_on_device(args[0]) != is_on_device(args[1]):
                device.transfer("to device" if is_on_device(args[0]) else "to host")
            return
        by_mask = function in _INDEXING and any(x.dtype == torch.bool for x in tensors[1:])
        if function in _WAITING or by_mask:
            device.transfer("wait")
        if function in _MISSING_ON_MPS:
            device.fault(f"no kernel for {function}")
        takes_host_indices = function is aten.index.Tensor and is_on_device(args[0])
        if not takes_host_indices and any(x.ndim and not is_on_device(x) for x in tensors):
            device.fault(f"mixed devices in {function}")
        if function._schema.is_mutable and torch.is_tensor(args[0]) and not is_on_device(args[0]):
            return device.fault(f"{function} writes to the host")
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if _mark(tensor).dtype == torch.float64:
                device.fault("float64 on the device")


class _Placement(TorchFunctionMode):
    """Answers and carries out everything that names a device."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        is_there = bool(args) and is_on_device(args[0])
        if name == "__get__" and is_there:
            answers = {"device": DEVICE, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", "")) in answers:
                return answers[attribute]
        if name == "cpu":
            return self.device.move(args[0], False)
        if name in ("numpy", "__array__", "tolist") and is_there:
            if name != "tolist" and not kwargs.get("force"):
                self.device.fault("numpy of a tensor on the device")
            return function(self.device.move(args[0].detach(), False), *args[1:], **kwargs)
        places = [x for x in (*args[1:], kwargs.get("device")) if isinstance(x, str | torch.device)]
        if name == "to" and places:
            rest = ["cpu" if _names_device(each) else each for each in args[1:]]
            kwargs |= {"device": "cpu"} if "device" in kwargs else {}
            return self.device.move(function(args[0], *rest, **kwargs), _names_device(places[0]))
        if name != "_parse_to" and _names_device(kwargs.get("device")):
            result = function(*args, **kwargs | {"device": "cpu"})
            if name in ("as_tensor", "asarray"):  # which may share the host's memory
                return self.device.move(result, True)
            return _mark(result) if torch.is_tensor(result) else result
        result = function(*args, **kwargs)
        return _mark(result) if is_there and name in ("new_tensor", "__deepcopy__") else result
