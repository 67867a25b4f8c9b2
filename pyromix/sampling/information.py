"""The score and observed information of the marginal likelihood, from posterior draws."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from pyromix.numerics.autodiff import compute_hessian_rows, hold_parameters_constant
from pyromix.sampling.density import SubjectDensity
from pyromix.sampling.gaussian import SubjectGaussian

_DIFFERENCE = 0.05  # the finite-difference step, in posterior standard deviations
_CENTERING_STEPS = 2
_CENTER_WEIGHT = (
    2.0**-24
)  # lets the center go through the model with the draws, and add nothing to their sums


@dataclass(frozen=True)
class Information:
    """Derivatives in p parameters.

    Attributes:
        scores: Each subject's gradient of its log marginal likelihood, (subjects, p).
        observed: Minus the Hessian of their sum.
        complete: What that would be if the latent variables were known.
        drift: How each posterior whitened_drift with the parameters, (subjects, size, p).
        outer: The sum of the outer products of `scores`, less their Monte Carlo variance.
    """

    scores: Tensor
    observed: Tensor
    complete: Tensor
    drift: Tensor
    outer: Tensor

    @property
    def score(self) -> Tensor:
        return self.scores.sum(0)


@torch.enable_grad()
def estimate_information(
    density: SubjectDensity,
    draws: Tensor,
    approximation: SubjectGaussian,
    parameters: Sequence[Tensor],
    is_precise: bool = False,
    subject_weights: Tensor | None = None,
) -> Information:
    """Louis's identity on draws (count, subjects, size) that move with the parameters.

    The draws follow each posterior's mean to first order. That leaves the expectation unchanged, and removes
    most of the Monte Carlo error where subjects are well measured. `approximation` is near the posteriors.

    `is_precise` is for directions that have under 1% of the complete information, as where few groups
    determine them. It takes the latents' Hessian exactly, and centers the draws so that their mean gradient
    is 0, which removes the Monte Carlo error of every term that is linear in them.

    `subject_weights` (subjects,) multiply the subjects' terms in the three matrices.
    """
    for _ in range(_CENTERING_STEPS * is_precise):
        moved = approximation.take_newton_step(density.compute_gradient(draws)[1].mean(0), 1.0)
        draws = draws + (moved.mean - approximation.mean)
    # The drift is taken at the center, since one from the draws that it corrects would bias the score.
    count, points = len(draws), torch.cat([draws, approximation.mean[None]]).detach().requires_grad_()
    by_subject = torch.ones_like(points[0, :, :1]) if subject_weights is None else subject_weights[:, None]
    weights = by_subject.T.repeat(count + 1, 1)
    weights[-1] = _CENTER_WEIGHT
    weights.requires_grad_()  # the derivatives in these are each draw's score
    rows = compute_hessian_rows((weights * density(points)).sum(), parameters, [points, weights])
    complete, mixed, scores = rows.split([len(rows), points.numel(), weights.numel()], 1)
    complete, mixed = -complete.double() / count, mixed.T.reshape(*points.shape, -1)

    # From here on the latent variables are in the coordinates that `approximation` whitens.
    scale_tril = approximation.scale_tril.double()
    if is_precise:
        gradients = density.compute_gradient(draws[None])[1].double()
        hessian = -scale_tril.mT @ differentiate_gradient(density, draws, []).mean(0) @ scale_tril
    else:
        axes = _DIFFERENCE * approximation.scale_tril.movedim(-1, 0)[:, None]
        gradients = density.compute_gradient(draws + torch.cat([0 * axes[:1], axes]))[1].double()
        hessian = scale_tril.mT @ (gradients[0] - gradients[1:]).mean(1).movedim(0, -1) / _DIFFERENCE
    whitened_drift = scale_tril.mT @ mixed[-1].double() / _CENTER_WEIGHT
    drift = scale_tril @ whitened_drift
    scores = scores.T.reshape(*weights.shape, -1)[:-1] + torch.einsum("dsk,skp->dsp", gradients[0], drift)
    deviations = ((scores - scores.mean(0)) * by_subject.sqrt()).flatten(0, 1)
    mixed_hessian = scale_tril.mT @ mixed[:-1].mean(0).double()
    drift_correction = whitened_drift.flatten(0, 1).T @ (
        2 * mixed_hessian - by_subject[..., None] * hessian @ whitened_drift
    ).flatten(0, 1)
    observed = complete - drift_correction - deviations.T @ deviations / max(1, count - 1)
    return Information(
        scores.mean(0),
        (observed + observed.T) / 2,
        complete,
        drift.to(draws.dtype),
        scores.mean(0).T @ (by_subject * scores.mean(0))
        - deviations.T @ deviations / max(1, count - 1) / count,
    )


@torch.enable_grad()
def differentiate_gradient(density: SubjectDensity, points: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """(count, subjects, size, size + p) the latent gradient's derivatives in `points` and `parameters`."""
    points = points.detach().requires_grad_()
    offset = torch.zeros_like(points[0, 0], requires_grad=True)
    with nullcontext() if parameters else hold_parameters_constant():
        rows = compute_hessian_rows(density(points + offset).sum(), [offset, *parameters], [points])
    return rows[:, len(rows) :].T.reshape(*points.shape, -1).double().nan_to_num(0.0, 0.0, 0.0)


def diagonalize_information(
    observed: Tensor, complete: Tensor, outer: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A basis in which `complete` is the identity and `observed` is diagonal.

    Returns the basis (parameters, directions), and the diagonals of `observed` and `outer` in it.
    """
    unit = complete.diagonal().abs().clamp(min=1e-12).rsqrt()
    values, vectors = torch.linalg.eigh(unit[:, None] * complete * unit)
    basis = unit[:, None] * vectors * values.abs().clamp(min=1e-7).rsqrt()
    fractions, vectors = torch.linalg.eigh(basis.T @ observed @ basis)
    basis = basis @ vectors
    return basis, fractions, (basis * (outer @ basis)).sum(0)
