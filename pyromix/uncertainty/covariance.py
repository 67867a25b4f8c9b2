"""A normal distribution around the fitted parameters, and the standard errors that follow from it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from pyromix.models import MixedModel
from pyromix.numerics.autodiff import assign_flat_values, compute_flat_gradient, flatten_tensors

_STEP = 0.05  # of finite differences, in standard errors


@dataclass(frozen=True)
class ParameterCovariance:
    """The covariance of the parameters `names`. The others are held at their estimates.

    Attributes:
        factor: (entries, columns), whose product with its transpose is the covariance.
        unknown: Held parameters whose error matters: what depends on them has no standard error.
        blocks: For a wide table, (features, slots, slots) factors of further errors, independent by feature.
        block_entries: (features, slots) the entry of each row of `blocks`, or -1.
        between_factor: (entries, columns) the part of `factor` that is due to the sampling of groups.
        model_factor: Beside a sandwich `factor`, that of the inverse information. It is a floor on errors,
            since the scores of the few subjects in a rare category underestimate their variance.
    """

    names: list[str]
    factor: Tensor
    unknown: list[str]
    blocks: Tensor | None = None
    block_entries: Tensor | None = None
    between_factor: Tensor | None = None
    model_factor: Tensor | None = None

    def sample_offset(self, generator: torch.Generator) -> Tensor:
        """One draw (entries,) from the centred normal distribution."""
        offset = self.factor @ torch.randn(self.factor.shape[1], generator=generator)
        if self.blocks is not None:
            noise = torch.randn(*self.blocks.shape[:2], 1, generator=generator)
            offset = offset + self._scatter_blocks(self.blocks @ noise)[:, 0]
        return offset

    def select_shared(self, model: nn.Module, other: nn.Module) -> ParameterCovariance:
        """The covariance of those parameters of `model` that `other` shares, under their names there."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in other.named_parameters()}
        varying, held = ([model.get_parameter(n) for n in part] for part in (self.names, self.unknown))
        is_kept = torch.tensor([p in names for p in varying for _ in range(p.numel())], dtype=torch.bool)
        return ParameterCovariance(
            [names[p] for p in varying if p in names],
            self.factor[is_kept],
            [names[p] for p in held if p in names],
            between_factor=None if self.between_factor is None else self.between_factor[is_kept],
        )

    def multiply(self, rows: Tensor, block_rows: Tensor | None = None) -> Tensor:
        """Float64 `rows` (count, entries) times the covariance. `block_rows` replaces them for `blocks`."""
        product = rows @ self.factor.double() @ self.factor.double().T
        if self.blocks is None:
            return product
        whitened = self._apply_blocks(rows if block_rows is None else block_rows)
        return product + self._scatter_blocks(self.blocks.double() @ whitened).T

    @torch.enable_grad()
    def propagate_by_gradient(self, model: nn.Module, values: Tensor, strict: bool = False) -> Tensor:
        """The delta method's standard errors of `values`, which are differentiable in the parameters.

        If `strict`, they are NaN for values that are fixed, or that depend on the `unknown` parameters.
        """
        parameters = [model.get_parameter(name) for name in self.names + self.unknown * strict]
        if not parameters or not values.numel():
            return torch.full_like(values.detach(), torch.nan)
        jacobian = torch.stack(
            [compute_flat_gradient(v, parameters, retain_graph=True) for v in values.flatten()]
        )
        varying, held = jacobian.cpu().double().tensor_split([len(self.factor)], 1)
        used = varying.any(0)
        factors = [self.factor] if self.model_factor is None else [self.factor, self.model_factor]
        errors = torch.stack([(varying[:, used] @ f[used].double()).norm(dim=1) for f in factors]).amax(0)
        if self.blocks is not None:
            errors = errors.hypot(self._apply_blocks(varying).flatten(0, 1).norm(dim=0))
        return errors.masked_fill((held != 0).any(1) | (errors == 0) & strict, torch.nan).view(values.shape)

    @torch.no_grad()
    def propagate_by_differences[Model: nn.Module](
        self, model: Model, evaluate: Callable[[Model], Tensor]
    ) -> Tensor:
        """The same for a function of the model that has many values, or no gradient."""
        model = copy.deepcopy(model)
        parameters = [model.get_parameter(name) for name in self.names]
        zeros = torch.zeros_like(evaluate(model))
        if not parameters:
            return zeros * torch.nan
        estimate = flatten_tensors(parameters)

        def evaluate_at(change: Tensor) -> Tensor:
            assign_flat_values(parameters, estimate + change)
            return evaluate(model)

        factor = self.factor
        if self.blocks is not None:
            # One step moves all features, which is exact for values that each depend on one feature.
            signs = (
                2 * torch.randint(2, self.blocks.shape[:2], generator=torch.Generator().manual_seed(0)) - 1
            )
            factor = torch.cat([factor, self._scatter_blocks(self.blocks * signs[:, None])], 1)

        def differentiate(column: Tensor) -> Tensor:
            step = _STEP / max(1.0, float(column.abs().max()))
            # Central differences, since a product of parameters is curved along unidentified directions.
            return (evaluate_at(step * column) - evaluate_at(-step * column)) / (2 * step)

        if self.model_factor is None:
            return sum((differentiate(column).square() for column in factor.T.to(estimate)), zeros).sqrt()
        derivatives = torch.stack([differentiate(column) for column in self.model_factor.T.to(estimate)], -1)
        to_sandwich = torch.linalg.solve(self.model_factor.double(), factor.double()).to(derivatives)
        return derivatives.norm(dim=-1).maximum((derivatives @ to_sandwich).norm(dim=-1))

    def propagate[Model: nn.Module](
        self, model: Model, evaluate: Callable[[Model], Tensor], value_count: int
    ) -> Tensor:
        """By gradients if the `value_count` values are few and have them, and otherwise by differences."""
        if value_count < self.factor.shape[1]:
            with torch.enable_grad():
                errors = self.propagate_by_gradient(model, evaluate(model))
            if not errors.isnan().any():
                return errors
        return self.propagate_by_differences(model, evaluate)

    def compute_errors(
        self, model: nn.Module, n_subjects: int, propagate: Callable[[ParameterCovariance], Tensor]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The standard errors that `propagate` gives, and the sample size for each one's degrees of freedom.

        That runs from `n_subjects` to the number of groups, with the share of the variance due to the groups.
        """
        errors = propagate(self).double().cpu()
        if self.between_factor is None or not isinstance(model, MixedModel):
            return errors.numpy(), np.full(errors.shape, n_subjects)
        between = propagate(ParameterCovariance(self.names, self.between_factor, [])).cpu()
        share = (between.nan_to_num(0.0) / errors).square().nan_to_num(1.0).clamp(max=1.0).numpy()
        return errors.numpy(), 1 + 1 / (
            share / (model.config.group_count - 1) + (1 - share) / (n_subjects - 1)
        )

    def _apply_blocks(self, rows: Tensor) -> Tensor:
        """(features, slots, count) the transposed `blocks` times `rows` (count, entries)."""
        assert self.blocks is not None
        return self.blocks.double().mT @ nn.functional.pad(rows, (0, 1)).T[self.block_entries]

    def _scatter_blocks(self, values: Tensor) -> Tensor:
        """`values` (features, slots, count) as (entries, count)."""
        result = values.new_zeros(len(self.factor) + 1, values.shape[-1])
        result[self.block_entries] = values
        return result[:-1]
