"""The state of a fit in progress."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pyromix.individual import Dataset
from pyromix.inference.parameters import ParameterVector
from pyromix.inference.preconditioner import PreconditionedAscent
from pyromix.inference.schedule import Schedule
from pyromix.initialization import Initialization
from pyromix.numerics.autodiff import compute_flat_gradient
from pyromix.numerics.processes import ProcessGroup
from pyromix.sampling import ChainState, SubjectDensity, SubjectGaussian
from pyromix.sampling.guides import LocalGuide

type HistoryRow = dict[str, float | str]


@dataclass
class MinibatchState:
    """A minibatch of subjects, and what the back ends keep for them.

    Attributes:
        initial_latents: Values by site from the initialization, or none.
        laplace: A normal approximation of each subject's posterior, from the first round on.
        center_gradient: In a preconditioned phase, the log density's at its means, before the last step.
    """

    indices: np.ndarray
    initial_latents: Mapping[str, Tensor] = field(default_factory=dict)
    laplace: SubjectGaussian | None = None
    chains: ChainState | None = None
    guide: LocalGuide | None = None
    center_gradient: Tensor | None = None
    round_count: int = 0

    @property
    def approximation(self) -> SubjectGaussian:
        assert self.laplace is not None
        return self.laplace


@dataclass
class FitState:
    """Everything that changes during a fit.

    Attributes:
        average: Of the parameters over the last phase, where minibatches alternate.
        damping: That of Newton steps.
        encoder: The amortized guide's network.
    """

    dataset: Dataset
    initialization: Initialization
    parameters: ParameterVector
    minibatches: list[MinibatchState]
    schedule: Schedule
    history: list[HistoryRow] = field(default_factory=list)
    average: Tensor | None = None
    damping: float = 1.0
    encoder: ParameterVector | None = None
    ascent: PreconditionedAscent | None = None

    @property
    def processes(self) -> ProcessGroup:
        return self.parameters.processes

    @property
    def alternates_minibatches(self) -> bool:
        """Whether the parameters move on other minibatches between two rounds on one."""
        return len(self.minibatches) > 1 and not self.initialization.is_pretrained

    def compute_penalty(self) -> Tensor:
        return self.dataset.population.penalty()

    def step_parameters(self, gradient: Tensor) -> None:
        """One Adam step, or in the last phase one preconditioned step for each pass over the minibatches."""
        if self.ascent is None:
            self.parameters.ascend(gradient, self.schedule.step_size)
            return
        pending = self.ascent.pending
        pending.append(gradient)
        if len(pending) == self.schedule.active_minibatch_count:
            mean = self.processes.compute_mean(torch.stack(pending).mean(0))
            pending.clear()
            if mean.isfinite().all():
                values = self.ascent.step(self.parameters.get_values(), mean, self.schedule.step_size)
                self.parameters.set_values(values)
            else:
                self.parameters.skipped_steps += 1

    def compute_gradients(
        self, density: SubjectDensity, points: Tensor, compute_weights: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The gradient of the whole cohort's objective in the parameters, and that of `density` in `points`.

        `compute_weights` gives each point's weight in its subject's term, from their log densities.
        """
        points = points.detach().requires_grad_()
        scale = self.dataset.n_subjects / density.n_subjects
        with torch.enable_grad():
            values = density(points)
            weights = scale * compute_weights(values.detach().nan_to_num(-1e30, -1e30, -1e30)).clamp(min=1e-6)
            objective = (weights * values).sum() - self.compute_penalty()
            gradient = compute_flat_gradient(objective, [*self.parameters.tensors, points])
        in_parameters, in_points = gradient.tensor_split([len(self.parameters)])
        return in_parameters, (in_points.view_as(points) / weights[..., None]).to(points.dtype)
