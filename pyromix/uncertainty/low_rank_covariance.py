"""The parameters of a wide table in two parts, whose information takes a few hundred passes for any width.

Features share their errors only along the decoder's loadings and the visit factors. Along those few
directions the information is computed in full. Across them, each feature's parameters are independent.
"""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from pyromix.decoders import Linear
from pyromix.likelihoods.serial_residuals import BoundFactorResiduals, SerialResiduals
from pyromix.likelihoods.visit_factors import VisitFactors
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.models.program import run_program
from pyromix.numerics.autodiff import compute_flat_gradient
from pyromix.numerics.parameters import Role, collect_roles
from pyromix.sampling import SubjectDensity
from pyromix.uncertainty.covariance import ParameterCovariance

MIN_INFORMATION = 0.01  # bounds the error of a standardized parameter that the data say nothing about
_MIN_FEATURES_PER_DIRECTION = 3


def is_separable(model: MixedModel) -> bool:
    """Whether each feature has parameters of its own, which affect no other feature."""
    is_table_decoder = isinstance(model.decoder, Linear) and not model.design.is_image
    return is_table_decoder and not model.measurements.residuals.couples_features


class _SubspaceStep(nn.Module):
    """A parameter (..., features) as its estimate plus a step along `directions` (count, features)."""

    def __init__(self, estimate: Tensor, directions: Tensor) -> None:
        super().__init__()
        self.estimate = estimate.detach().clone()
        self.directions = directions

    def forward(self, step: Tensor) -> Tensor:
        return self.estimate + step @ self.directions

    def right_inverse(self, parameter: Tensor) -> Tensor:
        return parameter.new_zeros(*parameter.shape[:-1], len(self.directions))


