"""Predictions and simulations of a user's own model, through its Pyro program."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
lazy import xarray as xr

from pyromix.individual import Dataset, SubjectDraws
from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.models.quantities import split_effects
from pyromix.numerics.intervals import get_tail_probabilities
from pyromix.prediction.simulation import Simulation
from pyromix.sampling import SubjectDensity

PARAMETER_DRAW_COUNT = 100
_NEW_SUBJECT_DRAWS = 2000


def sample_observations(draws: SubjectDraws, dataset: Dataset) -> dict[str, Tensor]:
    """By observed site, (draw, *its shape) for the subjects of `draws` at the arguments in `dataset`."""
    if dataset.n_subjects != draws.dataset.n_subjects:
        raise ValueError(
            f"The posterior has {draws.dataset.n_subjects} subjects, and these arguments give the plate "
            f"'subjects' the size {dataset.n_subjects}: include every subject."
        )
    density = _build_density(dataset)
    return draws.map_draws(lambda latents: density.simulate(density.unconstrain(latents)))


def sample_new_subjects(
    dataset: Dataset, parameters: ParameterDraws | None, count: int = _NEW_SUBJECT_DRAWS
) -> SubjectDraws:
    """One chain of draws of the latent sites from the population, for each of `parameters` in turn."""
    density = _build_density(dataset)
    group_size = max(1, count // len(parameters)) if parameters else count

    def sample_group(_: int) -> dict[str, Tensor]:
        return density.constrain(density.sample_prior(group_size))

    groups = [sample_group(0)] if parameters is None else parameters.map_model(dataset.model, sample_group)
    samples = {name: torch.cat([group[name] for group in groups])[None] for name in groups[0]}
    draws = SubjectDraws(dataset, samples, "prior", 0)
    index = torch.arange(len(groups)).repeat_interleave(group_size)[None]
    return draws if parameters is None else replace(draws, parameters=parameters, parameter_index=index)


def simulate_arguments(dataset: Dataset) -> Simulation:
    """New subjects, and one draw of each observed site for them."""
    draws = sample_new_subjects(dataset, None, 1)
    effects = {
        name: values[0, 0].cpu().numpy() for name, values in split_effects(draws.compute_effects()).items()
    }
    observations = {name: values[0] for name, values in sample_observations(draws, dataset).items()}
    return Simulation(observations, pd.DataFrame(effects, dataset.subjects))


def select_site(observations: dict[str, Tensor], site: str | None, interval: str) -> np.ndarray:
    """The draws of `site`, which defaults to the only observed site."""
    if interval != "measurement":
        raise ValueError(
            f"Your own model has no interval={interval!r}: record the noise-free value with "
            "pyro.deterministic, and read it from to_arviz()."
        )
    if site is None and len(observations) == 1:
        (site,) = observations
    if site not in observations:
        raise ValueError(f"site must be one of the observed sites {list(observations)}, not {site!r}.")
    return observations[site].cpu().numpy()


def summarize_values(values: np.ndarray, level: float) -> xr.Dataset:
    """`estimate`, `lower` and `upper` of draws (draw, *shape)."""
    lower, upper = np.quantile(values, get_tail_probabilities(level), axis=0, method="inverted_cdf")
    dims = ["row", *(f"dim_{axis}" for axis in range(1, values.ndim - 1))][: values.ndim - 1]
    variables = {"estimate": values.mean(0), "lower": lower, "upper": upper}
    return xr.Dataset(
        {name: (dims, array.astype(float)) for name, array in variables.items()},
        attrs={"level": level, "interval": "measurement"},
    )


def _build_density(dataset: Dataset) -> SubjectDensity:
    return dataset.build_joint_density(np.arange(dataset.n_subjects))
