"""Validation of a cohort's values and times, with errors that name the subject or the feature."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import pandas as pd

from pyromix.data.images import ImageFiles
from pyromix.data.labels import format_list

_MIN_SUBJECTS_PER_FEATURE = 3  # a mean and an SD determine two values
_MIN_VISITS_FOR_OUTLIER_TEST = 20
_VISITS_PER_OUTLIER = 50  # at most one visit in this many is tested, at each end of the time axis
_MAX_GAP_TO_RANGE_RATIO = 10
_MAX_GAP_TO_FOLLOW_UP_RATIO = 3
_MIN_SUBJECTS_FOR_FOLLOW_UP_TEST = 10
_fit_is_discarded = ContextVar("fit_is_discarded", default=False)


def has_values(source: np.ndarray | ImageFiles) -> np.ndarray:
    """Return a mask of the visits with any value. Image files were validated when they were indexed."""
    if isinstance(source, ImageFiles):
        return source.paths != ""
    return ~np.isnan(np.fmax.reduce(source, axis=tuple(range(1, source.ndim))))


def require_values(is_measured: np.ndarray, subjects: pd.Index, subject_index: np.ndarray) -> None:
    """Raise a ValueError if a subject has no visit that `is_measured`."""
    is_empty = np.bincount(subject_index[is_measured], minlength=len(subjects)) == 0
    if is_empty.any():
        raise ValueError(
            f"Subject {format_list(subjects[is_empty])} has no values: add some, or remove the rows."
        )


def require_variation(values: np.ndarray, features: Sequence[str]) -> None:
    """Raise a ValueError if a feature is empty or constant."""
    minimum = np.fmin.reduce(values)
    maximum = np.fmax.reduce(values)
    for is_invalid, problem in ((np.isnan(minimum), "has no values"), (minimum == maximum, "is constant")):
        if is_invalid.any():
            names = format_list(np.array(features)[is_invalid])
            raise ValueError(f"Feature {names} {problem}: name the others in features=.")


def require_change(
    values: np.ndarray, features: Sequence[str], subject_index: np.ndarray, min_subject_count: int = 0
) -> None:
    """Raise a ValueError if there are repeated measurements and a feature varies only between subjects.

    A feature is tested only if at least `min_subject_count` subjects have two or more values of it.
    """
    offsets = np.flatnonzero(np.diff(subject_index, prepend=-1))
    repeated_counts = (np.add.reduceat(~np.isnan(values), offsets, dtype=np.int32) > 1).sum(axis=0)
    varies_within = (np.fmax.reduceat(values, offsets) > np.fmin.reduceat(values, offsets)).any(axis=0)
    varies = np.fmax.reduce(values) > np.fmin.reduce(values)
    is_fixed = varies & ~varies_within & (repeated_counts >= min_subject_count)
    if repeated_counts.any() and is_fixed.any():
        raise ValueError(
            f"Feature {format_list(np.array(features)[is_fixed])} is constant within every subject: "
            "pass it in covariates=, or name the others in features=."
        )


@contextmanager
def mark_fits_as_discarded() -> Iterator[None]:
    """For fits of folds or resamples, whose models are never saved and only see the rest of one cohort."""
    with _fit_is_discarded.set(True):
        yield


def is_fit_discarded() -> bool:
    return _fit_is_discarded.get()


def require_enough_subjects(values: np.ndarray, features: Sequence[str], subject_index: np.ndarray) -> None:
    """Raise a ValueError if so few subjects have a feature that a fitted model would disclose its values."""
    if is_fit_discarded():
        return
    offsets = np.flatnonzero(np.diff(subject_index, prepend=-1))
    subject_counts = np.logical_or.reduceat(~np.isnan(values), offsets).sum(axis=0)
    if (is_sparse := subject_counts < _MIN_SUBJECTS_PER_FEATURE).any():
        raise ValueError(
            f"Feature {format_list(np.array(features)[is_sparse])} is measured in fewer than "
            f"{_MIN_SUBJECTS_PER_FEATURE} subjects, so the model would disclose their values: "
            "add subjects, or name the other features in features=."
        )


def require_plausible_times(time: np.ndarray, subjects: pd.Index, subject_index: np.ndarray) -> None:
    """Raise a ValueError if a few visits are separated from all the others by an implausible gap.

    A gap is implausible if it exceeds ten times the range of the other visits; or that range, and ends at
    the only negative times; or half that range, and lies within a subject whose follow-up it makes more
    than three times as long as any other.
    """
    if len(time) < _MIN_VISITS_FOR_OUTLIER_TEST:
        return
    tail_size = max(1, len(time) // _VISITS_PER_OUTLIER)
    order = np.argsort(time)
    core = order[tail_size:-tail_size]
    core_times = pd.Series(time[core]).groupby(subject_index[core])
    first_times, last_times = core_times.min(), core_times.max()
    has_follow_up = (last_times > first_times).sum() >= _MIN_SUBJECTS_FOR_FOLLOW_UP_TEST
    max_follow_up = (last_times - first_times).max() if has_follow_up else np.inf
    for inward in (order, order[::-1]):
        gaps = np.abs(np.diff(time[inward[: tail_size + 1]]))
        outlier, neighbour = inward[gaps.argmax() :][:2]
        first, last = sorted(time[[neighbour, inward[-tail_size - 1]]])
        relative_gap = gaps.max() / (last - first) if last > first else 0
        subject = subject_index[outlier]
        own_gap = max(
            first_times.get(subject, np.nan) - time[outlier], time[outlier] - last_times.get(subject, np.nan)
        )
        if (
            relative_gap > _MAX_GAP_TO_RANGE_RATIO
            or (relative_gap > 1 and time[outlier] < 0 <= first)
            or (relative_gap > 0.5 and own_gap > _MAX_GAP_TO_FOLLOW_UP_RATIO * max_follow_up)
        ):
            raise ValueError(
                f"Subject {format_list([subjects[subject]])} has a visit at time {time[outlier]:g}, "
                f"and nearly all other visits lie between {first:g} and {last:g}: correct it, or remove it."
            )


def require_different_images(source: np.ndarray | ImageFiles) -> None:
    """Raise a ValueError if all images are equal. Reading stops at the first that differs."""
    rows = np.flatnonzero(has_values(source)).tolist()
    images = (source.read_image(i) if isinstance(source, ImageFiles) else source[i] for i in rows)
    first = next(images, np.nan)
    if all(np.array_equal(first, image, equal_nan=True) for image in images):
        raise ValueError(
            "All the images are the same, so there is nothing to fit: check the data and the mask."
        )
