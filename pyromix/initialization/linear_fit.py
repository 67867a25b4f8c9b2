"""A closed-form fit of parallel lines, from which the longitudinal model starts."""

from dataclasses import dataclass

from torch import Tensor

from pyromix.design import Batch

OUTLIER_THRESHOLD_SD = 6.0  # standardized values are clipped here, so that no outlier sets a direction


@dataclass(frozen=True)
class LinearFit:
    """One line for each subject and feature, all subjects sharing a feature's slope."""

    slope: Tensor  # (features,)
    noise: Tensor  # (features,)
    residuals: Tensor  # (rows, features)
    offset: Tensor  # (features,): the mean value at the first visit
    intercepts: Tensor  # (subjects, features): each subject's departure from it, 0 if never measured


def clip_outliers(values: Tensor) -> Tensor:
    return values.clamp(-OUTLIER_THRESHOLD_SD, OUTLIER_THRESHOLD_SD)


def fit_parallel_lines(batch: Batch) -> LinearFit:
    observed = batch.observed
    values = clip_outliers(batch.values)
    time = batch.elapsed[:, None]
    centered_time, centered = (observed * batch.center_by_subject(rows, observed) for rows in (time, values))
    slope = (centered_time * centered).sum(0) / centered_time.square().sum(0).clamp(min=1e-6)
    residuals = centered - slope * centered_time
    counts = batch.sum_by_subject(observed)
    noise = ((residuals.square().sum(0) + 0.25) / ((counts - 1).clamp(min=0).sum(0) + 1)).sqrt()
    intercepts = batch.mean_by_subject(values - slope * time, observed)
    offset = intercepts.sum(0) / (counts > 0).sum(0).clamp(min=1)
    return LinearFit(slope, noise, residuals, offset, (intercepts - offset) * (counts > 0))
