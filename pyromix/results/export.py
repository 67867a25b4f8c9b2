"""Draws as the groups that ArviZ reads."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyromix.individual import CohortDataset, SubjectDraws
from pyromix.individual.groups import remove_sites, sum_by_group
from pyromix.likelihoods.events import EVENT_SITE
from pyromix.likelihoods.measurements import MEASUREMENT_SITE
from pyromix.models.quantities import Effect
from pyromix.models.subtypes import label_subtypes
from pyromix.numerics.budget import clip_count
from pyromix.prediction.forecasts import sample_values
from pyromix.prediction.user_models import sample_new_subjects
from pyromix.results.event_tables import label_event_records
from pyromix.results.population_tables import SAMPLE_DIMS, label_population_draws, to_netcdf_name
from pyromix.sampling import SubjectDensity
from pyromix.uncertainty.priors import sample_prior_parameters
from pyromix.version import __version__

_MIN_DRAWS = 8  # in a predictive group, over all chains
_MAX_DRAWS = 100
_FIXED_NOTE = (
    "The population parameters are point estimates: the draws carry each subject's uncertainty only."
)
_LAPLACE_NOTE = (
    "Population draws come from a Laplace approximation: their R-hat and ESS say nothing of its quality."
)
_METHOD_NOTES = {
    "mcmc": "Metropolis chains.",
    "exact": "Markov chains over the population and the subjects together.",
    "mode": "Independent draws from Laplace approximations: R-hat and ESS say nothing of their quality.",
    "variational": "Independent draws from the guide: read sample_stats.pareto_k, not R-hat or ESS.",
}


def build_data_tree(draws: SubjectDraws, log_likelihood: np.ndarray | None, use_priors: bool) -> xr.DataTree:
    """See `Posterior.to_arviz`. `log_likelihood` is (draw, subject or group)."""
    dataset = draws.dataset
    stride = (
        math.ceil(dataset.n_values * _MIN_DRAWS / dataset.budget.export_values) if dataset.is_divisible else 1
    )
    sample = draws if stride == 1 else draws.select_subjects(np.arange(0, dataset.n_subjects, stride))
    max_draws = min(_MAX_DRAWS, dataset.budget.max_prediction_draws)
    count = clip_count(dataset.budget.export_values / sample.dataset.n_values, _MIN_DRAWS, max_draws)
    sample = sample.thin(count)
    density = sample.dataset.build_joint_density(np.arange(sample.dataset.n_subjects))
    parameters = sample_prior_parameters(dataset.model, count) if use_priors else None
    prior = sample_new_subjects(remove_sites(sample.dataset), parameters, count)
    subjects = sample.dataset.subjects

    def map_points(
        source: SubjectDraws, evaluate: Callable[[SubjectDensity, Tensor], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        density = source.dataset.build_joint_density(np.arange(source.dataset.n_subjects))
        values = source.map_draws(lambda latents: evaluate(density, density.unconstrain(latents)))
        return {name: value.unflatten(0, source.shape) for name, value in values.items()}

    sites = {
        "observed_data": {name: value for name, value in density.observed.items() if value.numel()},
        "prior_predictive": map_points(prior, SubjectDensity.simulate),
        "posterior_predictive": map_points(sample, SubjectDensity.simulate),
    }
    groups = {}
    sources = {"posterior": draws, "prior": prior}
    if isinstance(sample.dataset, CohortDataset):
        groups = _build_cohort_groups(sample, sample.dataset, sites["prior_predictive"][MEASUREMENT_SITE])
        for group, values in sites.items() if sample.dataset.model.events else ():
            dims = ("subject",) if group == "observed_data" else (*SAMPLE_DIMS, "subject")
            records = label_event_records(values.pop(EVENT_SITE), sample.dataset, dims)
            groups[group] = groups[group].merge(records.assign_coords(subject=_to_netcdf_labels(subjects)))
        sites = {
            group: {n: v for n, v in values.items() if n != MEASUREMENT_SITE}
            for group, values in sites.items()
        }
        for group, source in sources.items():
            groups[group] = _label_effects(
                [*source.compute_effects(), *label_subtypes(source.samples)], source.dataset.subjects
            )
    else:
        for group, source in sources.items():
            sites[group] = source.samples | map_points(source, SubjectDensity.compute_deterministic_sites)
    for group, values in sites.items():
        if values:
            labelled = _label_sites(
                values, density, () if group == "observed_data" else SAMPLE_DIMS, subjects
            )
            groups[group] = groups[group].merge(labelled) if group in groups else labelled
    groups["posterior_predictive"] = groups["posterior_predictive"].assign_coords(
        draw=draws.get_thinned_indices(count)
    )

    for group, source in sources.items():
        if source.parameters is not None and source.parameter_index is not None:
            population = label_population_draws(dataset.model, source.parameters, source.parameter_index)
            taken = {*groups[group].variables, *SAMPLE_DIMS}
            renamed = {name: f"{name}_population" for name in population.data_vars if name in taken}
            groups[group] = groups[group].merge(population.rename(renamed))

    # ArviZ needs the dimensions chain and draw in every variable of `sample_stats`.
    by_subject = (*SAMPLE_DIMS, "subject")
    subject_labels = {"subject": _to_netcdf_labels(dataset.subjects)}
    statistics: dict[str, Any] = {
        name: (by_subject, np.broadcast_to(values.cpu().numpy(), (*draws.shape, len(values))))
        for name, values in draws.statistics.items()
    }
    statistics["lp"] = (SAMPLE_DIMS, _compute_log_density(draws))
    groups["sample_stats"] = xr.Dataset(statistics, subject_labels)
    if log_likelihood is not None:
        labels = sum_by_group(dataset, np.zeros(dataset.n_subjects))[1]
        unit = "subject" if labels.equals(dataset.subjects) else "group"
        groups["log_likelihood"] = xr.Dataset(
            {"marginal": ((*SAMPLE_DIMS, unit), log_likelihood[None])}, {unit: _to_netcdf_labels(labels)}
        )
    note = _FIXED_NOTE if draws.parameters is None else _LAPLACE_NOTE * draws.parameters.is_local
    attributes = {
        "inference_library": "pyromix",
        "inference_library_version": __version__,
        "method": draws.method,
        "note": f"{_METHOD_NOTES[draws.method]} {note}".strip(),
    }
    for name, node in groups.items():
        numbered = {dim: np.arange(size) for dim, size in node.sizes.items() if dim not in node.coords}
        groups[name] = node.assign_coords(numbered).assign_attrs(attributes)
    return xr.DataTree.from_dict(groups)


def _build_cohort_groups(
    draws: SubjectDraws, dataset: CohortDataset, prior_values: Tensor
) -> dict[str, xr.Dataset]:
    """The groups that hold measurements, in the data's units."""
    design = dataset.model.design
    cohort = dataset.cohort
    dims = ("visit", *design.value_dims)
    coordinates = design.build_coordinates({})

    def label_measurements(values: np.ndarray, sample_shape: Iterable[int]) -> xr.Dataset:
        values = values.reshape(*sample_shape, *cohort.values.shape)
        values = np.where(np.isnan(cohort.values), np.nan, values).astype(np.float32)
        return xr.Dataset({"measurement": ((*SAMPLE_DIMS, *dims), values)}, coordinates)

    replicates = sample_values(draws, "measurement", as_coordinates=True)
    decoded = dataset.model.measurements.outcomes.decode(prior_values).cpu().numpy()
    constants: dict[str, Any] = {
        "visit_subject": ("visit", _to_netcdf_labels(cohort.subjects)[cohort.subject_index])
    }
    if cohort.censoring is not None:
        constants["censoring"] = (dims, cohort.censoring)
    return {
        "posterior_predictive": label_measurements(replicates, draws.shape),
        "prior_predictive": label_measurements(decoded, decoded.shape[:2]),
        "observed_data": xr.Dataset({"measurement": (dims, cohort.values)}, coordinates),
        "constant_data": xr.Dataset(
            constants | ({} if cohort.time is None else {"time": ("visit", cohort.time)}),
            None if cohort.censoring is None else coordinates,
        ),
    }


