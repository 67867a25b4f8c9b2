"""The small network inside the decoders for images."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from pyromix.numerics.saturation import saturate

# Inputs saturate at these numbers of standard deviations. The first input is the stage, whose extremes few
# subjects inform: a slope that is too steep there biases the pace of those subjects downward.
_INPUT_LIMIT = 5.0
_STAGE_LIMIT = 3.5


class Network(nn.Module):
    """A linear map plus two layers of SiLU units. It is initially zero, and its inputs saturate."""

    input_limits: Tensor

    def __init__(self, n_inputs: int, hidden: int, n_outputs: int) -> None:
        super().__init__()
        self.first = nn.Linear(n_inputs, hidden)
        self.second = nn.Linear(hidden, hidden)
        self.outer = nn.Parameter(torch.zeros(hidden, n_outputs))
        self.linear = nn.Parameter(torch.zeros(n_inputs, n_outputs))
        limits = torch.tensor([_STAGE_LIMIT] + [_INPUT_LIMIT] * (n_inputs - 1))
        self.register_buffer("input_limits", limits, persistent=False)

    def forward(self, z: Tensor) -> Tensor:
        """From (rows, n_inputs) to (rows, n_outputs)."""
        z = saturate(z, self.input_limits, sharpness=3)
        activations = silu(self.second(silu(2 * self.first(z))))
        return torch.addmm(z @ self.linear, activations, self.outer)
