"""Regression, generalized through Ψ_w."""

from collections.abc import Iterator

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyromix.decoders import MLP
from pyromix.design import Batch
from pyromix.likelihoods.outcomes import Outcomes
from pyromix.models.base import MixedModel
from pyromix.models.config import ModelConfig, ModelOptions
from pyromix.models.core import Latents
from pyromix.models.link_coefficients import compute_link_coefficients, get_link_names
from pyromix.models.quantities import Effect, Quantity
from pyromix.numerics.distributions import build_normal
from pyromix.numerics.parameters import Prior, Priors

_EXCESS_VARIANCE_PRIOR = build_normal(0.0, 0.1**0.5)
_STEP = 0.05  # of finite differences, in the latent space


class Regression(MixedModel):
    """A visit lies at Ψ_w(F x), where x holds its time, its `predictors` and its subject's `covariates`.

    With `Linear()` this is least squares, of reduced rank if `latent_dim` is below the default.

    Args:
        latent_dim: The dimension of F x. By default, the number of features, plus one if the data are
            curved, and at most the number of regressors.
        decoder: Ψ_w, as for `LongitudinalModel`.
        outcomes: How features were measured, as for `LongitudinalModel`.
        priors: Pyro distributions that replace the default priors, by their names in `fit.priors`.
    """

    origin: Tensor  # the latent position at the mean of the regressors
    covariate_slopes: Tensor  # (covariates or 0, latent_dim) their effects on the slope on time

    def __init__(
        self,
        latent_dim: int | None = None,
        decoder: nn.Module | None = None,
        outcomes: Outcomes = None,
        *,
        priors: Priors = None,
    ) -> None:
        super().__init__(ModelOptions(latent_dim, outcomes), decoder, priors)

    def build(self, config: ModelConfig) -> None:
        super().build(config)
        self.register_buffer("origin", torch.zeros(self.latent_dim), persistent=False)
        self.register_buffer("covariate_slopes", torch.zeros(0, self.latent_dim), persistent=False)
        regressor_count = len(self.terms) - 1 + len(config.design.covariates)
        self.coefficients = nn.Parameter(torch.zeros(regressor_count, self.latent_dim))

    @property
    def terms(self) -> dict[str, float]:
        """The intercept and what varies between a subject's visits, with the unit in which each is coded."""
        terms = {"intercept": 1.0} | ({"time": self.design.time_scale.unit} if self.design.has_time else {})
        for column in self.design.predictors.columns:
            terms[f"{column.label} (predictor)" if column.label in terms else column.label] = column.unit
        return terms

    def build_term_matrix(self, batch: Batch) -> Tensor:
        """(rows, terms). Time counts from the training cohort's mean time of entry."""
        time = [(batch.entry[batch.subject] + batch.elapsed)[:, None]] if self.design.has_time else []
        return torch.cat([torch.ones_like(batch.elapsed)[:, None], *time, batch.predictors], 1)

    def build_design_matrix(self, batch: Batch) -> Tensor:
        """(rows, regressors): the terms without the intercept, and then the covariates."""
        return torch.cat([self.build_term_matrix(batch)[:, 1:], batch.covariates[batch.subject]], 1)

    def sample_latents(self, batch: Batch) -> dict[str, Tensor]:
        # Inference needs a latent site. Nothing depends on this one, so it integrates to 1.
        return {"unused": pyro.sample("unused", dist.Normal(batch.entry.new_zeros(()), 1.0))}

    def compute_positions(self, batch: Batch, latents: Latents) -> Tensor:
        positions = self.build_design_matrix(batch) @ self.coefficients
        return positions.expand(*latents["unused"].shape[:-1], -1, -1)

    def get_priors(self) -> Iterator[Prior]:
        """Keeps positions in the range where a network's prior makes it smooth."""
        if isinstance(self.decoder, MLP):
            excess = (self.coefficients.square().sum(0) - 1).clamp(min=0)
            yield Prior("excess_latent_variance", _EXCESS_VARIANCE_PRIOR, excess)

    def compute_slopes(self, directions: Tensor) -> Tensor:
        """The derivative of each output, in the data's units, along latent `directions` from the origin."""
        ahead, behind = (
            self.compute_expected_values(self.origin + step * directions) for step in (_STEP, -_STEP)
        )
        return (ahead - behind) / (2 * _STEP)

    def compute_effects(self, batch: Batch, latents: Latents) -> list[Effect]:
        return []

    def compute_covariate_effects(self) -> list[Effect]:
        """Changes between values that subjects have, with the other covariates at their means."""
        coefficients = self.coefficients[len(self.terms) - 1 :]
        low, high = map(self.to_tensor, self.design.covariates.get_contrast_rows())
        at_low, at_high = (
            self.compute_expected_values(self.origin + rows @ coefficients) for rows in (low, high)
        )
        changes = (at_high - at_low).T / (high - low).diagonal()
        return [
            Effect(feature, change) for feature, change in zip(self.design.features, changes, strict=False)
        ]

    def compute_quantities(self) -> list[Quantity]:
        quantities = self.label_values(
            "value at the centre", self.compute_expected_values(self.origin[None])[0]
        )
        slopes = self.compute_slopes(self.coefficients) if len(self.coefficients) else self.coefficients
        for (term, unit), slope in zip(list(self.terms.items())[1:], slopes, strict=False):
            quantities += self.label_by_feature(f"change per unit {term}", slope / unit)
        if get_link_names(self):
            by_regressor = torch.cat([self.origin[None], self.coefficients])
            quantities += compute_link_coefficients(
                self, list(self.terms), by_regressor, self.covariate_slopes
            )
        return quantities + super().compute_quantities()
