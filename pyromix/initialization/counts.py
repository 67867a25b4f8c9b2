"""Telling counts of events from scores and other whole numbers."""

import numpy as np

_MAX_MEDIAN = 20  # larger counts are nearly normal, and gain more from serially correlated residuals
_MIN_DISPERSION = 0.75  # of the variance to the mean, which is 1 or more for counts, less sampling error
_MIN_DISPERSION_RATIO = 0.75  # of high values to low ones: 1 or more for counts, less for constant noise
_MIN_SKEWNESS_RATIO = 0.6  # to the coefficient of variation: 1 for Poisson counts, and 2 for gamma rates
_MIN_PAIR_COUNT = 40


def behaves_as_count(column: np.ndarray, subject_index: np.ndarray) -> bool:
    """Whether `column` holds small whole numbers that vary as a mixture of Poisson counts would."""
    is_measured = ~np.isnan(column)
    values, subjects = column[is_measured], subject_index[is_measured]
    if values.min() < 0 or (values != values.round()).any() or np.median(values) > _MAX_MEDIAN:
        return False
    mean, variance = values.mean(), values.var()
    if not (np.diff(np.unique(values)) == 1).any() or variance < _MIN_DISPERSION * mean:
        return False
    if np.mean((values - mean) ** 3) * mean < _MIN_SKEWNESS_RATIO * variance**2:
        return False
    totals = values[1:] + values[:-1]
    is_pair = (subjects[1:] == subjects[:-1]) & (totals > 0)
    return is_pair.sum() < _MIN_PAIR_COUNT or _varies_as_count(np.diff(values)[is_pair], totals[is_pair])


def _varies_as_count(differences: np.ndarray, totals: np.ndarray) -> bool:
    """Given their total, two Poisson counts of one rate have it as their mean squared difference."""
    dispersions = (differences**2 / totals)[np.argsort(totals, kind="stable")]
    low, high = (half.mean() for half in np.array_split(dispersions, 2))
    return bool(min(low, high) >= _MIN_DISPERSION and high >= _MIN_DISPERSION_RATIO * low)