def _label_effects(effects: Iterable[Effect], subjects: pd.Index) -> xr.Dataset:
    variables = {}
    coordinates = {"subject": _to_netcdf_labels(subjects)}
    for effect in effects:
        dims = (*SAMPLE_DIMS, "subject")
        if effect.dimension is not None:
            dims += (effect.dimension,)  # type: ignore[assignment]
            coordinates[effect.dimension] = np.arange(1, effect.values.shape[-1] + 1)
        variables[to_netcdf_name(effect.name)] = (dims, effect.values.cpu().numpy())
    return xr.Dataset(variables, coordinates)


def _label_sites(
    values: Mapping[str, Tensor], density: SubjectDensity, leading: tuple[str, ...], subjects: pd.Index
) -> xr.Dataset:
    variables = {}
    for name, value in values.items():
        dims = [f"{to_netcdf_name(name)}_dim_{i}" for i in range(value.dim() - len(leading))]
        term = density.terms.get(name)
        if name in density.latents:
            dims = ["subject", *dims[:-1]]
        elif term is not None and len(dims) >= len(term.shape):
            if term.subject is None or torch.equal(term.subject.cpu(), torch.arange(len(subjects))):
                dims[term.axis] = "subject"
        elif dims and value.shape[len(leading)] == len(subjects):
            dims[0] = "subject"
        variables[to_netcdf_name(name)] = ((*leading, *dims), value.detach().cpu().numpy())
    return xr.Dataset(variables, {"subject": _to_netcdf_labels(subjects)})


def _compute_log_density(draws: SubjectDraws) -> np.ndarray:
    """(chain, draw) the joint log density, summed over subjects."""
    total = torch.zeros(draws.shape, dtype=torch.float64)
    for indices in draws.dataset.split_minibatches():
        density = draws.dataset.build_joint_density(indices)
        evaluate = partial(_sum_log_density, density, indices)
        total += draws.map_draws(evaluate)["lp"].view(draws.shape)
    return total.numpy()


def _sum_log_density(
    density: SubjectDensity, indices: np.ndarray, latents: dict[str, Tensor]
) -> dict[str, Tensor]:
    points = density.unconstrain({name: values[:, indices] for name, values in latents.items()})
    return {"lp": density(points).double().sum(-1).cpu()}


def _to_netcdf_labels(labels: pd.Index) -> np.ndarray:
    values = np.asarray(labels)
    return values if values.dtype.kind in "iuf" else values.astype(str)
