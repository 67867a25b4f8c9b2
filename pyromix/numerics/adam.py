"""Adam on several tensors taken as one vector, with a learning rate for each tensor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adam import adam  # unlike the class, the function does not import Dynamo

from pyromix.numerics.autodiff import assign_flat_values, compute_flat_gradient, flatten_tensors

_WARMUP_FRACTION = 0.05


@dataclass
class AdamState:
    """Adam's moment estimates and learning rates, with one entry for each scalar."""

    learning_rates: Tensor
    first_moment: Tensor
    second_moment: Tensor
    step_count: Tensor


class FlatAdam:
    """Updates the keys of `learning_rates` in place."""

    def __init__(
        self, learning_rates: Mapping[Tensor, float], betas: tuple[float, float] = (0.9, 0.99)
    ) -> None:
        self.tensors = list(learning_rates)
        self.betas = betas
        rates = self.expand(learning_rates)
        self.state = AdamState(
            rates, torch.zeros_like(rates), torch.zeros_like(rates), rates.new_zeros(()).float()
        )

    def __len__(self) -> int:
        return len(self.state.learning_rates)

    def expand(self, numbers: Mapping[Tensor, float]) -> Tensor:
        """A vector that repeats each tensor's number, or 0, for all of its entries."""
        return flatten_tensors(torch.full_like(tensor, numbers.get(tensor, 0.0)) for tensor in self.tensors)

    def get_values(self) -> Tensor:
        return flatten_tensors(tensor.detach() for tensor in self.tensors)

    def set_values(self, values: Tensor) -> None:
        assign_flat_values(self.tensors, values)

    def step(self, gradient: Tensor, step_size: float, weight_decay: Tensor | None = None) -> None:
        """Move against `gradient`, at `step_size` times the learning rates."""
        state = self.state
        values = self.get_values()
        update = torch.zeros_like(values)
        adam(
            [update],
            [gradient],
            [state.first_moment],
            [state.second_moment],
            [],
            [state.step_count],
            fused=True,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=1.0,
            weight_decay=0.0,
            eps=1e-10,
            maximize=False,
        )
        if weight_decay is not None:
            update.addcmul_(weight_decay, values, value=-1)
        self.set_values(values.addcmul_(update, state.learning_rates, value=step_size))


def minimize_with_adam(
    compute_loss: Callable[[int], Tensor | None],
    learning_rates: Mapping[Tensor, float],
    step_count: int,
    final_step_size: float = 0.02,
    weight_decays: Mapping[Tensor, float] | None = None,
) -> None:
    """Minimize `compute_loss(step)` over the keys of `learning_rates`, with linear warm-up and decay.

    A loss of None ends the run.
    """
    optimizer = FlatAdam(learning_rates)
    weight_decay = optimizer.expand(weight_decays) if weight_decays else None
    for step in range(step_count):
        with torch.enable_grad():
            if (loss := compute_loss(step)) is None:
                return
            gradient = compute_flat_gradient(loss, optimizer.tensors)
        warmup = (step + 1) / (_WARMUP_FRACTION * step_count)
        step_size = min(1.0, warmup, final_step_size + 1.5 * (1 - step / step_count))
        optimizer.step(gradient.nan_to_num_(0.0, 0.0, 0.0), step_size, weight_decay)
