"""Exact MCMC over the population parameters and the subjects' latent variables together."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pyro
import torch
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor, nn

from pyromix.numerics.autodiff import flatten_tensors
from pyromix.numerics.budget import get_budget
from pyromix.sampling.chains import ChainSegments
from pyromix.sampling.density import SubjectDensity
from pyromix.sampling.gaussian import SubjectGaussian, compute_moments
from pyromix.sampling.joint_density import JointDensity
from pyromix.sampling.joint_moves import JointState, take_hamiltonian_step, take_laplace_steps
from pyromix.sampling.transport import AffineTransport, approximate_log_marginal, refine_conditionals

_MIN_SEGMENT_LENGTH = 125
_MIN_WARMUP_STEPS = 100
_WARMUP_DRAWS = 1200  # summed over the batch, which sets the default warm-up of a narrow batch
_ADAPTATION_FRACTIONS = (0.15, 0.35, 0.7)  # of the warm-up, after which the transport is fitted again
_PRIOR_DRAWS_PER_PARAMETER = 5  # the weight of the previous covariance in an adapted one
_MAX_AXIS_DECREASE = 3.0  # of the log posterior at one initial standard deviation; it is 0.5 for a Gaussian
_MAX_SHRINKAGE_ROUNDS = 12


@dataclass(frozen=True)
class JointDraws:
    """Draws from the joint posterior.

    Attributes:
        parameters: The flattened unconstrained parameters, (chain, draw, P).
        points: The subjects' unconstrained latent variables, (chain, draw, subject, size).
        acceptance_rates: The mean acceptance probability (chain,) of the moves "hamiltonian", "subject" and
            "population".
        r_hat: Each parameter's split R-hat (P,) over the independent segments of which the chains consist.
            It is more sensitive than R-hat over the chains, and NaN for segments of fewer than four draws.
        segment_length: The number of consecutive draws in each segment.
        is_vectorized: Whether the chains ran as one batch. If not, they ran in a much slower loop.
    """

    parameters: Tensor
    points: Tensor
    acceptance_rates: dict[str, Tensor]
    r_hat: Tensor
    segment_length: int
    is_vectorized: bool


@dataclass
class _StepSize:
    """A step size that stochastic approximation moves toward a target acceptance rate."""

    value: float
    target_rate: float
    maximum: float = 1.0

    def adapt(self, acceptance_rate: float, learning_rate: float) -> None:
        factor = math.exp(learning_rate * (acceptance_rate - self.target_rate))
        self.value = min(max(self.value * factor, 1e-6), self.maximum)


class _JointKernel:
    """The composition of the moves, with their tuning parameters."""

    def __init__(self, target: JointDensity, transport: AffineTransport, chain_count: int) -> None:
        density = target.density
        self.target = target
        self.transport = transport
        dimension = len(target.initial_parameters) + density.n_subjects * density.latent_size
        self.step_sizes = {
            "hamiltonian": _StepSize(dimension**-0.25, target_rate=0.75),
            "subject": _StepSize(1.0, target_rate=0.4),
            "population": _StepSize(1.0, target_rate=0.25),
        }
        # A Laplace approximation costs 2 * size gradients, unless the overhead of a run dominates.
        cost = 2 * density.latent_size * density.n_values * chain_count
        overhead = get_budget(density.device).overhead_values
        self.laplace_period = min(math.ceil(cost / (2 * overhead)), math.ceil(density.latent_size / 2))

    def take_step(self, state: JointState, iteration: int) -> dict[str, Tensor]:
        """Update `state`. Returns the acceptance probabilities (chains,) of the moves that were made."""
        sizes = {name: size.value for name, size in self.step_sizes.items()}
        rates = {
            "hamiltonian": take_hamiltonian_step(self.target, self.transport, state, sizes["hamiltonian"])
        }
        if iteration % self.laplace_period == 0:
            rates["subject"], rates["population"] = take_laplace_steps(
                self.target, self.transport, state, (sizes["subject"], sizes["population"])
            )
        return rates

    def run_warmup(self, state: JointState, step_count: int) -> None:
        """Advance `state`, and adapt the step sizes and the transport."""
        window_ends = {int(fraction * step_count) for fraction in _ADAPTATION_FRACTIONS}
        window = []
        for iteration in range(step_count):
            window.append(state.vectors)
            for name, rates in self.take_step(state, iteration).items():
                self.step_sizes[name].adapt(float(rates.mean()), 1.5 / math.sqrt(len(window)))
            if iteration + 1 in window_ends:
                self._adapt_transport(torch.cat(window[len(window) // 4 :]))
                window = []

    def _adapt_transport(self, vectors: Tensor) -> None:
        """Shrink the moments of `vectors` (draws, P) toward the current ones, and fit the transport there."""
        previous = self.transport.population
        mean, covariance = compute_moments(vectors[:, None])
        weight = len(vectors) / (len(vectors) + _PRIOR_DRAWS_PER_PARAMETER * vectors.shape[1])
        self.transport = AffineTransport.fit(
            self.target,
            previous.mean.lerp(mean, weight)[0],
            previous.covariance.lerp(covariance, weight)[0],
            self.transport.subjects,
        )


@torch.no_grad()
def sample_joint_posterior(
    density: SubjectDensity,
    parameters: Mapping[str, nn.Parameter],
    compute_log_prior: Callable[[], Tensor],
    covariance_root: Tensor,
    laplace: SubjectGaussian,
    *,
    num_chains: int = 4,
    num_samples: int = 1000,
    warmup_steps: int | None = None,
) -> JointDraws:
    """Sample the posterior of the population parameters and the subjects. The model is left unchanged.

    Each iteration is an HMC transition on all variables, followed by Metropolis steps under the subjects'
    Laplace approximations. Everything adapts during warm-up only. It uses torch's global generator.

    Args:
        density: The model and all of its data.
        parameters: The P entries to sample, by their names in `density.model.named_parameters()`.
        compute_log_prior: Their log prior, with Jacobians, at the model's current parameters. Chains run as
            one batch only if it reads them from the model's attributes at each call.
        covariance_root: A factor (P, k) of their approximate covariance, the initial preconditioner.
            Directions that it does not span are sampled too.
        laplace: The subjects' Laplace approximations at the model's parameters.
        num_chains: The number of chains. On small data each consists of several independent segments.
        num_samples: The number of draws in each chain.
        warmup_steps: Iterations before each segment's first draw. By default, from 100 to 300.
    """
    for name, count, minimum in (
        ("num_chains", num_chains, 1),
        ("num_samples", num_samples, 1),
        ("warmup_steps", warmup_steps or 0, 0),
    ):
        if count < minimum:
            raise ValueError(f"{name} must be at least {minimum}, not {count}.")
    with pyro.validation_enabled(False):  # an invalid proposal is rejected, and must not raise an error
        target = JointDensity(density, parameters, compute_log_prior)
        transport = _initialize_transport(target, covariance_root, laplace)
        min_length = _MIN_SEGMENT_LENGTH if target.is_vectorized else num_samples
        segments = ChainSegments.from_budget(density, num_chains, num_samples, min_length)
        state = _initialize_state(target, transport, segments.segment_count)
        kernel = _JointKernel(target, transport, segments.segment_count)
        if warmup_steps is None:
            warmup_steps = max(_MIN_WARMUP_STEPS, _WARMUP_DRAWS // max(4, segments.segment_count))
        kernel.run_warmup(state, warmup_steps)
        return _collect_draws(kernel, state, segments)


def _collect_draws(kernel: _JointKernel, state: JointState, segments: ChainSegments) -> JointDraws:
    target = kernel.target
    shape = (segments.segment_count, segments.segment_length)
    vectors = state.vectors.new_empty(*shape, state.vectors.shape[1])
    points = state.points.new_empty(*shape, *state.points.shape[1:], dtype=target.density.dtype)
    rates: dict[str, list[Tensor]] = {name: [] for name in kernel.step_sizes}
    for iteration in range(segments.segment_length):
        for name, rate in kernel.take_step(state, iteration).items():
            rates[name].append(rate.view(segments.num_chains, -1))
        vectors[:, iteration] = state.vectors
        points[:, iteration] = state.points
    can_split = segments.segment_length >= 4
    return JointDraws(
        parameters=segments.join_draws(vectors).to(flatten_tensors(target.parameters.values()).dtype),
        points=segments.join_draws(points),
        acceptance_rates={name: torch.cat(parts, 1).mean(1) for name, parts in rates.items()},
        r_hat=split_gelman_rubin(vectors) if can_split else torch.full_like(vectors[0, 0], torch.nan),
        segment_length=segments.segment_length,
        is_vectorized=target.is_vectorized,
    )


def _initialize_transport(target: JointDensity, root: Tensor, laplace: SubjectGaussian) -> AffineTransport:
    """The transport at the model's parameters. Axes along which the posterior falls steeply are shortened."""
    mean = target.initial_parameters
    if root.dim() != 2 or len(root) != len(mean) or not root.isfinite().all():
        raise ValueError(
            f"covariance_root must be finite with the shape ({len(mean)}, k), and has {tuple(root.shape)}."
        )
    reference = SubjectGaussian(
        laplace.mean.to(mean), laplace.scale_tril.to(mean), laplace.inverse_scale_tril.to(mean)
    )
    if not target.evaluate(mean[None], reference.mean[None, None]).total.isfinite():
        raise ValueError(
            "The log posterior is not finite at the model's parameters: check compute_log_prior."
        )
    axes = _complete_axes(root.to(mean))
    probe = mean + 0.01 * (torch.randn_like(axes[:1].expand(3, -1)) @ axes)
    target.enable_vectorization(probe, reference.sample(6).unflatten(0, (3, 2)))
    peak = approximate_log_marginal(target, mean[None], reference)
    pending = torch.arange(len(axes), device=mean.device)
    for _ in range(_MAX_SHRINKAGE_ROUNDS):
        values = approximate_log_marginal(
            target, mean + torch.cat([axes[pending], -axes[pending]]), reference
        )
        pending = pending[~(peak - values.view(2, -1).mean(0) < _MAX_AXIS_DECREASE)]
        if not len(pending):
            break
        axes[pending] /= 3
    return AffineTransport.fit(target, mean, _compute_covariance(axes), reference)


