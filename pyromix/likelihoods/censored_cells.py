"""Censoring cell by cell, for any outcome family. A censored cell's value is its limit."""

import math

import torch
from torch import Tensor
from torch.special import log_ndtr

from pyromix.data.censoring import ABOVE, AT_MOST
from pyromix.likelihoods.families import CensoredCells, OutcomeFamily, RowLogProb

_MAX_STANDARDIZED_LIMIT = 20.0


def is_limit_below_cut(censoring: Tensor) -> Tensor:
    """Whether a cell's event is Y ≤ limit or its complement, as opposed to Y < limit or its complement."""
    return (censoring == AT_MOST) | (censoring == ABOVE)


def find_censored_cells(censoring: Tensor) -> CensoredCells:
    rows, columns = censoring.nonzero().T
    return CensoredCells(rows, columns, censoring[rows, columns] < 0, is_limit_below_cut(censoring))


def bind_censored_log_prob(
    family: OutcomeFamily, encoded: Tensor, observed: Tensor, scale: Tensor, censoring: Tensor | None = None
) -> RowLogProb:
    """`OutcomeFamily.bind_log_prob`, in which a censored cell adds the log probability of its tail."""
    if censoring is None or not censoring.any():
        return family.bind_log_prob(encoded, observed, scale)
    compute_exact = family.bind_log_prob(encoded, observed * (censoring == 0), scale)
    cells = find_censored_cells(censoring * (observed > 0))

    def compute_log_prob(location: Tensor) -> Tensor:
        tails = family.compute_log_tail(encoded, location, scale, cells)
        return compute_exact(location).index_add(-1, cells.rows, tails)

    return compute_log_prob


def bound_probabilities(cdf: Tensor, censoring: Tensor | None) -> Tensor:
    """From `compute_cdf` at the limits, the ends of the interval of probability that each cell occupies."""
    if censoring is None:
        return cdf
    below, at_or_below = cdf
    cut = at_or_below.where(is_limit_below_cut(censoring), below)
    lower = cut.where(censoring > 0, below).masked_fill(censoring < 0, 0.0)
    return torch.stack([lower, cut.where(censoring < 0, at_or_below).masked_fill(censoring > 0, 1.0)])


def impute_residuals(residuals: Tensor, sd: Tensor, censoring: Tensor) -> Tensor:
    """`residuals`, with that of a limit replaced by the mean of N(0, sd²) beyond it."""
    rows, columns = censoring.nonzero().T
    side = censoring[rows, columns].sign()
    cell_sd = sd[rows, columns]
    limit = (side * residuals[..., rows, columns] / cell_sd).clamp(
        -_MAX_STANDARDIZED_LIMIT, _MAX_STANDARDIZED_LIMIT
    )
    hazard = (-0.5 * limit.square() - log_ndtr(-limit)).exp() / math.sqrt(2 * math.pi)
    imputed = residuals.clone()
    imputed[..., rows, columns] = side * cell_sd * hazard
    return imputed
