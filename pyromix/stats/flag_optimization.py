"""Optimization of the references of a flag over the whole manifold."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyromix.stats.barycenters import Span
from pyromix.stats.sample import Sample
from pyromix.stats.solvers import TensorTuple, minimize_lbfgs
from pyromix.stats.subspaces import orthonormalize

IN_SPAN_STEP_SCALE = 10.0  # The cost is nearly flat in the position of a reference within the span.


def optimize_flag(
    sample: Sample,
    references: Tensor,
    span_sizes: list[int],
    stds: Tensor,
    max_iter: int,
    last_reference_only: bool = False,
) -> tuple[Tensor, float, bool]:
    """Minimize the unexplained variance, summed over the spans of the first `span_sizes` references.

    The parameters are the first reference, orthonormal axes at it, and the coordinates of the others on those
    axes. A shift within the span has no effect in constant curvature; elsewhere its optimum may be at
    infinity, so it is bounded by the standard deviations `stds` (k,).

    Returns the references (k + 1, state), the cost and whether the optimizer converged.
    """
    space = sample.space
    k = len(references) - 1
    subspace = Span(space, references).to_geodesic_subspace()
    stds = stds[:k]
    coordinates = space.offset(references[0], references[1:]) @ subspace.axes.T
    warm_starts: dict[int, TensorTuple | None] = dict.fromkeys(span_sizes)

    def compute_references(parameters: Tensor) -> Tensor:
        displacements = parameters[:, : space.dim]
        if (
            len(span_sizes) == 1 and not last_reference_only
        ):  # A single span is invariant to moves within itself.
            displacements = displacements - displacements @ subspace.axes.T @ subspace.axes
        rotated = subspace._replace(axes=orthonormalize(subspace.axes + displacements[1:]))
        shifted_coordinates = coordinates + IN_SPAN_STEP_SCALE * stds * parameters[1:, space.dim :]
        return rotated.translate(stds[0] * displacements[0]).compute_points(
            pad(shifted_coordinates, (0, 0, 1, 0))
        )

    def compute_cost(parameters: Tensor) -> Tensor:
        span = Span(space, compute_references(parameters))
        total = parameters.new_zeros(())
        for size in span_sizes:
            unexplained, warm_starts[size] = span.truncate(size).compute_unexplained_variance(
                sample, warm_starts[size]
            )
            total = total + unexplained
        return total

    upper = references.new_full((k + 1, space.dim + k), torch.inf)
    upper[:, space.dim :] = upper.new_full((k + 1, k), 1 / IN_SPAN_STEP_SCALE).tril(-1)
    if last_reference_only:
        upper[:k] = 0
    lower = -upper
    diagonal_bound = lower[1:, space.dim :].diagonal()
    diagonal_bound.clamp_(
        min=-coordinates.diagonal() / (2 * IN_SPAN_STEP_SCALE * stds)
    )  # keeps the references independent
    initial = torch.zeros_like(upper)
    scale = max(float(compute_cost(initial)), 1e-6 * float(stds[0]) ** 2)
    tol = 1e-7 if space.constant_curvature is None else 1e-12
    result = minimize_lbfgs(
        lambda parameters: compute_cost(parameters) / scale, initial, max_iter, (lower, upper), tol
    )
    return compute_references(result.parameters), result.cost * scale, result.converged


def order_by_backward_elimination(sample: Sample, references: Tensor) -> list[int]:
    """The order in which each last reference is the one whose removal costs least."""
    remaining = list(range(len(references)))
    removed = []
    while len(remaining) > 1:
        spans = (Span(sample.space, references[[j for j in remaining if j != i]]) for i in remaining)
        removed.append(
            remaining.pop(
                int(torch.stack([span.compute_unexplained_variance(sample)[0] for span in spans]).argmin())
            )
        )
    return remaining + removed[::-1]
