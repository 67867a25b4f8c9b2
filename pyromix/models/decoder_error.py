"""How far a decoder of images is from the truth, which a likelihood of independent pixels cannot show."""

import torch
from torch import Tensor, nn


class DecoderError(nn.Module):
    """Variances of the errors of a subject's line and of its forecast pixels.

    A line is the stage at the mean time of the subject's images, and the log pace.

    Attributes:
        inflation: (2,) the variance of the line's own error, as a multiple of its posterior variance.
        source_variances: (2,) that of the error that is linear in the sources, for each unit of squared norm.
        pace_origin_variance: That of the mean log pace, from which the others are measured.
        pixel_variances: (5,) the coefficients of a forecast's variance: on that which the likelihood gives,
            on the squared edges, on those times the horizon, on the squared rate of change times the squared
            horizon, and on the squared change from the nearest image.
    """

    inflation: Tensor
    source_variances: Tensor
    pace_origin_variance: Tensor
    pixel_variances: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("inflation", "source_variances"):
            self.register_buffer(name, torch.zeros(2))
        self.register_buffer("pace_origin_variance", torch.zeros(()))
        self.register_buffer("pixel_variances", torch.tensor([1.0, 0.0, 0.0, 0.0, 0.0]))
