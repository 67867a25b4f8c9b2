"""Draws of the population parameters, and evaluating a model at each of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
lazy from scipy.optimize import linear_sum_assignment

from pyromix.models.population import get_population
from pyromix.numerics.autodiff import assign_flat_values


@dataclass(frozen=True, eq=False)
class ParameterDraws:
    """`values` (draws, entries) of the flattened parameters `names`. The others stay at their estimates.

    Attributes:
        is_local: Whether the draws share the estimate's latent coordinates, so that their sources can be
            matched to its sources.
    """

    names: list[str]
    values: Tensor
    is_local: bool = True

    def __len__(self) -> int:
        return len(self.values)

    def get_parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        return {name: model.get_parameter(name) for name in self.names}

    @torch.no_grad()
    def map_model[Result](
        self,
        model: nn.Module,
        evaluate: Callable[[int], Result],
        indices: Iterable[int] | None = None,
        use_conventions: bool = False,
    ) -> list[Result]:
        """Call `evaluate(index)` with each draw assigned to `model`, whose state is restored afterwards.

        With `use_conventions`, the model's identifiability constraints are applied to each draw.
        """
        parameters = list(self.get_parameters(model).values())
        tensors = [*model.parameters(), *model.buffers()] if use_conventions else parameters
        saved = [tensor.clone() for tensor in tensors]
        rotation = dict(model.named_buffers()).get("rotation") if self.is_local else None
        reference = None if rotation is None else rotation.clone()
        results = []
        try:
            for index in range(len(self)) if indices is None else indices:
                assign_flat_values(parameters, self.values[index])
                if use_conventions:
                    get_population(model).apply_identifiability_constraints()
                    if rotation is not None and reference is not None and not rotation.equal(reference):
                        rotation.copy_(match_columns(rotation, reference))
                results.append(evaluate(index))
        finally:
            for tensor, value in zip(tensors, saved, strict=True):
                tensor.copy_(value)
        return results


def match_columns(rotation: Tensor, reference: Tensor) -> Tensor:
    """The columns of `rotation`, in the order and with the signs that are closest to `reference`."""
    order = linear_sum_assignment((reference.T @ rotation).abs().cpu().numpy(), maximize=True)[1]
    ordered = rotation[:, order.tolist()]
    return ordered * torch.where((ordered * reference).sum(0) < 0, -1, 1)
