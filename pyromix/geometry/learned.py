"""The manifold that a smooth decoder defines (Louis, Charlier and Durrleman 2018, section 2.1)."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pyromix.geometry.arrays import (
    TOLERANCE,
    Array,
    OffManifold,
    as_tensor,
    check_integer,
    convert_like,
    is_differentiated,
    sample_sobol_normal,
)
from pyromix.geometry.euclidean import FlatManifold
from pyromix.geometry.functions import create_identity, squared_norm, vector_norm

RANK_TOLERANCE = 1e-9  # Minimum ratio of the Jacobian's smallest singular value to its typical norm.
MAX_ANCHORS = 256
MAX_PROJECTION_STARTS = 4  # Anchors tried for each projection.
MAX_JACOBIAN_ENTRIES = 2**21  # Bounds the memory of a projection.


class LearnedManifold(FlatManifold):
    """The image of a decoder, with the Euclidean metric of the latent space pushed forward onto it.

    Points and tangent vectors are observations. Geodesics are the images of straight latent lines, and the
    distance between two points is that between their latent positions.

    Args:
        decode: A smooth torch function from (..., latent_dim) to (..., *shape), in float64.
        latent_dim: The dimension.
        anchors: Typical latent positions (m, latent_dim), where projections start. By default they are
            normal around zero, with standard deviations from 1 to 2.5.
        noise_std: The unit of each output in which projections measure distance. By default, 1.
    """

    def __init__(
        self,
        decode: Callable[[Tensor], Tensor],
        latent_dim: int,
        anchors: Array = None,
        noise_std: Array = 1.0,
    ) -> None:
        self._decoder = decode
        self.dim = check_integer(latent_dim, "latent_dim")
        self._anchors = self._choose_anchors(anchors)
        with torch.no_grad():
            outputs = as_tensor(decode(self._anchors), "decode(anchors)")
        if outputs.ndim < 2 or len(outputs) != len(self._anchors):
            raise ValueError(
                f"decode must map (m, latent_dim) to (m, *shape), not to {tuple(outputs.shape)}."
            )
        self.shape = tuple(outputs.shape[1:])
        if self.dim > math.prod(self.shape):
            raise ValueError(
                f"{math.prod(self.shape)} outputs cannot immerse {self.dim} latent dimensions, so the "
                f"decoder defines no manifold; fit with latent_dim of at most {math.prod(self.shape)}."
            )
        output_std = as_tensor(noise_std, "noise_std").detach()
        if (output_std <= 0).any() or output_std.numel() not in (1, math.prod(self.shape)):
            raise ValueError(f"noise_std must be positive: one number, or an array of shape {self.shape}.")
        self._noise_std = output_std.flatten()
        self._anchor_outputs = outputs.flatten(1) / self._noise_std
        with torch.no_grad():
            singular_values = torch.linalg.svdvals(self._compute_jacobian(self._anchors[:16]))
        self._jacobian_scale = singular_values[:, 0].median()
        self._check_rank(singular_values[:, -1].median(), "around its anchors")
        self._output_std = squared_norm(self._anchor_outputs - self._anchor_outputs.mean(0)).mean().sqrt()

    def __repr__(self) -> str:
        return f"LearnedManifold(latent_dim={self.dim}, shape={self.shape})"

    def _choose_anchors(self, anchors: Array) -> Tensor:
        if anchors is None:
            scales = torch.linspace(1, 2.5, MAX_ANCHORS, dtype=torch.float64).unsqueeze(-1)
            scales[0] = 0
            return sample_sobol_normal(MAX_ANCHORS, self.dim) * scales
        candidates = as_tensor(anchors, "anchors", (self.dim,)).detach().reshape(-1, self.dim)
        check_integer(len(candidates), "The number of anchors")
        # Farthest-point sampling of at most MAX_ANCHORS anchors.
        distances = vector_norm(candidates - candidates.mean(0))
        selected_indices = [int(distances.argmin())]
        distances = torch.full_like(distances, math.inf)
        for _ in range(min(len(candidates), MAX_ANCHORS) - 1):
            distances = distances.minimum(vector_norm(candidates - candidates[selected_indices[-1]]))
            selected_indices.append(int(distances.argmax()))
        # Sort by centrality, because the rank check uses the first anchors.
        selected = candidates[selected_indices]
        return selected[vector_norm(selected - selected[0]).argsort()]

    def to_latent(self, x: Array) -> Array:
        """Return the latent positions (..., dim) of the projections of observations (..., *shape)."""
        return convert_like(self._project_to_latent(as_tensor(x, "x", self.shape)), x)

    def from_latent(self, latent: Array) -> Array:
        """Return the points (..., *shape) at latent positions (..., dim)."""
        return convert_like(self.decode(as_tensor(latent, "latent", (self.dim,))), latent)

    def pullback_metric(self, latent: Array) -> Array:
        """JᵀJ at latent positions: the observations' Euclidean metric, pulled back to the latent space.

        For comparison only: this manifold's own metric is the identity in the same coordinates.
        """
        jacobian = self._compute_jacobian(as_tensor(latent, "latent", (self.dim,))) * self._noise_std
        return convert_like(jacobian @ jacobian.mT, latent)

    def _decode_scaled(self, latent: Tensor) -> Tensor:
        return self.decode(latent).flatten(-len(self.shape)) / self._noise_std

    def _compute_jacobian(self, latent: Tensor) -> Tensor:
        """Return the transposed Jacobian (..., dim, outputs) of the scaled outputs."""
        copies, axes = torch.broadcast_tensors(latent.unsqueeze(-2), create_identity(self.dim, latent))
        # Reverse mode twice: on few points, torch's forward mode is several times slower.
        output, vjp = torch.func.vjp(self._decode_scaled, copies.contiguous())[:2]
        return torch.func.vjp(vjp, torch.zeros_like(output))[1]((axes.contiguous(),))[0]

    def _check_rank(self, smallest: Tensor, location: str) -> None:
        if not smallest > RANK_TOLERANCE * self._jacobian_scale:
            raise ValueError(
                f"The decoder is no immersion {location}: its Jacobian has the singular value "
                f"{smallest:.3g}, against a typical {self._jacobian_scale:.3g}. Use points in the range of "
                "the data, or reduce latent_dim."
            )

    def _compute_full_rank_jacobian(self, latent: Tensor) -> Tensor:
        """Return the Jacobian (..., dim, outputs), or raise ValueError if it is rank-deficient."""
        jacobian = self._compute_jacobian(latent)
        smallest = torch.linalg.svdvals(jacobian.detach())[..., -1].flatten()
        if len(smallest):
            worst_latent = latent.detach().reshape(-1, self.dim)[smallest.argmin()]
            self._check_rank(
                smallest.min(), f"at the latent position {worst_latent.numpy(force=True).round(3)}"
            )
        return jacobian

    def _minimize_residuals(self, latent: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Run Levenberg-Marquardt per target; return latents (n, dim) and squared residuals (n,)."""
        latent = latent.clone()
        residual = targets - self._decode_scaled(latent)
        damping = torch.full_like(latent[:, :1], 1e-3)
        active = torch.arange(len(latent))
        for _ in range(200):
            jacobian = self._compute_jacobian(latent[active])
            cost = squared_norm(residual[active])
            gradient = (jacobian @ residual[active].unsqueeze(-1))[..., 0]
            normal_matrix = jacobian @ jacobian.mT
            diagonal_mean = (
                normal_matrix.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True)
                + (1e-12 * self._jacobian_scale) ** 2
            )
            ridge = (damping[active] * diagonal_mean).unsqueeze(-1) * create_identity(self.dim, jacobian)
            step = torch.linalg.solve_ex(normal_matrix + ridge, gradient)[0].nan_to_num(0, 0, 0)
            trial_residual = targets[active] - self._decode_scaled(latent[active] + step)
            # The decrease of the squared residual, in a form that avoids cancellation.
            actual_decrease = ((residual[active] - trial_residual) * (residual[active] + trial_residual)).sum(
                -1, keepdim=True
            )
            predicted_decrease = (step * gradient).sum(-1, keepdim=True)
            improved = (actual_decrease > 0)[:, 0]
            latent[active[improved]] += step[improved]
            residual[active[improved]] = trial_residual[improved]
            damping[active] = (
                damping[active] * torch.where(actual_decrease > predicted_decrease / 4, 0.1, 8.0)
            ).clamp(min=1e-15)
            above_tolerance = vector_norm(step) > 1e-13 * (1 + vector_norm(latent[active]))
            active = active[above_tolerance & (predicted_decrease > 1e-16 * cost)[:, 0]]
            if not len(active):
                break
        return latent, squared_norm(residual)[:, 0]

    def _search_from_nearest_anchors(self, targets: Tensor) -> Tensor:
        """Project targets (n, outputs), restarting from further anchors while a residual remains."""
        starts = torch.cdist(targets, self._anchor_outputs).argsort(-1)
        best, best_cost = self._minimize_residuals(self._anchors[starts[:, 0]], targets)
        for attempt in range(1, MAX_PROJECTION_STARTS):
            unresolved = (best_cost.sqrt() > 1e-7 * self._compute_residual_scale(targets)).nonzero()[:, 0]
            rank = attempt * (attempt + 1) // 2  # Skip ahead, to escape a local minimum.
            if not len(unresolved) or rank >= len(self._anchors):
                break
            solutions, cost = self._minimize_residuals(
                self._anchors[starts[unresolved, rank]], targets[unresolved]
            )
            improved = cost < best_cost[unresolved]
            best[unresolved[improved]] = solutions[improved]
            best_cost[unresolved[improved]] = cost[improved]
        return best

    def _compute_residual_scale(self, targets: Tensor) -> Tensor:
        return self._output_std + self._jacobian_scale * 1e-3 + 0.1 * vector_norm(targets)

    def _retry_from_all_anchors(self, latent: Tensor, targets: Tensor, batch_shape: torch.Size) -> None:
        """Restart unresolved targets from all anchors, in place; raise `OffManifold` if that fails."""
        tolerance = TOLERANCE * self._compute_residual_scale(targets)
        for row in (vector_norm(targets - self._decode_scaled(latent)) > tolerance).nonzero()[:, 0]:
            starts = self._anchors[: max(16, MAX_JACOBIAN_ENTRIES // (8 * self.dim * targets.shape[1]))]
            solutions, costs = self._minimize_residuals(
                torch.cat([latent[row][None], starts]), targets[row].expand(len(starts) + 1, -1)
            )
            latent[row] = solutions[costs.argmin()]
            if costs.min().sqrt() > tolerance[row]:
                distance = vector_norm((targets[row] - self._decode_scaled(latent[row])) * self._noise_std)
                index = [int(i) for i in np.unravel_index(int(row), batch_shape)]
                raise OffManifold(index, f"its distance from the nearest point found is {distance:.3g}")

    def _project_to_latent(self, x: Tensor, require_on_manifold: bool = False) -> Tensor:
        batch_shape = x.shape[: -len(self.shape)]
        targets = x.reshape(-1, self._anchor_outputs.shape[1]) / self._noise_std
        if not len(targets):
            return x.new_empty(*batch_shape, self.dim)
        with torch.no_grad():
            chunks = targets.detach().split(max(1, MAX_JACOBIAN_ENTRIES // (self.dim * targets.shape[1])))
            latent = torch.cat([self._search_from_nearest_anchors(chunk) for chunk in chunks])
            if require_on_manifold:
                self._retry_from_all_anchors(latent, targets.detach(), batch_shape)
        if is_differentiated(x):
            latent = self._attach_derivatives(latent, targets)
        return latent.reshape(*batch_shape, self.dim)

    def _attach_derivatives(self, latent: Tensor, targets: Tensor) -> Tensor:
        """Take zero-valued Newton steps that give a projection its first and second derivatives."""

        def compute_gradient(latent_value: Tensor, target: Tensor) -> Tensor:
            output, vjp = torch.func.vjp(self._decode_scaled, latent_value)[:2]
            return vjp(output - target)[0]

        self._compute_full_rank_jacobian(latent)
        vjp = torch.func.vjp(lambda latent_value: compute_gradient(latent_value, targets.detach()), latent)[1]
        hessian = torch.stack(
            [vjp(axis.expand_as(latent))[0] for axis in create_identity(self.dim, latent)], -1
        )
        inverse = torch.linalg.inv(hessian.detach())
        for _ in range(2):
            step = (inverse @ compute_gradient(latent, targets).unsqueeze(-1))[..., 0]
            latent = latent - (step - step.detach())
        return latent

    def home(self) -> Tensor:
        return self._anchors[0].clone()

    def encode(self, x: Tensor) -> Tensor:
        latent = self._project_to_latent(x, require_on_manifold=True)
        with torch.no_grad():
            for chunk in latent.detach().reshape(-1, self.dim).split(64):
                self._compute_full_rank_jacobian(chunk)
        return latent

    def decode(self, p: Tensor) -> Tensor:
        return self._decoder(p).double()

    def nearest(self, x: Tensor) -> Tensor:
        return self.decode(self._project_to_latent(x))

    def vector_to_frame(self, p: Tensor, v: Tensor) -> Tensor:
        basis, triangle = torch.linalg.qr(self._compute_full_rank_jacobian(p).mT)
        inverse = torch.linalg.solve_triangular(triangle, basis.mT, upper=True)
        return torch.einsum("...do,...o->...d", inverse, v.flatten(-len(self.shape)) / self._noise_std)

    def frame_to_vector(self, p: Tensor, c: Tensor) -> Tensor:
        return (
            torch.einsum("...d,...do->...o", c, self._compute_full_rank_jacobian(p)) * self._noise_std
        ).unflatten(-1, self.shape)
