"""Initial stages and sources, and the number of sources, from a linear fit to downsampled images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyromix.decoders.base import as_images, compute_column_means
from pyromix.design import Batch, Design
from pyromix.numerics import grids
from pyromix.numerics.svd import compute_truncated_svd

_PIXEL_COUNT = 256
_MAX_SUBJECTS = 400  # in the kernel regression
_MEDIAN_OF_CHI_SQUARE = 0.455
_MIN_RESIDUAL_FRACTION = 0.3  # of a weak direction's variance, after regression on the other sources
_FOLD_COUNT = 5
_MIN_HELD_OUT_FRACTION = 0.35  # of the variance that a direction has in the subjects that gave it
_MIN_VARIANCE_FRACTION = 0.02  # of the variance between subjects


@dataclass(frozen=True)
class DownsampledLinearFit:
    """`slope` (pixels,) is the mean change per unit time. `intercepts` (subjects, pixels) sum to 0."""

    slope: Tensor
    intercepts: Tensor

    @classmethod
    def from_batch(cls, batch: Batch, design: Design) -> DownsampledLinearFit:
        values = as_images(batch.values, design.shape, design.channels)
        observed = as_images(batch.observed, design.shape, design.channels)
        sizes = grids.compute_coarse_sizes(values.shape[2:], _PIXEL_COUNT)
        downsampled, weights = (images.flatten(1) for images in grids.downsample(values, observed, sizes))
        downsampled = downsampled - compute_column_means(downsampled * weights, weights)
        time = batch.center_by_subject(batch.elapsed[:, None].expand_as(weights), weights)
        slope = (weights * time * downsampled).sum(0) / (weights * time.square()).sum(0).clamp(min=1e-3)
        intercepts = batch.mean_by_subject(downsampled, weights)
        return cls(slope + 1e-6, intercepts - intercepts.mean(0))

    @property
    def time_offsets(self) -> Tensor:
        """(subjects,) the projection of each intercept on the slope, in units of time."""
        return self.intercepts @ self.slope / self.slope.square().sum()

    def extract_sources(self, max_count: int, min_count: int = 0) -> Tensor:
        """Scores (subjects, count). Each is the leading direction of the residuals given the earlier ones.

        The regression on those is nonlinear, since PCA would spend components on one source's curvature.
        """
        offsets = self.time_offsets[:, None]
        detrended = self.intercepts - offsets * self.slope
        regressors = offsets / offsets.std().clamp(min=1e-6)
        total_variance = self.intercepts.square().sum(1).mean()
        for count in range(max_count):
            residuals = _compute_loo_residuals(regressors, detrended)
            axis = compute_truncated_svd(residuals, 1)[1].T
            # A source affects most subjects and regression errors affect few, so the median is used.
            variance = (residuals @ axis).square().median() / _MEDIAN_OF_CHI_SQUARE
            score = detrended @ axis
            previous_scores = regressors[:, 1:]
            is_independent = variance > min(
                _MIN_RESIDUAL_FRACTION * score.square().mean(), 2 * _MIN_VARIANCE_FRACTION * total_variance
            )
            is_large = variance > _MIN_VARIANCE_FRACTION * total_variance
            if count >= min_count and not (is_independent and is_large and _generalizes(residuals)):
                break
            score = score - previous_scores @ (torch.linalg.pinv(previous_scores) @ score)
            regressors = torch.cat([regressors, score / score.std().clamp(min=1e-6)], 1)
        return regressors[:, 1:]


def _generalizes(rows: Tensor) -> bool:
    """Whether held-out rows vary along the leading axis of the others. If not, it holds single subjects."""
    folds = torch.arange(len(rows), device=rows.device) % _FOLD_COUNT
    fitted, held_out = torch.zeros(2, device=rows.device)
    for fold in range(_FOLD_COUNT):
        squares = (rows @ compute_truncated_svd(rows[folds != fold], 1)[1].T).square()
        fitted += squares[folds != fold].mean()
        held_out += squares[folds == fold].sum() * _FOLD_COUNT / len(rows)
    return bool(held_out > _MIN_HELD_OUT_FRACTION * fitted)


def _compute_loo_residuals(inputs: Tensor, targets: Tensor) -> Tensor:
    """The leave-one-out errors of a kernel ridge regression, with the best of four ridge penalties."""
    inputs = inputs[:_MAX_SUBJECTS].double()
    targets = targets[:_MAX_SUBJECTS].double()
    kernel = inputs @ inputs.T + 4 * (-torch.cdist(inputs, inputs).square() / (3 * inputs.shape[1])).exp()
    values, vectors = torch.linalg.eigh(kernel)
    inverses = (vectors / (values + ridge) @ vectors.T for ridge in (0.01, 0.1, 1.0, 10.0))
    errors = (inverse @ targets / inverse.diagonal()[:, None] for inverse in inverses)
    return min(errors, key=lambda error: float(error.norm())).float()
