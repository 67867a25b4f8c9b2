"""A Metropolis kernel for Pyro that accepts, rejects and adapts for each subject independently."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self, TypedDict, Unpack

import torch
from pyro.infer import MCMC
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor
from torch.distributions import Transform

from pyromix.numerics.linear_algebra import batched_matvec
from pyromix.sampling.density import SubjectDensity, replace_non_finite
from pyromix.sampling.gaussian import SubjectGaussian, compute_moments
from pyromix.sampling.modes import find_modes

_DEGREES_OF_FREEDOM = 8  # of the Student distribution for which autoregressive proposals are reversible
_TARGET_ACCEPTANCE_RATE = 0.3


@dataclass
class ChainState:
    """The state that persists from one run of the kernel to the next.

    Attributes:
        points: The chains' positions, (chains, subjects, size).
        proposal: The location and scale of each subject's proposals.
        log_step: The log step sizes of the random walk and of the autoregressive proposal, (2, subjects).
        steps_taken: The number of Metropolis steps so far.
    """

    points: Tensor
    proposal: SubjectGaussian
    log_step: Tensor
    steps_taken: int = 0

    @classmethod
    def from_laplace(cls, proposal: SubjectGaussian, num_chains: int) -> ChainState:
        """Chains that start at independent draws from `proposal`."""
        log_step = proposal.mean.new_zeros(2, len(proposal.mean))
        log_step[0] = math.log(2.38 / math.sqrt(proposal.mean.shape[-1]))
        return cls(proposal.sample(2 * num_chains)[:num_chains], proposal, log_step)


@dataclass
class _RunState:
    """The state of one run, during which the model's parameters are constant."""

    warmup_steps: int
    acceptance_sum: Tensor  # (subjects,)
    iteration: int = 0
    log_density: Tensor | None = None  # (chains, subjects); the first step computes it
    draws: list[Tensor] = field(default_factory=list)


class KernelOptions(TypedDict, total=False):
    """The settings of `SubjectMetropolis` that `resume` takes."""

    thinning: int
    jumps: bool
    adaptation_rate: float | None
    random_walk_period: int


