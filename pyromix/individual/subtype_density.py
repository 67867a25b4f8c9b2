"""The log density of a model with subtypes, with the subtype summed out.

A subject's posterior can have a mode for each subtype, and inference keeps one normal approximation of it.
So an affine map for each subject and subtype moves these modes onto each other before they are summed
(Wang, Jones and Meng's Warp-U). The sum is exact for any maps, and nearly normal for good ones.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from pyromix.design import Batch
from pyromix.individual.conditionals import fit_conditional
from pyromix.initialization import initialize_latents
from pyromix.models import MixedModel
from pyromix.models.subtypes import SUBTYPE_SITE, FixSubtype, Membership
from pyromix.numerics.linear_algebra import invert_lower_triangular
from pyromix.sampling import SubjectDensity, SubjectGaussian, find_modes
from pyromix.sampling.density import Batching, replace_non_finite
from pyromix.sampling.handlers import SiteValues
from pyromix.sampling.messages import Site
from pyromix.sampling.tracing import SiteHandler

_INITIAL_STEPS = 3


class _RealMembership(Membership):
    support: Any = constraints.real_vector


class _RelaxedProgram(SiteHandler):
    """The model's program, in which `SubjectDensity` accepts the one-hot subtype as a real vector."""

    supports_batched_latents = True

    def __init__(self, model: MixedModel) -> None:
        self.model = model

    def __call__(self, batch: Batch) -> None:  # type: ignore[override]
        with self:
            self.model(batch)

    def prepare_site(self, site: Site) -> None:
        if isinstance(site["fn"], Membership):
            site["fn"] = _RealMembership(site["fn"].log_probs)


def build_joint_density(model: MixedModel, batch: Batch) -> SubjectDensity:
    """The density of points whose first entries are the one-hot subtype. It is not for samplers."""
    return SubjectDensity(_RelaxedProgram(model), batch)


