"""Latent subtypes: a class for each subject, which shifts the means of its normal latent variables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, constraints

from pyromix.data.labels import find_names
from pyromix.design import Batch, CodedColumn, Coding
from pyromix.models.quantities import Effect, Quantity
from pyromix.numerics.distributions import build_normal
from pyromix.numerics.linear_algebra import invert_lower_triangular
from pyromix.numerics.parameters import DeclaresParameters, Prior
from pyromix.sampling.messages import Site
from pyromix.sampling.tracing import SiteHandler

SUBTYPE_SITE = "subtype"
_LOGIT_PRIOR = build_normal(0.0, 2.0)
_MEMBERSHIP_PRIOR = build_normal(0.0, 2.0)
_OFFSET_PRIOR = build_normal(0.0, 5.0)
_MAX_INITIAL_SEPARATION = 0.97  # of the variance along any direction, the part between subtypes


class Membership(dist.TorchDistribution):
    """A categorical distribution of one-hot vectors, from `log_probs` (..., subtypes).

    A draw carries the gradient of its mean, so that a simulated population curve has one in the shares.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support: Any = constraints.one_hot
    has_rsample = True

    def __init__(self, log_probs: Tensor) -> None:
        self.log_probs = log_probs
        super().__init__(log_probs.shape[:-1], log_probs.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:  # Pyro types it as its own wrapper
        return type(self)(self.log_probs.expand(*batch_shape, -1))

    def log_prob(self, value: Tensor) -> Tensor:
        return (value * self.log_probs).sum(-1)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        probabilities = self.log_probs.exp().expand(*sample_shape, *self.log_probs.shape)
        is_passed = probabilities.cumsum(-1)[..., :-1] < torch.rand_like(probabilities[..., :1])
        codes = nn.functional.one_hot(is_passed.sum(-1), self.event_shape[0])
        return codes + (probabilities - probabilities.detach())


class FixSubtype(SiteHandler):
    """Sets the subtype to one-hot `codes`: (subtypes,) for all draws, or (draws, subtypes)."""

    def __init__(self, codes: Tensor) -> None:
        self.codes = codes

    def prepare_site(self, site: Site) -> None:
        if site["name"] == SUBTYPE_SITE:
            shape = site["fn"].batch_shape
            site["value"] = self.codes.reshape(-1, *[1] * (len(shape) - 1), self.codes.shape[-1]).expand(
                *shape, -1
            )


class Subtypes(nn.Module, DeclaresParameters):
    """A mixture with a common covariance in place of each normal latent site in `sites`.

    A site with mean m and Cholesky factor S becomes m + S A (ν_k + ε) in subtype k, where ε is standard
    normal and the `offsets` ν are centered. A keeps the covariance over all subtypes at S Sᵀ, so the model's
    other parameters still describe the whole population.

    Args:
        count: The number of subtypes.
        sites: The number of entries of each site.
        covariates: The coding of the cohort's covariates.
        membership: The names of those on which the probabilities of the subtypes depend.
    """

    block_mask: Tensor

    def __init__(
        self, count: int, sites: Mapping[str, int], covariates: Coding, membership: Sequence[str]
    ) -> None:
        super().__init__()
        self.count = count
        self.columns = select_membership_columns(covariates, membership)
        self.slices = {}
        size = 0
        for name, site_size in sites.items():
            self.slices[name] = slice(size, size + site_size)
            size += site_size
        self.logits = nn.Parameter(torch.zeros(count))
        self.membership_effects = nn.Parameter(torch.zeros(len(self.columns), count))
        self.offsets = nn.Parameter(torch.zeros(count, size))
        blocks = [torch.ones(site_size, site_size) for site_size in sites.values()]
        self.register_buffer("block_mask", torch.block_diag(*blocks), persistent=False)

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("subtype_logit", _LOGIT_PRIOR, self.logits)
        yield Prior("subtype_membership", _MEMBERSHIP_PRIOR, self.membership_effects)
        yield Prior("subtype_offset", _OFFSET_PRIOR, self.offsets)

    def forward(
        self, batch: Batch, sample_latents: Callable[[Batch], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Sample the subtype (..., subjects, subtypes), and then `sample_latents` given it."""
        codes = pyro.sample(SUBTYPE_SITE, Membership(self.compute_log_probs(batch.covariates)))
        shifts, scale_tril = self.compute_components()
        with _ShiftSites(self.slices, codes @ shifts, scale_tril):
            return {SUBTYPE_SITE: codes} | sample_latents(batch)

    def compute_log_probs(self, covariates: Tensor) -> Tensor:
        """(subjects, subtypes) before any measurement, from the coded `covariates`."""
        return (self.logits + covariates[:, list(self.columns)] @ self.membership_effects).log_softmax(-1)

    def compute_components(self) -> tuple[Tensor, Tensor]:
        """The means A ν (subtypes, size) and the Cholesky factor A, for sites with standard normal totals."""
        centered, between = self._compute_scatter(self.offsets)
        total = between + torch.eye(len(between), dtype=between.dtype, device=between.device)
        scale_tril = invert_lower_triangular(torch.linalg.cholesky_ex(total).L)
        return centered @ scale_tril.T, scale_tril

    @torch.no_grad()
    def initialize(self, log_shares: Tensor, means: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """Start from a mixture of the standardized sites, with `means` (subtypes, size).

        Returns that mixture's overall mean and Cholesky factor, which the subtypes do not hold.
        """
        self.logits.copy_(log_shares - log_shares.mean())
        centered, between = self._compute_scatter(means.to(self.offsets))
        within = covariance.to(between) * self.block_mask
        total = between + within.lerp(between, 1 - _MAX_INITIAL_SEPARATION)
        scale_tril = torch.linalg.cholesky(total)
        standardized = centered @ invert_lower_triangular(scale_tril).T
        remainder = torch.eye(len(total)).to(total) - self._compute_scatter(standardized)[1]
        offsets = standardized @ invert_lower_triangular(torch.linalg.cholesky(remainder)).T
        self.offsets.copy_(offsets - offsets.mean(0))
        return means[0].to(centered) - centered[0], scale_tril

    @torch.no_grad()
    def sort_by_size(self, covariates: Tensor) -> Tensor:
        """Put the largest subtype among subjects with `covariates` first. Returns the permutation."""
        order = self.compute_log_probs(covariates).exp().mean(0).argsort(descending=True)
        self.logits.copy_(self.logits[order])
        self.membership_effects.copy_(self.membership_effects[:, order])
        self.offsets.copy_(self.offsets[order])
        return order

    def compute_quantities(self) -> list[Quantity]:
        """The shares, and the log odds ratios of membership against subtype 1."""
        name = "share at the mean covariates" if self.columns else "share"
        shares = self.logits.softmax(0).unbind()
        quantities = [
            Quantity(format_subtype_label(index, name), share, None, (0.0, 1.0))
            for index, share in enumerate(shares)
        ]
        for column, effects in zip(self.columns.values(), self.membership_effects, strict=True):
            quantities += [
                Quantity(
                    format_subtype_label(index, f"log odds ratio for {column.label}"),
                    (effects[index] - effects[0]) / column.unit,
                )
                for index in range(1, self.count)
            ]
        return quantities

    def describe(self) -> str:
        names = dict.fromkeys(column.name for column in self.columns.values())
        return f"{self.count}, the largest first" + (
            f"; membership depends on {', '.join(names)}" if names else ""
        )

    def _compute_scatter(self, means: Tensor) -> tuple[Tensor, Tensor]:
        """`means` minus their average over the population, and their covariance within each site."""
        shares = self.logits.softmax(0)
        centered = means - shares @ means
        return centered, (centered.T * shares) @ centered * self.block_mask


class _ShiftSites(SiteHandler):
    """Gives the sites in `slices` the standardized `shifts` (..., subjects, size) and `scale_tril`."""

    def __init__(self, slices: Mapping[str, slice], shifts: Tensor, scale_tril: Tensor) -> None:
        self.slices = slices
        self.shifts = shifts
        self.scale_tril = scale_tril

    def prepare_site(self, site: Site) -> None:
        if (entries := self.slices.get(site["name"])) is None:
            return
        mean, total = get_normal_parameters(site["fn"])
        mean = mean + self.shifts[..., entries] @ total.T
        within = total @ self.scale_tril[entries, entries]
        if site["fn"].event_shape:
            site["fn"] = _SharedScaleNormal(mean, within)
        else:
            site["fn"] = dist.Normal(mean[..., 0], within[0, 0], validate_args=False)


class _SharedScaleNormal(dist.TorchDistribution):
    """Normal vectors with one `scale_tril` for the whole batch: much faster than `MultivariateNormal`."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, scale_tril: Tensor) -> None:
        self.loc = loc
        self.scale_tril = scale_tril
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:  # Pyro types it as its own wrapper
        return _SharedScaleNormal(self.loc.expand(*batch_shape, -1), self.scale_tril)

    def log_prob(self, value: Tensor) -> Tensor:
        whitened = (value - self.loc) @ invert_lower_triangular(self.scale_tril).T
        log_normalizer = (self.scale_tril.diagonal() * (2 * torch.pi) ** 0.5).log().sum()
        return -0.5 * whitened.square().sum(-1) - log_normalizer

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return (
            self.loc + torch.randn_like(self.loc.expand(*sample_shape, *self.loc.shape)) @ self.scale_tril.T
        )


def select_membership_columns(covariates: Coding, membership: Sequence[str]) -> dict[int, CodedColumn]:
    """By index, the coded columns of the covariates named in `membership`."""
    names = list(dict.fromkeys(column.name for column in covariates.columns))
    if membership and not names:
        raise ValueError(f"membership={list(membership)} needs a cohort with those covariates=.")
    selected = {names[index] for index in find_names(membership, names, "membership= covariate")}
    return {index: column for index, column in enumerate(covariates.columns) if column.name in selected}


def get_normal_parameters(distribution: Distribution) -> tuple[Tensor, Tensor]:
    """The mean (..., size) and Cholesky factor (size, size) of a normal site whose scale subjects share."""
    if isinstance(distribution, torch.distributions.MultivariateNormal):
        return distribution.loc, distribution.scale_tril[(0,) * len(distribution.batch_shape)]
    base = distribution.base_dist if isinstance(distribution, Independent) else distribution
    assert isinstance(base, torch.distributions.Normal)
    scale = base.scale[(0,) * len(distribution.batch_shape)].reshape(-1)
    return base.loc if distribution.event_shape else base.loc[..., None], scale.diag()


def label_subtypes(latents: Mapping[str, Tensor]) -> list[Effect]:
    """The subtypes in `latents` as numbers from 1, if there are any."""
    return [Effect(SUBTYPE_SITE, latents[SUBTYPE_SITE].argmax(-1) + 1)] if SUBTYPE_SITE in latents else []


def format_subtype_label(index: int, name: str) -> str:
    """The label of the quantity `name` in the subtype at `index`. Users count subtypes from 1."""
    return f"subtype {index + 1} {name}"
