"""Templates in a quotient space: their estimation, its bias, and the bootstrap that corrects it."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from pyromix.geometry import Euclidean, Manifold, Sphere
from pyromix.geometry.arrays import (
    Array,
    as_tensor,
    check_integer,
    check_positive,
    convert_like,
    sample_sobol_normal,
)
from pyromix.geometry.functions import create_identity, dot, normalize, vector_norm
from pyromix.geometry.matrices import solve_procrustes
from pyromix.stats.base import Estimator
from pyromix.stats.karcher import run_karcher_flow
from pyromix.stats.means import encode_single_point
from pyromix.stats.sample import Sample


class Quotient(ABC):
    """A top space and a group of its isometries. A subclass sets `space` and defines `register`."""

    space: Manifold

    @abstractmethod
    def register(self, points: Tensor, template: Tensor) -> Tensor:
        """Move each point of a tensor (..., *shape) along its orbit to where it is nearest one template."""

    def align(self, points: Array, template: Array) -> Array:
        """The points, each moved along its orbit to where it is nearest the template."""
        states = self._align_states(
            self.space.encode_checked(points, "points"),
            encode_single_point(self.space, template, "template"),
        )
        return convert_like(self.space.decode(states), points, template)

    def bias(self, template: Array, noise: float, n_samples: int = 2**14, seed: int = 0) -> Array:
        """By simulation, the logarithm at the template of the estimate from an infinite sample.

        The noise is normal in the top space's tangent space, with standard deviation `noise` on every axis.
        """
        state = encode_single_point(self.space, template, "template")
        simulated = self._simulate_estimate(
            state, check_positive(noise, "noise") * self._sample_noise(n_samples, seed)
        )[0]
        return convert_like(
            self.space.frame_to_vector(state, self._compute_aligned_offsets(state, simulated)), template
        )

    def asymptotic_bias(self, template: Array, noise: float) -> Array:
        """The bias for small noise: -(σ²/2) H, with H the inward mean-curvature vector of the orbit.

        It is half the Laplacian of registration times σ², taken by finite differences.
        """
        state = encode_single_point(self.space, template, "template")
        shift = 1e-3 * check_positive(noise, "noise")
        axes = create_identity(self.space.dim, state)
        neighbors = self.space.step(state, shift * torch.cat([axes, -axes]))
        laplacian = self._compute_aligned_offsets(state, neighbors).sum(0) / shift**2
        return convert_like(self.space.frame_to_vector(state, noise**2 / 2 * laplacian), template)

    def _align_states(self, states: Tensor, template: Tensor) -> Tensor:
        return self.space.encode(self.register(self.space.decode(states), self.space.decode(template)))

    def _compute_aligned_offsets(self, template: Tensor, states: Tensor) -> Tensor:
        return self.space.offset(template, self._align_states(states, template))

    def _sample_noise(self, sample_count: int, seed: int) -> Tensor:
        half = sample_sobol_normal(
            check_integer(sample_count, "The number of simulations", 2) // 2,
            self.space.dim,
            check_integer(seed, "seed", 0),
        )
        return torch.cat([half, -half]) / half.square().mean().sqrt()

    def _simulate_estimate(self, template: Tensor, noise: Tensor) -> tuple[Tensor, float, bool]:
        weights = noise.new_full((len(noise),), 1 / len(noise))
        return self._estimate_template(
            Sample(self.space, self.space.step(template, noise), weights), template
        )

    def _estimate_template(self, sample: Sample, template: Tensor) -> tuple[Tensor, float, bool]:
        """Register and average in turn. Returns the template, the quotient's variance, and convergence."""
        for _ in range(500):
            center = run_karcher_flow(
                sample._replace(points=self._align_states(sample.points, template)), template
            )
            change = vector_norm(self._compute_aligned_offsets(center.state, template))
            template = center.state
            if change <= 1e-8 * math.sqrt(center.moment) + 1e-14 * vector_norm(template):
                return template, center.moment, center.converged
        return template, center.moment, False


class Rotations(Quotient):
    """Rotations about the origin, of a vector in `Euclidean(m)` or of landmarks in `Euclidean(k, m)`."""

    def __init__(self, space: Manifold) -> None:
        if not isinstance(space, Euclidean) or len(space.shape) > 2 or space.shape[-1] < 2:
            raise ValueError(f"Rotations act on Euclidean(m) or Euclidean(k, m) with m ≥ 2, not on {space}.")
        self.space = space

    def __repr__(self) -> str:
        return f"Rotations({self.space})"

    def register(self, points: Tensor, template: Tensor) -> Tensor:
        if len(self.space.shape) == 1:
            return vector_norm(points).unsqueeze(-1) * normalize(template)
        return points @ solve_procrustes(points.mT @ template)


