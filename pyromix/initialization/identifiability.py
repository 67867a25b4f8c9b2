"""Testing whether a cohort progresses, without which it has no paces and no time shifts."""

import numpy as np
import torch

from pyromix.design import Batch
from pyromix.initialization.linear_fit import clip_outliers
from pyromix.numerics import student

_SIGNIFICANCE_LEVEL = 0.01


def detect_progression(batch: Batch) -> bool:
    """Whether subjects change in a common way, by t tests over subjects with Bonferroni's correction.

    Each feature is tested for a mean slope within subjects, a mean curvature, and a slope that depends on
    the time of entry. The features' first principal component is tested as one more feature.
    """
    observed = batch.observed
    values = clip_outliers(batch.values)
    changes = batch.center_by_subject(values, observed) * observed
    elapsed = batch.elapsed[:, None]
    regressors = (elapsed, (elapsed - elapsed.mean()).square(), elapsed * batch.entry[batch.subject, None])
    scores = torch.stack(
        [batch.sum_by_subject(batch.center_by_subject(x, observed) * changes) for x in regressors]
    )
    if values.shape[1] > 1:
        direction = torch.linalg.svd(values, full_matrices=False).Vh[0]
        scores = torch.cat([scores, scores @ direction[:, None]], -1)
    scores = scores[:, batch.visit_counts > 1].double()
    count = scores.shape[1]
    if count < 2:
        return False
    statistics = (scores.mean(1) / scores.std(1)).nan_to_num(0.0) * np.sqrt(count)
    p_values = (
        2 * student.compute_log_cdf(-statistics.abs().clamp(max=1e6), scores.new_tensor(count - 1.0)).exp()
    )
    # The mean slope gets most of the significance level.
    levels = scores.new_tensor([0.8, 0.1, 0.1])[:, None] * _SIGNIFICANCE_LEVEL / scores.shape[2]
    return bool((p_values < levels).any())
