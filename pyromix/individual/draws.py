"""Draws from the subjects' posteriors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyromix.individual.dataset import Dataset
from pyromix.individual.lines import SubjectLines
from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.models import LongitudinalModel
from pyromix.models.quantities import Effect


@dataclass(frozen=True, eq=False)
class SubjectDraws:
    """Draws of each subject's latent variables.

    Attributes:
        samples: By site, (chain, draw, subject, ...).
        method: "mcmc", "variational", or "mode", whose draws come from the Laplace approximation.
        modes: For the method "mode", by site, (subject, ...).
        statistics: The sampler's statistics, each (subject,).
        parameters: Draws of the population, or None if `samples` are given the fitted parameters.
        parameter_index: (chain, draw) the draw in `parameters` to which each of `samples` belongs.
    """

    dataset: Dataset
    samples: dict[str, Tensor]
    method: str
    seed: int
    modes: dict[str, Tensor] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    parameters: ParameterDraws | None = None
    parameter_index: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        """The numbers of chains and of draws in each."""
        return next(iter(self.samples.values())).shape[:2]

    def select_subjects(self, indices: np.ndarray) -> SubjectDraws:
        return replace(
            self,
            dataset=self.dataset.subset(indices),
            samples={name: values[:, :, indices] for name, values in self.samples.items()},
            modes={name: values[indices] for name, values in self.modes.items()},
            statistics={name: values[indices] for name, values in self.statistics.items()},
        )

    def get_thinned_indices(self, count: int) -> np.ndarray:
        """Evenly spaced indices into each chain, for at most `count` draws in all."""
        chain_count, draw_count = self.shape
        return (
            np.linspace(0, draw_count - 1, min(draw_count, max(1, count // chain_count))).round().astype(int)
        )

    def thin(self, count: int) -> SubjectDraws:
        if count >= self.shape.numel():
            return self
        kept = self.get_thinned_indices(count)
        samples = {name: values[:count, kept] for name, values in self.samples.items()}
        index = None if self.parameter_index is None else self.parameter_index[:count, kept]
        return replace(self, samples=samples, parameter_index=index)

    def pool(self, count: int | None = None) -> dict[str, Tensor]:
        """By site, (draw, subject, ...) from all chains: at most `count` evenly spaced draws, or all."""
        return {name: self._pool_chains(values, count) for name, values in self.samples.items()}

    def map_draws(
        self,
        evaluate: Callable[[dict[str, Tensor]], dict[str, Tensor]],
        count: int | None = None,
        use_conventions: bool = False,
    ) -> dict[str, Tensor]:
        """`evaluate` on the draws of `pool(count)`, each with its own parameters assigned to the model.

        Its inputs and outputs have a leading dimension for draws. `use_conventions` is as in `map_model`.
        """
        latents = self.pool(count)
        if self.parameters is None or self.parameter_index is None:
            return evaluate(latents)
        index = self._pool_chains(self.parameter_index, count)

        def evaluate_group(draw: int) -> dict[str, Tensor]:
            return evaluate({name: values[index == draw] for name, values in latents.items()})

        draws = index.unique().tolist()
        groups = self.parameters.map_model(self.dataset.model, evaluate_group, draws, use_conventions)
        return join_groups(groups, index)

    @cached_property
    def lines(self) -> SubjectLines | None:
        """The subjects' images, if the model knows its decoder's error."""
        model = self.dataset.model
        if not isinstance(model, LongitudinalModel) or model.decoder_error is None:
            return None
        assert self.dataset.cohort is not None
        return SubjectLines(model, self.dataset.cohort)

    def add_decoder_error(self) -> SubjectDraws:
        """The draws for effects and stages. Forecasts do without that error, which the decoder undoes."""
        if self.lines is None:
            return self
        moved = self.lines.add_errors(self.pool(), self.seed)
        return replace(self, samples={name: x.unflatten(0, self.shape) for name, x in moved.items()})

    def compute_effects(self) -> list[Effect]:
        """Each subject's effects (chain, draw, subject, ...)."""
        effects: dict[str, Effect] = {}

        def evaluate(latents: dict[str, Tensor]) -> dict[str, Tensor]:
            effects.update({effect.name: effect for effect in self.dataset.compute_effects(latents, 1)})
            return {name: effect.values for name, effect in effects.items()}

        values = self.add_decoder_error().map_draws(evaluate, use_conventions=True)
        return [replace(effects[name], values=part.unflatten(0, self.shape)) for name, part in values.items()]

    def _pool_chains(self, values: Tensor, count: int | None) -> Tensor:
        stride = max(1, self.shape.numel() // count) if count else 1
        return values.flatten(0, 1)[::stride][:count]


def join_groups(groups: list[dict[str, Tensor]], index: Tensor) -> dict[str, Tensor]:
    """Concatenate tensors that were computed for each sorted value of `index`, in the order of `index`."""
    order = index.argsort(stable=True).argsort()
    return {name: torch.cat([group[name] for group in groups])[order] for name in groups[0]}


def join_minibatches(
    parts: list[dict[str, Tensor]], indices: Sequence[np.ndarray], dim: int
) -> dict[str, Tensor]:
    """Concatenate the minibatches' tensors, which are consumed, with the subjects along `dim` in order."""
    if len(parts) < 2:
        return parts[0] if parts else {}
    order = torch.as_tensor(np.argsort(np.concatenate(indices)))
    joined = {name: torch.cat([part.pop(name) for part in parts], dim) for name in list(parts[0])}
    return {name: value.index_select(dim, order.to(value.device)) for name, value in joined.items()}
