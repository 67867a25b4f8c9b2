"""The Karcher flow, with Newton's step lengths and a line search, for any power of the distance."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyromix.geometry.arrays import create_generator, sample_normal
from pyromix.geometry.functions import normalize, squared_norm, vector_norm
from pyromix.stats.base import warn_caller
from pyromix.stats.sample import Sample
from pyromix.stats.solvers import solve_conjugate_gradient

RESTART_COUNT = 6
CONVEXITY_THRESHOLD = 0.5  # Below this mean convexity (1 in flat space), other local minima may exist.


class MeanResult(NamedTuple):
    state: Tensor
    moment: float  # the mean of distance ** power
    converged: bool
    n_iter: int
    convexity: float
    offsets: Callable[[], Tensor]  # the logarithms of the points at the state


class _LocalObjective:
    """The mean of distance ** power around one state, to second order."""

    def __init__(self, sample: Sample, state: Tensor, power: float) -> None:
        self.state = state
        self.power = power
        self.expansion = sample.space.expand_distances(state, sample.points)
        self.squared_distances = squared_norm(self.expansion.offsets)[:, 0]
        self.weights = sample.weights
        subgradient_radius = 0.0
        self.moment = float(sample.weights @ self.squared_distances ** (power / 2))
        self.rms_distance = self.moment ** (1 / power)
        if power != 2 and self.moment > 0:
            # Points that coincide with the state contribute a subgradient, not a gradient.
            coincident = self.squared_distances <= (1e-12 * self.rms_distance) ** 2
            subgradient_radius = (
                float(sample.weights[coincident].sum()) * 1e-12 ** (power - 1) * self.rms_distance
            )
            self.squared_distances = self.squared_distances.masked_fill(
                coincident, self.moment ** (2 / power)
            )
            self.weights = (
                ~coincident
                * sample.weights
                * (self.squared_distances / self.rms_distance**2) ** (power / 2 - 1)
            )
        self.negative_gradient = self.weights @ self.expansion.offsets
        self.residual = max(float(vector_norm(self.negative_gradient)) - subgradient_radius, 0.0)

    def compute_newton_step(self, tol: float) -> tuple[Tensor, bool]:
        hessian = self.expansion.create_hessian(self.weights.unsqueeze(-1))
        offsets = self.expansion.offsets
        if self.power == 2:
            residual_tolerance = max(tol / 4, 0.003 * self.residual * min(self.residual, 1))
            return solve_conjugate_gradient(hessian, self.negative_gradient, residual_tolerance)
        radial = (self.power - 2) * self.weights / self.squared_distances
        ridge = 1e-4 * self.weights.sum()
        return solve_conjugate_gradient(
            lambda u: hessian(u) + (radial * (offsets @ u)) @ offsets + ridge * u,
            self.negative_gradient,
            1e-4 * self.residual,
        )

    def is_better_than(self, other: _LocalObjective) -> bool:
        """Compare by the moment, or by the residual where the moments agree to rounding error."""
        if abs(self.moment - other.moment) <= 1e-13 * other.moment:
            return self.residual < 0.9 * other.residual
        return self.moment < other.moment


def run_karcher_flow(
    sample: Sample,
    initial_state: Tensor | None = None,
    power: float = 2,
    tol: float = 1e-10,
    max_iter: int = 100,
) -> MeanResult:
    """Descend monotonically to a local minimum, by default from `space.guess`."""
    with torch.inference_mode():  # Skips autograd bookkeeping, which dominates small operations.
        initial_state = (
            sample.space.guess(sample.points, sample.weights) if initial_state is None else initial_state
        )
        center = _iterate_newton(sample, initial_state, power, tol, max_iter)
    return center._replace(state=center.state.clone())


def _iterate_newton(
    sample: Sample, initial_state: Tensor, power: float, tol: float, max_iter: int
) -> MeanResult:
    space = sample.space
    current = _LocalObjective(sample, initial_state, power)

    def create_result(converged: bool, n_iter: int) -> MeanResult:
        convexity = float(sample.weights @ current.expansion.convexity[:, 0])
        return MeanResult(
            current.state, current.moment, converged, n_iter, convexity, lambda: current.expansion.offsets
        )

    def finish_with_step(step: Tensor, n_iter: int) -> MeanResult:
        """Take a last step without evaluating its end point, relying on quadratic convergence."""
        state = space.step(current.state, step)
        expansion = current.expansion
        return create_result(True, n_iter)._replace(
            state=state,
            moment=max(current.moment - float(step @ current.negative_gradient), 0.0),
            offsets=lambda: space.carry(
                current.state, step, state, expansion.offsets - expansion.apply_hessians(step)
            ),
        )

    convergence_constant = 1.0
    for iteration in range(max_iter):
        if current.residual <= tol * min(current.rms_distance, 1):
            return create_result(True, iteration)
        step, convex = current.compute_newton_step(tol)
        step_norm = float(vector_norm(step))
        if convex and power == 2 and 10 * convergence_constant * step_norm**2 <= tol:
            return finish_with_step(step, iteration + 1)
        max_distance = math.sqrt(current.squared_distances.max())
        step = step * min(
            1.0 if convex else math.inf, max_distance / step_norm, float(space.compute_cut_time(step)) / 4
        )
        accepted = _search_line(sample, current, step)
        if accepted is None:
            step_underflows = torch.equal(space.step(current.state, step), current.state)
            return create_result(
                step_underflows or min(current.residual, step_norm) <= 1e-6 * max(current.rms_distance, 1e-6),
                iteration,
            )
        # The error after a step is convergence_constant × step_norm²; estimate that constant.
        convergence_constant = min(max(accepted.residual / step_norm**2, 1e-3), 1.0) if convex else 1.0
        current = accepted
    return create_result(current.residual <= tol * min(current.rms_distance, 1), max_iter)


def _search_line(sample: Sample, current: _LocalObjective, step: Tensor) -> _LocalObjective | None:
    best = None
    for halvings in range(40):
        trial = _LocalObjective(sample, sample.space.step(current.state, step / 2**halvings), current.power)
        if trial.is_better_than(current):
            best = trial
            break
    if current.power < 2:
        # The minimum may be at a data point, where the objective is not smooth and steps converge slowly.
        nearest_point = _LocalObjective(
            sample, sample.points[squared_norm((best or current).expansion.offsets).argmin()], current.power
        )
        if nearest_point.is_better_than(best or current):
            return nearest_point
    return best


def find_mean(
    sample: Sample, power: float = 2, tol: float = 1e-10, max_iter: int = 100, warn: bool = True
) -> MeanResult:
    """The lowest minimum found: from one start, or from several where curvature allows other minima."""
    space = sample.space
    first = run_karcher_flow(sample, None, power, tol, max_iter)
    if first.convexity >= CONVEXITY_THRESHOLD:
        return first
    factors = space.split_factors(sample.points)
    if power == 2 and len(factors) > 1:
        parts = [find_mean(Sample(*factor, sample.weights), power, tol, max_iter, warn) for factor in factors]
        states, moments, converged, iterations, convexities, _ = zip(*parts, strict=True)
        state = torch.cat(states)
        return MeanResult(
            state,
            sum(moments),
            all(converged),
            max(iterations),
            min(convexities),
            lambda: sample.compute_offsets(state),
        )
    candidates = sample.points[:: max(1, len(sample.points) // 128)]
    initial_states = torch.cat(
        [first.state[None], candidates[sample.compute_moments(candidates, power).argsort()[:RESTART_COUNT]]]
    )
    # Symmetric data keep the flow on their axis of symmetry, where it may end in a saddle.
    perturbations = (
        normalize(sample_normal(len(initial_states), space.dim, generator=create_generator(0)))
        * space.injectivity_radius
        / 50
    )
    results = [
        first,
        *(
            run_karcher_flow(sample, initial_state, power, tol, max_iter)
            for initial_state in space.step(initial_states, perturbations)
        ),
    ]
    min_moment = min(center.moment for center in results)
    ties = [center for center in results if center.moment <= min_moment * (1 + 1e-11)]
    if warn and any(vector_norm(space.offset(ties[0].state, other.state)) > 1e-3 for other in ties[1:]):
        warn_caller("These points have several equally good means; this is one of them.")
    return max(ties, key=lambda center: center.converged)
