"""Geodesic regression."""

from typing import NamedTuple, Self

import torch
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyromix.geometry import Manifold
from pyromix.geometry.arrays import Array, as_tensor, check_integer, check_positive, convert_like
from pyromix.geometry.functions import cosine, sinc, vector_norm
from pyromix.geometry.intrinsic import Intrinsic
from pyromix.stats.base import ManifoldEstimator
from pyromix.stats.karcher import CONVEXITY_THRESHOLD, find_mean
from pyromix.stats.sample import Sample, validate_sample
from pyromix.stats.solvers import solve_conjugate_gradient


class _GeodesicFit(NamedTuple):
    """The predictions exp(base, design @ slopes), with their residuals (n, dim) and mean squared error."""

    base: Tensor
    slopes: Tensor
    velocities: Tensor
    fitted: Tensor
    residuals: Tensor
    cost: float

    @classmethod
    def from_parameters(cls, sample: Sample, design: Tensor, base: Tensor, slopes: Tensor) -> _GeodesicFit:
        velocities = design @ slopes
        fitted = sample.space.step(base, velocities)
        residuals = sample.space.offset(fitted, sample.points)
        return cls(
            base, slopes, velocities, fitted, residuals, float(sample.compute_mean_squared_norm(residuals))
        )


class _Refinement(NamedTuple):
    fit: _GeodesicFit
    converged: bool
    n_iter: int


def _compute_gauss_newton_step(sample: Sample, design: Tensor, fit: _GeodesicFit) -> Tensor:
    """Return the step (1 + columns, dim) of the base and the slopes, from the Jacobi fields."""
    space = sample.space
    weights = sample.weights.unsqueeze(-1)
    end_velocities = space.carry(fit.base, fit.velocities, fit.fitted, fit.velocities)
    residuals = space.carry(fit.fitted, -end_velocities, fit.base, fit.residuals)
    curvatures, to_basis, from_basis = space.jacobi(fit.velocities)
    jacobi_fields = torch.stack([cosine(curvatures), sinc(curvatures)])

    def apply_adjoint(errors: Tensor) -> Tensor:
        base_terms, slope_terms = from_basis(weights * jacobi_fields * errors)
        return torch.cat([base_terms.sum(0), (design.T @ slope_terms).flatten()])

    def apply_normal_matrix(step: Tensor) -> Tensor:
        rows = step.view(-1, space.dim)
        return apply_adjoint(
            (jacobi_fields * to_basis(torch.stack([rows[0].expand_as(residuals), design @ rows[1:]]))).sum(0)
        )

    gradient = apply_adjoint(to_basis(residuals))
    step, _ = solve_conjugate_gradient(apply_normal_matrix, gradient, 0.01 * float(vector_norm(gradient)))
    return step.view(-1, space.dim)


def _compute_gradient_step(sample: Sample, design: Tensor, fit: _GeodesicFit) -> Tensor:
    """Return the step (1 + columns, dim) from the exact gradient and the normal matrix of flat space.

    This serves the spaces whose Jacobi fields have no closed form.
    """
    space = sample.space
    with torch.enable_grad():
        step = fit.slopes.new_zeros(1 + len(fit.slopes), space.dim).requires_grad_()
        base, slopes = _apply_step(space, fit, step)
        cost = sample.compute_mean_squared_norm(
            space.offset(space.step(base, design @ slopes), sample.points)
        )
        (gradient,) = torch.autograd.grad(cost / 2, step)
    columns = torch.nn.functional.pad(design, (1, 0), value=1.0)
    return -torch.linalg.pinv(sample.compute_covariance(columns)) @ gradient


def _apply_step(space: Intrinsic, fit: _GeodesicFit, step: Tensor) -> tuple[Tensor, Tensor]:
    """Return the base and the slopes after `step` (1 + columns, dim)."""
    base = space.step(fit.base, step[0])
    return base, space.carry(fit.base, step[0], base, fit.slopes + step[1:])