class SubjectMetropolis(MCMCKernel):
    """Random-walk Metropolis for a model whose latent sites lie in a plate named "subjects".

    Run it with `pyro.infer.MCMC(kernel, num_samples=..., warmup_steps=...)` and leave MCMC's own `num_chains`
    at 1: samples have the shape (draws, chains, subjects, ...). Each subject's proposal is scaled by its
    curvature, and by default adapts during warm-up only.

    Args:
        model: The Pyro model.
        num_chains: The number of chains, which run as one batch.
        thinning: Metropolis steps for each draw.
        jumps: Alternate the random walk with autoregressive proposals around the subject's mean, which can
            cross the whole posterior in one step. False leaves only the symmetric random walk.
        adaptation_rate: A constant rate at which step sizes adapt, after warm-up too, as stochastic
            approximation needs. By default the rate decreases during warm-up and is then zero.
        random_walk_period: With `jumps`, one step in this many is a random walk.
    """

    density: SubjectDensity
    state: ChainState
    _run_state: _RunState

    def __init__(
        self,
        model: Callable[..., object],
        num_chains: int = 4,
        thinning: int = 1,
        jumps: bool = True,
        *,
        adaptation_rate: float | None = None,
        random_walk_period: int = 3,
    ) -> None:
        self.model = model
        self.num_chains = num_chains
        self.thinning = thinning
        self.jumps = jumps
        self.adaptation_rate = adaptation_rate
        self.random_walk_period = random_walk_period
        self.transforms: dict[str, Transform] = {}  # `sample` returns constrained values
        self._initial_params: dict[str, Tensor] | None = None
        self._is_resumed = False

    @classmethod
    def resume(cls, density: SubjectDensity, state: ChainState, **options: Unpack[KernelOptions]) -> Self:
        """A kernel that continues from `state`, and updates it in place."""
        return cls(density.model, len(state.points), **options)._attach_state(density, state)

    def run(self, num_samples: int, warmup_steps: int) -> Tensor:
        """Run a resumed kernel under Pyro's MCMC. Returns points (chains, draws, subjects, size)."""
        MCMC(self, num_samples=num_samples, warmup_steps=warmup_steps, disable_progbar=True).run()
        return torch.stack(self._run_state.draws, 1)

    @property
    def initial_params(self) -> dict[str, Tensor] | None:
        return self._get_params() if hasattr(self, "state") else self._initial_params

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        self._initial_params = params

    @torch.no_grad()
    def setup(self, warmup_steps: int, *args: object, **kwargs: object) -> None:
        if not self._is_resumed:
            self.density = SubjectDensity(self.model, *args, **kwargs)
            self.state = ChainState.from_laplace(find_modes(self.density), self.num_chains)
        if self._initial_params is not None:
            samples = {
                name: self._initial_params[name]
                .reshape(-1, *site.constrained_shape)
                .movedim(site.axis + 1, 1)
                for name, site in self.density.latents.items()
            }
            self.state.points = self.density.unconstrain(samples).expand_as(self.state.points)
        self._run_state = _RunState(warmup_steps, torch.zeros_like(self.state.log_step[0]))

    @torch.no_grad()
    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        run = self._run_state
        is_warmup = run.iteration < run.warmup_steps
        rate = self.adaptation_rate or (
            2 / math.sqrt(4 + run.iteration * self.thinning) if is_warmup else 0.0
        )
        for _ in range(self.thinning):
            run.acceptance_sum += self._take_step(rate)
        run.iteration += 1
        run.draws.append(self.state.points)
        if is_warmup and run.iteration == 3 * run.warmup_steps // 4 and run.iteration >= 12:
            self._adapt_proposal(torch.cat(run.draws[run.iteration // 4 :]))
        if run.iteration == run.warmup_steps:
            run.draws = []
            run.acceptance_sum = torch.zeros_like(run.acceptance_sum)
        return self._get_params()

    def diagnostics(self) -> dict[str, Tensor]:
        run = self._run_state
        return {"acceptance rate": run.acceptance_sum / max(1, len(run.draws) * self.thinning)}

    def _attach_state(self, density: SubjectDensity, state: ChainState) -> Self:
        self.density = density
        self.state = state
        self._is_resumed = True
        return self

    def _get_params(self) -> dict[str, Tensor]:
        points = self.state.points
        return {"points": points} if self._is_resumed else self.density.constrain(points)

    def _take_step(self, adaptation_rate: float) -> Tensor:
        """One step of every chain. Returns the acceptance rate (subjects,)."""
        state = self.state
        run = self._run_state
        is_jump = self.jumps and state.steps_taken % self.random_walk_period > 0
        log_step = state.log_step[int(is_jump)]
        step_size = log_step.exp()[:, None]
        correction: Tensor | float = 0.0
        if is_jump:
            trial, correction = propose_autoregressive(state.proposal, state.points, step_size)
        else:
            noise = step_size * torch.randn_like(state.points)
            trial = state.points + batched_matvec(state.proposal.scale_tril, noise)
        if run.log_density is None:
            log_density, trial_density = replace_non_finite(self.density(torch.stack([state.points, trial])))
        else:
            log_density = run.log_density
            trial_density = replace_non_finite(self.density(trial))
        is_accepted, probability = draw_acceptance(trial_density - log_density + correction)
        state.points = trial.where(is_accepted[..., None], state.points)
        run.log_density = trial_density.where(is_accepted, log_density)
        state.steps_taken += 1
        acceptance_rate = probability.mean(0).to(step_size.dtype)
        if adaptation_rate:
            log_step += adaptation_rate * (acceptance_rate - _TARGET_ACCEPTANCE_RATE)
            log_step.clamp_(-8.0, 0.0 if is_jump else 3.0)
        return acceptance_rate

    def _adapt_proposal(self, draws: Tensor) -> None:
        """Move each subject's proposal toward the moments of its warm-up draws (draws, subjects, size)."""
        proposal = self.state.proposal
        sample_size = self._run_state.acceptance_sum[:, None] * self.num_chains / 3  # roughly the ESS
        mean, covariance = compute_moments(draws)
        weight = (sample_size / (sample_size + 4 * self.density.latent_size))[..., None]
        self.state.proposal = SubjectGaussian.from_covariance(
            proposal.mean.lerp(mean, sample_size / (sample_size + 5)),
            torch.lerp(proposal.covariance, covariance, weight.double()),
        )


def propose_autoregressive(
    proposal: SubjectGaussian, points: Tensor, step_size: Tensor
) -> tuple[Tensor, Tensor]:
    """A proposal that is reversible for the Student distribution with the location and scale of `proposal`.

    With `step_size` 1 it nearly ignores `points` (..., subjects, size). Returns the proposed points, and the
    log Hastings correction (..., subjects).
    """
    noise = step_size * torch.randn_like(points)
    shape = (_DEGREES_OF_FREEDOM + points.shape[-1]) / 2
    current = proposal.whiten(points)
    radius = _DEGREES_OF_FREEDOM + current.square().sum(-1)
    chi_square = 2 * torch._standard_gamma(torch.full_like(radius, shape))
    proposed = (1 - step_size.square()).sqrt() * current + (radius / chi_square).sqrt()[..., None] * noise
    correction = shape * ((_DEGREES_OF_FREEDOM + proposed.square().sum(-1)) / radius).log()
    return proposal.unwhiten(proposed), correction


def draw_acceptance(log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    """Metropolis decisions and their probabilities, shaped like `log_ratio`. NaN is rejected."""
    probability = log_ratio.nan_to_num(-torch.inf).clamp(max=0).exp()
    return torch.rand_like(probability) < probability, probability
