"""Markov transitions that each leave the joint posterior of parameters and subjects invariant."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyromix.sampling.gaussian import SubjectGaussian
from pyromix.sampling.joint_density import JointDensity
from pyromix.sampling.metropolis import draw_acceptance, propose_autoregressive
from pyromix.sampling.transport import AffineTransport, refine_conditionals

_MEAN_TRAJECTORY_LENGTH = 2.0  # in whitened coordinates, where a half period is π
_MAX_LEAPFROG_STEPS = 48
_MIN_STEP_JITTER = 0.5
# One proposal each. In the neck of a funnel, where HMC is rejected, these are the only moves.
_POPULATION_STEP_FACTORS = (1.0, 1.0, 0.5, 1.0)


@dataclass
class JointState:
    """The chains' float64 parameter `vectors` (chains, P) and `points` (chains, subjects, size)."""

    vectors: Tensor
    points: Tensor

    def accept_proposal(self, is_accepted: Tensor, vectors: Tensor, points: Tensor) -> None:
        """Move the chains for which `is_accepted` (chains,) is true."""
        self.vectors = vectors.where(is_accepted[:, None], self.vectors)
        self.points = points.where(is_accepted[:, None, None], self.points)


def take_hamiltonian_step(
    target: JointDensity, transport: AffineTransport, state: JointState, step_size: float
) -> Tensor:
    """One HMC transition in the coordinates of `transport`. Returns the acceptance probability (chains,)."""
    position = transport.whiten(state.vectors, state.points)
    trajectory_length = _MEAN_TRAJECTORY_LENGTH * (0.5 + float(torch.rand(())))
    step_count = min(math.ceil(trajectory_length / step_size), _MAX_LEAPFROG_STEPS)
    step_sizes = step_size * torch.empty_like(position[:, :1]).uniform_(
        _MIN_STEP_JITTER, 2 - _MIN_STEP_JITTER
    )
    momentum = torch.randn_like(position)
    current = transport.evaluate(target, position)
    initial_energy = momentum.square().sum(1) / 2 - current.log_density
    for _ in range(step_count):
        momentum = momentum + step_sizes / 2 * current.gradient
        position = position + step_sizes * momentum
        current = transport.evaluate(target, position)
        momentum = momentum + step_sizes / 2 * current.gradient
    final_energy = momentum.square().sum(1) / 2 - current.log_density
    is_accepted, probability = draw_acceptance(initial_energy - final_energy)
    state.accept_proposal(is_accepted, current.vectors, current.points)
    return probability


def take_laplace_steps(
    target: JointDensity, transport: AffineTransport, state: JointState, step_sizes: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """Metropolis steps under the subjects' Laplace approximations given each chain's parameters.

    First each subject moves alone. Then the parameters move, and the subjects keep their whitened positions,
    which for Gaussian subjects' posteriors is Metropolis on the marginal posterior, where there is no funnel.
    `step_sizes` are those of the two moves. Returns their acceptance probabilities, each (chains,).
    """
    subject_step_size, population_step_size = map(state.vectors.new_tensor, step_sizes)

    def approximate_conditionals(vectors: Tensor) -> SubjectGaussian:
        return refine_conditionals(target, vectors, transport.predict_conditionals(vectors))

    conditionals = approximate_conditionals(state.vectors)
    points, correction = propose_autoregressive(conditionals, state.points, subject_step_size)
    joint = target.evaluate(state.vectors, torch.stack([state.points, points], 1))
    current, proposed = joint.by_subject.unbind(1)
    is_accepted, subject_probability = draw_acceptance(proposed - current + correction)
    state.points = points.where(is_accepted[..., None], state.points)

    whitened = conditionals.whiten(state.points)
    log_density = joint.log_prior + (proposed.where(is_accepted, current) + conditionals.log_determinant).sum(
        1
    )
    probabilities = []
    for factor in _POPULATION_STEP_FACTORS:
        proposal, correction = propose_autoregressive(
            transport.population, state.vectors[:, None], factor * population_step_size
        )
        vectors = proposal[:, 0]
        conditionals = approximate_conditionals(vectors)
        points = conditionals.unwhiten(whitened)
        trial_density = target.evaluate(vectors, points[:, None]).total + conditionals.log_determinant.sum(1)
        is_accepted, probability = draw_acceptance(trial_density - log_density + correction[:, 0])
        state.accept_proposal(is_accepted, vectors, points)
        log_density = trial_density.where(is_accepted, log_density)
        probabilities.append(probability)
    return subject_probability.mean(1), probabilities[0]