def _refine_fit(sample: Sample, design: Tensor, fit: _GeodesicFit, tol: float, max_iter: int) -> _Refinement:
    space = sample.space
    compute_step = _compute_gauss_newton_step if space.is_locally_symmetric else _compute_gradient_step
    for n_iter in range(1, max_iter + 1):
        step = compute_step(sample, design, fit)
        step_norm = float(step.norm())
        scale = (fit.cost + float(fit.slopes.square().sum())) ** 0.5
        if step_norm <= tol * scale + 1e-15:
            return _Refinement(fit, True, n_iter)
        step = step * min(1.0, float(space.compute_cut_time(step).min()) / 4)
        for _ in range(30):
            trial = _GeodesicFit.from_parameters(sample, design, *_apply_step(space, fit, step))
            if trial.cost < fit.cost:
                break
            step = step / 2
            if step.norm() < 1e-9 * scale:
                return _Refinement(fit, step_norm <= 1e-5 * scale, n_iter)
        else:
            return _Refinement(fit, False, n_iter)
        fit = trial
    return _Refinement(fit, False, max_iter)


def _fit_in_tangent_space(sample: Sample, design: Tensor, base: Tensor) -> _GeodesicFit:
    """Fit least squares to the logarithms at `base`, and transport the slopes to the intercept."""
    sqrt_weights = sample.weights.sqrt().unsqueeze(-1)
    columns = torch.cat([torch.ones_like(sqrt_weights), design], -1)
    solution = torch.linalg.lstsq(
        sqrt_weights * columns, sqrt_weights * sample.compute_offsets(base), driver="gelsd"
    ).solution
    intercept = sample.space.step(base, solution[0])
    return _GeodesicFit.from_parameters(
        sample, design, intercept, sample.space.carry(base, solution[0], intercept, solution[1:])
    )


