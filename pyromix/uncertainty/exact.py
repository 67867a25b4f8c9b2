"""Exact MCMC over a fitted model's population and its training subjects."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyromix.decoders import Linear
from pyromix.individual import Dataset, SubjectDraws
from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.models import MixedModel
from pyromix.models.population import compute_parameter_log_jacobian
from pyromix.numerics.rng import isolate_state
from pyromix.sampling import sample_joint_posterior
from pyromix.uncertainty.information import compute_log_prior
from pyromix.uncertainty.population_posterior import PopulationPosterior


def sample_exact_posterior(
    dataset: Dataset,
    modes: Tensor,
    start: PopulationPosterior | None,
    seed: int,
    num_chains: int,
    num_samples: int,
    warmup_steps: int | None,
) -> tuple[PopulationPosterior, SubjectDraws]:
    """The population's chains, and the subjects' draws that belong to them. `start` is the preconditioner."""
    model = dataset.model
    if isinstance(model, MixedModel) and (type(model.decoder) is not Linear or model.design.is_image):
        raise TypeError(
            "The exact sampler needs your own model, or a table fitted with decoder=pmx.decoders.Linear(); "
            f"this fit has the decoder {type(model.decoder).__name__}."
        )
    if isinstance(model, MixedModel) and model.groups is not None:
        raise TypeError("The exact sampler takes subjects as independent, and this fit has group=.")
    if start is None or start.covariance.unknown or start.covariance.blocks is not None:
        raise ValueError(
            f"The exact sampler needs at most {dataset.budget.max_dense_parameters} parameters, "
            "with finite second derivatives."
        )
    names = start.covariance.names

    def compute_unconstrained_log_prior() -> Tensor:
        return compute_log_prior(model, names) + compute_parameter_log_jacobian(model)

    with isolate_state(seed), torch.no_grad():
        density = dataset.build_density(np.arange(dataset.n_subjects))
        result = sample_joint_posterior(
            density,
            {name: model.get_parameter(name) for name in names},
            compute_unconstrained_log_prior,
            start.covariance.factor,
            dataset.find_modes(density, modes),
            num_chains=num_chains,
            num_samples=num_samples,
            warmup_steps=warmup_steps,
        )
        chains = result.parameters.cpu()
        parameters = ParameterDraws(names, chains.flatten(0, 1), is_local=False)
        points = result.points.flatten(0, 1)
        # A site's support may depend on the parameters.
        values = parameters.map_model(model, lambda index: density.constrain(points[index]))
    shape = chains.shape[:2]
    samples = {name: torch.stack([draw[name] for draw in values]).unflatten(0, shape) for name in values[0]}
    index = torch.arange(shape.numel()).view(shape)
    draws = SubjectDraws(dataset, samples, "exact", seed, parameters=parameters, parameter_index=index)
    return replace(start, chains=chains), draws