class ConditionalDensity(SubjectDensity):
    """The `joint` density at each row of `codes` (rows, subtypes), as that of rows times subjects."""

    def __init__(self, joint: SubjectDensity, codes: Tensor) -> None:
        vars(self).update(vars(joint))
        self.joint = joint
        self.codes = codes
        self.n_subjects *= len(codes)
        self.n_values *= len(codes)
        self.latent_size -= codes.shape[1]
        self.draws_per_pass = max(1, self.draws_per_pass // len(codes))
        self._chunk_size = max(1, self._chunk_size // len(codes))

    def attach_codes(self, points: Tensor) -> Tensor:
        """Points (..., rows times subjects, size) as points (..., rows, subjects, size) of `joint`."""
        points = points.unflatten(-2, (len(self.codes), -1))
        return torch.cat([self.codes[:, None].expand(*points.shape[:-1], -1), points], -1)

    def sample_prior(self, count: int) -> Tensor:
        with FixSubtype(self.codes.repeat(count, 1)):
            points = self.joint.sample_prior(count * len(self.codes))
        return points[..., -self.latent_size :].reshape(count, self.n_subjects, -1)

    def _evaluate(self, points: Tensor, batching: Batching) -> Tensor:
        return self.joint(self.attach_codes(points)).flatten(1)


class SubtypeDensity(SubjectDensity):
    """The density of a point that stands for a value of the latent variables in every subtype.

    That value has the same whitened coordinates under the subtype's approximate posterior as the point has
    under `reference`. `constrain` draws the subtype, and `unconstrain` drops it.

    Args:
        model: A model with subtypes.
        batch: The subjects' data.
        cache: The approximations of all the cohort's subjects, which `realign` and a new density update.
        indices: The batch's subjects in `cache`.

    Attributes:
        conditionals: Normal approximations given each subtype, (subtypes times subjects, size).
        reference: Their average, weighted by the subtypes' probabilities. It approximates this density.
    """

    conditionals: SubjectGaussian
    reference: SubjectGaussian

    def __init__(self, model: MixedModel, batch: Batch, cache: AlignmentCache, indices: np.ndarray) -> None:
        assert model.subtypes is not None
        joint = build_joint_density(model, batch)
        self.conditional = ConditionalDensity(joint, torch.eye(model.subtypes.count, device=model.device))
        shared = {name: value for name, value in vars(self.conditional).items() if name != "codes"}
        vars(self).update(shared)
        self.joint = joint
        self.model = model
        self.n_subjects = joint.n_subjects
        self.subtype_count = model.subtypes.count
        self.cache = cache
        self.indices = indices
        if not cache.contains(indices):
            with torch.no_grad():
                self._fit_conditionals(self._find_conditional_modes(model, batch), _INITIAL_STEPS)
        self._read_cache()

    def realign(self, step_count: int) -> None:
        """Follow a change of the parameters. Existing points lose their meaning."""
        self._fit_conditionals(self.conditionals, step_count)
        self._read_cache()

    def compute_probabilities(self, points: Tensor) -> Tensor:
        """(..., subjects, subtypes) the probability of each subtype given the data and the point."""
        log_joint = replace_non_finite(self._evaluate_subtypes(points)).clamp(min=-1e30)
        return log_joint.softmax(-2).mT

    def constrain(self, points: Tensor) -> SiteValues:
        """Values by site, with a drawn subtype. Points without a dimension for draws get the likeliest."""
        scores = self.compute_probabilities(points)
        if points.dim() > 2:
            scores = scores / torch.empty_like(scores).exponential_()
        candidates = self.conditional.attach_codes(self._map_to_subtypes(points))
        chosen = candidates.take_along_dim(scores.argmax(-1)[..., None, :, None], -3)
        return self.joint.constrain(chosen.squeeze(-3))

    def unconstrain(self, samples: Any) -> Tensor:
        return self._map_from_joint(self.joint.unconstrain(samples))

    def sample_prior(self, count: int) -> Tensor:
        return self._map_from_joint(self.joint.sample_prior(count))

    def _evaluate(self, points: Tensor, batching: Batching) -> Tensor:
        return self._evaluate_subtypes(points).nan_to_num(-torch.inf, neginf=-torch.inf).logsumexp(-2)

    def _evaluate_subtypes(self, points: Tensor) -> Tensor:
        """(..., subtypes, subjects) the log density of the data, the subtype and the point."""
        log_density = self.conditional(self._map_to_subtypes(points))
        return log_density.unflatten(-1, (self.subtype_count, -1)) + self.log_jacobian

    def _map_to_subtypes(self, points: Tensor) -> Tensor:
        return self.conditionals.unwhiten(torch.cat([self.reference.whiten(points)] * self.subtype_count, -2))

    def _map_from_joint(self, points: Tensor) -> Tensor:
        codes, values = points.tensor_split([self.subtype_count], -1)
        whitened = self.conditionals.whiten(torch.cat([values] * self.subtype_count, -2))
        selected = whitened.unflatten(-2, (self.subtype_count, -1)) * codes.mT[..., None]
        return self.reference.unwhiten(selected.sum(-3))

    def _find_conditional_modes(self, model: MixedModel, batch: Batch) -> SubjectGaussian:
        start = None
        if (latents := initialize_latents(model, batch)) is not None:
            codes = self.conditional.codes[:1].expand(batch.n_subjects, -1)
            point = self.joint.pack({**latents, SUBTYPE_SITE: codes})[0, :, self.subtype_count :]
            start = point.repeat(self.subtype_count, 1)
        return find_modes(self.conditional, start, rounds=1)

    def _fit_conditionals(self, start: SubjectGaussian, step_count: int) -> None:
        result = fit_conditional(self.conditional, start, step_count, tolerance=0.0)
        shape = self.subtype_count, self.n_subjects
        weights = result.elbo.clamp(min=-1e30).view(shape).softmax(0).to(start.mean)
        gaussian = result.gaussian
        self.cache.write(
            self.indices, weights, gaussian.mean.unflatten(0, shape), gaussian.scale_tril.unflatten(0, shape)
        )

    def _read_cache(self) -> None:
        weights, mean, scale_tril = self.cache.read(self.indices)
        self.conditionals = _build_gaussian(mean.flatten(0, 1), scale_tril.flatten(0, 1))
        self.reference = _build_gaussian(
            (weights[..., None] * mean).sum(0), (weights[..., None, None] * scale_tril).sum(0)
        )
        log_determinants = self.conditionals.log_determinant.view(weights.shape)
        self.log_jacobian = log_determinants - self.reference.log_determinant


class AlignmentCache:
    """For each subtype and subject of a cohort: the probability, and the mean and Cholesky factor given it.

    It gives a point one meaning in all the densities of a dataset.

    Attributes:
        tensors: Each (subtypes, subjects, ...), or none before the first `write`.
    """

    def __init__(self, n_subjects: int) -> None:
        self.n_subjects = n_subjects
        self.tensors: list[Tensor] = []

    def contains(self, indices: np.ndarray) -> bool:
        return bool(self.tensors) and bool(self.tensors[0][:, indices].any(0).all())

    def read(self, indices: np.ndarray) -> list[Tensor]:
        return [tensor[:, indices] for tensor in self.tensors]

    def write(self, indices: np.ndarray, *parts: Tensor) -> None:
        if not self.tensors:
            self.tensors = [part.new_zeros(len(part), self.n_subjects, *part.shape[2:]) for part in parts]
        for tensor, part in zip(self.tensors, parts, strict=True):
            tensor[:, indices] = part

    def permute_subtypes(self, order: Tensor) -> None:
        self.tensors = [tensor[order] for tensor in self.tensors]


def _build_gaussian(mean: Tensor, scale_tril: Tensor) -> SubjectGaussian:
    return SubjectGaussian(mean, scale_tril, invert_lower_triangular(scale_tril))
