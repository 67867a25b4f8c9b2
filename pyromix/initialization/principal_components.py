"""Principal components with signs that do not depend on those of the columns."""

from torch import Tensor

from pyromix.numerics.linear_algebra import get_dominant_signs
from pyromix.numerics.svd import compute_truncated_svd


def compute_principal_components(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Standardized scores (rows, count) and loadings (count, columns) of centered rows, padded with zeros."""
    if not count:
        return rows[:, :0], rows[:0]
    singular_values, axes = compute_truncated_svd(rows, count)
    scores = rows @ axes.T / singular_values.clamp(min=1e-6 * float(singular_values[0]) + 1e-30)
    scores = scores * (singular_values > 1e-6 * singular_values[0])
    # The largest score is positive. Unlike a rule on the loadings, this ignores the signs of the columns.
    signs = get_dominant_signs(scores, 0)
    scale = len(rows) ** 0.5
    return scores * signs * scale, (singular_values * signs[0] / scale)[:, None] * axes