class AxialRotations(Quotient):
    """Rotations of a sphere about an axis, by default the last. The orbits are circles of latitude."""

    def __init__(self, space: Manifold, axis: Array = None) -> None:
        if not isinstance(space, Sphere) or space.dim < 2:
            raise ValueError(f"AxialRotations act on a Sphere of dimension 2 or more, not on {space}.")
        self.space = space
        self.axis = (
            space.home().flip(0) if axis is None else space.nearest(as_tensor(axis, "axis", space.shape))
        )

    def __repr__(self) -> str:
        return f"AxialRotations({self.space}, axis={self.axis.tolist()})"

    def register(self, points: Tensor, template: Tensor) -> Tensor:
        meridian = normalize(self.space.vector_to_frame(self.axis, template))
        radius = vector_norm(self.space.vector_to_frame(self.axis, points)).unsqueeze(-1)
        return dot(self.axis, points) * self.axis + radius * self.space.frame_to_vector(self.axis, meridian)


class TemplateEstimator(Estimator):
    """The template of noisy, unregistered copies, corrected by the iterated bootstrap.

    Registering and averaging is biased however many copies there are. The bootstrap looks for the template
    whose own noisy copies would give the estimate that the data gave.

    Args:
        quotient: The top space and its group, such as `Rotations(Euclidean(2))`.
        noise: The noise's standard deviation on each axis of the top space. By default it is estimated, on
            the assumption that the copies differ by noise alone.
        n_bootstrap: The number of copies in each simulation.
        max_iter: The maximum number of bootstrap iterations.
        seed: The seed of the simulations.

    Attributes:
        estimate_: The corrected template.
        uncorrected_: The Fréchet mean in the quotient.
        bias_: The logarithm of the uncorrected template at the corrected one.
        noise_: The noise that was given or estimated.
        history_: The template at each iteration, starting with the uncorrected one.
    """

    def __init__(
        self,
        quotient: Quotient,
        noise: float | None = None,
        n_bootstrap: int = 4096,
        max_iter: int = 100,
        seed: int = 0,
    ) -> None:
        self.quotient = quotient
        self.noise = noise
        self.n_bootstrap = n_bootstrap
        self.max_iter = max_iter
        self.seed = seed

    @property
    def space(self) -> Manifold:  # type: ignore[override]
        if not isinstance(self.quotient, Quotient):
            raise TypeError(
                f"quotient must be a Quotient such as Rotations(Euclidean(2)), not {self.quotient!r}."
            )
        return self.quotient.space

    def _get_min_sample_count(self) -> int:
        return 2 if self.noise is None else 1

    def _fit(self, sample: Sample) -> None:
        quotient = self.quotient
        space = self.space
        observed, variance, converged = quotient._estimate_template(
            sample, sample.points[sample.weights.argmax()]
        )
        if self.noise is None:
            variance /= 1 - 1 / sample.effective_size
        noise = math.sqrt(variance / space.dim) if self.noise is None else check_positive(self.noise, "noise")
        draws = quotient._sample_noise(self.n_bootstrap, self.seed)
        history = [observed]
        bootstrap_converged = False
        for _ in range(check_integer(self.max_iter, "max_iter")):
            template = history[-1]
            simulated, simulated_variance, simulation_converged = quotient._simulate_estimate(
                template, noise * draws
            )
            simulated = quotient._align_states(simulated, template)
            discrepancy = quotient._compute_aligned_offsets(simulated, observed)
            ratio = (
                math.sqrt(variance / simulated_variance)
                if self.noise is None and simulated_variance > 1e-28
                else 1.0
            )
            bootstrap_converged = bool(
                simulation_converged
                and vector_norm(discrepancy) <= 1e-4 * noise + 1e-14
                and abs(ratio - 1) <= 1e-4
            )
            if bootstrap_converged:
                break
            correction = space.carry(simulated, space.offset(simulated, template), template, discrepancy)
            history.append(quotient._align_states(space.step(template, correction), observed))
            noise *= ratio
        self.estimate_, self.uncorrected_ = (
            self._output_format(space.decode(state)) for state in (history[-1], observed)
        )
        self.bias_ = self._output_format(
            space.frame_to_vector(history[-1], quotient._compute_aligned_offsets(history[-1], observed))
        )
        self.noise_ = noise
        self.history_ = self._output_format(space.decode(torch.stack(history)))
        self._set_convergence(
            converged and bootstrap_converged,
            "the noise may be too large to distinguish the template from a singular one",
        )
