"""The base classes of the estimators: scikit-learn's conventions and convergence reporting."""

import os
import warnings
from pathlib import Path
from typing import Self

import sklearn.exceptions
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from pyromix import exceptions
from pyromix.geometry import Manifold
from pyromix.geometry.arrays import Array, ArrayFormat, as_tensor
from pyromix.stats.sample import Sample, validate_sample

LIBRARY_PREFIXES = tuple(f"{Path(file).parent}{os.sep}" for file in (exceptions.__file__, sklearn.__file__))


class ConvergenceWarning(exceptions.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning):
    """An estimator did not converge. Matches filters for pyromix's or scikit-learn's class."""


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the first caller outside pyromix and scikit-learn."""
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=LIBRARY_PREFIXES)


def warn_if_not_converged(converged: bool, subject: str, hint: str) -> bool:
    if not converged:
        warn_caller(f"{subject} did not converge; {hint}.", ConvergenceWarning)
    return bool(converged)


def is_weight_like(y: Array, point_count: int) -> bool:
    """Return whether `y` would be a valid `sample_weight` for `point_count` points."""
    try:
        values = as_tensor(y, "y")
    except TypeError, ValueError:
        return False
    return values.shape == (point_count,) and bool((values >= 0).all())


class ManifoldEstimator(BaseEstimator):
    """An estimator on a space. `fit` sets `converged_`, and warns if it is False.

    Fitted attributes are NumPy arrays, or tensors if the points were.
    """

    space: Manifold
    converged_: bool

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "converged_")

    def _validate_fit_sample(self, points: Array, sample_weight: Array, name: str) -> Sample:
        """Validate the training points. The estimator is unfitted until `_set_convergence` is called."""
        if self.__sklearn_is_fitted__():
            del self.converged_
        sample, self._row_indices = validate_sample(
            self.space, points, sample_weight, self._get_min_sample_count(), name
        )
        self._output_format = ArrayFormat.from_arrays(points)
        return sample

    def _record_features(self, X: Array, feature_count: int) -> None:
        """Set `n_features_in_`, and `feature_names_in_` if X has string column names."""
        validate_data(self, X, skip_check_array=True, ensure_2d=False)
        self.n_features_in_ = feature_count

    def _check_features(self, X: Array, is_matrix: bool) -> None:
        """Compare the column names of X with those in `fit`, and the column count if `is_matrix`."""
        validate_data(self, X, reset=False, skip_check_array=True, ensure_2d=is_matrix)

    def _get_min_sample_count(self) -> int:
        return 1

    def _set_convergence(self, converged: bool, hint: str = "increase max_iter") -> None:
        self.converged_ = warn_if_not_converged(converged, type(self).__name__, hint)


class Estimator(ManifoldEstimator):
    """An unsupervised estimator, whose input X holds the points."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        point_ndim = len(self.space.shape) if isinstance(self.space, Manifold) else 1
        tags.input_tags.two_d_array = point_ndim == 1
        tags.input_tags.three_d_array = point_ndim == 2
        return tags

    def fit(self, X: Array, y: Array = None, sample_weight: Array = None) -> Self:
        """Fit to the points X (n, *space.shape), with optional weights `sample_weight` (n,).

        `y` is not used. If it could be a weight vector and `sample_weight` is not given, a transformer warns
        and any other estimator raises a ValueError.
        """
        sample = self._validate_fit_sample(X, sample_weight, "X")
        if y is not None and sample_weight is None and is_weight_like(y, len(sample.points)):
            self._report_unused_target(
                f"{type(self).__name__}.fit does not use its second argument, y. "
                "Pass weights as fit(X, sample_weight=...), or omit y."
            )
        self._record_features(X, self.space.shape[0])
        self._fit(sample)
        return self

    def _report_unused_target(self, message: str) -> None:
        raise ValueError(message)

    def _fit(self, sample: Sample) -> None:
        raise NotImplementedError

    def _validate_points(self, points: Array, name: str = "X") -> Tensor:
        """Return the states of points (..., *space.shape) that are passed to a fitted estimator."""
        check_is_fitted(self)
        self._check_features(points, len(self.space.shape) == 1 and getattr(points, "ndim", None) == 2)
        return self.space.encode_checked(points, name)
