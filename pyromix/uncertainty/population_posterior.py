"""The population parameters' posterior: a Laplace approximation, checked against the objective."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from pyromix.decoders import Spline
from pyromix.individual import Dataset
from pyromix.individual.conditionals import REFERENCE_STEPS, compute_elbo_gradients, fit_conditional
from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.models import LongitudinalModel
from pyromix.numerics.autodiff import compute_flat_gradient, flatten_tensors
from pyromix.numerics.budget import clip_count
from pyromix.numerics.parameters import Role, collect_roles
from pyromix.uncertainty.covariance import ParameterCovariance
from pyromix.uncertainty.information import compute_log_prior, has_clustered_rows

_PROBE_DISTANCE = 2.0  # in standard deviations; a normal log density decreases by 2 there
_MAX_AXIS_LOSS = 3.0
_MAX_LOSS_RATIO = 1.25  # of whole draws, over that of a normal density
_MIN_CHECKED_SD = 0.15  # of a standardized axis; over a shorter one the objective is nearly quadratic
_MIN_KEPT_FRACTION = 0.1  # of an axis; one that is shortened further is unidentified, and is removed
_MIN_AXES = 8
_MAX_AXES = 48
_MAX_ROUNDS = 8
_PROBE_COUNT = 3
_MIN_SUBJECTS = 100
_UPDATE_STEPS = 3
_MAX_SKEWED_SUBJECTS = 60  # with more, the mean is a small fraction of a standard error from the mode
_OFFSET_PAIR_COUNT = 8
_MAX_OFFSET = 1.5  # of each entry, in standard deviations


@dataclass(frozen=True, eq=False)
class PopulationPosterior:
    """A normal distribution near the fitted parameters, or else the exact sampler's draws.

    Attributes:
        chains: The exact sampler's draws (chain, draw, entries), if it was run.
        offset: (entries,) the normal distribution's mean minus the fitted parameters, if they differ.
    """

    covariance: ParameterCovariance
    chains: Tensor | None = None
    offset: Tensor | None = None

    def sample(self, model: nn.Module, count: int, seed: int) -> ParameterDraws:
        """At most `count` draws. Normal ones are antithetic pairs, and a larger `count` extends them."""
        names = self.covariance.names
        if self.chains is not None:
            pooled = self.chains.flatten(0, 1)
            kept = torch.linspace(0, len(pooled) - 1, min(count, len(pooled))).round().long()
            return ParameterDraws(names, pooled[kept], is_local=False)
        estimate = flatten_tensors(model.get_parameter(name) for name in names).detach().cpu()
        if self.offset is not None:
            estimate = estimate + self.offset
        generator = torch.Generator().manual_seed(seed)
        offsets = torch.stack([self.covariance.sample_offset(generator) for _ in range((count + 1) // 2)])
        return ParameterDraws(names, estimate + torch.stack([offsets, -offsets], 1).flatten(0, 1)[:count])


@torch.no_grad()
def approximate_posterior(
    dataset: Dataset, modes: Tensor, covariance: ParameterCovariance
) -> PopulationPosterior:
    """Shorten the principal axes of `covariance` along which the log posterior falls faster than a normal's.

    The likelihood is constant along curves, such as a rotation of the sources. A long step along their
    tangent leaves the curve, and changes forecasts although it changes nothing to first order.
    """
    if has_clustered_rows(dataset):  # a sandwich has no variance along those tangents
        return PopulationPosterior(covariance)
    objective = _Objective(dataset, modes, covariance.names)
    factor = covariance.factor.to(objective.estimate)
    is_standardized = dataset.population.is_standardized
    units = factor.new_ones(len(factor), 1) if is_standardized else factor.norm(dim=1, keepdim=True)
    directions, sds, _ = torch.linalg.svd(factor / units.clamp(min=1e-30), full_matrices=False)
    directions = (units * directions).T
    density = objective.density
    affordable = dataset.budget.axis_check_work / (density.n_values * density.latent_size)
    pending = torch.arange(len(sds), device=sds.device)[: clip_count(affordable, _MIN_AXES, _MAX_AXES)]
    if is_standardized:
        pending = pending[sds[pending] > _MIN_CHECKED_SD]
    initial_sds = sds.clone()
    for _ in range(_MAX_ROUNDS):
        if not len(pending):
            break
        losses = objective.compute_loss(_PROBE_DISTANCE * sds[pending, None] * directions[pending])
        is_steep = losses > _MAX_AXIS_LOSS
        pending = pending[is_steep]
        sds[pending] *= (_PROBE_DISTANCE**2 / 2 / losses[is_steep]).pow(1 / 3).clamp(min=0.2)
    if is_standardized:
        # Such an axis keeps almost none of its first-order variance, and would still add a second-order bias.
        sds[sds < _MIN_KEPT_FRACTION * initial_sds] = 0
        sds = _cap_long_axes(objective, directions, sds)
    factor = directions.T * sds
    is_skewed = has_skewed_posterior(dataset.model, dataset.n_subjects) and covariance.blocks is None
    offset = _estimate_mean_offset(objective, factor).float().cpu() if is_skewed else None
    return PopulationPosterior(replace(covariance, factor=factor.float().cpu().contiguous()), offset=offset)


def has_skewed_posterior(model: nn.Module, n_subjects: int) -> bool:
    """A small cohort under `Spline`. Without that decoder's priors, the draws would follow flat ridges."""
    if not isinstance(model, LongitudinalModel) or model.config.group_count:
        return False
    return isinstance(model.decoder, Spline) and n_subjects <= _MAX_SKEWED_SUBJECTS


