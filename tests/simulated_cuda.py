"""A stand-in for CUDA on the CPU, which records each operation that a real device would refuse."""

import traceback
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda", 0)
# These accept tensors of both devices. Indexing accepts indices of the CPU.
MIXING_FUNCTIONS = {"copy_", "to", "new_tensor", "__set__", "_has_compatible_shallow_copy_type", "grad"}
SHAPE_FUNCTIONS = {"expand_as", "view_as", "tensor_split", "tensor", "as_tensor"}
INDEXING_FUNCTIONS = {"__getitem__", "__setitem__"}


def is_on_cuda(tensor):
    try:
        return getattr(tensor.untyped_storage(), "is_simulated", False)
    except NotImplementedError:  # inside torch.func
        return is_on_cuda(torch._C._functorch.get_unwrapped(tensor))


def mark_as_cuda(tensor):
    try:
        tensor.untyped_storage().is_simulated = True
    except NotImplementedError:
        mark_as_cuda(torch._C._functorch.get_unwrapped(tensor))


def list_tensors(value):
    if isinstance(value, Tensor):
        return [value]
    return (
        [tensor for item in value for tensor in list_tensors(item)] if isinstance(value, tuple | list) else []
    )


def find_target(name, args, kwargs):
    """The type of the device that a call asks for, or None."""
    candidates = [kwargs.get("device"), *(args[1:] if name == "to" else ()), name if name == "cpu" else None]
    for candidate in candidates:
        if isinstance(candidate, Tensor):
            return "cuda" if is_on_cuda(candidate) else "cpu"
        if isinstance(candidate, str | torch.device):
            return str(candidate).partition(":")[0]
    return None


class SimulatedCuda(TorchFunctionMode):
    """A tensor is on the device if its storage is marked."""

    def __init__(self):
        super().__init__()
        self.errors = set()

    def record_error(self, name):
        frames = [frame for frame in traceback.extract_stack() if "/pyromix/" in frame.filename]
        self.errors.add(f"{name} at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__" and getattr(function.__self__, "__name__", "") == "device":
            return CUDA if is_on_cuda(args[0]) else function(*args)
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        tensors = list_tensors([args, list(kwargs.values())])
        flags = [is_on_cuda(tensor) for tensor in tensors]
        target = find_target(name, args, kwargs)
        if any(flags) and self.is_refused(name, args, kwargs, tensors, flags):
            self.record_error(name)
        if target == "cuda" and kwargs.get("generator") is not None:
            self.record_error(name)
        if target == "cuda":
            kwargs |= {"device": "cpu"} if "device" in kwargs else {}
            args = ["cpu" if name == "to" and isinstance(arg, str | torch.device) else arg for arg in args]
        result = function(*args, **kwargs)
        if target is not None and tensors and isinstance(result, Tensor) and flags[0] != (target == "cuda"):
            result = result.clone()
        follows_first = name in MIXING_FUNCTIONS | SHAPE_FUNCTIONS | INDEXING_FUNCTIONS
        if target == "cuda" or (target is None and any(flags[:1] if follows_first else flags)):
            for tensor in list_tensors(result):
                if not any(tensor is given for given in tensors) or target == "cuda":
                    mark_as_cuda(tensor)
        return result

    def is_refused(self, name, args, kwargs, tensors, flags):
        if name in ("numpy", "__array__"):
            return not kwargs.get("force")
        if name in INDEXING_FUNCTIONS:
            assigned = list_tensors(args[2:])
            is_advanced = any(tensor.dim() for tensor in list_tensors(args[1]))
            has_host_value = is_advanced and any(t.dim() and is_on_cuda(t) != flags[0] for t in assigned)
            return has_host_value or (not flags[0] and any(map(is_on_cuda, list_tensors(args[1]))))
        if name in MIXING_FUNCTIONS | SHAPE_FUNCTIONS:
            return False
        takes_scalars = name not in ("stack", "cat")
        return any(
            not flag and (t.dim() or not takes_scalars) for t, flag in zip(tensors, flags, strict=True)
        )


@contextmanager
def simulate_cuda():
    """Yields the set of errors, which fills as the block runs."""
    mode = SimulatedCuda()
    with patch("torch.cuda.is_available", return_value=True), patch("torch.cuda.init"), mode:
        yield mode.errors
