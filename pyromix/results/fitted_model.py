"""A fitted model with its training data, and the posterior of its population parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyromix.individual import Dataset, create_dataset
from pyromix.individual.groups import condition_on_groups
from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.models import MixedModel
from pyromix.models.population import get_named_priors, get_user_module
from pyromix.numerics.rng import isolate_state
from pyromix.results.training import Training
from pyromix.sampling.encoder import Encoder
from pyromix.uncertainty import (
    ParameterCovariance,
    PopulationPosterior,
    approximate_posterior,
    estimate_covariance,
)
from pyromix.uncertainty.population_posterior import has_skewed_posterior
from pyromix.uncertainty.priors import sample_prior_parameters

_CANDIDATE_COUNT = 1000  # posterior draws from which one is chosen


@dataclass(eq=False, repr=False)
class FittedModel[Model: nn.Module]:
    """The state of a `Fit`, which documents the fields."""

    model: Model
    method: str
    converged: bool
    history: pd.DataFrame
    n_subjects: int
    seed: int
    training: Training | None = None
    guide: str | None = None
    encoder: Encoder | None = None

    def get_dataset(self, *args: Any, **kwargs: Any) -> Dataset:
        """New data checked against the model; with no arguments, the training data."""
        if args or kwargs:
            dataset = create_dataset(self.model, args, kwargs, is_fitted=True)
            return condition_on_groups(dataset, self.training.dataset if self.training else None, self.seed)
        if self.training is None:
            raise ValueError("A saved model holds no subjects: pass a cohort.")
        return self.training.dataset

    @property
    def priors(self) -> dict[str, Distribution]:
        """The prior distributions by name. A built-in model's `priors=` replaces them."""
        with self._isolate():
            return get_named_priors(self.model)

    @cached_property
    def covariance(self) -> ParameterCovariance:
        """The covariance of the parameters, from the observed information. It is computed on first use."""
        assert self.training is not None  # `load` sets it
        with isolate_state(self.seed):
            return estimate_covariance(self.training.dataset, self.training.modes)

    @cached_property
    def population_posterior(self) -> PopulationPosterior | None:
        """The source of population draws, computed on first use. Images and 0.1 files have none."""
        assert self.training is not None  # `load` sets it
        if (isinstance(self.model, MixedModel) and self.model.design.is_image) or not self.covariance.names:
            return None
        with isolate_state(self.seed):
            return approximate_posterior(self.training.dataset, self.training.modes, self.covariance)

    def sample_parameters(self, count: int) -> ParameterDraws | None:
        """At most `count` draws of the population parameters, or None if they are held at their estimates."""
        posterior = self.population_posterior
        return None if posterior is None else posterior.sample(self.model, count, self.seed)

    def get_modes(self, dataset: Dataset) -> Tensor | None:
        """Where the fit left these subjects, if they are its own."""
        return self.training.modes if self.training and dataset is self.training.dataset else None

    def _get_mean_offset(self) -> Tensor | None:
        """The posterior mean minus the mode, for a small cohort's `LongitudinalModel`."""
        if not has_skewed_posterior(self.model, self.n_subjects):
            return None
        return None if self.population_posterior is None else self.population_posterior.offset

    def _select_parameters(self, population: str) -> ParameterDraws | None:
        """One draw from the "posterior" or the "prior", or None for the "estimate"."""
        match population:
            case "estimate":
                return None
            case "posterior":
                draws = self.sample_parameters(_CANDIDATE_COUNT)
            case "prior":
                draws = sample_prior_parameters(self.model, 1)
            case _:
                raise ValueError(
                    f"population must be 'estimate', 'posterior' or 'prior', not {population!r}."
                )
        if draws is None:
            raise ValueError(
                f"This fit has no {population} draws of the population: use population='estimate'."
            )
        return replace(draws, values=draws.values[torch.randint(len(draws), (1,))])

    @contextmanager
    def _isolate(self, seed: int | None = None) -> Iterator[None]:
        with isolate_state(self.seed if seed is None else seed), torch.no_grad():
            yield

    def _require[Kind: MixedModel](self, kind: type[Kind]) -> Kind:
        if not isinstance(self.model, kind):
            expected = "a built-in model" if kind is MixedModel else f"a {kind.__name__}"
            actual = type(get_user_module(self.model)).__name__
            raise TypeError(f"This needs {expected}, and the fit is of a {actual}.")
        return self.model
