"""A differentiable integrator for ordinary differential equations on tensors."""

from collections.abc import Callable

import torch
from scipy.integrate import DOP853
from torch import Tensor

LOCAL_TOLERANCE = 1e-10  # On the fifth-order error estimate; the eighth-order solution is more accurate.
MAX_STEP_COUNT = 10_000


def integrate_unit_interval(derivative: Callable[[float, Tensor], Tensor], initial: Tensor) -> Tensor:
    """Solve y' = derivative(t, y) from y(0) = `initial` and return y(1), by adaptive Dormand-Prince steps.

    This uses SciPy's coefficients but not its solver, so that autograd can differentiate the solution.
    """
    if not initial.numel():
        return initial
    stage_count = DOP853.n_stages
    coupling = initial.new_tensor(DOP853.A)
    weights = initial.new_tensor(DOP853.B)
    error_weights = initial.new_tensor(DOP853.E5[:stage_count])
    tolerance = LOCAL_TOLERANCE * float(initial.detach().abs().max()) + 1e-300
    value = initial
    time = 0.0
    step_size = 1.0
    for _ in range(MAX_STEP_COUNT):
        step_size = min(step_size, 1 - time)
        slopes = derivative(time, value).unsqueeze(-1)
        for stage in range(1, stage_count):
            stage_value = value + step_size * (slopes @ coupling[stage, :stage])
            slope = derivative(time + step_size * DOP853.C[stage], stage_value)
            slopes = torch.cat([slopes, slope.unsqueeze(-1)], -1)
        error_ratio = step_size * float((slopes.detach() @ error_weights).abs().max()) / tolerance
        if not error_ratio > 1:  # NaN input gives NaN output, as in the closed-form operations.
            value = value + step_size * (slopes @ weights)
            if step_size == 1 - time:
                return value
            time += step_size
        step_size *= min(5.0, max(0.2, 0.8 * (error_ratio + 1e-30) ** (-1 / 6)))
    raise ValueError(f"The differential equation is singular near t = {time:.3g}.")
