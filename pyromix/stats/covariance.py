"""The covariance at the mean, and the Mahalanobis distance and test."""

import math
from typing import NamedTuple

import scipy.special
import torch
from torch import Tensor

from pyromix.geometry import Manifold
from pyromix.geometry.arrays import Array, ArrayFormat, convert_like
from pyromix.geometry.functions import squared_norm
from pyromix.stats.base import Estimator
from pyromix.stats.karcher import find_mean
from pyromix.stats.sample import Sample


class MahalanobisTest(NamedTuple):
    """Squared Mahalanobis distances and their p-values."""

    statistic: Array
    pvalue: Array


def factorize_covariance(covariance: Tensor) -> Tensor:
    """The Cholesky factor of a covariance that is not singular within rounding."""
    factor, failed = torch.linalg.cholesky_ex(covariance)
    variances = covariance.diagonal()
    if failed or (factor.diagonal().square() <= 1e-12 * variances + 1e-28 * variances.max()).any():
        raise ValueError(
            f"The covariance is singular: the points do not vary in all {len(covariance)} directions. "
            "Add points, or work on the scores of a TangentPCA."
        )
    return factor


class Covariance(Estimator):
    """The second moment of the logarithms at the Fréchet mean.

    Attributes:
        mean_: The Fréchet mean.
        covariance_: A (dim, dim) matrix in `space.frame(mean_)`, divided by n.
    """

    def __init__(self, space: Manifold) -> None:
        self.space = space

    def _fit(self, sample: Sample) -> None:
        center = find_mean(sample)
        self._set_attributes(center.state, sample.compute_covariance(center.offsets()), sample.effective_size)
        self._set_convergence(center.converged, "check the points with uniqueness_test")

    def _set_attributes(self, mean: Tensor, covariance: Tensor, effective_size: float) -> None:
        self._mean = mean
        self._covariance = covariance
        self._effective_size = effective_size
        self.mean_ = self._output_format(self.space.decode(mean))
        self.covariance_ = self._output_format(covariance)

    def _compute_offsets(self, points: Array, name: str) -> Tensor:
        states = self._validate_points(points, name)
        return self.space.offset(self._mean, states)

    def _compute_squared_distances(self, points: Array) -> Tensor:
        offsets = self._compute_offsets(points, "points")
        return squared_norm(offsets @ torch.linalg.inv(factorize_covariance(self._covariance)).T)[..., 0]

    def mahalanobis(self, points: Array) -> Array:
        """The squared Mahalanobis distances from the mean. The fitted points average `space.dim`."""
        return convert_like(self._compute_squared_distances(points), points)

    def test(self, points: Array) -> MahalanobisTest:
        """Test whether each new point comes from the fitted distribution, assumed normal and concentrated.

        The reference is χ² with `space.dim` degrees of freedom, widened to Hotelling's F for the error of a
        mean and covariance that were estimated.
        """
        statistic = self._compute_squared_distances(points)
        squared = statistic.numpy(force=True)
        dim = self.space.dim
        effective_size = self._effective_size
        if math.isinf(effective_size):
            pvalue = scipy.special.chdtrc(dim, squared)
        elif effective_size > dim:
            pvalue = scipy.special.fdtrc(
                dim, effective_size - dim, squared * (effective_size - dim) / (dim * (effective_size + 1))
            )
        else:
            raise ValueError(
                f"The weights leave {effective_size:.3g} effective points; the test needs more than {dim}."
            )
        output_format = ArrayFormat.from_arrays(points)
        return MahalanobisTest(output_format(statistic), output_format(torch.as_tensor(pvalue)))