def _fit_expanding_subsets(sample: Sample, design: Tensor, tol: float, max_iter: int) -> _Refinement:
    """Fit growing subsets, from the central covariates outward, to follow a winding geodesic."""
    order = vector_norm(design).argsort()
    fit = None
    for divisor in (8, 4, 2, 1):
        rows = order[: max(len(order) // divisor, 2 * design.shape[1] + 2)]
        subset = Sample(sample.space, sample.points[rows], sample.weights[rows] / sample.weights[rows].sum())
        if fit is None:
            fit = _fit_in_tangent_space(subset, design[rows], subset.points[0])
        initial_fit = _GeodesicFit.from_parameters(subset, design[rows], fit.base, fit.slopes)
        result = _refine_fit(subset, design[rows], initial_fit, tol, max_iter)
        fit = result.fit
    return result


class GeodesicRegression(MultiOutputMixin, RegressorMixin, ManifoldEstimator):
    """Least squares for points = exp(base_point_, (X - center_) @ velocity_): a geodesic, for one covariate.

    Args:
        space: The manifold.
        tol: The tolerance on the step norm, relative to the standard deviation of the points.
        max_iter: The maximum number of Gauss-Newton steps.

    Attributes:
        center_: The mean of the covariates.
        base_point_: The prediction there.
        velocity_: The change per unit of X at the base point; one tangent vector per column if X is 2-D.
        r2_: One minus the ratio of the mean squared residual to the Fréchet variance.
        residual_variance_: The mean squared residual.
        n_iter_: The number of iterations.
    """

    def __init__(self, space: Manifold, tol: float = 1e-7, max_iter: int = 200) -> None:
        self.space = space
        self.tol = tol
        self.max_iter = max_iter

    def _get_min_sample_count(self) -> int:
        return 2

    def _add_point_axis(self, y: Array) -> Array:
        """Convert a scalar response (n,) to points (n, 1) if the space's points have one entry."""
        if y is None:
            raise ValueError("GeodesicRegression requires y to be passed, but the target y is None.")
        if isinstance(self.space, Manifold) and self.space.shape == (1,):
            values = as_tensor(y, "y")
            if values.ndim == 1:
                return convert_like(values.unsqueeze(-1), y)
        return y

    def fit(self, X: Array, y: Array, sample_weight: Array = None) -> Self:
        """Fit to covariates X, of shape (n,) or (n, columns), and points y of shape (n, *space.shape).

        On `Euclidean(1)`, y may have shape (n,), and the predictions then have that shape too.
        """
        points = self._add_point_axis(y)
        sample = self._validate_fit_sample(points, sample_weight, "y")
        self._has_scalar_response = points is not y
        covariates = as_tensor(X, "X").detach().cpu()
        point_count = len(as_tensor(points, "y"))
        if covariates.ndim not in (1, 2) or len(covariates) != point_count or not covariates.numel():
            raise ValueError(
                f"X has shape {tuple(covariates.shape)}; give one number or one row for each point."
            )
        self._covariate_shape = covariates.shape[1:]
        self._record_features(X, self._covariate_shape.numel())
        matrix = covariates.reshape(point_count, -1)[self._row_indices]
        self._center = sample.weights @ matrix
        whitening = _compute_whitening(matrix, sample.weights)
        design = (matrix - self._center) @ whitening
        options = check_positive(self.tol, "tol"), check_integer(self.max_iter, "max_iter")
        center = find_mean(sample, warn=False)
        candidates = [
            _refine_fit(sample, design, _fit_in_tangent_space(sample, design, center.state), *options)
        ]
        if center.convexity < CONVEXITY_THRESHOLD:
            candidates.append(_fit_expanding_subsets(sample, design, *options))
        fit, converged, self.n_iter_ = min(candidates, key=lambda candidate: candidate.fit.cost)
        self._base = fit.base
        self._slopes = whitening @ fit.slopes
        self.center_ = self._output_format(self._center.reshape(self._covariate_shape))
        self.base_point_ = self._output_format(self.space.decode(self._base))
        self.velocity_ = self._to_tangent_vectors(self._base, self._slopes)
        self.residual_variance_ = fit.cost
        self.r2_ = _compute_r2(fit.cost, center.moment)
        self._set_convergence(converged)
        return self

    def _to_tangent_vectors(self, state: Tensor, slopes: Tensor) -> Array:
        return self._output_format(
            self.space.frame_to_vector(state, slopes).reshape(*self._covariate_shape, *self.space.shape)
        )

    def _compute_intercept_offset(self) -> Tensor:
        """Return the coordinates (dim,) of the geodesic from the base point to X = 0."""
        check_is_fitted(self)
        return -self._center @ self._slopes

    @property
    def intercept_(self) -> Array:
        """The prediction at X = 0."""
        offset = self._compute_intercept_offset()
        return self._output_format(self.space.decode(self.space.step(self._base, offset)))

    @property
    def coef_(self) -> Array:
        """`velocity_`, transported to `intercept_`."""
        offset = self._compute_intercept_offset()
        state = self.space.step(self._base, offset)
        return self._to_tangent_vectors(state, self.space.carry(self._base, offset, state, self._slopes))

    def _predict_states(self, X: Array) -> Tensor:
        check_is_fitted(self)
        self._check_features(X, is_matrix=False)
        matrix = as_tensor(X, "X")
        if self._covariate_shape and matrix.ndim == 2 and matrix.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {matrix.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        if self.n_features_in_ > 1:
            matrix = as_tensor(matrix, "X", self._covariate_shape)
        elif matrix.ndim < 2 or matrix.shape[-1] != 1:
            matrix = matrix.unsqueeze(-1)
        return self.space.step(self._base, (matrix - self._center) @ self._slopes)

    def predict(self, X: Array) -> Array:
        """Return the fitted points (n, *space.shape) at the covariates X."""
        points = self.space.decode(self._predict_states(X))
        return self._output_format.promote(X)(points[..., 0] if self._has_scalar_response else points)

    def score(self, X: Array, y: Array, sample_weight: Array = None) -> float:
        """Return R²: one minus the ratio of the mean squared residual to the Fréchet variance of y."""
        fitted = self._predict_states(X).detach()
        points = self._add_point_axis(y)
        sample, row_indices = validate_sample(self.space, points, sample_weight, name="y")
        if fitted.shape[:-1] != (len(points),):
            raise ValueError(f"X must have one number or one row for each of the {len(points)} points.")
        cost = float(sample.compute_mean_squared_norm(self.space.offset(fitted[row_indices], sample.points)))
        return _compute_r2(cost, find_mean(sample, warn=False).moment)


def _compute_r2(cost: float, variance: float) -> float:
    return 1 - cost / variance if variance > 1e-28 else float(cost <= 1e-28)


def _compute_whitening(matrix: Tensor, weights: Tensor) -> Tensor:
    """The matrix that gives centered covariates unit covariance."""
    centered = (matrix - weights @ matrix) * weights.sqrt().unsqueeze(-1)
    std = centered.norm(dim=0)
    if (std > 1e-13 * matrix.abs().amax(0)).all() and len(matrix) > matrix.shape[1]:
        _, singular_values, axes = torch.linalg.svd(centered / std, full_matrices=False)
        if singular_values[-1] > 1e-8:
            return axes.T / singular_values / std.unsqueeze(-1)
    raise ValueError(
        "A column of X is constant or a combination of the others; drop it. The intercept is built in."
    )