def _complete_axes(root: Tensor) -> Tensor:
    """P independent rows (P, P): the principal axes of `root` (P, k), then unit vectors in its null space."""
    scales = root.norm(dim=1)
    scales = scales.where(scales > 0, 1.0)
    normalized = root / scales[:, None]
    variances, directions = torch.linalg.eigh(normalized @ normalized.T)
    return (scales[:, None] * directions * variances.where(variances > 1e-10, 1.0).sqrt()).T.contiguous()


def _compute_covariance(axes: Tensor) -> Tensor:
    covariance = axes.T @ axes
    return covariance + 1e-12 * covariance.diagonal().diag()


def _initialize_state(target: JointDensity, transport: AffineTransport, chain_count: int) -> JointState:
    """Independent draws from the approximations, moved toward the mean until their density is plausible."""
    mean = transport.population.mean
    offsets = transport.population.sample(2 * chain_count)[:chain_count, 0] - mean
    residuals = torch.randn_like(transport.subjects.mean.expand(chain_count, -1, -1))
    peak = approximate_log_marginal(target, mean, transport.subjects)
    dimension = offsets[0].numel() + residuals[0].numel()
    for _ in range(_MAX_SHRINKAGE_ROUNDS):
        vectors = mean + offsets
        conditionals = refine_conditionals(target, vectors, transport.predict_conditionals(vectors))
        points = conditionals.unwhiten(residuals)
        log_density = target.evaluate(vectors, points[:, None]).total + conditionals.log_determinant.sum(1)
        is_plausible = peak - log_density < dimension + 10  # a Gaussian's decrease is half its dimension
        if is_plausible.all():
            break
        offsets[~is_plausible] /= 2
        residuals[~is_plausible] /= 2
    return JointState(vectors, points)