class SplitParameters:
    """The parameters `names` of a separable model.

    Attributes:
        shared_model: A copy of the model in which the features' means move only along shared directions.
        shared: The parameters of that copy that vary.
    """

    def __init__(self, model: MixedModel, names: list[str]) -> None:
        self.model = model
        self.names = names
        self.directions, self.leverage = _compute_shared_directions(model)
        sizes = [model.get_parameter(name).numel() for name in names]
        self.entry_count = sum(sizes)
        self.entries = dict(
            zip(names, torch.arange(self.entry_count, device=model.device).split(sizes), strict=True)
        )
        roles = collect_roles(model)
        self.features = _get_feature_indices(model, {name: roles[name] for name in names})
        self.mean_names = [name for name in names if roles[name] is Role.FEATURE_MEAN]
        # Few features determine the latent variables loosely, and their noise then trades off against those.
        is_narrow = model.design.n_outputs < _MIN_FEATURES_PER_DIRECTION * len(self.directions)
        self.shared_names = [
            name for name in names if is_narrow or name not in self.features or name in self.mean_names
        ]
        self.shared_model = copy.deepcopy(model)
        self.shared = []
        for name in self.shared_names:
            if name in self.mean_names:
                owner, _, attribute = name.rpartition(".")
                step = _SubspaceStep(model.get_parameter(name), self.directions)
                register_parametrization(self.shared_model.get_submodule(owner), attribute, step, unsafe=True)
                name = f"{owner}.parametrizations.{attribute}.original"
            self.shared.append(self.shared_model.get_parameter(name))

    def expand_factor(
        self, shared_factor: Tensor, samples: Iterable[tuple[SubjectDensity, Tensor]], n_subjects: int
    ) -> ParameterCovariance:
        """The covariance of all entries: that of `shared`, plus an independent block for each feature."""
        factor = shared_factor.new_zeros(self.entry_count, len(shared_factor))
        parts = shared_factor.split([parameter.numel() for parameter in self.shared])
        for name, part in zip(self.shared_names, parts, strict=True):
            if name in self.mean_names:
                steps = part.view(-1, len(self.directions), len(shared_factor))
                part = (self.directions.T.to(part) @ steps).flatten(0, 1)
            factor[self.entries[name]] = part
        blocks = self._estimate_blocks(samples, n_subjects).float().cpu()
        return ParameterCovariance(
            self.names, factor.float().cpu(), [], blocks, self._arrange_by_feature().cpu()
        )

    def solve(self, covariance: ParameterCovariance, scores: Tensor) -> Tensor:
        """`scores` (count, entries) times the inverse information, with each direction counted once."""
        directions = self.directions.double().cpu()
        duals = directions / self.model.measurements.own_noise.detach().double().cpu() ** 2
        unshared = scores.clone()
        for name in self.mean_names:
            entries = self.entries[name].cpu()
            part = scores[:, entries].view(len(scores), -1, directions.shape[1])
            part = (part - part @ directions.T @ duals) / (1 - self.leverage.cpu()).clamp(min=1e-4)
            unshared[:, entries] = part.flatten(1)
        return covariance.multiply(scores, unshared)

    @torch.enable_grad()
    def _estimate_blocks(self, samples: Iterable[tuple[SubjectDensity, Tensor]], n_subjects: int) -> Tensor:
        """Each feature's errors given the latent variables, without the part that `shared` already holds."""
        slots = self._arrange_by_feature()
        model = copy.deepcopy(self.model)
        parameters = [model.get_parameter(name) for name in self.names]
        if has_factors := _get_factors(model) is not None:
            model.measurements.residuals.factors = None  # type: ignore[assignment]

        def compute_blocks(loss: Tensor) -> Tensor:
            """(features, slots, slots): one pass gives a row for all features, as they do not interact."""
            gradient = nn.functional.pad(compute_flat_gradient(loss, parameters, create_graph=True), (0, 1))
            sums = gradient[slots].sum(0)
            rows = torch.stack(
                [compute_flat_gradient(entry, parameters, retain_graph=True) for entry in sums]
            )
            return nn.functional.pad(rows, (0, 1))[:, slots].transpose(0, 1).double()

        total = self.leverage.new_zeros(())
        used_count = 0
        for density, points in samples:
            (batch,) = density.args
            latents = density.constrain(points[None])
            run = run_program(model, batch, latents)
            mean = run.state.mean
            if has_factors:  # their scores are held at their estimates
                with torch.no_grad():
                    full = run_program(self.model, batch, latents).measurements
                    assert isinstance(full.residuals, BoundFactorResiduals)
                    shift = (
                        full.residuals.add_factors(batch.values, full.location) - run.measurements.location
                    )
                mean = mean + shift
            total = total + compute_blocks(
                -model.measurements.get_distribution(mean, batch).log_prob(batch.values).sum()
            )
            used_count += batch.n_subjects
        values, vectors = torch.linalg.eigh(total * n_subjects / used_count + compute_blocks(model.penalty()))
        blocks = vectors * values.abs().clamp(min=MIN_INFORMATION).rsqrt()[:, None]
        scales = blocks.new_ones(self.entry_count + 1)
        for name in self.shared_names:
            scales[self.entries[name]] = 0
        for name in self.mean_names:
            scales[self.entries[name]] = (1 - self.leverage[self.features[name]]).clamp(min=0).sqrt().double()
        return scales[slots][..., None] * blocks

    def _arrange_by_feature(self) -> Tensor:
        """(features, slots) the indices of each feature's entries, padded with -1."""
        entries = torch.cat([self.entries[name] for name in self.features])
        features = torch.cat(list(self.features.values()))
        by_feature = entries[features.argsort(stable=True)].split(features.bincount().tolist())
        return nn.utils.rnn.pad_sequence(list(by_feature), batch_first=True, padding_value=-1)


def _get_factors(model: MixedModel) -> VisitFactors | None:
    residuals = model.measurements.residuals
    return residuals.factors if isinstance(residuals, SerialResiduals) else None


@torch.no_grad()
def _compute_shared_directions(model: MixedModel) -> tuple[Tensor, Tensor]:
    """Directions (count, features) along which features move together, and each feature's leverage."""
    assert isinstance(model.decoder, Linear)
    factors = _get_factors(model)
    noise = model.measurements.own_noise
    slopes = model.slopes if isinstance(model, LongitudinalModel) else None
    others = [term.loadings for term in (factors, slopes) if term is not None]
    loadings = torch.cat([model.decoder.get_mean_loadings(), *others])
    basis = torch.linalg.qr((loadings / noise).T).Q
    return basis.T * noise, basis.square().sum(1)


def _get_feature_indices(model: MixedModel, roles: dict[str, Role]) -> dict[str, Tensor]:
    """For each parameter whose entries belong to single features, the feature of each entry."""
    outcomes = model.measurements.outcomes
    pairs = zip(outcomes.families, outcomes.columns, strict=True)
    family_columns = {parameter: columns for family, columns in pairs for parameter in family.parameters()}
    indices = {}
    for name, role in roles.items():
        parameter = model.get_parameter(name)
        columns = family_columns.get(parameter, range(model.design.n_outputs))
        if role in (Role.FEATURE_MEAN, Role.FEATURE_NOISE) and parameter.shape[-1] == len(columns):
            indices[name] = torch.tensor(columns, device=parameter.device).expand_as(parameter).flatten()
    return indices
