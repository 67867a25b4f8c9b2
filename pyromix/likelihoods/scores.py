"""The observation model of scores beside images: a second decoder of the same latent positions."""

from dataclasses import replace
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyromix.data import Cohort
from pyromix.design import Batch, Design
from pyromix.likelihoods.measurements import MeasurementModel
from pyromix.likelihoods.observation import LatentState, ObservationModel

SCORE_SITE = "scores"


class ScoreModel(ObservationModel):
    """The parts of a model of the table. Its data are each visit's encoded values, mask and log Jacobian."""

    def __init__(self, decoder: nn.Module, measurements: MeasurementModel, design: Design) -> None:
        super().__init__()
        self.decoder = decoder
        self.measurements = measurements
        self.design = design

    def encode(self, cohort: Cohort) -> Tensor:
        table = cohort.scores
        assert table is not None
        schedule = self.design.build_schedule(table, self.measurements.log_noise.device)
        batch = self.measurements.attach_values(schedule, table.values, self.design.features)
        return torch.cat([batch.values, batch.observed, batch.log_jacobian[:, None]], 1)

    def encode_mask(self, observed: Tensor) -> Tensor:
        """Data for a simulation, in which only the mask `observed` (rows, features) matters."""
        return nn.functional.pad(observed, (observed.shape[1], 1))

    def build_table_batch(self, batch: Batch, data: Tensor) -> Batch:
        """`batch` with the scores in place of the images."""
        values, observed, log_jacobian = data.split(self.design.n_outputs, 1)
        return replace(batch, values=values, observed=observed, log_jacobian=log_jacobian[:, 0])

    def forward(self, state: LatentState, batch: Batch, data: Tensor | None) -> None:
        """A run that forecasts images has rows without data, and needs no site for the scores."""
        if data is None or batch.is_added is not None:
            return
        table = batch.get_cached(SCORE_SITE, lambda: self.build_table_batch(batch, data))
        distribution = self.measurements.get_distribution(self.decoder(state.positions), table)
        infer: Any = {"subject": batch.subject}
        pyro.sample(SCORE_SITE, distribution, obs=table.values, infer=infer)
