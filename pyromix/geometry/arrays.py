"""Validation of input arrays, and conversion to and from the float64 tensors used internally."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.autograd import forward_ad

type Array = Any  # A tensor, a NumPy array or an array-like.
TOLERANCE = 1e-5  # Maximum constraint error of a point; admits float32 and six decimals.


class ArrayFormat(NamedTuple):
    """The array type and precision of the inputs, to which results are converted."""

    is_tensor: bool
    is_float32: bool

    @classmethod
    def from_arrays(cls, *arrays: Array) -> ArrayFormat:
        dtype_names = [str(array.dtype) for array in arrays if hasattr(array, "dtype")]
        is_float32 = bool(dtype_names) and all(name.endswith("float32") for name in dtype_names)
        return cls(any(isinstance(array, Tensor) for array in arrays), is_float32)

    def promote(self, array: Array) -> ArrayFormat:
        """Return this format, changed to tensors if `array` is a tensor."""
        return self._replace(is_tensor=self.is_tensor or isinstance(array, Tensor))

    def __call__(self, result: Tensor) -> Array:
        if self.is_float32 and result.is_floating_point():
            result = result.float()
        # Copy, so that the result shares no memory with the inputs or with a fitted estimator.
        return result.clone() if self.is_tensor else result.detach().cpu().numpy().copy()[()]


def convert_like(result: Tensor, *inputs: Array) -> Array:
    """Convert `result` to the array type and precision of `inputs`."""
    return ArrayFormat.from_arrays(*inputs)(result)


def as_tensor(array: Array, name: str, shape: tuple[int, ...] = ()) -> Tensor:
    """Convert `array` to a finite float64 tensor of shape (..., *shape), or raise ValueError."""
    if scipy.sparse.issparse(array):
        raise TypeError(f"{name} is a sparse matrix; convert it with toarray().")
    try:
        tensor = array if isinstance(array, Tensor) else torch.from_numpy(_to_numpy(array))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be one rectangular array of numbers: {error}") from None
    if tensor.is_complex():
        raise ValueError(f"Complex data not supported: {name} must be real.")
    tensor = tensor.double()
    if tensor.shape[max(tensor.ndim - len(shape), 0) :] != shape:
        expected = ", ".join(["...", *map(str, shape)])
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have shape ({expected}).")
    if not tensor.detach().sum().isfinite() and not tensor.isfinite().all():
        index = (~tensor.isfinite()).nonzero()[0].tolist()
        raise ValueError(
            f"{name}{index or ''} is {tensor[tuple(index)].item()}; drop or impute NaN and inf values."
        )
    return tensor


def _to_numpy(array: Array) -> np.ndarray:
    if isinstance(array, np.ma.MaskedArray):
        array = np.ma.filled(array.astype(float), np.nan)
    array = np.asarray(array)
    return np.array(array, dtype=complex if np.iscomplexobj(array) else float, order="C")


def check_integer(value: int, name: str, minimum: int = 1, maximum: float = float("inf")) -> int:
    """Return `value` as an int, or raise ValueError unless minimum <= value <= maximum."""
    if not isinstance(value, Integral) or isinstance(value, bool) or not minimum <= value <= maximum:
        bounds = f"of at least {minimum}" if maximum == float("inf") else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}.")
    return int(value)


def check_positive(value: float, name: str) -> float:
    """Return `value` as a float, or raise ValueError unless it is a finite positive scalar."""
    number = as_tensor(value, name)
    if number.numel() != 1 or number <= 0:
        raise ValueError(f"{name} must be one positive number, not {value!r}.")
    return float(number)


def is_differentiated(tensor: Tensor) -> bool:
    """Whether derivatives are being taken through a tensor, in reverse or forward mode."""
    return tensor.requires_grad or forward_ad.unpack_dual(tensor).tangent is not None


def create_generator(seed: int) -> torch.Generator:
    """Create a seeded random generator that is independent of the global state."""
    return torch.Generator().manual_seed(check_integer(seed, "seed", minimum=0))


def sample_normal(*shape: int, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def sample_sobol_normal(sample_count: int, dim: int, seed: int = 0) -> Tensor:
    """Return quasi-random standard normal vectors (sample_count, dim) from a Sobol sequence."""
    uniform = torch.quasirandom.SobolEngine(dim, scramble=True, seed=seed).draw(
        sample_count, dtype=torch.float64
    )
    return torch.special.ndtri(uniform.clamp(1e-10, 1 - 1e-10))


class OffManifold(ValueError):
    """Raised by `Manifold.encode` with the batch index of a point that violates a constraint."""

    def __init__(self, index: list[int], reason: str) -> None:
        super().__init__(index, reason)
        self.index = index
        self.reason = reason


def check_constraint_error(constraint_error: Tensor, reason: str) -> None:
    """Raise `OffManifold` for the first error above TOLERANCE; `reason` formats the error."""
    if constraint_error.numel() and not constraint_error.detach().max() <= TOLERANCE:
        index = (~(constraint_error <= TOLERANCE)).nonzero()[0].tolist()
        raise OffManifold(index, reason.format(f"{constraint_error[tuple(index)].item():.3g}"))
