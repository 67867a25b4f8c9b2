"""Generalized least squares for a random intercept and slope with Ornstein-Uhlenbeck residuals."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyromix.design import Batch
from pyromix.likelihoods.kalman import KalmanFilter


@dataclass(frozen=True)
class WhitenedColumns:
    """Columns (columns, rows, features) as their standardized innovations under the residuals' filter."""

    columns: Tensor
    gram: Tensor  # (2, columns, subjects, features): their products with the first two
    filter: KalmanFilter
    variance: Tensor  # (rows, features): that of the innovations


def stack_columns(regressors: Tensor, values: Tensor) -> Tensor:
    """`regressors` (count, rows), repeated for each feature, followed by `values` (rows, features)."""
    return torch.cat([regressors[..., None].expand(-1, *values.shape), values[None]])


def whiten_columns(batch: Batch, columns: Tensor, log_parameters: Tensor) -> WhitenedColumns:
    """`log_parameters` (4, features) holds the noise SD and the process's initial SD, drift and rate."""
    noise, initial_sd, drift_sd, rate = log_parameters.exp()
    noise_variance = noise**2 + 1e-6
    kalman = KalmanFilter.for_ornstein_uhlenbeck(
        batch, initial_sd, drift_sd, rate, batch.observed / noise_variance
    )
    variance = kalman.predicted_variance + noise_variance
    whitened = (columns - kalman.predict(columns)) * (batch.observed * variance.rsqrt())
    products = whitened[:2, None] * whitened
    gram = products.new_zeros(*products.shape[:2], batch.n_subjects, products.shape[-1])
    return WhitenedColumns(whitened, gram.index_add(2, batch.subject, products), kalman, variance)


def compute_log_likelihood(batch: Batch, whitened: WhitenedColumns, covariance: Tensor) -> Tensor:
    """That of the last column, with independent features. It is in closed form, as 2 x 2 solves are slow."""
    a, b, _, c = covariance.flatten(1).T
    xx, xt, xy, _, tt, ty = whitened.gram.flatten(0, 1)
    volume = a * c - b**2
    determinant = 1 + a * xx + 2 * b * xt + c * tt + volume * (xx * tt - xt**2)
    explained = (a + volume * tt) * xy**2 + 2 * (b - volume * xt) * xy * ty + (c + volume * xx) * ty**2
    row_terms = (whitened.columns[-1].square() + batch.observed * whitened.variance.log()).sum()
    return -0.5 * (row_terms + (determinant.log() - explained / determinant).sum())


def solve_random_effects(gram: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The random effects' posterior by subject and group: a mean for each later column, and a covariance."""
    group_size = covariance.shape[-1] // 2
    gram = gram.permute(2, 3, 0, 1).unflatten(1, (len(covariance), group_size))
    identity = torch.eye(2 * group_size, dtype=gram.dtype, device=gram.device)
    information = (gram[..., None, :2] * identity[::2, None, ::2, None]).flatten(-2).flatten(2, 3)
    posterior = torch.linalg.solve(identity + covariance @ information, covariance.expand_as(information))
    return posterior @ gram[..., 2:].flatten(2, 3), posterior


def get_feature_blocks(covariance: Tensor) -> Tensor:
    """From (subjects, groups, 2 size, 2 size), each feature's block: (subjects, features, 2, 2)."""
    blocks = covariance.unflatten(-1, (-1, 2)).unflatten(2, (-1, 2)).diagonal(dim1=2, dim2=4)
    return blocks.permute(0, 1, 4, 2, 3).flatten(1, 2)


def solve_fixed_effects(
    whitened: WhitenedColumns, covariance: Tensor, step_sd: Tensor, step_count: int
) -> tuple[Tensor, Tensor]:
    """The fixed effects (terms, features), and their covariance (features, terms, terms).

    MacKay's rule updates `step_sd`, the last terms' prior SD.
    """
    columns = whitened.columns.permute(2, 0, 1)
    gram = whitened.gram.permute(3, 2, 0, 1)
    explained = solve_random_effects(whitened.gram, covariance)[1].transpose(0, 1) @ gram
    products = columns @ columns.mT - gram.flatten(1, 2).mT @ explained.flatten(1, 2)
    prior_precision = torch.full_like(products[:, 1:, 0], 4.0)
    prior_precision[:, :3] = 0.3
    initial_sd = step_sd.clone()
    for _ in range(5):
        prior_precision[:, -step_count:] = step_sd[:, None] ** -2
        inverse = torch.linalg.inv(products[:, :-1, :-1] + torch.diag_embed(prior_precision))
        effects = (inverse @ products[:, :-1, -1:])[..., 0]
        determined = (1 - prior_precision * inverse.diagonal(dim1=1, dim2=2))[:, -step_count:].sum(1)
        squares = effects[:, -step_count:].square().sum(1)
        step_sd.copy_(((squares + 0.25 * initial_sd**2) / (determined + 0.25)).sqrt())
    return effects.T, inverse
