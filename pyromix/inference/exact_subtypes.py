"""Deterministic maximization where every subject's posterior is exactly normal within each subtype.

Sigma points then give the marginal likelihood and its gradient without error. A mixture's likelihood has
long ridges, along which stochastic steps would stop early.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
lazy from scipy.optimize import minimize

from pyromix.decoders import Linear
from pyromix.individual.conditionals import build_sigma_points
from pyromix.individual.subtype_density import SubtypeDensity
from pyromix.inference.schedule import ITERATIONS_PER_ROUND
from pyromix.inference.state import FitState
from pyromix.models import MixedModel
from pyromix.numerics.autodiff import compute_flat_gradient

_PROBE_COUNT = 4
_PROBE_SCALE = 2.0  # in posterior standard deviations
_MAX_LOG_RATIO_RANGE = 0.02  # allows for rounding in single precision
_HISTORY_SIZE = 40


def build_normal_density(state: FitState) -> SubtypeDensity | None:
    """The density of all subjects, if they have subtypes, fit in one minibatch and are normal given those."""
    model = state.dataset.model
    if not (isinstance(model, MixedModel) and model.subtypes is not None and type(model.decoder) is Linear):
        return None
    if len(state.minibatches) * state.processes.size > 1 or model.design.is_image:
        return None
    density = state.dataset.build_density(state.minibatches[0].indices)
    assert isinstance(density, SubtypeDensity)
    normal = density.conditionals
    points = normal.unwhiten(_PROBE_SCALE * torch.randn_like(normal.mean.expand(_PROBE_COUNT, -1, -1)))
    log_ratios = density.conditional(points) - normal.log_prob(points)
    return density if (log_ratios.amax(0) - log_ratios.amin(0)).max() < _MAX_LOG_RATIO_RANGE else None


def maximize_likelihood(state: FitState, density: SubtypeDensity, record: Callable[[float], None]) -> None:
    """Run L-BFGS and finish the schedule. `record` gets the penalized log likelihood after each round."""
    parameters = state.parameters
    schedule = state.schedule
    start = parameters.get_values()

    def compute_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters.set_values(start.new_tensor(values))
        density.realign(1)
        with torch.enable_grad():
            objective = _compute_log_likelihood(density) - state.compute_penalty()
            gradient = compute_flat_gradient(objective, parameters.tensors)
        return -objective.nan_to_num(-1e30).item(), -gradient.nan_to_num().double().cpu().numpy()

    def count_iteration(values: np.ndarray) -> None:
        if schedule.iteration % ITERATIONS_PER_ROUND == 0:
            record(-compute_loss(values)[0])
        schedule.iteration += 1

    options = {"maxiter": schedule.max_iterations, "maxcor": _HISTORY_SIZE, "ftol": 1e-9}
    result = minimize(
        compute_loss,
        start.double().cpu().numpy(),
        method="L-BFGS-B",
        jac=True,
        callback=count_iteration,
        options=options,
    )
    record(-compute_loss(result.x)[0])
    state.minibatches[0].laplace = density.reference
    schedule.converged = result.nit < schedule.max_iterations


def _compute_log_likelihood(density: SubtypeDensity) -> Tensor:
    """The ELBO within each subtype, which is tight, summed over the subtypes."""
    normal = density.conditionals
    size = density.latent_size
    expected = density.conditional(build_sigma_points(normal)).double().mean(0)
    entropy = normal.log_determinant + size / 2 * math.log(2 * math.pi * math.e)
    return (expected + entropy).view(density.subtype_count, -1).logsumexp(0).sum()
