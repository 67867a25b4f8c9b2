"""Importance sampling by subject: the marginal likelihood, and how well a proposal covers the posterior."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from pyromix.sampling.density import SubjectDensity, replace_non_finite
from pyromix.sampling.gaussian import SubjectGaussian, approximate_prior

REPLICATE_COUNT = 16  # independent estimates, whose standard deviation gives the Monte Carlo error
_DEGREES_OF_FREEDOM = (
    6  # degrees of freedom of the proposals; even, so that the radius needs only exponentials
)
_DEFENSIVE_FRACTION = 1 / 8
_ADAPTATION_ROUNDS = 3
_MAX_ADAPTATION_DRAWS = 256


@dataclass(frozen=True)
class Proposal:
    """A mixture of two Student distributions by subject.

    `local` approximates the posterior, and `defensive` has the location and scale of the prior.
    """

    local: SubjectGaussian
    defensive: SubjectGaussian

    @classmethod
    def fit(cls, density: SubjectDensity, start: SubjectGaussian, count: int) -> Proposal:
        """Move `start` toward the weighted moments of `count` draws repeatedly, shrunk by their ESS."""
        prior = approximate_prior(density)
        defensive = SubjectGaussian(
            prior.mean,
            prior.scale_tril.expand_as(start.scale_tril),
            prior.inverse_scale_tril.expand_as(start.scale_tril),
        )
        proposal = cls(start, defensive)
        for _ in range(_ADAPTATION_ROUNDS):
            points, log_weights = proposal.sample_with_weights(density, count)
            weights = log_weights.softmax(0).nan_to_num(1 / count)[..., None]
            effective_size = 1 / weights.square().sum(0)
            mean = (weights * points).sum(0)
            offsets = (weights.sqrt() * (points - mean)).transpose(0, 1)
            shrinkage_weight = ((effective_size - 1) / (effective_size + 3 * density.latent_size))[..., None]
            local = SubjectGaussian.from_covariance(
                proposal.local.mean.lerp(mean.to(points), (effective_size / (effective_size + 3)).to(points)),
                torch.lerp(proposal.local.covariance, offsets.mT @ offsets, shrinkage_weight),
            )
            proposal = replace(proposal, local=local)
        return proposal

    def log_prob(self, points: Tensor, defensive_fraction: float = _DEFENSIVE_FRACTION) -> Tensor:
        """The log density (..., subjects) at points (..., subjects, size)."""
        local = _compute_student_log_prob(self.local, points)
        defensive = _compute_student_log_prob(self.defensive, points)
        return (local + math.log1p(-defensive_fraction)).logaddexp(defensive + math.log(defensive_fraction))

    def sample(self, count: int) -> Tensor:
        """Independent draws of shape (count, subjects, size)."""
        noise = _transform_to_student(self._draw_uniform(count))
        is_defensive = torch.rand_like(noise[..., :1]) < _DEFENSIVE_FRACTION
        return self.defensive.unwhiten(noise).where(is_defensive, self.local.unwhiten(noise))

    def sample_with_weights(self, density: SubjectDensity, count: int) -> tuple[Tensor, Tensor]:
        """Randomly shifted Sobol draws (count, subjects, size), and their log weights (count, subjects)."""
        defensive_count = max(1, int(count * _DEFENSIVE_FRACTION))
        parts = []
        for component, draw_count in (
            (self.local, count - defensive_count),
            (self.defensive, defensive_count),
        ):
            shift = self._draw_uniform(1)
            grid = SobolEngine(shift.shape[-1]).draw(draw_count).to(shift)[:, None]
            parts.append(component.unwhiten(_transform_to_student((grid + shift).frac())))
        points = torch.cat(parts)
        return points, replace_non_finite(
            density(points).double() - self.log_prob(points, defensive_count / count)
        )

    def _draw_uniform(self, count: int) -> Tensor:
        n_subjects, size = self.local.mean.shape
        return self.local.mean.new_empty(count, n_subjects, size + _DEGREES_OF_FREEDOM // 2).uniform_()


@torch.no_grad()
def estimate_marginal_log_likelihood(
    density: SubjectDensity, start: SubjectGaussian, num_samples: int
) -> tuple[Tensor, Tensor]:
    """The log marginal likelihood and its Monte Carlo error, both (subjects,)."""
    proposal = Proposal.fit(density, start, min(max(num_samples // 8, 16), _MAX_ADAPTATION_DRAWS))
    count = max(2, math.ceil(num_samples / REPLICATE_COUNT))
    sums = [proposal.sample_with_weights(density, count)[1].logsumexp(0) for _ in range(REPLICATE_COUNT)]
    estimates = torch.stack(sums) - math.log(count)
    estimate = estimates.logsumexp(0) - math.log(REPLICATE_COUNT)
    return estimate, (estimates - estimate).exp().std(0) / math.sqrt(REPLICATE_COUNT)


def _transform_to_student(uniform: Tensor) -> Tensor:
    """Standard Student vectors from uniform ones, whose last entries give the radius."""
    direction, radius = uniform.clamp(1e-7, 1 - 1e-7).tensor_split([-_DEGREES_OF_FREEDOM // 2], -1)
    return (
        torch.special.ndtri(direction)
        * (_DEGREES_OF_FREEDOM / (-2 * radius.log().sum(-1, keepdim=True))).sqrt()
    )


def _compute_student_log_prob(component: SubjectGaussian, points: Tensor) -> Tensor:
    size = points.shape[-1]
    log_normalizer = (
        math.lgamma((_DEGREES_OF_FREEDOM + size) / 2)
        - math.lgamma(_DEGREES_OF_FREEDOM / 2)
        - size / 2 * math.log(_DEGREES_OF_FREEDOM * math.pi)
    )
    squares = component.whiten(points).square().sum(-1)
    return (
        log_normalizer
        - component.log_determinant
        - (_DEGREES_OF_FREEDOM + size) / 2 * (squares / _DEGREES_OF_FREEDOM).log1p()
    )


def estimate_pareto_k(log_weights: Tensor) -> Tensor:
    """The tail index of each subject's importance weights (draws, subjects). Above 0.7 the proposal is poor.

    It is Zhang and Stephens's estimate with the weak prior of Pareto-smoothed importance sampling, and NaN
    for fewer than 25 draws.
    """
    count = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    if count < 5:
        return torch.full_like(log_weights[0], torch.nan)
    largest = replace_non_finite(log_weights.double()).topk(count + 1, dim=0).values.flip(0)
    weights = (largest - largest[-1]).exp()
    excess = weights[1:] - weights[0]
    ties = excess[int(count / 4 + 0.5) - 1] == 0
    # Rounding makes ties when the proposal is exact. Evenly spaced values replace them.
    evenly_spaced = torch.linspace(0, 1, count + 1, dtype=excess.dtype, device=excess.device)[1:, None]
    excess = excess.where(~(ties & (weights[0] > 0.5)), evenly_spaced).clamp(min=1e-300)
    size = 30 + int(math.sqrt(count))
    grid = 1 - (size / (torch.arange(size, dtype=excess.dtype, device=excess.device) + 0.5)).sqrt()
    rates = 1 / excess[-1] + grid[:, None] / (3 * excess[int(count / 4 + 0.5) - 1])
    shapes = torch.stack([(-rate * excess).log1p().mean(0) for rate in rates])
    profile = replace_non_finite(count * ((-rates / shapes).log() - shapes - 1))
    shape = (-(profile.softmax(0) * rates).sum(0) * excess).log1p().mean(0)
    return (count * shape + 5) / (count + 10)
