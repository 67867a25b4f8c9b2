"""The numerics of affine spans: solving Σ λᵢ log(x, xᵢ) = 0 for x, and the nearest such x to a point."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyromix.geometry.functions import create_identity, normalize, squared_norm, vector_norm
from pyromix.geometry.intrinsic import Intrinsic, Operator
from pyromix.stats.sample import Sample
from pyromix.stats.solvers import DescentState, TensorTuple, minimize_batch, solve_conjugate_gradient_batch
from pyromix.stats.subspaces import GeodesicSubspace, compute_gauss_newton_step, orthonormalize

MAX_DENSE_DIM = 12  # Up to this dimension, a dense Hessian is cheaper than conjugate gradients.


class Span(NamedTuple):
    """The affine span of reference states (k + 1, state). States are (n, state) and weights (n, k + 1)."""

    space: Intrinsic
    references: Tensor

    def truncate(self, reference_count: int) -> Span:
        return Span(self.space, self.references[:reference_count])

    def compute_logs(self, states: Tensor) -> Tensor:
        """Return the logarithms (n, k + 1, dim) of the references at `states`."""
        return self.space.offset(states.unsqueeze(-2), self.references)

    def is_independent(self) -> bool:
        singular_values = torch.linalg.svdvals(self.compute_logs(self.references))
        span_dim = len(self.references) - 1
        return span_dim == 0 or bool(
            span_dim <= self.space.dim
            and (singular_values[:, span_dim - 1] > 1e-7 * singular_values[:, 0]).all()
        )

    def _create_hessian_operator(self, states: Tensor, logs: Tensor, weights: Tensor) -> Operator:
        apply_hessians = self.space.create_distance_hessian(states[:, None, None], logs.unsqueeze(-2))
        return lambda vectors: (weights[..., None, None] * apply_hessians(vectors.unsqueeze(-3))).sum(-3)

    def compute_hessian(self, states: Tensor, logs: Tensor, weights: Tensor) -> Tensor:
        """Return the Hessians (n, dim, dim) of ½ Σ λᵢ dist²(x, xᵢ), in the frame at x."""
        axes = create_identity(self.space.dim, logs).expand(len(logs), -1, -1)
        return self._create_hessian_operator(states, logs, weights)(axes)

    def solve_hessian(self, states: Tensor, logs: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
        """Multiply `vectors` (n, m, dim) by the inverse Hessians."""
        if self.space.dim <= MAX_DENSE_DIM:
            solution, _ = torch.linalg.solve_ex(self.compute_hessian(states, logs, weights), vectors.mT)
            return solution.mT.nan_to_num(0, 0, 0)
        return solve_conjugate_gradient_batch(self._create_hessian_operator(states, logs, weights), vectors)

    def solve_barycenters(self, states: Tensor, weights: Tensor, max_iter: int) -> tuple[Tensor, Tensor]:
        """Run Newton's method toward the barycenters; return the states and a convergence mask (n,)."""
        states = states.clone()
        converged = torch.zeros(len(states), dtype=torch.bool)
        active = torch.arange(len(states))
        for _ in range(max_iter):
            logs = self.compute_logs(states[active])
            active_weights = weights[active]
            weighted_logs = active_weights.unsqueeze(-2) @ logs
            step = self.solve_hessian(states[active], logs, active_weights, weighted_logs)[:, 0]
            step_norm = vector_norm(step)
            max_distance = vector_norm(logs).amax(-1)
            is_stationary = (
                vector_norm(weighted_logs[:, 0]) <= 1e-5 * max_distance * vector_norm(active_weights) + 1e-14
            )
            step_scale = (
                (self.space.compute_cut_time(step) / 6).minimum((1 + max_distance) / step_norm).clamp(max=1)
            )
            states[active] = self.space.step(states[active], step * step_scale.unsqueeze(-1))
            # The step just taken squares this error.
            done = is_stationary & (
                step_norm <= 1e-6 * max_distance.clamp(max=1) + 1e-12 * max_distance + 1e-14
            )
            converged[active[done]] = True
            active = active[
                ~done & (step_norm < 1e3 * (1 + max_distance)) & states[active].isfinite().all(-1)
            ]
            if not len(active):
                break
        return states, converged

    def compute_weights(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logarithms' descending singular values and last singular vector, (n, k + 1)."""
        logs = self.compute_logs(states)
        padded = torch.nn.functional.pad(logs, (0, max(0, len(self.references) - self.space.dim)))
        left, singular_values, _ = torch.linalg.svd(padded, full_matrices=False)
        return singular_values, left[..., -1]

    def to_geodesic_subspace(self) -> GeodesicSubspace:
        """Return the geodesic subspace that equals the span in constant curvature."""
        base = self.references[0]
        return GeodesicSubspace(
            self.space, base, orthonormalize(self.space.offset(base, self.references[1:]))
        )

    def find_projections(
        self, points: Tensor, initial_position: TensorTuple | None = None
    ) -> tuple[TensorTuple, bool]:
        """Return the projections of `points` with their unit weights, and whether all converged."""
        if self.space.constant_curvature is not None or len(self.references) == 1:
            subspace = self.to_geodesic_subspace()
            states = subspace.compute_points(subspace.find_projections(points)[0])
            return (states, self.compute_weights(states)[1]), True
        closest = squared_norm(self.compute_logs(points))[..., 0].argmin(-1)
        states = self.references[closest]
        weights = create_identity(len(self.references), points)[closest]
        if initial_position is not None:
            new_states, converged = self.solve_barycenters(
                initial_position[0], initial_position[1], max_iter=5
            )
            states[converged] = new_states[converged]
            weights[converged] = initial_position[1][converged]

        def take_step(rows: Tensor, position: TensorTuple, step: TensorTuple) -> DescentState:
            active_weights = normalize(position[1] + step[1])
            new_states, converged = self.solve_barycenters(
                self.space.step(position[0], step[0]), active_weights, max_iter=6
            )
            new_states[~converged] = position[0][~converged]
            proposal = self._propose_step(new_states, active_weights, points[rows])
            return proposal._replace(cost=proposal.cost.masked_fill(~converged, torch.inf))

        position, converged = minimize_batch(
            self._propose_step(states, weights, points), take_step, max_iter=60
        )
        return position, bool(converged.all())

    def _propose_step(self, states: Tensor, weights: Tensor, points: Tensor) -> DescentState:
        """A Gauss-Newton step in the weights, which stay on a unit sphere so that their sum may pass zero."""
        logs = self.compute_logs(states)
        weight_tangents = torch.linalg.qr(weights.unsqueeze(-1), mode="complete").Q[..., 1:].mT
        tangents = self.solve_hessian(states, logs, weights, weight_tangents @ logs)
        step, predicted_decrease, cost = compute_gauss_newton_step(
            self.space, tangents, self.space.offset(states, points).unsqueeze(-2)
        )
        shift = (step.unsqueeze(-2) @ tangents)[:, 0]
        change = (step.unsqueeze(-2) @ weight_tangents)[:, 0]
        # In flat space the barycenter moves by shift × Σλ / Σ(λ + change): rescale so that it moves by shift.
        sum_correction = 1 - change.sum(-1) / weights.sum(-1)
        step_scale = (
            (self.space.compute_cut_time(shift) / 4)
            .minimum(10 * (1 + cost.sqrt()) / vector_norm(shift))
            .clamp(max=1)
        )
        change = change + (sum_correction.nan_to_num(1, 1, 1) - 1).unsqueeze(-1) * weights
        return DescentState(
            (states, weights),
            cost,
            (shift * step_scale[:, None], change * step_scale[:, None]),
            predicted_decrease,
        )

    def compute_unexplained_variance(
        self, sample: Sample, initial_position: TensorTuple | None = None
    ) -> tuple[Tensor, TensorTuple | None]:
        """Return the mean squared distance, differentiable in the references, and a warm start."""
        if self.space.constant_curvature is not None or len(self.references) == 1:
            return self.to_geodesic_subspace().compute_unexplained_variance(sample), None
        detached = Span(self.space, self.references.detach())
        (states, weights), _ = detached.find_projections(sample.points, initial_position)
        residuals = self.space.offset(states, sample.points)
        cost = sample.compute_mean_squared_norm(residuals)
        if self.references.requires_grad:
            # The Lagrangian of the projection: its multipliers carry the cost's gradient to the references.
            multipliers = detached.solve_hessian(
                states, detached.compute_logs(states), weights, residuals.unsqueeze(-2)
            )
            weighted_logs = weights.unsqueeze(-2) @ self.compute_logs(states)
            cost = cost - 2 * sample.weights @ (multipliers * (weighted_logs - weighted_logs.detach())).sum(
                (-2, -1)
            )
        return cost, (states, weights)

    def compute_variance_profile(self, sample: Sample) -> Tensor:
        """The unexplained variance of each span in the flag x₀ ≺ x₁ ≺ ..."""
        return torch.stack(
            [
                self.truncate(k + 1).compute_unexplained_variance(sample)[0]
                for k in range(len(self.references))
            ]
        )
