"""A model with its data: the one interface through which inference sees built-in and users' models."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyromix.data import Cohort
from pyromix.design import Batch
from pyromix.design.groups import set_group_sites
from pyromix.individual import encoding
from pyromix.individual.subtype_density import AlignmentCache, SubtypeDensity, build_joint_density
from pyromix.initialization import Initialization, initialize_latents, initialize_model
from pyromix.models import MixedModel
from pyromix.models.population import Population, get_hook, get_population, split_entries
from pyromix.models.quantities import Effect
from pyromix.numerics.budget import ComputeBudget, get_budget
from pyromix.numerics.parameters import check_prior_overrides, collect_priors
from pyromix.numerics.rng import isolate_state
from pyromix.sampling import (
    LiftedModel,
    SubjectDensity,
    SubjectGaussian,
    find_modes,
    lift_population_sites,
    refine_modes,
)
from pyromix.sampling.crossed_effects import reject_crossed_effects
from pyromix.sampling.encoder import Visits

_BYTES_PER_SUBJECT = 4_000
_BYTES_PER_VALUE = 200  # of one subject, whose visits stay in one minibatch


class Dataset(ABC):
    """`is_divisible` says whether the subjects can be split into minibatches and across processes."""

    model: nn.Module
    is_divisible: bool
    cohort: Cohort | None = None

    @property
    def population(self) -> Population:
        return get_population(self.model)

    @property
    def n_subjects(self) -> int:
        return len(self.subjects)

    @cached_property
    def alignments(self) -> AlignmentCache:
        """What gives points their meaning under a model with subtypes. It stays empty under others."""
        return AlignmentCache(self.n_subjects)

    @property
    def budget(self) -> ComputeBudget:
        return get_budget(next((parameter.device for parameter in self.model.parameters()), None))

    @property
    @abstractmethod
    def subjects(self) -> pd.Index:
        """The subjects' IDs."""

    @property
    @abstractmethod
    def n_values(self) -> int:
        """The number of observed values, missing ones included."""

    @abstractmethod
    def initialize_model(self, device: torch.device | None) -> Initialization:
        """Set the model's initial parameters, and move it and any tensors in the data to `device`."""

    @abstractmethod
    def split_minibatches(self, multiple_of: int = 1) -> list[np.ndarray]:
        """The indices of each minibatch's subjects. Minibatches interleave, so each is like the whole."""

    @abstractmethod
    def subset(self, indices: np.ndarray) -> Dataset:
        """The dataset of some subjects, if `is_divisible`."""

    @abstractmethod
    def build_density(self, indices: np.ndarray) -> SubjectDensity:
        """The log density of one minibatch."""

    def build_joint_density(self, indices: np.ndarray) -> SubjectDensity:
        """The same with no latent site summed out: for simulation, and not for samplers."""
        return self.build_density(indices)

    @abstractmethod
    def compute_effects(self, latents: Mapping[str, Tensor], leading_dims: int) -> list[Effect]:
        """What is reported of each subject, from values (*leading_dims, subjects, ...) by site."""

    @abstractmethod
    def iterate_contents(self) -> Iterator[object]:
        """All the data, in parts that fit in memory."""

    def find_modes(
        self, density: SubjectDensity, start: Tensor | None = None, rounds: int = 10
    ) -> SubjectGaussian:
        """Laplace approximations of a minibatch's posteriors. `start` holds points near the modes."""
        return find_modes(density, start, rounds)

    def read_visits(self, density: SubjectDensity) -> Visits:
        """The input of the amortized guide."""
        return Visits.from_density(density)

    def simulate_visits(self, density: SubjectDensity, count: int) -> list[tuple[Visits, Tensor]]:
        """Up to `count` simulated inputs of the amortized guide, each with its true points."""
        return []


