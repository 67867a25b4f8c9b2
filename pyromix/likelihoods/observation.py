"""The interface between a model's latent structure and what is observed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from pyromix.data import Cohort
from pyromix.design import Batch
from pyromix.design.follow_up import FollowUpGrid
from pyromix.numerics.parameters import DeclaresParameters


@dataclass(frozen=True)
class Trajectory:
    """The subjects of one run at other times than their visits.

    Attributes:
        compute_positions: From a batch of those times, the latent positions (..., rows, latent_dim).
        compute_mean: From it and them, the standardized values (..., rows, outputs) that they imply.
        compute_offset: From it, the sum (rows, outputs) of the fixed effects, or None if there are none.
        forecast_levels: At a grid's nodes, the mean and the variance of the residual process given the
            earlier measurements, or None if there is no such process.
    """

    compute_positions: Callable[[Batch], Tensor]
    compute_mean: Callable[[Batch, Tensor], Tensor]
    compute_offset: Callable[[Batch], Tensor | None]
    forecast_levels: Callable[[FollowUpGrid], tuple[Tensor, Tensor] | None]


@dataclass(frozen=True)
class LatentState:
    """What one run of a model has drawn. Leading dimensions run over draws.

    Attributes:
        latents: The value of each latent site, (..., subjects, *site shape).
        positions: (..., rows, latent_dim) each visit's position in the latent space.
        mean: (..., rows, outputs) the standardized values that the latent variables imply there.
        trajectory: The same at any time. It is set once the measurements are observed.
    """

    latents: Mapping[str, Tensor]
    positions: Tensor
    mean: Tensor
    trajectory: Trajectory | None = None


class ObservationModel(nn.Module, DeclaresParameters):
    """One source of data about the subjects. Its parameters are fitted with the model's.

    `forward(state, batch, data)` makes the observed `pyro.sample` statements, with
    `infer={"subject": index}` for each. `data` is the result of `encode`, or None in a simulation.
    """

    def encode(self, cohort: Cohort) -> Tensor:
        """This model's observations of the cohort's subjects."""
        raise NotImplementedError

    def forward(self, state: LatentState, batch: Batch, data: Tensor | None) -> None:
        raise NotImplementedError
