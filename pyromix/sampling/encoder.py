"""The amortised guide: a network from any number of visits at any times to a normal distribution."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pyromix.numerics.linear_algebra import batched_matvec, invert_lower_triangular
from pyromix.sampling.density import SubjectDensity
from pyromix.sampling.gaussian import SubjectGaussian

_HIDDEN_SIZE = 48
_MAX_INPUTS = 32  # more values than this are reduced to their leading principal components


@dataclass(frozen=True)
class Visits:
    """What the encoder reads: a row of `values` and one of `context` (times, covariates) for each visit."""

    subject: Tensor
    values: Tensor
    context: Tensor
    n_subjects: int

    @classmethod
    def from_density(cls, density: SubjectDensity) -> Visits:
        """For any model: the rows of each observed site, beside the arguments that have as many rows."""
        arguments = [*density.args, *(density.kwargs[name] for name in sorted(density.kwargs))]
        float_arguments = [
            value for value in arguments if isinstance(value, Tensor) and value.is_floating_point()
        ]
        subjects = []
        tables = []
        for name, value in density.observed.items():
            term = density.terms[name]
            if value.dim() < len(term.shape) or not value.numel():  # a factor
                continue
            rows = [value.movedim(term.axis, 0).expand(term.shape[term.axis], *[-1] * (value.dim() - 1))]
            if term.subject is not None:
                rows += [other for other in float_arguments if other.shape[:1] == term.subject.shape]
            tables.append(torch.cat([row.reshape(len(row), -1).float() for row in rows], 1).nan_to_num(0.0))
            subjects.append(
                torch.arange(density.n_subjects, device=value.device)
                if term.subject is None
                else term.subject
            )
        if not tables:
            raise ValueError("The amortised guide needs an observed site to read: use guide='full'.")
        table = torch.block_diag(*tables)
        return cls(torch.cat(subjects), table, table[:, :0], density.n_subjects)

    def average_by_subject(self, rows: Tensor) -> Tensor:
        """The mean (subjects, columns) of each subject's rows (rows, columns)."""
        sums = rows.new_zeros(self.n_subjects, rows.shape[1]).index_add(0, self.subject, rows)
        return sums / self.visit_counts

    @property
    def visit_counts(self) -> Tensor:
        """The number of rows of each subject, at least 1, (subjects, 1)."""
        return torch.bincount(self.subject, minlength=self.n_subjects).clamp(min=1)[:, None]


class Encoder(nn.Module):
    """Embeds each visit, averages over the subject's visits, and maps the average to a Gaussian.

    Inputs and outputs are scaled by buffers that `calibrate` sets, so one learning rate serves all data.
    """

    learning_rate = 0.004
    centre: Tensor
    projection: Tensor
    input_centre: Tensor
    input_unit: Tensor
    origin: Tensor
    spread: Tensor
    typical_root: Tensor

    def __init__(self, n_values: int, n_context: int, size: int) -> None:
        super().__init__()
        self.sizes = [n_values, n_context, size]
        component_count = min(n_values, _MAX_INPUTS)
        inputs = component_count + n_context
        self.register_buffer("centre", torch.zeros(n_values))
        self.register_buffer("projection", torch.eye(n_values, component_count))
        self.register_buffer("input_centre", torch.zeros(inputs))
        self.register_buffer("input_unit", torch.ones(inputs))
        self.register_buffer("origin", torch.zeros(size))
        self.register_buffer("spread", torch.eye(size))
        self.register_buffer("typical_root", torch.eye(size))
        self.visit = nn.Sequential(nn.Linear(2 * inputs, _HIDDEN_SIZE), nn.SiLU())
        pooled = inputs + _HIDDEN_SIZE + 1
        self.hidden = nn.Sequential(nn.Linear(pooled, _HIDDEN_SIZE), nn.SiLU())
        self.head = nn.Linear(pooled + _HIDDEN_SIZE, size + size * size)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    @torch.no_grad()
    def calibrate(self, visits: Visits, target: SubjectGaussian) -> None:
        """Take the scales from some subjects' visits and from approximations of their posteriors."""
        self.centre.copy_(visits.values.mean(0))
        if len(self.centre) > _MAX_INPUTS:
            rank = min(_MAX_INPUTS, len(visits.values))
            self.projection.zero_()[:, :rank] = torch.svd_lowrank(visits.values - self.centre, rank)[2]
        inputs = self._standardize_inputs(visits)
        scale = inputs.std(0, correction=0)
        if len(self.centre) > _MAX_INPUTS:  # the last components are mostly noise, so they are scaled down
            scale[:_MAX_INPUTS] = (scale[:_MAX_INPUTS] * scale[0]).sqrt()
        self.input_centre.copy_(inputs.mean(0))
        self.input_unit.copy_(scale.where(scale > 1e-5 * scale.max(), 1.0))
        within_covariance = target.covariance.mean(0)
        between_covariance = torch.cov(target.mean.double().T, correction=0)
        self.origin.copy_(target.mean.mean(0))
        self.spread.copy_(torch.linalg.cholesky(between_covariance + within_covariance))
        self.typical_root.copy_(torch.linalg.cholesky(within_covariance))

    def _standardize_inputs(self, visits: Visits) -> Tensor:
        inputs = torch.cat([(visits.values - self.centre) @ self.projection, visits.context], 1)
        return (inputs - self.input_centre) / self.input_unit

    def forward(self, visits: Visits) -> SubjectGaussian:
        """Each subject's Gaussian, with a mean and Cholesky factor that are differentiable."""
        if [visits.values.shape[1], visits.context.shape[1]] != self.sizes[:2]:
            raise ValueError("These data are not shaped like those of the encoder: pass method='mcmc'.")
        inputs = self._standardize_inputs(visits)
        size = self.sizes[2]
        average = visits.average_by_subject(inputs)
        embedding = self.visit(torch.cat([inputs, inputs - average[visits.subject]], 1))
        pooled = torch.cat([average, visits.average_by_subject(embedding), visits.visit_counts.log() - 1], 1)
        outputs = self.head(torch.cat([pooled, self.hidden(pooled)], 1))
        shift, raw_factor = outputs.split([size, size * size], 1)
        raw_factor = raw_factor.unflatten(1, (size, size)) / math.sqrt(size)
        scales = 4 * (raw_factor.diagonal(dim1=-2, dim2=-1) * math.sqrt(size) / 4).tanh()
        scale_tril = self.typical_root @ (raw_factor.tril(-1) + torch.diag_embed(scales.exp()))
        mean = self.origin + shift @ self.spread.T
        return SubjectGaussian(mean, scale_tril, invert_lower_triangular(scale_tril.detach()))


def compute_distillation_loss(guide: SubjectGaussian, target: SubjectGaussian) -> Tensor:
    """The KL divergence of `guide` from `target`, summed over subjects, with a pseudo-Huber mean term."""
    squares = (
        batched_matvec(target.inverse_scale_tril.float(), guide.mean - target.mean.float()).square().sum(-1)
    )
    relative = target.inverse_scale_tril.float() @ guide.scale_tril
    log_determinant = relative.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return (4 * (1 + squares / 4).sqrt() + relative.square().sum((-2, -1)) / 2 - log_determinant).sum()
