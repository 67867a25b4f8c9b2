"""The one loop that runs every fit: minibatches, phases, stopping and progress."""

import copy
import math
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyro
import torch
from torch import nn
from tqdm import tqdm

from pyromix.exceptions import ConvergenceWarning
from pyromix.individual import Dataset, create_dataset
from pyromix.individual.draws import join_minibatches
from pyromix.individual.groups import has_group_effects
from pyromix.inference import warm_start
from pyromix.inference.checkpoint import Checkpoint, compute_fingerprint
from pyromix.inference.decoder_error import fit_decoder_error
from pyromix.inference.exact_subtypes import build_normal_density, maximize_likelihood
from pyromix.inference.groups import finalize_group_sites, update_group_sites
from pyromix.inference.linear_normal import is_linear_normal, maximize_linear_normal
from pyromix.inference.parameters import ParameterVector
from pyromix.inference.pixel_effects import fit_pixel_effects
from pyromix.inference.rounds import run_round
from pyromix.inference.schedule import (
    EXACT,
    EXPLORE,
    ITERATIONS_PER_ROUND,
    MIN_WINDOW,
    SETTLE,
    WARM_START,
    Schedule,
)
from pyromix.inference.state import FitState, HistoryRow, MinibatchState
from pyromix.inference.subject_statistics import record_subject_statistics
from pyromix.inference.subtypes import sort_subtypes, start_subtypes
from pyromix.inference.treatment_trends import fit_treatment_trends
from pyromix.models import MixedModel
from pyromix.numerics.budget import clip_count
from pyromix.numerics.processes import ProcessGroup
from pyromix.numerics.rng import isolate_state, seed_generators
from pyromix.prediction.stacking_weights import fit_stacking
from pyromix.results.fit import Fit
from pyromix.results.training import Training
from pyromix.sampling import SubjectDensity
from pyromix.sampling.encoder import Encoder
from pyromix.uncertainty import ParameterCovariance

_TOLERANCE = 3e-4
_FINE_TUNING_TOLERANCE = 2e-3
_ADAM_TOLERANCE_RATIO = 10  # before a preconditioned phase, which is faster near the optimum
_FINAL_TOLERANCE = 1.0
_FINAL_TOLERANCE_PER_VALUE = 3e-5
_MAX_ITERATIONS = 2000
_FINE_TUNING_ROUND_VALUES = 200_000
_SUBJECTS_PER_STEP = 25
_TRACKED_QUANTITY_COUNT = 12


