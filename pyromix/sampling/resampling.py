"""Chains for the few posteriors that a random walk crosses too slowly, such as those with several modes."""

import torch
from pyro.ops.stats import effective_sample_size
from torch import Tensor

from pyromix.sampling.chains import ChainSegments
from pyromix.sampling.density import SubjectDensity, replace_non_finite
from pyromix.sampling.gaussian import SubjectGaussian, compute_moments
from pyromix.sampling.importance import Proposal
from pyromix.sampling.metropolis import ChainState, SubjectMetropolis

_ADAPTATION_DRAWS = 1024


class ResamplingMetropolis(SubjectMetropolis):
    """Before its Metropolis steps, each chain chooses among its point and new draws, by importance weight.

    That move leaves the posterior invariant and can reach any mode that `proposal` covers. Each chain gets
    `n_candidates` new draws in each iteration.
    """

    def __init__(
        self, density: SubjectDensity, state: ChainState, proposal: Proposal, n_candidates: int
    ) -> None:
        super().__init__(density.model, len(state.points), thinning=2)
        self._attach_state(density, state)
        self.proposal = proposal
        self.n_candidates = n_candidates

    @torch.no_grad()
    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        current = self.state.points
        candidates = self.proposal.sample(self.n_candidates * len(current)).view(-1, *current.shape)
        points = torch.cat([current[None], candidates])
        log_density = replace_non_finite(self.density(points))
        log_weights = log_density - self.proposal.log_prob(points)
        index = (log_weights - torch.empty_like(log_weights).exponential_().log()).argmax(0, keepdim=True)
        self.state.points = points.take_along_dim(index[..., None], 0)[0]
        self._run_state.log_density = log_density.take_along_dim(index, 0)[0]
        return super().sample(params)


def resample_chains(density: SubjectDensity, earlier: Tensor, n_candidates: int) -> Tensor:
    """New chains that continue from `earlier`, of the same shape (chains, draws, subjects, size)."""
    mean, covariance = compute_moments(earlier.flatten(0, 1))
    covariance += torch.diag_embed(0.01 * covariance.diagonal(dim1=-2, dim2=-1) + 1e-12)
    proposal = Proposal.fit(density, SubjectGaussian.from_covariance(mean, covariance), _ADAPTATION_DRAWS)
    segments = ChainSegments.from_budget(density, earlier.shape[0], earlier.shape[1])
    state = ChainState.from_laplace(proposal.local, segments.segment_count)
    state.points = segments.select_initial_points(earlier)
    kernel = ResamplingMetropolis(density, state, proposal, n_candidates)
    return segments.join_draws(kernel.run(segments.segment_length, warmup_steps=10))


def compute_min_ess(chains: Tensor) -> Tensor:
    """The smallest split-chain ESS (subjects,) of chains (chains, draws, subjects, size)."""
    half_length = chains.shape[1] // 2
    halves = torch.cat([chains[:, :half_length], chains[:, -half_length:]])
    return effective_sample_size(halves).nan_to_num(0.0).amin(-1)
