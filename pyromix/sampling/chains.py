"""Running every subject's chains under fixed parameters, with no more steps than the posteriors need."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyromix.numerics.budget import get_budget
from pyromix.sampling.density import SubjectDensity
from pyromix.sampling.gaussian import SubjectGaussian
from pyromix.sampling.metropolis import ChainState, SubjectMetropolis

_THINNING = 2  # steps for each draw, unless the posteriors are approximately Gaussian
_SMALL_BATCH_THINNING = 3
_MIN_SEGMENT_LENGTH = 40
_PILOT_STEPS = 6
_GAUSSIAN_ACCEPTANCE_RATE = 0.7  # of independent proposals
_GAUSSIAN_SUBJECT_FRACTION = 0.9  # that must reach that rate
_RANDOM_WALK_PERIOD = 7
_GAUSSIAN_RANDOM_WALK_PERIOD = 12


@dataclass(frozen=True)
class ChainSegments:
    """Chains that each consist of independent segments, since on small data a wider batch costs no more."""

    num_chains: int
    num_samples: int
    segments_per_chain: int

    @classmethod
    def from_budget(
        cls, density: SubjectDensity, num_chains: int, num_samples: int, min_length: int = _MIN_SEGMENT_LENGTH
    ) -> ChainSegments:
        """As many segments of at least `min_length` draws as add little to the cost of a step."""
        max_count = 2 * get_budget(density.device).overhead_values // (density.n_values * num_chains)
        return cls(num_chains, num_samples, max(1, min(max_count, num_samples // min_length)))

    @property
    def segment_count(self) -> int:
        return self.num_chains * self.segments_per_chain

    @property
    def segment_length(self) -> int:
        return math.ceil(self.num_samples / self.segments_per_chain)

    def select_initial_points(self, chains: Tensor) -> Tensor:
        """Evenly spaced draws (segment_count, ...) of earlier chains (num_chains, num_samples, ...)."""
        count = self.segments_per_chain
        return chains[:, torch.arange(1, count + 1) * self.num_samples // count - 1].flatten(0, 1)

    def join_draws(self, draws: Tensor) -> Tensor:
        """Draws (segment_count, segment_length, ...) as chains (num_chains, num_samples, ...)."""
        chains = draws.unflatten(0, (self.num_chains, self.segments_per_chain)).flatten(1, 2)
        return chains[:, : self.num_samples]


def run_chains(
    density: SubjectDensity,
    laplace: SubjectGaussian,
    num_chains: int,
    num_samples: int,
    warmup_steps: int | None,
) -> tuple[Tensor, Tensor]:
    """Draws (chains, samples, subjects, size), and the acceptance rate (subjects,)."""
    segments = ChainSegments.from_budget(density, num_chains, num_samples)
    state = ChainState.from_laplace(laplace, segments.segment_count)
    is_large = density.n_values * num_chains > get_budget(density.device).overhead_values
    if is_large and _is_approximately_gaussian(density, state):
        kernel = SubjectMetropolis.resume(density, state, random_walk_period=_GAUSSIAN_RANDOM_WALK_PERIOD)
        default_warmup = 0  # the pilot run was the warm-up
    elif is_small_batch(density, num_chains):
        kernel = SubjectMetropolis.resume(density, state, thinning=_SMALL_BATCH_THINNING)
        default_warmup = max(segments.segment_length // 3, min(num_samples // 3, _MIN_SEGMENT_LENGTH))
    else:
        kernel = SubjectMetropolis.resume(
            density, state, thinning=_THINNING, random_walk_period=_RANDOM_WALK_PERIOD
        )
        default_warmup = max(segments.segment_length // 6, min(num_samples // 2, _MIN_SEGMENT_LENGTH))
    draws = kernel.run(segments.segment_length, default_warmup if warmup_steps is None else warmup_steps)
    return segments.join_draws(draws), kernel.diagnostics()["acceptance rate"]


def is_small_batch(density: SubjectDensity, num_chains: int) -> bool:
    """Whether chains split into so many segments that further steps cost a fraction of a second."""
    return 4 * density.n_values * num_chains <= get_budget(density.device).overhead_values


def _is_approximately_gaussian(density: SubjectDensity, state: ChainState) -> bool:
    """Whether a pilot run from `state` accepts most independent proposals, so that one step gives a draw."""
    state.steps_taken = 1  # with this period, no step of the pilot run is a random walk
    pilot = SubjectMetropolis.resume(density, state, random_walk_period=_PILOT_STEPS + 1)
    pilot.run(_PILOT_STEPS, warmup_steps=0)
    is_gaussian = pilot.diagnostics()["acceptance rate"] > _GAUSSIAN_ACCEPTANCE_RATE
    return bool(is_gaussian.float().mean() >= _GAUSSIAN_SUBJECT_FRACTION)
