"""The affine span of reference points: the locus of their weighted barycenters (Pennec 2018)."""

import torch
from torch import Tensor

from pyromix.geometry import Manifold
from pyromix.geometry.arrays import Array, ArrayFormat, as_tensor, convert_like
from pyromix.geometry.intrinsic import Operator
from pyromix.stats.barycenters import Span
from pyromix.stats.base import warn_if_not_converged
from pyromix.stats.karcher import find_mean
from pyromix.stats.sample import Sample, validate_sample
from pyromix.stats.subspaces import apply_to_batch, warn_if_projection_failed


def normalize_weights(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)


class AffineSpan:
    """The points x where Σ λᵢ log(x, xᵢ) = 0 for some weights λ of any sign.

    The order of the references (k + 1, *space.shape) defines a flag of nested spans.
    """

    def __init__(self, space: Manifold, references: Array) -> None:
        self.space = space
        self._output_format = ArrayFormat.from_arrays(references)
        self._span = Span(space, validate_sample(space, references, None)[0].points)
        self.references = self._output_format(space.decode(self._span.references))

    def __repr__(self) -> str:
        return f"AffineSpan({self.space}, {len(self.references)} references)"

    def _get_independent_span(self) -> Span:
        if not self._span.is_independent():
            raise ValueError(
                "The references are affinely dependent: one is in the span of the others; drop it."
            )
        return self._span

    def _validate_weights(self, weights: Array) -> Tensor:
        weight_values = as_tensor(weights, "weights", (len(self.references),)).detach()
        if (weight_values.sum(-1).abs() <= 1e-12 * weight_values.abs().sum(-1)).any():
            raise ValueError("Weights that sum to zero have no barycenter.")
        return normalize_weights(weight_values)

    def barycenter(self, weights: Array) -> Array:
        """The exponential barycenters for weights (..., k + 1), which may be negative.

        In curved space there can be several. This is the one that the mean under the positive weights moves
        to as the negative ones grow from zero.
        """
        states = apply_to_batch(self._compute_barycenters, self._validate_weights(weights))
        return self._output_format.promote(weights)(self.space.decode(states))

    def _compute_barycenters(self, weights: Tensor) -> Tensor:
        space, references = self._span
        positive_weights = normalize_weights(weights.clamp(min=0))
        means = [
            find_mean(Sample(space, references[row > 0], row[row > 0])).state for row in positive_weights
        ]
        states = torch.stack(means) if means else references[:0]
        progress = weights.new_zeros(len(weights), 1)
        step_size = weights.new_full((len(weights), 1), 0.25)
        progress[(weights >= 0).all(-1)] = 1
        for _ in range(200):
            rows = ((progress < 1) & (step_size > 1e-6)).nonzero()[:, 0]
            if not len(rows):
                break
            next_progress = (progress[rows] + step_size[rows]).clamp(max=1)
            new_states, converged = self._span.solve_barycenters(
                states[rows], positive_weights[rows].lerp(weights[rows], next_progress), max_iter=5
            )
            states[rows[converged]] = new_states[converged]
            progress[rows[converged]] = next_progress[converged]
            step_size[rows] *= torch.where(converged, 2.0, 0.25).unsqueeze(-1)
        warn_if_not_converged(
            bool((progress == 1).all()), "The barycenter", "there may be none for weights so negative"
        )
        return states

    def _find_projections(self, points: Tensor) -> tuple[Tensor, ...]:
        position, converged = self._get_independent_span().find_projections(points)
        warn_if_projection_failed(converged)
        return position

    def _apply_to_points(self, function: Operator, points: Array) -> Array:
        return convert_like(apply_to_batch(function, self.space.encode_checked(points, "points")), points)

    def project(self, points: Array) -> Array:
        """The nearest points of the span."""
        return self._apply_to_points(
            lambda states: self.space.decode(self._find_projections(states)[0]), points
        )

    def weights(self, points: Array) -> Array:
        """The barycentric coordinates, summing to one, of the points' projections."""
        return self._apply_to_points(
            lambda states: normalize_weights(self._find_projections(states)[1]), points
        )

    def singular_values(self, points: Array) -> Array:
        """The descending singular values of [log(x, x₀), ..., log(x, xₖ)]; the last is 0 on the span."""
        return self._apply_to_points(lambda states: self._span.compute_weights(states)[0], points)

    def contains(self, points: Array, tol: float = 1e-6) -> Array:
        """Whether the last singular value is zero, within `tol` of the first."""

        def is_member(states: Tensor) -> Tensor:
            singular_values = self._span.compute_weights(states)[0]
            return singular_values[:, -1] <= tol * singular_values[:, 0] + 1e-14

        return self._apply_to_points(is_member, points)

    def _compute_hessian(self, states: Tensor, weights: Array) -> Tensor:
        if weights is None:
            singular_values, weight_values = self._get_independent_span().compute_weights(states)
            off_span = singular_values[:, -1] > 1e-4 * singular_values[:, 0] + 1e-14
            if off_span.any():
                raise ValueError(
                    f"Point {int(off_span.nonzero()[0])} is off the span; project it, or give weights."
                )
            weight_values = normalize_weights(weight_values)
        else:
            weight_values = self._validate_weights(weights).reshape(-1, len(self.references))
            if len(weight_values) not in (1, len(states)):
                raise ValueError("Give one set of weights, or one for each point.")
        return self._span.compute_hessian(states, self._span.compute_logs(states), weight_values)

    def hessian(self, points: Array, weights: Array = None) -> Array:
        """The Hessian of ½ Σ λᵢ dist²(x, xᵢ) / Σ λᵢ, in `space.frame(x)`.

        By default the points must be on the span, and λ is each one's own barycentric coordinates.
        """
        return self._apply_to_points(lambda states: self._compute_hessian(states, weights), points)

    def index(self, points: Array, weights: Array = None) -> Array:
        """The number of negative eigenvalues of `hessian`.

        Where it is 0 the point is a local minimum, and so in the Karcher barycentric subspace. Elsewhere it
        is only in the exponential one.
        """
        return self._apply_to_points(
            lambda states: (torch.linalg.eigvalsh(self._compute_hessian(states, weights)) < 0).sum(-1), points
        )

    def unexplained_variance(self, points: Array, sample_weight: Array = None) -> Array:
        """The mean squared distance to the span of the first 1, 2, ..., k + 1 references."""
        return convert_like(
            self._get_independent_span().compute_variance_profile(
                validate_sample(self.space, points, sample_weight)[0]
            ),
            points,
        )

    def accumulated_unexplained_variance(self, points: Array, sample_weight: Array = None) -> float:
        """The sum of `unexplained_variance` over the flag."""
        return float(self.unexplained_variance(points, sample_weight).sum())
