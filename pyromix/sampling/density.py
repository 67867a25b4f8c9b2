"""A Pyro model's log density by subject, as a function of one unconstrained vector for each subject."""

import contextlib
import math
import operator
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import cached_property, partial, reduce
from typing import Any

import pyro
import torch
from torch import Tensor

from pyromix.numerics.autodiff import hold_parameters_constant
from pyromix.numerics.budget import get_budget
from pyromix.numerics.rng import preserve_rng_state
from pyromix.sampling.handlers import (
    ConstrainHandler,
    DeterministicHandler,
    LatentSubstitution,
    LogDensityHandler,
    SimulationHandler,
    SiteValues,
    UnconstrainHandler,
)
from pyromix.sampling.hooks import supports_batched_latents
from pyromix.sampling.sites import read_structure

# What a program raises when it is run on a batch for which it was not written.
BATCHING_ERRORS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)


class Batching(Enum):
    """How a program runs on several draws."""

    BROADCAST = auto()
    VMAP = auto()
    LOOP = auto()


class SubjectDensity:
    """The joint log density of each subject's data and latent variables, for any number of draws.

    Points have the shape (..., subjects, size) and are unconstrained; densities have the shape
    (..., subjects). A model that broadcasts over leading dimensions of its latents runs once for all draws.

    Attributes:
        latents: The latent sites, by name.
        terms: Every site that adds to the density, by the name in its statement.
        deterministic_axes: For each deterministic or reparameterised site, its axis over subjects or None.
        n_values: The number of observed values, and at least the number of subjects.
        draws_per_pass: The number of draws that one run of the program may hold in memory.
    """

    # `args` and `kwargs` are whatever the user's program takes.
    def __init__(self, model: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        self.model = model
        self.args = args
        self.kwargs = kwargs
        self.program = partial(model, *args, **kwargs)
        self.structure = read_structure(self.program)
        self.n_subjects = self.structure.n_subjects
        self.latents = self.structure.latents
        self.terms = {term.name: term for term in self.structure.terms.values()}
        self.deterministic_axes = self.structure.deterministic_axes
        value_count = sum(value.numel() for value, _ in self.structure.observations.values())
        self.n_values = max(value_count, self.n_subjects)
        self.sizes = [latent.size for latent in self.latents.values()]
        self.latent_size = sum(self.sizes)
        self.dtype = reduce(torch.promote_types, (latent.dtype for latent in self.latents.values()))
        self.device = next(iter(self.latents.values())).device
        self.max_batch_dims = max(len(term.shape) for term in self.terms.values())
        budget = get_budget(self.device)
        self.draws_per_pass = max(1, budget.pass_values // self.n_values)
        self._chunk_size = math.ceil(self.draws_per_pass * min(1, budget.cache_values / budget.pass_values))

    @property
    def observed(self) -> SiteValues:
        """The value of each observed site, with NaN at masked entries. That of a factor is empty."""
        return {
            self.structure.terms[name].name: value if mask is None else torch.where(mask, value, torch.nan)
            for name, (value, mask) in self.structure.observations.items()
        }

    def __call__(self, points: Tensor) -> Tensor:
        parts = [self._evaluate(chunk, self.batching) for chunk in self._split_draws(points)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).reshape(points.shape[:-1])

    def compute_gradient(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The log density, and its gradient in the points. Where either is not finite: -inf and zero."""
        values = []
        gradients = []
        with torch.enable_grad(), hold_parameters_constant():
            for chunk in self._split_draws(points.detach()):
                value = self._evaluate(chunk.requires_grad_(), self.batching)
                gradients.append(torch.autograd.grad(value.sum(), chunk)[0])
                values.append(value.detach())
        value = torch.cat(values).reshape(points.shape[:-1])
        gradient = torch.cat(gradients).view_as(points)
        is_finite = (value + gradient.sum(-1)).isfinite()
        return value.where(is_finite, -torch.inf), gradient.where(is_finite[..., None], 0.0)

    def unpack(self, points: Tensor) -> SiteValues:
        """Points (draws, subjects, size) as unconstrained values by site, each (draws, *the site's shape)."""
        values = {}
        for (name, site), part in zip(self.latents.items(), points.split(self.sizes, -1), strict=True):
            value = part.reshape(*part.shape[:2], *site.subject_shape).to(site.dtype)
            values[name] = value.movedim(1, site.axis + 1) if site.axis else value
        return values

    def pack(self, free: Mapping[str, Tensor]) -> Tensor:
        """The inverse of `unpack`. Values with no dimension for draws count as one draw."""
        parts = [
            free[name].reshape(-1, *site.shape).movedim(site.axis + 1, 1)
            for name, site in self.latents.items()
            if site.size
        ]
        return torch.cat([part.reshape(*part.shape[:2], -1).to(self.dtype) for part in parts], -1)

    def constrain(self, points: Tensor) -> SiteValues:
        """Points (..., subjects, size) as values by site, each (..., subjects, *one subject's shape)."""
        free = self.unpack(self._flatten_draws(points))
        if self._has_constant_supports:
            values = {name: site.transform(free[name]) for name, site in self.latents.items()}
        else:
            values = self._run_in_chunks(ConstrainHandler, free, self.batching)
        samples = {}
        for name, site in self.latents.items():
            value = values[name].reshape(len(free[name]), *site.constrained_shape).movedim(site.axis + 1, 1)
            samples[name] = value.reshape(*points.shape[:-1], *value.shape[2:])
        return samples

    def unconstrain(self, samples: Mapping[str, Tensor]) -> Tensor:
        """The inverse of `constrain`: from (..., subjects, *one subject's shape) by site to points."""
        values = {}
        for name, site in self.latents.items():
            sample = samples[name]
            leading_shape = sample.shape[: sample.dim() - len(site.constrained_shape)]
            sample = sample.reshape(leading_shape.numel(), *sample.shape[len(leading_shape) :])
            values[name] = sample.movedim(1, site.axis + 1)
        if self._has_constant_supports:
            free = {name: site.transform.inv(values[name]) for name, site in self.latents.items()}
        else:
            free = self._run_in_chunks(UnconstrainHandler, values, self.batching)
        return self.pack(free).reshape(*leading_shape, self.n_subjects, self.latent_size)

    def compute_deterministic_sites(self, points: Tensor) -> SiteValues:
        """Deterministic and reparameterised sites at points (..., subjects, size): (..., *site's shape)."""
        if not self.deterministic_axes:
            return {}
        return self._run_each_draw(DeterministicHandler, points)

    @torch.no_grad()
    def simulate(self, points: Tensor) -> SiteValues:
        """New draws (..., *site's shape) of each observed site at points (..., subjects, size).

        Masked entries are NaN, and factors are skipped.
        """
        if not supports_batched_latents(self.model):
            return self._run_each_draw(SimulationHandler, points)
        free = self.unpack(self._flatten_draws(points))
        outputs = self._run_in_chunks(SimulationHandler, free, Batching.BROADCAST)
        observed = self.observed
        return {
            name: value.reshape(*points.shape[:-2], *observed[name].shape) for name, value in outputs.items()
        }

    @torch.no_grad()
    def sample_prior(self, count: int) -> Tensor:
        """Draws of shape (count, subjects, size) from the prior, without running the likelihood."""
        if self.batching is Batching.BROADCAST:
            with pyro.plate("pyromix_prior_draws", count, dim=-self.max_batch_dims - 1):
                return self._draw_from_prior()
        return torch.cat([self._draw_from_prior() for _ in range(count)])

    @cached_property
    @torch.no_grad()
    def batching(self) -> Batching:
        """The fastest way to run several draws that gives the same density as running each alone."""
        if supports_batched_latents(self.model):
            return Batching.BROADCAST
        with preserve_rng_state():
            points = torch.cat([self._draw_from_prior() for _ in range(3)])
        expected = self._evaluate(points, Batching.LOOP)
        for batching in (Batching.BROADCAST, Batching.VMAP):
            with contextlib.suppress(*BATCHING_ERRORS):
                if all(
                    _is_close(self._evaluate(points[:count], batching), expected[:count])
                    for count in (1, 2, 3)
                ):
                    return batching
        return Batching.LOOP

    @property
    def _has_constant_supports(self) -> bool:
        return all(site.has_constant_support for site in self.latents.values())

    def _draw_from_prior(self) -> Tensor:
        return self.pack(self._run_once(UnconstrainHandler, {}))

    def _flatten_draws(self, points: Tensor) -> Tensor:
        return points.reshape(points.shape[:-2].numel(), *points.shape[-2:])

    def _split_draws(self, points: Tensor) -> tuple[Tensor, ...]:
        return self._flatten_draws(points).split(self._chunk_size)

    def _evaluate(self, points: Tensor, batching: Batching) -> Tensor:
        """The log density (draws, subjects) at points (draws, subjects, size)."""
        terms = self._run_batch(LogDensityHandler, self.unpack(points), batching)
        total = reduce(operator.add, terms.values())
        return total if batching is Batching.BROADCAST else total[:, 0]

    def _run_once(self, handler_type: type[LatentSubstitution], values: SiteValues) -> SiteValues:
        handler = handler_type(self.structure, values)
        handler.run(self.program)
        return handler.outputs

    def _run_batch(
        self, handler_type: type[LatentSubstitution], values: SiteValues, batching: Batching
    ) -> SiteValues:
        """The handler's outputs for values (draws, *site's shape), with the draws first."""
        run = partial(self._run_once, handler_type)
        if batching is Batching.VMAP:
            return torch.vmap(run, randomness="different")(values)
        if batching is Batching.LOOP:
            draws = zip(*values.values(), strict=True)
            outputs = [run(dict(zip(values, draw, strict=True))) for draw in draws]
            return {name: torch.stack([output[name] for output in outputs]) for name in outputs[0]}
        padded = {}
        for name, value in values.items():
            padding = (1,) * (self.max_batch_dims - self.latents[name].batch_dims)
            padded[name] = value.reshape(len(value), *padding, *value.shape[1:]) if padding else value
        return run(padded)

    def _run_in_chunks(
        self, handler_type: type[LatentSubstitution], values: SiteValues, batching: Batching
    ) -> SiteValues:
        chunks = zip(*(value.split(self._chunk_size) for value in values.values()), strict=True)
        outputs = [
            self._run_batch(handler_type, dict(zip(values, chunk, strict=True)), batching) for chunk in chunks
        ]
        return {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}

    def _run_each_draw(self, handler_type: type[LatentSubstitution], points: Tensor) -> SiteValues:
        """Outputs (..., *site's shape) without broadcasting, which is verified for the density only."""
        free = self.unpack(self._flatten_draws(points))
        try:
            outputs = self._run_in_chunks(handler_type, free, Batching.VMAP)
        except BATCHING_ERRORS:
            outputs = self._run_in_chunks(handler_type, free, Batching.LOOP)
        return {name: value.reshape(points.shape[:-2] + value.shape[1:]) for name, value in outputs.items()}


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, 1e-5, 1e-4, equal_nan=True)


def replace_non_finite(log_density: Tensor) -> Tensor:
    """`log_density` with -inf wherever it is not finite, so that such a point has no probability."""
    return log_density.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
