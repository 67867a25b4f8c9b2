"""First and second derivatives with respect to several tensors, as flat vectors."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_parameters_are_constant = ContextVar("parameters_are_constant", default=False)


@contextmanager
def hold_parameters_constant() -> Iterator[None]:
    """Declare that no gradient in the parameters is needed, so that a model may cache their functions."""
    with _parameters_are_constant.set(True):
        yield


def needs_parameter_gradients() -> bool:
    return torch.is_grad_enabled() and not _parameters_are_constant.get()


def flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    """The entries of all `tensors` as one vector."""
    return torch.cat([tensor.flatten() for tensor in tensors])


@torch.no_grad()
def assign_flat_values(tensors: Sequence[Tensor], values: Tensor) -> None:
    """Copy the vector `values` into `tensors`, in place: the inverse of `flatten_tensors`."""
    for tensor, part in zip(tensors, values.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view_as(tensor))


def compute_flat_gradient(output: Tensor, inputs: Sequence[Tensor], **options: bool) -> Tensor:
    """The gradient of a scalar `output` as one vector, which is zero where an input is unused."""
    if not output.requires_grad:
        return torch.zeros_like(flatten_tensors(inputs))
    return flatten_tensors(torch.autograd.grad(output, inputs, materialize_grads=True, **options))  # type: ignore[call-overload]


@torch.enable_grad()
def compute_hessian_rows(
    output: Tensor, parameters: Sequence[Tensor], others: Sequence[Tensor] = ()
) -> Tensor:
    """For each entry of the gradient in `parameters`, a row of its derivatives in them and in `others`."""
    gradients: Sequence[Tensor] = [torch.zeros_like(parameter) for parameter in parameters]
    if output.requires_grad:
        gradients = torch.autograd.grad(output, parameters, create_graph=True, materialize_grads=True)
    # Tensor by tensor, so that each backward pass visits only the part of the graph that uses it.
    entries = (entry for gradient in gradients for entry in gradient.flatten())
    inputs = [*parameters, *others]
    return torch.stack([compute_flat_gradient(entry, inputs, retain_graph=True) for entry in entries])