class CohortDataset(Dataset):
    """A built-in model with a cohort."""

    model: MixedModel
    cohort: Cohort
    is_divisible = True

    def __init__(self, model: MixedModel, cohort: Cohort) -> None:
        _check_size(cohort)
        self.model = model
        self.cohort = cohort

    @property
    def subjects(self) -> pd.Index:
        return self.cohort.subjects

    @property
    def n_values(self) -> int:
        return self.cohort.size

    @property
    def budget(self) -> ComputeBudget:
        return get_budget(self.model.device, self.model.design.is_image)

    def initialize_model(self, device: torch.device | None) -> Initialization:
        with device or nullcontext():
            initialization = initialize_model(self.model, self.cohort)
        if self.model.options.n_subtypes == 1:  # otherwise some priors do not exist yet
            check_prior_overrides(collect_priors(self.model), self.model.prior_overrides)
        return initialization

    def split_minibatches(self, multiple_of: int = 1) -> list[np.ndarray]:
        budget = self.budget
        # Smaller minibatches are faster, as long as each has enough subjects.
        preferred = min(
            math.ceil(self.n_values / budget.minibatch_values),
            self.n_subjects // budget.min_minibatch_subjects,
        )
        count = max(math.ceil(self.n_values / budget.max_minibatch_values), preferred)
        count = multiple_of * min(math.ceil(count / multiple_of), self.n_subjects // multiple_of)
        return [np.arange(first, self.n_subjects, count) for first in range(count)]

    def subset(self, indices: np.ndarray) -> CohortDataset:
        return CohortDataset(self.model, self.cohort.subset(positions=indices))

    def build_density(self, indices: np.ndarray) -> SubjectDensity:
        batch = self.model.build_batch(self.cohort.subset(positions=indices))
        if self.model.subtypes is None:
            return SubjectDensity(self.model, batch)
        return SubtypeDensity(self.model, batch, self.alignments, indices)

    def build_joint_density(self, indices: np.ndarray) -> SubjectDensity:
        if self.model.subtypes is None:
            return self.build_density(indices)
        return build_joint_density(self.model, self.model.build_batch(self.cohort.subset(positions=indices)))

    def compute_effects(self, latents: Mapping[str, Tensor], leading_dims: int) -> list[Effect]:
        return self.model.compute_effects(self._schedule, latents)

    @cached_property
    def _schedule(self) -> Batch:
        return self.model.design.build_schedule(self.cohort, self.model.device)

    def iterate_contents(self) -> Iterator[object]:
        cohort = self.cohort
        yield from cohort.iterate_tables()
        for indices in self.split_minibatches():
            subset = cohort.subset(positions=indices)
            yield subset.values, self.model.encode_observations(subset)

    def find_modes(
        self, density: SubjectDensity, start: Tensor | None = None, rounds: int = 10
    ) -> SubjectGaussian:
        if isinstance(density, SubtypeDensity):
            return refine_modes(density, density.reference, rounds)
        if start is None and (latents := initialize_latents(self.model, *density.args)) is not None:
            start = density.pack(latents)[0]
        return find_modes(density, start, rounds)

    def read_visits(self, density: SubjectDensity) -> Visits:
        return encoding.read_batch(*density.args)

    def simulate_visits(self, density: SubjectDensity, count: int) -> list[tuple[Visits, Tensor]]:
        return [encoding.simulate_visits(self.model, density) for _ in range(count)]


class ArgumentDataset(Dataset):
    """A user's own model with the arguments of its `forward`, which stay in one minibatch."""

    is_divisible = False

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model = model
        self.args = args
        self.kwargs = kwargs

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        with isolate_state(0):  # a PyroModule adopts any parameter of the same name in Pyro's store
            density = self.build_density()
        return density.n_subjects, density.n_values

    @property
    def subjects(self) -> pd.Index:
        return pd.RangeIndex(self._sizes[0], name="subject")

    @property
    def n_values(self) -> int:
        return self._sizes[1]

    def initialize_model(self, device: torch.device | None) -> Initialization:
        if (initialize := get_hook(self.model, "initialize")) is not None:
            initialize(*self.args, **self.kwargs)
        if device is not None:
            self.model.to(device)
            self.move_arguments(device)
        self.model = lift_population_sites(self.model, *self.args, **self.kwargs)
        if isinstance(self.model, LiftedModel):
            reject_crossed_effects(self.model, *self.args, **self.kwargs)
        return Initialization()

    def move_arguments(self, device: torch.device) -> None:
        self.args = tuple(_move(value, device) for value in self.args)
        self.kwargs = {name: _move(value, device) for name, value in self.kwargs.items()}

    def split_minibatches(self, multiple_of: int = 1) -> list[np.ndarray]:
        return [np.arange(self.n_subjects)]

    def subset(self, indices: np.ndarray) -> Dataset:
        raise TypeError("The arguments of your own model cannot be split by subject.")

    def build_density(self, indices: np.ndarray | None = None) -> SubjectDensity:
        return SubjectDensity(self.model, *self.args, **self.kwargs)

    def compute_effects(self, latents: Mapping[str, Tensor], leading_dims: int) -> list[Effect]:
        entries = (split_entries(name, values, leading_dims + 1) for name, values in latents.items())
        return [Effect(label, values) for site in entries for label, values in site.items()]

    def iterate_contents(self) -> Iterator[object]:
        yield self.args, self.kwargs


def create_dataset(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], is_fitted: bool
) -> Dataset:
    """The dataset of a call such as `fit(*args, **kwargs)`. Data must match a fitted model's design."""
    if not isinstance(model, MixedModel):
        dataset = ArgumentDataset(model, args, kwargs)
        if is_fitted and (parameter := next(model.parameters(), None)) is not None:
            dataset.move_arguments(parameter.device)
        return dataset
    if len(args) != 1 or kwargs:
        raise TypeError(f"{type(model).__name__} takes one argument: a Cohort, a DataFrame or an array.")
    if is_fitted:
        return CohortDataset(model, model.conform(args[0]))
    return CohortDataset(model, set_group_sites(model.read_training_cohort(args[0]), None))


def require_cohort(dataset: Dataset) -> CohortDataset:
    if not isinstance(dataset, CohortDataset):
        raise TypeError(
            "This needs a built-in model. Your own has `predict`, `sample_values` and `simulate`."
        )
    return dataset


def _move(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value


def _check_size(cohort: Cohort) -> None:
    budget = get_budget()
    if cohort.n_subjects > budget.max_subjects:
        raise MemoryError(
            f"{cohort.n_subjects:,} subjects would need about "
            f"{cohort.n_subjects * _BYTES_PER_SUBJECT / 1e9:.0f} GB; "
            f"the limit is {budget.max_subjects:,}. Fit a sample, and personalize the rest in parts."
        )
    if not cohort.n_subjects:
        raise ValueError("The cohort has no subjects.")
    largest = int(np.bincount(cohort.subject_index).max()) * math.prod(cohort.shape)
    if largest > budget.max_subject_values:
        raise MemoryError(
            f"One subject has {largest:,} values, which would need about "
            f"{largest * _BYTES_PER_VALUE / 1e9:.0f} GB; "
            f"the limit is {budget.max_subject_values:,}. Use smaller images or a slice."
        )
