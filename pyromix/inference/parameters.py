"""A module's trainable parameters as one vector, with Adam on it."""

import copy
from dataclasses import dataclass
from numbers import Real

from torch import Tensor, nn

from pyromix.numerics.adam import AdamState, FlatAdam
from pyromix.numerics.processes import ProcessGroup

_LEARNING_RATE = 0.03
_BETAS = (0.85, 0.97)


@dataclass(frozen=True)
class ParameterSnapshot:
    values: Tensor
    adam: AdamState
    skipped_steps: int


class ParameterVector(FlatAdam):
    """One vector makes averaging, undoing and summing across processes single operations.

    A module's attribute `learning_rate` sets Adam's step for it and its submodules.
    """

    def __init__(
        self, module: nn.Module, is_standardized: bool = True, processes: ProcessGroup | None = None
    ) -> None:
        self.module = module
        self.processes = processes or ProcessGroup()
        self.skipped_steps = 0
        rates: dict[Tensor, float] = dict.fromkeys(module.parameters(), _LEARNING_RATE)
        if not is_standardized:  # nothing is known of their scale but their initial values
            rates = {
                p: rate * max(0.3, float(p.detach().square().mean().sqrt())) for p, rate in rates.items()
            }
        for child in module.modules():
            if isinstance(rate := getattr(child, "learning_rate", None), Real):
                rates |= dict.fromkeys(child.parameters(), float(rate))
        rates = {
            parameter: rate
            for parameter, rate in rates.items()
            if parameter.requires_grad and parameter.numel()
        }
        if not rates:
            raise ValueError(
                "The model has nothing to fit: declare its parameters as PyroParam or nn.Parameter."
            )
        super().__init__(rates, _BETAS)

    def take_snapshot(self) -> ParameterSnapshot:
        return ParameterSnapshot(self.get_values(), copy.deepcopy(self.state), self.skipped_steps)

    def restore(self, snapshot: ParameterSnapshot) -> None:
        self.set_values(snapshot.values)
        self.state = copy.deepcopy(snapshot.adam)
        self.skipped_steps = snapshot.skipped_steps

    def ascend(self, gradient: Tensor, step_size: float) -> None:
        """One Adam step up the mean of the processes' gradients. One that is not finite is skipped."""
        gradient = self.processes.compute_mean(gradient.to(self.state.learning_rates.dtype))
        if gradient.square().isfinite().all():
            self.step(-gradient, step_size)
        else:
            self.skipped_steps += 1
