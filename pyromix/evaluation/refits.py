"""Running fits through joblib, and the result that every comparison returns."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from html import escape
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
lazy from joblib import Parallel, delayed

from pyromix.data import Cohort
from pyromix.data.identifiers import deduplicate_ids
from pyromix.design.groups import index_groups, set_group_sites
from pyromix.exceptions import ConvergenceWarning, ExtrapolationWarning
from pyromix.inference import SAEM, Inference
from pyromix.initialization.defaults import get_outcome_defaults
from pyromix.initialization.outcomes import assign_outcomes
from pyromix.models import MixedModel
from pyromix.results import Fit
lazy from pyromix.plots.figures import Figure

type Refittable[Model: MixedModel] = Inference[Model] | Fit[Model] | Model

# Torch's generator and Pyro's handlers are global, so the threads of a Dask worker must not fit concurrently.
_FIT_LOCK = threading.RLock()


@dataclass(eq=False, repr=False)
class Comparison:
    """The result of a comparison.

    Attributes:
        conclusion: The result in a sentence.
        table: The main statistics.
        details: Their inputs: folds, subjects, resamples or curves.
        best: The number that `choose_latent_dim` or `choose_n_subtypes` chose.
        fit: The refitted model, from `compare_groups`.
        population: The population's posteriors against the exact sampler's, from `compare_methods`.
    """

    conclusion: str
    table: pd.DataFrame
    details: Any
    _plot: Callable[[], Figure]
    best: int | None = None
    fit: Fit[MixedModel] | None = None
    population: pd.DataFrame | None = None

    def plot(self) -> Figure:
        """The comparison as a matplotlib Figure."""
        return self._plot()

    def __repr__(self) -> str:
        return f"{self.table.to_string(float_format='{:.4g}'.format, max_rows=60)}\n\n{self.conclusion}"

    def _repr_html_(self) -> str:
        return (
            f"{self.table.to_html(float_format='{:.4g}'.format, max_rows=30)}<p>{escape(self.conclusion)}</p>"
        )


def prepare_refit[Model: MixedModel](
    source: Refittable[Model], cohort: Any
) -> tuple[Inference[MixedModel], Cohort]:
    """A copy of the inference method without progress bar or checkpoint, and the cohort to fit.

    A fit supplies its own method and default cohort, and a model is fitted by SAEM.
    """
    if isinstance(source, Fit):
        if source.training is None:
            raise ValueError(
                "A saved model cannot be refitted: pass SAEM(model) or SVI(model), and the cohort."
            )
        cohort = source.training.dataset.cohort if cohort is None else cohort
        source = cast(Inference[Model], source.training.method)
    method = copy.copy(source) if isinstance(source, Inference) else SAEM(source)
    if not isinstance(method.model, MixedModel):
        raise TypeError(
            f"Refitting on parts of a cohort needs a built-in model, not {type(method.model).__name__}."
        )
    if cohort is None:
        raise ValueError("Pass the cohort to fit.")
    cohort = set_group_sites(method.model.read_training_cohort(cohort), None)
    model = copy.deepcopy(method.model)
    if model.options.outcomes is not None and cohort.features:
        # Outcomes are resolved on the whole cohort, since a fold may lack a rare ordinal level.
        outcomes = assign_outcomes(
            model.options.outcomes, cohort, get_outcome_defaults(model, cohort)
        ).outcomes
        model.options = replace(model.options, outcomes=dict(zip(cohort.features, outcomes, strict=True)))
    method.model = model
    method.progress = False
    method.checkpoint = None
    return cast(Inference[MixedModel], method), cohort


def resample_cohort(cohort: Cohort, rng: np.random.Generator) -> Cohort:
    """A bootstrap sample of the groups, or else of the subjects. A repeated group is a new one."""
    index, labels = index_groups(cohort)
    drawn = np.sort(rng.integers(len(labels), size=len(labels)))
    if cohort.group is None:
        return cohort.subset(positions=drawn)
    members = np.split(np.argsort(index, kind="stable"), np.bincount(index).cumsum())
    resample = cohort.subset(positions=np.concatenate([members[group] for group in drawn]))
    new_labels = deduplicate_ids(labels[drawn]).repeat(np.bincount(index)[drawn])
    return replace(resample, group=pd.Series(new_labels, resample.subjects))


def copy_with_seed(method: Inference[MixedModel], seed: int) -> Inference[MixedModel]:
    method = copy.copy(method)
    method.seed = int(seed)
    return method


def run_refits[Result](
    task: Callable[..., tuple[Result, bool]], jobs: Iterable[tuple[object, ...]], n_jobs: int | None
) -> list[Result]:
    """Run `task` on each job through joblib. `task` returns a result and whether its fit converged."""
    outputs = Parallel(n_jobs)(delayed(_run_single_threaded)(task, *job) for job in jobs)
    if unconverged_count := sum(not converged for _, converged in outputs):
        message = f"{unconverged_count} of {len(outputs)} fits did not converge: raise max_iterations."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return [result for result, _ in outputs]


def _run_single_threaded[Result](task: Callable[..., Result], *arguments: object) -> Result:
    """Run `task` on one thread, since the order of floating-point sums depends on the thread count."""
    with _FIT_LOCK, warnings.catch_warnings():
        for category in (ConvergenceWarning, ExtrapolationWarning):
            warnings.simplefilter("ignore", category)
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return task(*arguments)
        finally:
            torch.set_num_threads(thread_count)
