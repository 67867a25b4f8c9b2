"""Normal effects that the subjects of a group share."""

import math
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import constraints

from pyromix.design import Batch
from pyromix.numerics.autodiff import flatten_tensors, needs_parameter_gradients
from pyromix.numerics.distributions import build_exponential, build_normal
from pyromix.numerics.linear_algebra import batched_matvec
from pyromix.numerics.parameters import DeclaresParameters, Prior
from pyromix.sampling.group_sites import GroupPrior

GROUP_SITE = "group_score"
GROUP_EFFECT = "group_effect"
_INITIAL_SD = 0.2
_SD_PRIOR = build_exponential(2.0)
_INTERCEPT_SD_PRIOR = build_exponential(4.0)
_LOADING_PRIOR = build_normal(0.0, 0.3)


class _WeightedNormal(dist.TorchDistribution):
    """Standard normal vectors, whose log density is `precision` times theirs plus `log_weight` (...,)."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, log_weight: Tensor, size: int, precision: float = 1.0) -> None:
        self.log_weight = log_weight
        self.precision = precision
        super().__init__(log_weight.shape, torch.Size([size]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:  # Pyro types it as its own wrapper
        return type(self)(self.log_weight.expand(batch_shape), self.event_shape[0], self.precision)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_weight - self.precision / 2 * (value.square() + math.log(2 * math.pi)).sum(-1)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.log_weight.new_empty(*sample_shape, *self.batch_shape, *self.event_shape).normal_()


class GroupEffects(nn.Module, DeclaresParameters):
    """A group's effect is `loadings` times a standard normal vector.

    Each subject samples that effect from its prior given the other members, which the batch's `group_sites`
    summarize. The latent site holds its standard score. Without sites, each subject is in a new group.

    Args:
        correlated_count: The number of leading entries, which have a full covariance.
        intercept_count: The number of further entries, which are independent.
        has_priors: False for maximum likelihood.
    """

    def __init__(self, correlated_count: int, intercept_count: int = 0, has_priors: bool = False) -> None:
        super().__init__()
        self.correlated_count = correlated_count
        self.size = correlated_count + intercept_count
        self.has_priors = has_priors
        self.log_sds = nn.Parameter(torch.full((self.size,), math.log(_INITIAL_SD)))
        self.off_diagonal = nn.Parameter(torch.zeros(math.comb(correlated_count, 2)))

    @property
    def loadings(self) -> Tensor:
        """The Cholesky factor of the covariance."""
        count = self.correlated_count
        rows, columns = torch.tril_indices(count, count, -1, device=self.log_sds.device)
        return self.log_sds.exp().diag().index_put((rows, columns), self.off_diagonal)

    def get_priors(self) -> Iterator[Prior]:
        if self.has_priors:
            correlated, intercepts = self.log_sds.tensor_split([self.correlated_count])
            yield Prior("group_sd", _SD_PRIOR, correlated.exp(), correlated)
            yield Prior("group_intercept_sd", _INTERCEPT_SD_PRIOR, intercepts.exp(), intercepts)
            yield Prior("group_loading", _LOADING_PRIOR, self.off_diagonal)

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """The site's value, and the effect (..., subjects, size). `model` holds this module."""
        prior = self.get_prior(model, batch)
        distribution = _WeightedNormal(prior.log_weight, self.size, float(not batch.has_flat_group_prior))
        score = pyro.sample(GROUP_SITE, distribution)
        return {GROUP_SITE: score, GROUP_EFFECT: prior.mean + batched_matvec(prior.factor, score)}

    def get_effects(self, model: nn.Module, batch: Batch, latents: Mapping[str, Tensor]) -> Tensor:
        """(..., subjects, size) from the result of `forward`, or from draws of the latent sites alone."""
        if GROUP_EFFECT in latents:
            return latents[GROUP_EFFECT]
        if GROUP_SITE not in latents:  # during initialization
            return batch.entry.new_zeros(batch.n_subjects, self.size)
        prior = self.get_prior(model, batch)
        return prior.mean + batched_matvec(prior.factor, latents[GROUP_SITE])

    def get_prior(self, model: nn.Module, batch: Batch) -> GroupPrior:
        """Without gradients, the prior is computed once between two changes of the parameters."""
        sites = batch.group_sites
        if sites is None or batch.has_flat_group_prior:
            zeros = batch.entry.new_zeros(batch.n_subjects, self.size)
            factor = torch.eye(self.size).to(zeros) if batch.has_flat_group_prior else self.loadings
            return GroupPrior(zeros, factor.expand(batch.n_subjects, -1, -1), zeros[:, 0])
        if needs_parameter_gradients():
            return sites.compute_prior(read_parameters(model, sites.names), self.loadings)
        with torch.no_grad():
            parameters = read_parameters(model, sites.names)
            key = flatten_tensors([parameters, *self.parameters()])
            cached = batch.cache.get("group prior")
            if cached is None or not torch.equal(cached[0], key):
                cached = batch.cache["group prior"] = key, sites.compute_prior(parameters, self.loadings)
        return cached[1]


def read_parameters(model: nn.Module, names: list[str]) -> Tensor:
    """The parameters `names` as one vector. They are read as attributes, since they may be parametrized."""
    return flatten_tensors(attrgetter(name)(model) for name in names)
