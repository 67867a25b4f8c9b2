"""The interface of a residual process, with independent residuals as its default."""

import torch
from torch import Tensor, nn

from pyromix.design import Batch
from pyromix.design.follow_up import FollowUpGrid
from pyromix.likelihoods.outcome_set import OutcomeSet
from pyromix.numerics.parameters import DeclaresParameters


class BoundResiduals:
    """A residual process on one batch. Means and values are (..., rows, outputs), and standardized.

    Attributes:
        scale: The scale of each cell, given what precedes it.
    """

    def __init__(self, outcomes: OutcomeSet, batch: Batch, scale: Tensor) -> None:
        self.outcomes = outcomes
        self.scale = scale
        self.observed = batch.observed
        self._measured_values = batch.values
        self._censoring = batch.censoring

    def get_censoring(self, values: Tensor) -> Tensor | None:
        """The batch's censoring if `values` are its measurements. Simulated values are exact."""
        measured = self._measured_values
        if self._censoring is None or values is measured or torch.equal(values, measured):
            return self._censoring
        return None

    def predict(self, values: Tensor, mean: Tensor) -> tuple[Tensor, Tensor | float]:
        """Each cell's location given what precedes it, and a term to add to each row's log probability."""
        return mean, 0.0

    def predict_cells(self, values: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """The location and scale against which each cell's residual is taken."""
        return self.predict(values, mean)[0], self.scale

    def smooth(self, values: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the SD (rows, outputs) of each noise-free value, given all the subject's `values`."""
        return mean, torch.zeros_like(values)

    def forecast(self, values: Tensor, mean: Tensor, grid: FollowUpGrid) -> tuple[Tensor, Tensor] | None:
        """The mean and the variance of each feature's own process at the nodes, given earlier `values`.

        If the grid asks for a sample, they are a drawn path and 0.
        """
        return None

    def sample(self, mean: Tensor) -> Tensor:
        """Encoded values."""
        return self.outcomes.sample(mean, self.scale)


class ResidualProcess(nn.Module, DeclaresParameters):
    """The dependence among a subject's residuals, which is integrated out. This base class has none."""

    has_memory = False  # whether a subject's other visits inform a noise-free value, given its latents
    couples_features = False  # in a way that `remove_coupling` cannot undo

    def forward(self, outcomes: OutcomeSet, batch: Batch, noise: Tensor) -> BoundResiduals:
        return BoundResiduals(outcomes, batch, noise)

    def compute_offset(self, batch: Batch) -> Tensor | None:
        """(rows, outputs) the mean of the process, if it is not 0."""
        return None

    def compute_marginal_noise(self, noise: Tensor) -> Tensor:
        """The scale of all that varies independently between visits, given each feature's own `noise`."""
        return noise
