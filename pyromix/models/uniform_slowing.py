"""What the first stage of a trial's fit found, in which the treatment slows all features alike."""

import torch
from torch import Tensor, nn

from pyromix.likelihoods.exposure_effects import SYMPTOMATIC_EFFECTS, TREATMENT_TRENDS

# The parameters of the first stage, of which the rates come first. The second stage adds the trends.
UNIFORM_PARAMETERS = (
    "progression_time.treatment_effects",
    "progression_time.slope_spread_effects",
    f"observations.measurements.fixed_effects.{SYMPTOMATIC_EFFECTS}.coefficients",
)
TREND_PARAMETER = f"observations.measurements.fixed_effects.{TREATMENT_TRENDS}.coefficients"


class UniformSlowing(nn.Module):
    """Statistics of the `size` entries of `UNIFORM_PARAMETERS`, with the trends at 0.

    Attributes:
        estimate: (size,).
        covariance: (size, size) the inverse information, with the parameters that the arms share held.
        sandwich: (size, size) its robust counterpart.
        score_statistic: The robust score statistic of the trends, with a degree of freedom for each.
    """

    estimate: Tensor
    covariance: Tensor
    sandwich: Tensor
    score_statistic: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("estimate", torch.zeros(size))
        self.register_buffer("covariance", torch.zeros(size, size))
        self.register_buffer("sandwich", torch.zeros(size, size))
        self.register_buffer("score_statistic", torch.zeros(()))
