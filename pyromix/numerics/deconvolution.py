"""A normal mixture with a common covariance, fitted to vectors that are each known up to a normal error."""

from dataclasses import dataclass

import torch
from torch import Tensor

# In each stage of the search: how many of the best mixtures continue, and for how many iterations.
_STAGES = ((48, 4), (12, 10), (3, 30))
_MEAN_STEPS = 4  # for each update of the covariance, which costs far more
_MIN_PRECISION = 1e-3
_MAX_RESIDUAL = 8.0  # in standard deviations
_PRIOR_COUNT = 0.5  # pseudo-observations of each component at the origin
_MEAN_PRIOR_PRECISION = 0.04


@dataclass(frozen=True)
class NormalMixture:
    """`log_shares` (..., components), `means` (..., components, size) and `covariance` (..., size, size)."""

    log_shares: Tensor
    means: Tensor
    covariance: Tensor

    def select(self, index: Tensor | int) -> NormalMixture:
        return NormalMixture(self.log_shares[index], self.means[index], self.covariance[index])


def fit_mixture(posterior_means: Tensor, posterior_covariances: Tensor, count: int) -> NormalMixture:
    """The most likely mixture of `count` components that a search from many random starts finds.

    The inputs are normal posteriors of the vectors under a standard normal prior, of shapes (vectors, size)
    and (vectors, size, size). Dividing by that prior recovers each vector's likelihood.
    """
    variances, axes = torch.linalg.eigh(posterior_covariances.double())
    precisions = (1 / variances.clamp(min=1e-4) - 1).clamp(min=_MIN_PRECISION)
    limit = _MAX_RESIDUAL * (precisions / (1 + precisions)).sqrt()
    coordinates = (posterior_means.double()[:, None] @ axes)[:, 0].clamp(-limit, limit)
    precision = axes * precisions[:, None] @ axes.mT
    natural_mean = (axes @ (coordinates * (1 + precisions))[..., None])[..., 0]

    mixtures = _draw_starts(posterior_means.double(), count, _STAGES[0][0])
    log_likelihoods = precision.new_zeros(len(mixtures.means))
    for kept_count, iteration_count in _STAGES:
        mixtures = mixtures.select(log_likelihoods.topk(kept_count).indices)
        for _ in range(iteration_count):
            mixtures, log_likelihoods = _update_mixtures(mixtures, precision, natural_mean)
    best = mixtures.select(int(log_likelihoods.argmax()))
    order = best.log_shares.argsort(descending=True)
    return NormalMixture(best.log_shares[order], best.means[order], best.covariance)


def _draw_starts(points: Tensor, count: int, start_count: int) -> NormalMixture:
    """Means at points chosen as in k-means++. Half of the starts keep one large component at the origin."""
    means = points[torch.randint(len(points), (start_count, 1), device=points.device)]
    log_shares = points.new_zeros(start_count, count)
    means[::2] = 0
    log_shares[::2, 0] = 2.0
    for _ in range(1, count):
        weights = torch.cdist(means, points[None]).amin(1).square() + 1e-9
        means = torch.cat([means, points[torch.multinomial(weights, 1)]], 1)
    covariance = 0.5 * torch.eye(points.shape[1]).to(points).expand(start_count, -1, -1)
    return NormalMixture(log_shares.log_softmax(1), means, covariance)


def _update_mixtures(
    mixtures: NormalMixture, precision: Tensor, natural_mean: Tensor
) -> tuple[NormalMixture, Tensor]:
    """EM steps on the shares and means with the vectors integrated out, then an MM step on the covariance.

    Also returns each mixture's log likelihood (starts,) before the last step, up to a constant.
    """
    covariance = mixtures.covariance
    size = covariance.shape[-1]
    identity = torch.eye(size).to(covariance)
    # A vector's log likelihood at the mean μ is constant + slope·μ - μᵀ curvature μ / 2.
    factors = torch.linalg.lu_factor(identity + torch.einsum("nij,sjk->snik", precision, covariance))
    solution = torch.linalg.lu_solve(*factors, torch.cat([precision, natural_mean[..., None]], -1)[None])
    curvature = solution[..., :-1].flatten(2)
    slope = solution[..., -1].contiguous()
    log_determinant = factors.LU.diagonal(dim1=-2, dim2=-1).abs().log().sum((1, 2))
    constant = ((slope @ covariance * natural_mean).sum((1, 2)) - log_determinant) / 2

    log_shares = mixtures.log_shares
    means = mixtures.means
    for _ in range(_MEAN_STEPS):
        squares = (means[..., None] * means[..., None, :]).flatten(2)
        log_joint = log_shares[..., None] + means @ slope.mT - squares @ curvature.mT / 2
        weights = log_joint.softmax(1)  # (starts, components, vectors)
        counts = weights.sum(2) + _PRIOR_COUNT
        log_shares = (counts / counts.sum(1, keepdim=True)).log()
        information = (weights @ curvature).unflatten(-1, (size, size)) + _MEAN_PRIOR_PRECISION * identity
        means = torch.linalg.solve(information, (weights @ slope)[..., None])[..., 0]

    curvature = curvature.unflatten(-1, (size, size))
    scores = slope[:, None] - torch.einsum("snij,skj->skni", curvature, means)
    weighted = (scores * weights.sqrt()[..., None]).flatten(1, 2)
    # One pseudo-observation keeps the covariance positive definite.
    scatter = covariance @ (weighted.mT @ weighted) @ covariance + 0.1 * identity
    values, vectors = torch.linalg.eigh(curvature.sum(1) + 0.1 * identity)
    root = vectors * values.sqrt()[:, None]
    inverse_root = vectors * values.rsqrt()[:, None]
    values, vectors = torch.linalg.eigh(root.mT @ scatter @ root)
    half = inverse_root @ vectors * values.clamp(min=1e-12).pow(0.25)[:, None]
    log_likelihood = constant + log_joint.logsumexp(1).sum(1)
    return NormalMixture(log_shares, means, half @ half.mT), log_likelihood.nan_to_num(-torch.inf)
