"""Conjugate gradients, batched descent and L-BFGS, shared by the estimators."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from pyromix.geometry.functions import dot
from pyromix.geometry.intrinsic import Operator

TensorTuple = tuple[Tensor, ...]


def solve_conjugate_gradient(operator: Operator, target: Tensor, tolerance: float) -> tuple[Tensor, bool]:
    """Solve operator(x) = target; also return whether all search directions had positive curvature.

    Otherwise the first direction of non-positive curvature, a descent direction, replaces the solution.
    """
    solution = torch.zeros_like(target)
    residual = target
    direction = target
    squared = float(residual @ residual)
    for _ in range(2 * len(target)):
        if squared == 0:
            break
        product = operator(direction)
        curvature = float(direction @ product)
        if not curvature > 1e-9 * squared:
            return direction, False
        solution = solution.add(direction, alpha=squared / curvature)
        residual = residual.add(product, alpha=-squared / curvature)
        previous = squared
        squared = float(residual @ residual)
        if squared <= tolerance**2:
            break
        direction = residual.add(direction, alpha=squared / previous)
    return solution, True


def solve_conjugate_gradient_batch(operator: Operator, targets: Tensor) -> Tensor:
    """Conjugate gradients on many symmetric systems at once, to rounding. They need not be definite."""
    solution = torch.zeros_like(targets)
    residual = targets
    direction = targets
    squared = initial_squared = dot(targets, targets)
    for _ in range(2 * targets.shape[-1]):
        active = squared > 1e-24 * initial_squared
        if not active.any():
            break
        product = operator(direction)
        step_size = (active * squared / dot(direction, product)).nan_to_num(0, 0, 0)
        solution = solution + step_size * direction
        residual = residual - step_size * product
        previous = squared
        squared = dot(residual, residual)
        direction = residual + (squared / previous).nan_to_num(0, 0, 0) * direction
    return solution


class DescentState(NamedTuple):
    """The positions, costs (n,) and proposed steps of n independent minimizations."""

    position: TensorTuple
    cost: Tensor
    step: TensorTuple
    predicted_decrease: Tensor  # (n,): the decrease of the cost that the quadratic model predicts


def minimize_batch(
    initial: DescentState,
    take_step: Callable[[Tensor, TensorTuple, TensorTuple], DescentState],
    max_iter: int = 200,
) -> tuple[TensorTuple, Tensor]:
    """Run n independent minimizations with backtracking; return the positions and a convergence mask.

    `take_step(rows, position, step)` applies the step to those rows and returns their new state.
    """
    position = tuple(part.clone() for part in initial.position)
    step = tuple(part.clone() for part in initial.step)
    cost = initial.cost.clone()
    predicted_decrease = initial.predicted_decrease.clone()
    absolute_tolerance = 1e-24 * cost.nan_to_num(0, 0, 0).mean() + 1e-28
    for _ in range(max_iter):
        rows = (predicted_decrease > 1e-14 * cost + absolute_tolerance).nonzero()[:, 0]
        if not len(rows):
            break
        trial = take_step(rows, tuple(part[rows] for part in position), tuple(part[rows] for part in step))
        improved = (trial.cost < cost[rows]) & trial.predicted_decrease.isfinite()
        accepted = rows[improved]
        rejected = rows[~improved]
        new_values = (*trial.position, trial.cost, *trial.step, trial.predicted_decrease)
        for old, new in zip((*position, cost, *step, predicted_decrease), new_values, strict=True):
            old[accepted] = new[improved]
        for part in (*step, predicted_decrease):
            part[rejected] /= 4
    return position, predicted_decrease <= 1e-8 * cost + absolute_tolerance


class MinimizationResult(NamedTuple):
    parameters: Tensor
    cost: float
    converged: bool


def minimize_lbfgs(
    objective: Callable[[Tensor], Tensor],
    initial: Tensor,
    max_iter: int,
    bounds: TensorTuple | None = None,
    tol: float = 1e-12,
) -> MinimizationResult:
    """L-BFGS with gradients by autograd. The objective and its argument should be of order one.

    It stops when a step lowers the objective by less than `tol`.
    """

    def compute_value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            position = torch.tensor(flat).view_as(initial).requires_grad_()
            cost = objective(position)
            (gradient,) = torch.autograd.grad(cost, position)
        return cost.item(), gradient.flatten().numpy()

    options = {"maxiter": max_iter, "gtol": 1e-8, "ftol": tol, "maxcor": 30}
    lower, upper = (bound.flatten().numpy() for bound in bounds) if bounds else (-np.inf, np.inf)
    box = scipy.optimize.Bounds(lower, upper)
    result = scipy.optimize.minimize(
        compute_value_and_gradient,
        initial.flatten().numpy(),
        jac=True,
        method="L-BFGS-B",
        bounds=box,
        options=options,
    )
    projected_gradient_norm = float(np.abs((result.x - result.jac).clip(lower, upper) - result.x).max())
    converged = projected_gradient_norm < (1e-2 if result.success else 1e-4)
    return MinimizationResult(torch.tensor(result.x).view_as(initial), float(result.fun), converged)
