"""Quantiles that a saved model may hold, because none is a single observation."""

import torch
from torch import Tensor

_WINDOW_SIZE = 5


def compute_smoothed_quantiles(values: Tensor, probabilities: Tensor) -> Tensor:
    """For each probability, the mean of the five order statistics of `values` nearest to its quantile.

    A quantile inside a run of tied values, such as a scheduled visit time, is that value.
    """
    size = min(_WINDOW_SIZE, len(values))
    means = values.double().sort().values.unfold(0, size, 1).mean(1)
    first_indices = (probabilities * (len(values) - 1)).round().long() - size // 2
    return means[torch.clamp(first_indices, 0, len(means) - 1)].to(values.dtype)
