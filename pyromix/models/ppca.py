"""Generalized PPCA: equation (2) of Louis, Charlier and Durrleman (2018)."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyromix.design import Batch
from pyromix.likelihoods.outcomes import Outcomes
from pyromix.models.base import MixedModel
from pyromix.models.config import ModelConfig, ModelOptions
from pyromix.models.core import Latents
from pyromix.models.quantities import Effect
from pyromix.numerics.linear_algebra import compute_principal_rotation
from pyromix.numerics.parameters import Priors
lazy from pyromix.geometry import Manifold


@dataclass(frozen=True)
class PPCAOptions(ModelOptions):
    shared_noise: bool | None = None


class GeneralizedPPCA(MixedModel):
    """Each subject is measured at Ψ_w(sources), with standard normal sources.

    Each row of an array or a DataFrame is a subject. In a cohort, a subject's visits share its sources.

    Args:
        latent_dim: The number of sources. By default, 2.
        decoder: Ψ_w: one of `pmx.decoders`, or any module from (n, latent_dim) to (n, *shape) of
            standardized values. By default, chosen from the data.
        outcomes: How features were measured: one outcome for all, or a dictionary by feature.
        shared_noise: Whether all features have one noise SD in the data's units, as in classical PPCA. By
            default they do with the linear decoder, in images, and in wide tables with similar SDs.
        n_subtypes: The number of latent classes of subjects, each with its own mean of the sources.
        membership: The covariates on which the probabilities of the subtypes depend. By default, none.
        space: A manifold of `pmx.geometry`, if each visit is a point of it.
        priors: Pyro distributions that replace the default priors, by their names in `fit.priors`.
    """

    options: PPCAOptions
    rotation: Tensor

    def __init__(
        self,
        latent_dim: int | None = None,
        decoder: nn.Module | None = None,
        outcomes: Outcomes = None,
        *,
        shared_noise: bool | None = None,
        n_subtypes: int = 1,
        membership: Sequence[str] = (),
        space: Manifold | None = None,
        priors: Priors = None,
    ) -> None:
        options = PPCAOptions(
            latent_dim, outcomes, shared_noise, n_subtypes=n_subtypes, membership=membership, space=space
        )
        super().__init__(options, decoder, priors)

    @property
    def is_published(self) -> bool:
        return self.options.outcomes is None and self.options.n_subtypes == 1

    def build(self, config: ModelConfig) -> None:
        super().build(config)
        self.source_effects = nn.Parameter(torch.zeros(len(config.design.covariates), self.latent_dim))
        self.register_buffer("rotation", torch.eye(self.latent_dim))

    def sample_latents(self, batch: Batch) -> dict[str, Tensor]:
        prior = dist.Normal(batch.covariates @ self.source_effects, 1.0).to_event(1)
        return {"sources": pyro.sample("sources", prior)}

    def get_subtype_sites(self) -> dict[str, int]:
        return {"sources": self.latent_dim}

    def compute_positions(self, batch: Batch, latents: Latents) -> Tensor:
        return batch.expand_to_rows(latents["sources"], -2)

    @torch.no_grad()
    def apply_identifiability_constraints(self) -> None:
        """Make the sources' effects orthogonal and order them, each raising its main feature."""
        steps = torch.eye(self.latent_dim, device=self.device)
        self.rotation.copy_(compute_principal_rotation(self.decode(steps) - self.decode(-steps)))

    def compute_effects(self, batch: Batch, latents: Latents) -> list[Effect]:
        return [Effect("sources", latents["sources"] @ self.rotation, "source", True)]

    def compute_covariate_effects(self) -> list[Effect]:
        return [Effect("sources", self.source_effects @ self.rotation, "source", True)]

    def describe(self) -> dict[str, str]:
        is_shared = self.config.has_shared_noise or self.design.is_image
        return super().describe() | {
            "noise": "one SD for all values" if is_shared else "an SD for each feature"
        }