class Inference[Model: nn.Module]:
    """A way to fit a model. A back end supplies `iterate`.

    Args:
        model: A built-in model, or any PyroModule whose latent sites lie in a plate named "subjects".
            It is copied, and never changed.
        seed: The same seed gives the same fit.
        max_iterations: The limit on iterations. By default 2,000, or more for a cohort of many minibatches.
        tolerance: The gain in log likelihood for each observed value below which a phase ends.
        progress: Whether to show a progress bar. By default, it shows in a terminal or a notebook.
        device: Where to compute, such as "cuda". By default, where the model is.
        checkpoint: A file in which to keep the fit's state as it runs. If it exists, the fit resumes from it.
            It is deleted once the converged fit is saved.
    """

    name: str
    guide: str | None = None
    uses_closed_form = False  # for a linear mixed model with normal noise

    def __init__(
        self,
        model: Model,
        *,
        seed: int = 0,
        max_iterations: int | None = None,
        tolerance: float | None = None,
        progress: bool | None = None,
        device: str | torch.device | None = None,
        checkpoint: str | Path | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The model must be a PyroModule, such as LongitudinalModel(), not {model!r}.")
        if max_iterations is not None and max_iterations < 1:
            raise ValueError(f"max_iterations must be at least 1, not {max_iterations}.")
        self.model = model
        self.seed = int(seed)
        self.max_iterations = max_iterations
        self.tolerance = tolerance
        self.progress = progress
        self.device = None if device is None else torch.device(device)
        self.checkpoint = checkpoint
        if self.device is not None and self.device.type == "cuda":
            if not torch.cuda.is_available():
                raise ValueError("device='cuda' was requested, and torch finds no CUDA device.")
            torch.cuda.init()

    def fit(self, *args: Any, **kwargs: Any) -> Fit[Model]:
        """Fit a copy of the model to a cohort, or to the arguments of your own model."""
        with isolate_state(self.seed):
            state = self._initialize_state(
                create_dataset(copy.deepcopy(self.model), args, kwargs, is_fitted=False)
            )
            checkpoint = self._synchronize_ranks(state)
            with torch.no_grad():
                covariance = self._maximize(state, checkpoint)
                fit = self._build_fit(state, checkpoint)
        if covariance is not None:
            fit.covariance = covariance
        if checkpoint is not None and fit.converged:
            Checkpoint.returned_paths.add(checkpoint.path)
        if not fit.converged:
            warnings.warn(
                f"{self.name} did not converge in {state.schedule.iteration} iterations: "
                "raise max_iterations.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return fit

    def iterate(self, state: FitState, minibatch: MinibatchState, density: SubjectDensity) -> None:
        """One iteration on a minibatch, after the warm start."""
        raise NotImplementedError

    def get_phases(self, state: FitState) -> list[str]:
        return [WARM_START, EXPLORE, SETTLE]

    @property
    def can_precondition(self) -> bool:
        """Whether the back end's posteriors keep up with Newton steps on the parameters."""
        return True

    def get_encoder(self, state: FitState) -> Encoder | None:
        return None

    def get_settings(self) -> tuple[object, ...]:
        """What a checkpoint must share with a fit that resumes from it."""
        return self.name, self.guide, self.seed, self.tolerance

    def _initialize_state(self, dataset: Dataset) -> FitState:
        processes = ProcessGroup.join(self.device) if dataset.is_divisible else ProcessGroup()
        initialization = start_subtypes(dataset, dataset.initialize_model(self.device))
        if self.guide == "amortized" and has_group_effects(dataset):
            raise ValueError("guide='amortized' cannot read a subject's group: use guide='full' with group=.")
        if dataset.n_subjects < processes.size:
            raise ValueError(f"{processes.size} processes cannot share {dataset.n_subjects} subjects.")
        minibatches = [
            MinibatchState(
                indices, {name: values[indices] for name, values in initialization.latents.items()}
            )
            for indices in dataset.split_minibatches(processes.size)[processes.rank :: processes.size]
        ]
        _reject_global_parameters(dataset)
        parameters = ParameterVector(dataset.model, dataset.population.is_standardized, processes)
        default_tolerance = _FINE_TUNING_TOLERANCE if initialization.is_pretrained else _TOLERANCE
        schedule = Schedule(
            phases=[],
            tolerance=(default_tolerance if self.tolerance is None else self.tolerance) * dataset.n_values,
            max_iterations=self.max_iterations or max(_MAX_ITERATIONS, 200 * len(minibatches)),
            minibatch_count=len(minibatches),
        )
        state = FitState(dataset, initialization, parameters, minibatches, schedule)
        self.plan_rounds(state)
        return state

    def plan_rounds(self, state: FitState) -> None:
        schedule = state.schedule
        schedule.phases = self.get_phases(state)
        share = 1 / (len(state.minibatches) * state.processes.size)
        if state.initialization.is_pretrained:
            schedule.phases = schedule.phases[-1:]
            length = _FINE_TUNING_ROUND_VALUES / (share * state.dataset.n_values)
            schedule.round_length = clip_count(length, 1, ITERATIONS_PER_ROUND)
        elif len(state.minibatches) > 1:  # many steps on few subjects would fit those alone
            length = share * state.dataset.n_subjects / _SUBJECTS_PER_STEP
            schedule.round_length = clip_count(length, 1, ITERATIONS_PER_ROUND)
            schedule.min_window = 2 * MIN_WINDOW * ITERATIONS_PER_ROUND // schedule.round_length
        dataset = state.dataset
        is_dense = (
            dataset.population.supports_preconditioning
            and len(state.parameters) <= dataset.budget.max_dense_parameters
        )
        if self.can_precondition and is_dense and not state.initialization.is_pretrained:
            default = max(_FINAL_TOLERANCE, _FINAL_TOLERANCE_PER_VALUE * dataset.n_values)
            schedule.final_tolerance = default if self.tolerance is None else max(schedule.tolerance, 1e-9)
            schedule.tolerance *= 1 if self.tolerance is not None else _ADAM_TOLERANCE_RATIO
            schedule.add_pilot_phase()
        if schedule.max_iterations <= 2 * ITERATIONS_PER_ROUND:
            schedule.phases = [phase for phase in schedule.phases if phase != WARM_START]

    def _synchronize_ranks(self, state: FitState) -> Checkpoint | None:
        """Bring the state into step with the other processes, and with its checkpoint."""
        processes = state.processes
        if processes.size == 1 and self.checkpoint is None:
            return None
        fingerprint = compute_fingerprint(state, self.model, (*self.get_settings(), processes.size))
        if len(set(processes.gather(fingerprint))) > 1:
            raise ValueError("The processes share one fit, so each must pass the same data, model and seed.")
        if processes.size > 1:
            state.dataset.model.load_state_dict(processes.gather(state.dataset.model.state_dict())[0])
        if self.checkpoint is None:
            return None
        checkpoint = Checkpoint(self.checkpoint, state, fingerprint)
        checkpoint.resume()
        return checkpoint

    def _maximize(self, state: FitState, checkpoint: Checkpoint | None) -> ParameterCovariance | None:
        """Fit the parameters, exactly where that is possible. Returns their covariance if it came free."""
        record = partial(_record_exact_round, state)
        if self.uses_closed_form and is_linear_normal(state):
            return maximize_linear_normal(state, record)
        if (normal_density := build_normal_density(state)) is None:
            self._run_rounds(state, checkpoint)
        else:
            maximize_likelihood(state, normal_density, record)
        return None

    def _run_rounds(self, state: FitState, checkpoint: Checkpoint | None) -> None:
        schedule = state.schedule
        density = None
        is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        is_shown = (is_interactive if self.progress is None else self.progress) and state.processes.rank == 0
        with tqdm(
            desc=self.name, unit=" iterations", initial=schedule.iteration, disable=not is_shown
        ) as bar:
            while not schedule.is_finished:
                minibatch = state.minibatches[schedule.minibatch_index]
                phase = schedule.phase
                if update_group_sites(state) or density is None or len(state.minibatches) > 1:
                    density = state.dataset.build_density(minibatch.indices)
                seed_generators(
                    self.seed, schedule.round, state.processes.rank
                )  # so that a resumed fit draws the same
                iterate = warm_start.run_warm_iteration if phase == WARM_START else self.iterate
                objective = run_round(state, minibatch, density, iterate)
                _record_round(state, objective)
                if checkpoint is not None:
                    checkpoint.write_if_due()
                bar.set_postfix_str(f"{phase}, objective {objective:.6g}", refresh=False)
                bar.update(schedule.iteration - bar.n)

    def _build_fit(self, state: FitState, checkpoint: Checkpoint | None) -> Fit[Model]:
        seed_generators(self.seed, state.schedule.round, state.processes.rank)
        dataset = state.dataset
        encoder = self.get_encoder(state)
        if state.ascent is not None and state.ascent.iterates:
            state.parameters.set_values(state.ascent.compute_average())
        elif state.average is not None:
            state.parameters.set_values(state.average)
        sort_subtypes(dataset)
        dataset.population.apply_identifiability_constraints()
        local = [
            (
                m.indices,
                (m.laplace or dataset.find_modes(dataset.build_density(m.indices), rounds=1)).mean.cpu(),
            )
            for m in state.minibatches
        ]
        indices, means = zip(
            *(part for parts in state.processes.gather(local) for part in parts), strict=True
        )
        modes = join_minibatches([{"modes": mean} for mean in means], indices, 0)["modes"]
        modes = modes.to(state.parameters.tensors[0].device)
        with isolate_state(self.seed):  # the same in every process
            fit_treatment_trends(dataset, modes)
            dataset = finalize_group_sites(dataset, modes)
            fit_stacking(dataset, modes, self.seed, _get_inverse_information(state))
        with isolate_state(self.seed):
            record_subject_statistics(dataset, modes)
            fit_pixel_effects(dataset, modes)
            fit_decoder_error(dataset, modes, self.model, self.seed)
        errors = state.initialization.pretraining_errors
        return Fit(
            model=dataset.model,  # type: ignore[arg-type]
            method=self.name,
            converged=state.schedule.converged,
            history=pd.DataFrame(state.history),
            n_subjects=dataset.n_subjects,
            seed=self.seed,
            training=Training(dataset, modes, self, errors, checkpoint.path if checkpoint else None),
            guide=self.guide,
            encoder=encoder,
        )


def _get_inverse_information(state: FitState) -> ParameterCovariance | None:
    """The last phase's preconditioner. Sorting subtypes outdates it, and it leaves out groups' effects."""
    model = state.dataset.model
    if state.ascent is None or not isinstance(model, MixedModel):
        return None
    if model.subtypes is not None or model.config.group_count:
        return None
    names: dict[torch.Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    return ParameterCovariance(
        [names[tensor] for tensor in state.parameters.tensors], state.ascent.factor, []
    )


def _record_round(state: FitState, objective: float) -> None:
    schedule = state.schedule
    if schedule.phase == SETTLE and state.alternates_minibatches:
        # Later rounds weigh more, and no minibatch dominates.
        values = state.parameters.get_values()
        weight = 2 / (2 + len(schedule.objectives))
        state.average = values if state.average is None else state.average.lerp(values, weight)
    row = _build_history_row(state, schedule.phase, objective)
    loss = state.ascent.estimate_loss() if state.ascent and not state.ascent.pending else math.inf
    schedule.record(objective, loss)
    if state.ascent is not None and not schedule.objectives:  # the pilot phase has ended
        state.parameters.set_values(state.ascent.compute_average())
        state.ascent = None
    state.history.append(row | {"iteration": schedule.iteration})


def _record_exact_round(state: FitState, objective: float) -> None:
    state.history.append(_build_history_row(state, EXACT, objective))


def _build_history_row(state: FitState, phase: str, objective: float) -> HistoryRow:
    row: HistoryRow = {
        "iteration": state.schedule.iteration,
        "phase": phase,
        "objective": objective,
        "step_size": state.schedule.step_size,
    }
    for quantity in state.dataset.population.compute_quantities()[:_TRACKED_QUANTITY_COUNT]:
        row[f"{quantity.label} (parameter)" if quantity.label in row else quantity.label] = float(
            quantity.value
        )
    return row


def _reject_global_parameters(dataset: Dataset) -> None:
    if not isinstance(dataset.model, MixedModel):
        dataset.build_density(dataset.split_minibatches()[0])  # a run adds the parameters to the store
    own = set(dataset.model.parameters())
    for name, value in pyro.get_param_store().named_parameters():
        if value not in own:
            raise ValueError(f"pyro.param({name!r}) is global: declare it on the module, as a PyroParam.")