def _estimate_mean_offset(objective: _Objective, factor: Tensor) -> Tensor:
    """One Newton step of the variance parameters, on the log posterior averaged over the normal distribution.

    At the mode, variances are too small, since the other parameters fit part of the noise. In a linear
    mixed model this step leads from maximum likelihood to REML.
    """
    is_variance = _find_variance_entries(objective.model, objective.names).to(factor.device)
    offsets = torch.randn(_OFFSET_PAIR_COUNT, factor.shape[1]).to(factor) @ factor.T
    gradients = objective.compute_gradients(torch.cat([0 * offsets[:1], offsets, -offsets]))
    factor = factor * is_variance[:, None]
    steps = (gradients[1:].view(2, _OFFSET_PAIR_COUNT, -1).mean(0) - gradients[0]) @ factor @ factor.T
    mean = steps.mean(0)
    # Each entry keeps the part of its step that exceeds the Monte Carlo error.
    shrinkage = (1 - steps.var(0) / _OFFSET_PAIR_COUNT / mean.square()).clamp(min=0)
    limit = _MAX_OFFSET * factor.norm(dim=1)
    return (shrinkage * mean).nan_to_num(0.0).clamp(-limit, limit)


def _find_variance_entries(model: nn.Module, names: list[str]) -> Tensor:
    """(entries,) whether each entry of the parameters `names` sets the noise, or an SD of pace or stage."""
    roles = collect_roles(model)
    return flatten_tensors(
        torch.full(
            model.get_parameter(name).shape,
            roles[name] is Role.FEATURE_NOISE or name == "progression.log_sds",
        )
        for name in names
    )


def _cap_long_axes(objective: _Objective, directions: Tensor, sds: Tensor) -> Tensor:
    """Lower the largest `sds` until the long axes together cost what they would under a normal density."""
    is_long = sds > _MIN_CHECKED_SD
    if not is_long.any():
        return sds
    noise = torch.randn(_PROBE_COUNT, len(sds)).to(sds) * is_long
    expected = noise.square().sum(1).mean() / 2
    limit = _MAX_LOSS_RATIO * expected + expected.sqrt()
    for _ in range(_MAX_ROUNDS):
        if sds.max() <= _MIN_CHECKED_SD or objective.compute_loss(noise * sds @ directions).mean() < limit:
            break
        sds = sds.clamp(max=0.7 * sds.max())
    return sds


class _Objective:
    """The parameters' log prior plus the subjects' ELBO. A random sample represents a large cohort."""

    def __init__(self, dataset: Dataset, modes: Tensor, names: list[str]) -> None:
        count = dataset.n_subjects
        if dataset.is_divisible:
            affordable = dataset.budget.axis_check_values * count / dataset.n_values
            count = clip_count(affordable, _MIN_SUBJECTS, count)
        indices = torch.randperm(dataset.n_subjects)[:count].sort().values.numpy()
        self.model = dataset.model
        self.names = names
        self.density = dataset.build_density(indices)
        self.subject_weight = dataset.n_subjects / count
        self.estimate = flatten_tensors(self.model.get_parameter(name) for name in names).detach().double()
        laplace = dataset.find_modes(self.density, modes[indices], rounds=1)
        self.reference = fit_conditional(self.density, laplace, REFERENCE_STEPS).gaussian
        self.peak = self._evaluate(0)

    def compute_loss(self, offsets: Tensor) -> Tensor:
        """(count,) the mean decrease at plus and minus `offsets`, in which the gradient's term cancels."""
        draws = ParameterDraws(self.names, self.estimate + torch.cat([offsets, -offsets]))
        values = torch.stack(draws.map_model(self.model, self._evaluate))
        return (self.peak - values.view(2, -1).mean(0)).nan_to_num(torch.inf, torch.inf)

    def compute_gradients(self, offsets: Tensor) -> Tensor:
        """The gradient (count, entries) at each of `offsets` from the estimate."""
        draws = ParameterDraws(self.names, self.estimate + offsets)
        parameters = list(draws.get_parameters(self.model).values())
        weights = self.estimate.new_full((1, self.density.n_subjects), self.subject_weight)

        def compute_gradient(_: int) -> Tensor:
            gaussian = fit_conditional(self.density, self.reference, _UPDATE_STEPS).gaussian
            with torch.enable_grad():
                prior = compute_flat_gradient(compute_log_prior(self.model, self.names), parameters)
            return prior + compute_elbo_gradients(self.density, gaussian, parameters, weights)[0]

        return torch.stack(draws.map_model(self.model, compute_gradient)).double()

    def _evaluate(self, _: int) -> Tensor:
        try:
            elbo = fit_conditional(self.density, self.reference, _UPDATE_STEPS).elbo.sum()
        except torch.linalg.LinAlgError:  # in the model, at parameters that make a covariance singular
            return self.estimate.new_tensor(-torch.inf)
        return self.subject_weight * elbo + compute_log_prior(self.model, self.names)
