"""PLDA's residuals: normal, with a low-rank covariance that is drawn afresh for each sample."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from pyromix.design import Batch
from pyromix.likelihoods.outcome_set import OutcomeSet
from pyromix.likelihoods.residuals import BoundResiduals, ResidualProcess
from pyromix.numerics.parameters import Role


class SessionResiduals(ResidualProcess):
    """The covariance is diagonal plus `loadings` (session_dim, outputs), in units of each output's noise."""

    parameter_roles: ClassVar = {"loadings": Role.SHARED}
    couples_features = True

    def __init__(self, session_dim: int, output_count: int) -> None:
        super().__init__()
        self.loadings = nn.Parameter(torch.zeros(session_dim, output_count))

    def forward(self, outcomes: OutcomeSet, batch: Batch, noise: Tensor) -> BoundResiduals:
        if batch.censoring is not None:
            raise ValueError("PLDA cannot take censored values such as <0.5: use GeneralizedPPCA.")
        return _BoundSessionResiduals(outcomes, batch, noise, self)

    def compute_marginal_noise(self, noise: Tensor) -> Tensor:
        variance = self.loadings.square().sum(0)
        return noise * (1 + (variance if len(noise) > 1 else variance.mean())).sqrt()


class _BoundSessionResiduals(BoundResiduals):
    def __init__(self, outcomes: OutcomeSet, batch: Batch, noise: Tensor, process: SessionResiduals) -> None:
        super().__init__(outcomes, batch, noise)
        self.loadings = loadings = process.loadings
        self.marginal_noise = process.compute_marginal_noise(noise)
        gram = (batch.observed @ (loadings[:, None] * loadings).flatten(0, 1).T).view(
            -1, *[len(loadings)] * 2
        )
        cholesky = torch.linalg.cholesky(gram + torch.eye(len(loadings), device=gram.device))
        self.inverse_cholesky = torch.linalg.inv(cholesky)
        self.log_determinant = cholesky.diagonal(dim1=1, dim2=2).log().sum(1)

    def predict(self, values: Tensor, mean: Tensor) -> tuple[Tensor, Tensor | float]:
        products = ((values - mean) * self.observed / self.scale) @ self.loadings.T
        explained = (self.inverse_cholesky * products[..., None, :]).sum(-1).square().sum(-1)
        return mean, explained / 2 - self.log_determinant

    def predict_cells(self, values: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        return mean, self.marginal_noise

    def sample(self, mean: Tensor) -> Tensor:
        sessions = torch.randn(*mean.shape[:-1], len(self.loadings), device=mean.device)
        return super().sample(mean) + sessions @ self.loadings * self.scale
