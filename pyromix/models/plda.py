"""Probabilistic linear discriminant analysis (Prince and Elder, 2007), generalized through Ψ_w."""

from dataclasses import dataclass

from torch import nn

from pyromix.likelihoods.outcome_set import OutcomeSet
from pyromix.likelihoods.outcomes import Gaussian, Outcomes
from pyromix.likelihoods.residuals import ResidualProcess
from pyromix.likelihoods.session_residuals import SessionResiduals
from pyromix.models.ppca import GeneralizedPPCA, PPCAOptions
from pyromix.numerics.parameters import Priors


@dataclass(frozen=True)
class PLDAOptions(PPCAOptions):
    session_dim: int = 2


class PLDA(GeneralizedPPCA):
    """A sample is Ψ_w(its subject's identity), plus a linear effect of its own session, plus normal noise.

    Args:
        latent_dim: The dimension of an identity, which is reported as its sources. By default, 2.
        decoder: Ψ_w, as for `GeneralizedPPCA`.
        outcomes: Only `Gaussian()`, under which the sessions integrate out exactly.
        session_dim: The dimension of what varies between one subject's samples.
        shared_noise: Whether all features have one noise SD in the data's units.
        priors: Pyro distributions that replace the default priors, by their names in `fit.priors`.
    """

    options: PLDAOptions

    def __init__(
        self,
        latent_dim: int | None = None,
        decoder: nn.Module | None = None,
        outcomes: Outcomes = None,
        *,
        session_dim: int = 2,
        shared_noise: bool = False,
        priors: Priors = None,
    ) -> None:
        if session_dim < 1 or outcomes not in (None, Gaussian()):
            raise ValueError("PLDA needs a session_dim of at least 1, and Gaussian outcomes.")
        super().__init__(latent_dim, decoder, priors=priors)
        self.options = PLDAOptions(latent_dim, None, shared_noise, session_dim)

    def build_residual_process(self, outcomes: OutcomeSet) -> ResidualProcess:
        return SessionResiduals(self.options.session_dim, self.design.n_outputs)
