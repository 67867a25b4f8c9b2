"""Principal components of many long rows, with missing values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyromix.numerics.svd import compute_truncated_svd

_IMPUTATION_ROUNDS = 5


@dataclass(frozen=True)
class Components:
    """A linear model of rows: `offset + scores @ loadings`, with a noise SD for each column.

    The shapes are (columns,), (rows, count), (count, columns) and (columns,).
    """

    offset: Tensor
    scores: Tensor
    loadings: Tensor
    noise: Tensor


def fit_probabilistic_pca(rows: Tensor, seen: Tensor, count: int) -> Components:
    """Tipping and Bishop's closed form on rows (rows, columns), imputing where `seen` is False."""
    n_rows, n_columns = rows.shape
    imputed = rows.where(seen, (rows * seen).sum(0) / seen.sum(0).clamp(min=1))
    for _ in range(1 if torch.equal(seen.all(0), seen.any(0)) else _IMPUTATION_ROUNDS):
        offset = imputed.mean(0)
        centred = imputed - offset
        values, axes = compute_truncated_svd(centred, count)
        variances = values.square() / n_rows
        column_variances = centred.square().mean(0)
        noise = (column_variances.sum() - variances.sum()) / max(n_columns - count, 1)
        noise = noise.clamp(min=1e-4) if count < n_columns else 0.1 * column_variances.mean()
        component_sds = (variances - noise).clamp(min=0.05 * noise).sqrt()
        loadings = component_sds[:, None] * axes
        scores = centred @ axes.T * component_sds / (component_sds**2 + noise)
        imputed = rows.where(seen, offset + scores @ loadings)
    return Components(
        offset, scores, loadings, (column_variances - loadings.square().sum(0)).clamp(min=noise / 4).sqrt()
    )
