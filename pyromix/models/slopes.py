"""Random intercepts and slopes, generalized through Ψ_w."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyromix.data.labels import as_list, as_text, find_names
from pyromix.design import Batch
from pyromix.likelihoods.outcomes import Outcomes
from pyromix.models.config import HazardOption, ModelConfig, ModelOptions
from pyromix.models.core import Latents
from pyromix.models.group_effects import GroupEffects
from pyromix.models.link_coefficients import (
    build_term_expansion,
    convert_to_link_scale,
    get_link_names,
    label_link_values,
)
from pyromix.models.quantities import POSITIVE, Effect, Quantity
from pyromix.models.regression import Regression
from pyromix.numerics.parameters import Priors


@dataclass(frozen=True)
class SlopesOptions(ModelOptions):
    random: Sequence[str] | None = None
    group_random: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for option, remedy in (("random", "use Regression"), ("group_random", "leave out group=")):
            if (terms := getattr(self, option)) is not None:
                object.__setattr__(self, option, tuple(map(as_text, as_list(terms))))
                if not getattr(self, option):
                    raise ValueError(f"{option}= must name at least one term: for none, {remedy}.")


class RandomSlopes(Regression):
    """A regression in the latent space, plus a correlated random intercept and slopes for each subject.

    The slopes are on time and on the cohort's `predictors`; covariates act on the intercept and on the
    slope on time. With `Linear()` and as many dimensions as features, this is the multivariate
    (generalized) linear mixed model. The other arguments are those of `Regression`.

    Args:
        random: The terms that vary between subjects: any of "intercept", "time" and the predictors' names.
            The others are fixed effects only. By default, all vary.
        hazard: As for `LongitudinalModel`.
        n_subtypes: The number of latent classes of subjects, each with its own means of those terms.
        membership: The covariates on which the probabilities of the subtypes depend. By default, none.
        group_random: The terms that vary between the cohort's groups. By default, those of `random`.
    """

    options: SlopesOptions

    def __init__(
        self,
        latent_dim: int | None = None,
        decoder: nn.Module | None = None,
        outcomes: Outcomes = None,
        *,
        random: Sequence[str] | None = None,
        group_random: Sequence[str] | None = None,
        hazard: HazardOption = None,
        n_subtypes: int = 1,
        membership: Sequence[str] = (),
        priors: Priors = None,
    ) -> None:
        super().__init__(latent_dim, decoder, outcomes, priors=priors)
        self.options = SlopesOptions(
            latent_dim,
            outcomes,
            random,
            group_random,
            hazard=hazard,
            n_subtypes=n_subtypes,
            membership=membership,
        )

    def build(self, config: ModelConfig) -> None:
        super().build(config)
        self.random_indices = self._find_terms(self.options.random, "random")  # in `terms`
        self.fixed_indices = [i for i in range(len(self.terms)) if i not in self.random_indices]
        size = len(self.random_indices) * self.latent_dim
        self.log_cholesky = nn.Parameter(-torch.eye(size))  # its diagonal is in logs
        # This repeats Ψ_w's offset: see `compute_random_means`.
        self.origin = nn.Parameter(torch.zeros(self.latent_dim))
        slope_count = len(config.design.covariates) * config.has_covariate_slopes
        self.covariate_slopes = nn.Parameter(torch.zeros(slope_count, self.latent_dim))
        if config.group_count:
            self.group_indices = self._find_terms(
                self.options.group_random or self.options.random, "group_random"
            )
            self.groups = GroupEffects(len(self.group_indices) * self.latent_dim)
        elif self.options.group_random is not None:
            raise ValueError("group_random= needs a cohort with group=.")

    @property
    def scale_tril(self) -> Tensor:
        return self.log_cholesky.tril(-1) + torch.diag(self.log_cholesky.diagonal().exp())

    def sample_latents(self, batch: Batch) -> dict[str, Tensor]:
        latents = {} if self.groups is None else self.groups(self, batch)
        prior = dist.MultivariateNormal(self.compute_random_means(batch, latents), scale_tril=self.scale_tril)
        return latents | {"effects": pyro.sample("effects", prior)}

    def get_subtype_sites(self) -> dict[str, int]:
        return {"effects": len(self._find_terms(self.options.random, "random")) * self.latent_dim}

    @torch.no_grad()
    def transform_subtype_sites(self, shift: Tensor, scale_tril: Tensor) -> None:
        changes = (self.scale_tril @ shift).view(-1, self.latent_dim)
        for index, change in zip(self.random_indices, changes, strict=True):
            (self.coefficients[index - 1] if index else self.origin).add_(change)
        total = self.scale_tril @ scale_tril
        self.log_cholesky.copy_(total.tril(-1) + total.diagonal().log().diag())

    def compute_positions(self, batch: Batch, latents: Latents) -> Tensor:
        coefficients = batch.expand_to_rows(latents["effects"], -2).unflatten(-1, (-1, self.latent_dim))
        terms = self.build_term_matrix(batch)[..., None]
        positions = (coefficients * terms[:, self.random_indices]).sum(-2)
        if not self.fixed_indices:
            return positions
        means = batch.expand_to_rows(self._compute_means(batch, latents)[..., self.fixed_indices, :], -3)
        return positions + (means * terms[:, self.fixed_indices]).sum(-2)

    def compute_effects(self, batch: Batch, latents: Latents) -> list[Effect]:
        deviations = latents["effects"] - self.compute_random_means(batch, latents)
        effects = self._project_on_features(deviations, self.random_indices)
        return [Effect(f"{term}: {feature}", values) for (term, feature), values in effects.items()]

    def label_group_effects(self, effects: Tensor) -> dict[tuple[str, str | None], Tensor]:
        return self._project_on_features(effects, self.group_indices)

    def compute_quantities(self) -> list[Quantity]:
        factors = {"": self.scale_tril}
        if self.subtypes is not None:
            factors[" within a subtype"] = self.scale_tril @ self.subtypes.compute_components()[1]
        sds = [
            Quantity(f"SD of {term}{suffix}", row.norm(), name, POSITIVE)
            for suffix, factor in factors.items()
            for (term, name), row in self._project_on_features(factor.T, self.random_indices).items()
        ]
        if get_link_names(self):
            sds += self._label_link_sds("SD", self.scale_tril, self.random_indices)
            if self.groups is not None:
                sds += self._label_link_sds("group SD", self.groups.loadings, self.group_indices)
        return sds + super().compute_quantities()

    def _label_link_sds(self, name: str, factor: Tensor, indices: list[int]) -> list[Quantity]:
        """The SDs of the uncentered terms `indices`, from a `factor` of their latent covariance."""
        by_term = convert_to_link_scale(self, factor.T.unflatten(1, (-1, self.latent_dim)))
        expansion = by_term.new_tensor(build_term_expansion(self.design)[indices][:, indices])
        terms = list(self.terms)
        return [
            quantity
            for index, sds in zip(indices, (expansion @ by_term).norm(dim=0), strict=True)
            for quantity in label_link_values(self, f"{name} of {terms[index]}", sds, 0.0)
        ]

    def _find_terms(self, terms: Sequence[str] | None, option: str) -> list[int]:
        names = ["intercept", *["time"] * self.design.has_time]
        names += [column.name for column in self.design.predictors.columns]
        if terms is None:
            return list(range(len(names)))
        distinct = list(dict.fromkeys(names))
        requested = ["time" if name == self.design.layout["time"] else name for name in terms]
        selected = {distinct[index] for index in find_names(requested, distinct, f"{option}= term")}
        return [index for index, name in enumerate(names) if name in selected]

    def compute_random_means(self, batch: Batch, latents: Latents) -> Tensor:
        """Outside the latents' prior, Louis's identity would lose these fixed effects' error in noise."""
        return self._compute_means(batch, latents)[..., self.random_indices, :].flatten(-2)

    def _compute_means(self, batch: Batch, latents: Latents) -> Tensor:
        """(..., subjects, terms, latent_dim) the fixed effects, plus those of each subject's group."""
        slopes, covariate_effects = self.coefficients.tensor_split([len(self.terms) - 1])
        intercepts = self.origin + batch.covariates @ covariate_effects
        slopes = slopes.flatten().expand(batch.n_subjects, -1)
        if len(self.covariate_slopes):  # time is the first term after the intercept
            on_time = batch.covariates @ self.covariate_slopes
            slopes = slopes + nn.functional.pad(on_time, (0, slopes.shape[1] - self.latent_dim))
        means = torch.cat([intercepts, slopes], 1).unflatten(1, (-1, self.latent_dim))
        if self.groups is None:
            return means
        effects = self.groups.get_effects(self, batch, latents).unflatten(-1, (-1, self.latent_dim))
        return means + torch.eye(len(self.terms), device=self.device)[:, self.group_indices] @ effects

    def _project_on_features(
        self, effects: Tensor, indices: list[int]
    ) -> dict[tuple[str, str | None], Tensor]:
        """By term and feature, latent effects as changes of a table's features. An image's stay latent."""
        by_term = effects.unflatten(-1, (-1, self.latent_dim)).double()
        if not self.design.is_image:
            by_term = by_term @ self.compute_slopes(torch.eye(self.latent_dim, device=self.device))
        terms = list(self.terms.items())
        return {
            (term, str(name)): by_term[..., row, column] / unit
            for row, (term, unit) in enumerate(terms[index] for index in indices)
            for column, name in enumerate(self.design.features or range(1, self.latent_dim + 1))
        }
