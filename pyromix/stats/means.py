"""Means and medians."""

import math

import torch
from torch import Tensor

from pyromix.geometry import Manifold
from pyromix.geometry.arrays import Array, check_integer, check_positive, create_generator
from pyromix.geometry.functions import vector_norm
from pyromix.stats.base import Estimator
from pyromix.stats.karcher import find_mean, run_karcher_flow
from pyromix.stats.sample import Sample


def check_power(p: float) -> float:
    if check_positive(p, "p") < 1:
        raise ValueError(f"p must be at least 1, not {p}: below that, every data point is a local minimum.")
    return float(p)


class FrechetMean(Estimator):
    """The point that minimizes the mean of distance ** p: the mean for p = 2, the median for p = 1.

    The Karcher flow takes Newton steps with a line search, so it cannot diverge. On widely spread data in
    positive curvature it restarts from several points and keeps the lowest minimum.

    Args:
        space: The manifold.
        p: The power of the distance, at least 1.
        init: The initial point. If given, the result is the local minimum reached from it.
        tol: The accuracy, as a length of the mean of the logarithms.
        max_iter: The maximum number of iterations.

    Attributes:
        estimate_: The mean.
        variance_: The mean of distance ** p from it.
        n_iter_: The number of iterations.
    """

    def __init__(
        self, space: Manifold, p: float = 2, init: Array = None, tol: float = 1e-10, max_iter: int = 100
    ) -> None:
        self.space = space
        self.p = p
        self.init = init
        self.tol = tol
        self.max_iter = max_iter

    def _fit(self, sample: Sample) -> None:
        options = (
            check_power(self.p),
            check_positive(self.tol, "tol"),
            check_integer(self.max_iter, "max_iter"),
        )
        if self.init is None:
            center = find_mean(sample, *options)
        else:
            center = run_karcher_flow(sample, encode_single_point(self.space, self.init, "init"), *options)
        self.estimate_ = self._output_format(self.space.decode(center.state))
        self.variance_ = center.moment
        self.n_iter_ = center.n_iter
        self._set_convergence(center.converged)


class GeometricMedian(FrechetMean):
    """The point that minimizes the mean distance, which outliers barely move: `FrechetMean` with p = 1."""

    p = 1

    def __init__(self, space: Manifold, init: Array = None, tol: float = 1e-10, max_iter: int = 100) -> None:
        self.space = space
        self.init = init
        self.tol = tol
        self.max_iter = max_iter


def encode_single_point(space: Manifold, point: Array, name: str) -> Tensor:
    state = space.encode_checked(point, name).detach().cpu()
    if state.ndim != 1:
        raise ValueError(f"{name} must be one point of shape {space.shape}, not several.")
    return state


class _ApproximateMean(Estimator):
    """A mean that counts as converged if it is within a standard error of a critical point."""

    def _set_estimate(self, sample: Sample, state: Tensor, hint: str, tolerance: float = 0.0) -> None:
        offsets = sample.compute_offsets(state)
        self.estimate_ = self._output_format(self.space.decode(state))
        self.variance_ = float(sample.compute_mean_squared_norm(offsets))
        self.residual_ = float(vector_norm(sample.weights @ offsets))
        max_residual = math.sqrt(self.variance_) * (tolerance or sample.effective_size**-0.5)
        self._set_convergence(self.residual_ <= max_residual + 1e-12, hint)


class InductiveMean(_ApproximateMean):
    """One pass over the points, stepping 1/(k + 1) of the way from the mean of k points to the next.

    It is exact in flat space. Elsewhere it depends on the order, and tends to the mean as n grows.

    Attributes:
        estimate_: The mean.
        variance_: The mean squared distance from it.
        residual_: The length of the mean of the logarithms there, which is zero at the Fréchet mean.
    """

    def __init__(self, space: Manifold) -> None:
        self.space = space

    def _fit(self, sample: Sample) -> None:
        state = sample.points[0]
        for point, step_size in zip(
            sample.points[1:], (sample.weights / sample.weights.cumsum(0))[1:], strict=True
        ):
            state = self.space.step(state, step_size * self.space.offset(state, point))
        self._set_estimate(sample, state, "shuffle the points, or use FrechetMean")


class StochasticMean(_ApproximateMean):
    """Stochastic gradient descent on minibatches, from several points at once, with annealed noise.

    The noise lets a chain leave a shallow minimum, and the chain that ends lowest is kept. The error falls
    as 1 / √(n_steps × batch_size). The fit has converged if `residual_` is under 5% of √variance_.

    Attributes:
        estimate_: The mean.
        variance_: The mean squared distance from it.
        residual_: The length of the mean of the logarithms there.
    """

    def __init__(self, space: Manifold, n_steps: int = 300, batch_size: int = 32, seed: int = 0) -> None:
        self.space = space
        self.n_steps = n_steps
        self.batch_size = batch_size
        self.seed = seed

    def _fit(self, sample: Sample) -> None:
        space = self.space
        generator = create_generator(self.seed)
        step_count = check_integer(self.n_steps, "n_steps")
        batch_size = check_integer(self.batch_size, "batch_size")
        chain_count = 8 if space.max_curvature > 0 else 1  # without positive curvature there is one minimum
        cumulative = sample.weights.cumsum(0)[:-1]

        def sample_points(point_count: int) -> Tensor:
            return sample.points[
                torch.searchsorted(cumulative, torch.rand(point_count, generator=generator).double())
            ]

        states = sample_points(chain_count)
        for step in range(1, step_count + 1):
            offsets = space.offset(states.unsqueeze(-2), sample_points(batch_size))
            noise = torch.randn(chain_count, space.dim, generator=generator, dtype=torch.float64)
            noise_std = (
                offsets.std(-2, correction=0) * max(0.0, 1 - 4 * step / step_count) * (chain_count > 1)
            )
            states = space.step(states, (offsets.mean(-2) + noise_std * noise) * 2 / (step + 1))
        self._set_estimate(
            sample, states[sample.compute_moments(states).argmin()], "increase n_steps", tolerance=0.05
        )


class SampleLimitedMean(Estimator):
    """The data point with the least mean of distance ** p to the others, by exhaustive search.

    Attributes:
        estimate_: That point.
        index_: Its row index.
        variance_: The mean of distance ** p from it.
    """

    def __init__(self, space: Manifold, p: float = 2) -> None:
        self.space = space
        self.p = p

    def _fit(self, sample: Sample) -> None:
        moment, best = sample.compute_moments(sample.points, check_power(self.p)).min(0)
        self.estimate_ = self._output_format(self.space.decode(sample.points[best]))
        self.index_ = int(self._row_indices[best])
        self.variance_ = float(moment)
        self._set_convergence(True)
