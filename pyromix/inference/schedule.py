"""When a fit changes phase, how long its steps are, and when it has converged."""

import math
from dataclasses import dataclass, field
from statistics import fmean

WARM_START = "warm start"
EXPLORE = "explore"
SETTLE = "settle"
EXACT = "exact"  # in place of all three, where the likelihood has a closed form
ITERATIONS_PER_ROUND = 10
MIN_WINDOW = 2  # full rounds, or a whole pass over the minibatches if that is longer

_PILOT_MINIBATCHES = 4
_MAX_PILOT_PASSES = 50
_EXPLORE_STEP_SIZE = 0.3  # relative to the warm start's
_NEWTON_STEP_SIZE = 0.6
_FULL_NEWTON_STEPS = 50  # later preconditioned steps shrink as 1/k, which ends any oscillation
_SETTLE_DECAY = 0.7  # γ_k falls as k to this power, so its sum diverges and that of its squares does not


@dataclass
class Schedule:
    """A phase ends when the objective gains less than `tolerance` from one window of rounds to the next."""

    phases: list[str]
    tolerance: float
    max_iterations: int
    minibatch_count: int
    round_length: int = ITERATIONS_PER_ROUND
    min_window: int = MIN_WINDOW
    final_tolerance: float = 0.0  # if positive, the last phase is preconditioned, and ends at this loss
    iteration: int = 0
    round: int = 0
    objectives: list[float] = field(default_factory=list)  # of the current phase
    converged: bool = False

    @property
    def phase(self) -> str:
        return self.phases[0]

    @property
    def is_finished(self) -> bool:
        return self.converged or self.iteration >= self.max_iterations

    @property
    def is_preconditioned(self) -> bool:
        return self.phase == SETTLE and self.final_tolerance > 0

    @property
    def active_minibatch_count(self) -> int:
        """The early phases of a large cohort use only its first minibatches."""
        return (
            self.minibatch_count if len(self.phases) == 1 else min(self.minibatch_count, _PILOT_MINIBATCHES)
        )

    @property
    def sampling_ratio(self) -> float:
        return self.minibatch_count / self.active_minibatch_count

    @property
    def loss_tolerance(self) -> float:
        """`final_tolerance`, raised by as much as the active minibatches have less information."""
        return self.final_tolerance * self.sampling_ratio

    @property
    def window(self) -> int:
        return self.active_minibatch_count * -(-self.min_window // self.active_minibatch_count)

    @property
    def minibatch_index(self) -> int:
        return len(self.objectives) % self.active_minibatch_count

    @property
    def gamma(self) -> float:
        """The stochastic approximation's γ: 1 until the last phase, and then decreasing."""
        if self.phase != SETTLE:
            return 1.0
        period = min(self.window, max(self.min_window, 2 * _PILOT_MINIBATCHES))
        return (2 + 2 * len(self.objectives) / period) ** -_SETTLE_DECAY

    @property
    def step_size(self) -> float:
        if self.is_preconditioned:
            steps_per_round = (
                self.round_length if self.minibatch_count == 1 else 1 / self.active_minibatch_count
            )
            return _NEWTON_STEP_SIZE / max(1.0, len(self.objectives) * steps_per_round / _FULL_NEWTON_STEPS)
        return 1.0 if self.phase == WARM_START else _EXPLORE_STEP_SIZE * self.gamma

    @property
    def iterations_in_round(self) -> int:
        if self.is_preconditioned and self.minibatch_count > 1:  # the parameters move once in a pass
            return 1
        return min(self.round_length, self.max_iterations - self.iteration)

    def record(self, objective: float, loss: float = math.inf) -> None:
        """Record a finished round, and end its phase if due. A preconditioned round has a `loss`."""
        self._count_round(objective)
        if self.is_preconditioned:
            is_close = loss < self.loss_tolerance
            if len(self.phases) == 1:
                self.converged = is_close
            elif is_close or len(self.objectives) >= _MAX_PILOT_PASSES * _PILOT_MINIBATCHES:
                self._start_next_phase()
            return
        recent = self.objectives[-self.window :]
        earlier = self.objectives[-2 * self.window : -self.window]
        is_flat = len(earlier) == self.window and fmean(recent) - fmean(earlier) < self.tolerance
        if is_flat and len(self.phases) == 1:
            self.converged = True
        elif is_flat or (self.phase == WARM_START and self.iteration >= self.max_iterations // 2):
            self._start_next_phase()

    def add_pilot_phase(self) -> None:
        """Let a large cohort settle on its first minibatches, so that it needs fewer passes over all."""
        if self.minibatch_count >= 3 * _PILOT_MINIBATCHES:
            self.phases = [*self.phases, SETTLE]

    def _start_next_phase(self) -> None:
        self.phases = self.phases[1:]
        self.objectives = []

    def _count_round(self, objective: float) -> None:
        self.iteration += self.iterations_in_round
        self.round += 1
        self.objectives.append(objective)
