"""The posterior density of population parameters and subjects' latent variables, for a batch of chains."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from pyromix.numerics.autodiff import compute_flat_gradient, flatten_tensors
from pyromix.sampling.density import BATCHING_ERRORS, SubjectDensity, replace_non_finite

if TYPE_CHECKING:
    from pyro.poutine.runtime import Message


@dataclass(frozen=True)
class JointEvaluation:
    """The float64 log density at parameters (chains, P) and points (chains, draws, subjects, size).

    Attributes:
        log_prior: The parameters' log prior, (chains,). It is -inf where it is not finite.
        by_subject: Each subject's log density, (chains, draws, subjects). Likewise.
        parameter_gradient: The gradient of the sum of both in the parameters, or an empty tensor.
        point_gradient: Its gradient in the points, or an empty tensor.
    """

    log_prior: Tensor
    by_subject: Tensor
    parameter_gradient: Tensor
    point_gradient: Tensor

    @property
    def total(self) -> Tensor:
        """The joint log density at each chain's first draw, (chains,)."""
        return self.log_prior + self.by_subject[:, 0].sum(-1)


class _Terms(nn.Module):
    """The log prior and the subjects' log densities as one module, so that one substitution serves both."""

    def __init__(self, density: SubjectDensity, compute_log_prior: Callable[[], Tensor]) -> None:
        super().__init__()
        self.model = density.model
        self.density = density
        self.compute_log_prior = compute_log_prior

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        # A PyroModule prefers the store's value of a parameter to its own, so the store must be empty.
        with pyro.get_param_store().scope(), _ParameterBypass():
            by_subject = self.density(points.to(self.density.dtype)).double()
            return torch.as_tensor(self.compute_log_prior()).to(by_subject).sum(), by_subject


class _ParameterBypass(Messenger):
    """Keeps modules' parameters out of Pyro's store, which cannot register a tensor inside `torch.vmap`."""

    def _pyro_param(self, msg: Message) -> None:
        if len(msg["args"]) > 1 and isinstance(msg["args"][1], Tensor):
            msg["value"] = msg["args"][1]


class JointDensity:
    """Evaluates a model at many values of its parameters, and leaves the model unchanged.

    Attributes:
        initial_parameters: The model's parameters as one float64 vector, (P,).
        is_vectorized: Whether chains run as one batch under `torch.vmap`. Otherwise they run in a loop.
    """

    def __init__(
        self,
        density: SubjectDensity,
        parameters: Mapping[str, nn.Parameter],
        compute_log_prior: Callable[[], Tensor],
    ) -> None:
        own = dict(density.model.named_parameters()) if isinstance(density.model, nn.Module) else {}
        if not parameters:
            raise ValueError("parameters is empty: the model has no population parameter to sample.")
        for name, parameter in parameters.items():
            if own.get(name) is not parameter or not parameter.requires_grad:
                raise ValueError(f"parameters[{name!r}] is not a trainable parameter of the density's model.")
        self.density = density
        self.parameters = dict(parameters)
        self.initial_parameters = flatten_tensors(value.detach().double() for value in parameters.values())
        self.is_vectorized = False
        self._terms = _Terms(density, compute_log_prior)

    def enable_vectorization(self, vectors: Tensor, points: Tensor) -> None:
        """Use `torch.vmap` if it agrees with the loop at these arguments of `evaluate`."""
        expected = self._evaluate_in_loop(vectors, points, with_gradient=True)
        with contextlib.suppress(*BATCHING_ERRORS):
            actual = self._evaluate_vectorized(vectors, points, with_gradient=True)
            actual += self._evaluate_vectorized(vectors, points, with_gradient=False)[:2]
            self.is_vectorized = all(
                torch.allclose(first, second, 1e-4, 1e-4 * float(second.abs().max()) + 1e-6)
                for first, second in zip(actual, expected + expected[:2], strict=True)
            )

    def evaluate(self, vectors: Tensor, points: Tensor, with_gradient: bool = False) -> JointEvaluation:
        """The density at float64 parameter vectors (chains, P) and points (chains, draws, subjects, size)."""
        outputs = None
        if self.is_vectorized:
            with contextlib.suppress(torch.linalg.LinAlgError):  # the loop rejects only the chains that fail
                outputs = self._evaluate_vectorized(vectors, points, with_gradient)
        log_prior, by_subject, *gradients = outputs or self._evaluate_in_loop(vectors, points, with_gradient)
        return JointEvaluation(replace_non_finite(log_prior), replace_non_finite(by_subject), *gradients)

    def _split_vector(self, vector: Tensor) -> Iterator[tuple[str, Tensor]]:
        parts = vector.split([parameter.numel() for parameter in self.parameters.values()])
        for (name, parameter), part in zip(self.parameters.items(), parts, strict=True):
            yield name, part.reshape(parameter.shape).to(parameter.dtype)

    def _evaluate_vectorized(
        self, vectors: Tensor, points: Tensor, with_gradient: bool
    ) -> tuple[Tensor, ...]:
        def compute_total(vector: Tensor, draws: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            values = {f"model.{name}": value for name, value in self._split_vector(vector)}
            log_prior, by_subject = torch.func.functional_call(self._terms, values, (draws,))
            return log_prior + by_subject.sum(), (log_prior, by_subject)

        def evaluate_chain(vector: Tensor, draws: Tensor) -> tuple[Tensor, ...]:
            # Tracking gradients even when none is needed keeps a model from caching batched tensors.
            total, compute_vjp, terms = torch.func.vjp(compute_total, vector, draws, has_aux=True)  # type: ignore[misc]
            gradients = compute_vjp(torch.ones_like(total)) if with_gradient else (vector[:0], vector[:0])
            return *terms, *gradients

        chunk_size = max(1, self.density.draws_per_pass // points.shape[1])
        return torch.vmap(evaluate_chain, chunk_size=chunk_size if chunk_size < len(vectors) else None)(
            vectors, points
        )

    def _evaluate_in_loop(self, vectors: Tensor, points: Tensor, with_gradient: bool) -> tuple[Tensor, ...]:
        try:
            outputs = [
                self._evaluate_chain(vector, draws, with_gradient)
                for vector, draws in zip(vectors, points, strict=True)
            ]
        finally:
            self._assign_parameters(self.initial_parameters)
        return tuple(torch.stack(parts) for parts in zip(*outputs, strict=True))

    def _evaluate_chain(self, vector: Tensor, draws: Tensor, with_gradient: bool) -> tuple[Tensor, ...]:
        self._assign_parameters(vector)
        draws = draws.detach().requires_grad_(with_gradient)
        with torch.set_grad_enabled(with_gradient):
            try:
                log_prior, by_subject = self._terms(draws)
            except torch.linalg.LinAlgError:
                log_prior = vector.new_tensor(-torch.inf)
                by_subject = vector.new_full(draws.shape[:-1], -torch.inf)
            if not with_gradient:
                return log_prior, by_subject, vector[:0], vector[:0]
            inputs = [*self.parameters.values(), draws]
            gradient = compute_flat_gradient(log_prior + by_subject.sum(), inputs).double()
        parameter_gradient, point_gradient = gradient.tensor_split([len(vector)])
        return log_prior.detach(), by_subject.detach(), parameter_gradient, point_gradient.view_as(draws)

    @torch.no_grad()
    def _assign_parameters(self, vector: Tensor) -> None:
        for name, value in self._split_vector(vector):
            self.parameters[name].copy_(value)
