"""What the data say of each subject."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
lazy import xarray as xr

from pyromix.individual import CohortDataset, SubjectDraws, create_dataset
from pyromix.individual.dataset import require_cohort
from pyromix.individual.groups import sum_by_group
from pyromix.individual.marginal import compute_marginal_draws
from pyromix.individual.pairing import pair_draws
from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.models.longitudinal import require_scores
from pyromix.models.quantities import Effect, split_effects
from pyromix.numerics.budget import clip_count
from pyromix.numerics.intervals import get_tail_probabilities
from pyromix.numerics.rng import isolate_state
from pyromix.prediction import event_risk, forecasts, staging, subtypes, threshold_crossing, user_models
from pyromix.prediction.deformation import compute_subject_deformations
from pyromix.prediction.group_effects import tabulate_group_effects
from pyromix.results.fitted_model import FittedModel
lazy from pyromix.results import export

_PAIRED_DRAW_LIMITS = (16, 100)
_NEW_SUBJECT_PAIRING_WORK = 3000  # draws times training subjects, as the population's variance falls as 1 / n
_LOG_LIKELIHOOD_DRAW_LIMITS = (100, 400)
_MIN_SCORE_DRAWS = 400


class Posterior:
    """Draws of each subject's latent variables. Effects and forecasts average over the population's draws.

    Attributes:
        draws: The draws given the fitted parameters.
        fit: The source of population draws. Without it, the population stays at its estimate.
    """

    def __init__(self, draws: SubjectDraws, fit: FittedModel | None = None) -> None:
        self.draws = draws
        self.fit = fit

    @cached_property
    def joint_draws(self) -> SubjectDraws:
        """The draws, each moved to a draw of the population parameters. They are computed on first use."""
        budget = self.draws.dataset.budget
        if self.fit is None or self.fit.n_subjects > budget.max_paired_subjects:
            return self.draws
        minimum, maximum = _PAIRED_DRAW_LIMITS
        if self.fit.get_modes(self.draws.dataset) is None:
            maximum = clip_count(_NEW_SUBJECT_PAIRING_WORK / self.fit.n_subjects, minimum, maximum)
        parameters = self._sample_parameters(
            budget.pairing_work, (minimum, maximum), self.draws.shape.numel()
        )
        return self.draws if parameters is None else pair_draws(self.draws, parameters, self.fit.n_subjects)

    @property
    def samples(self) -> dict[str, Tensor]:
        """Draws by site given the parameters of `model`, each of shape (chain, draw, subject, ...)."""
        return self.draws.samples

    @property
    def method(self) -> str:
        """One of "mcmc", "variational", and "mode", whose draws come from the Laplace approximation."""
        return self.draws.method

    @property
    def modes(self) -> dict[str, Tensor] | None:
        """For the method "mode", the modes by site, each of shape (subject, ...)."""
        return self.draws.modes or None

    @property
    def statistics(self) -> dict[str, Tensor]:
        """The sampler's statistics, each with a value for each subject."""
        return self.draws.statistics

    @property
    def model(self) -> nn.Module:
        """The fitted model."""
        return self.draws.dataset.model

    @property
    def subjects(self) -> pd.Index:
        """The subjects' IDs."""
        return self.draws.dataset.subjects

    @cached_property
    def scores(self) -> Posterior:
        """In a model of images and scores, the same posterior with methods that predict the scores."""
        dataset = require_cohort(self.draws.dataset)
        model = require_scores(dataset.model)
        assert dataset.cohort.scores is not None
        # Limits of scores are order statistics, and need more draws of the noise than images have.
        repeats = math.ceil(_MIN_SCORE_DRAWS / self.draws.shape.numel())
        samples = {name: torch.cat([values] * repeats, 1) for name, values in self.samples.items()}
        table = CohortDataset(model.build_score_model(), dataset.cohort.scores)
        return Posterior(replace(self.draws, dataset=table, samples=samples))

    @cached_property
    def effects(self) -> dict[str, np.ndarray]:
        """Draws of what `to_frame` reports, each of shape (chain, draw, subject)."""
        return _to_arrays(self._effect_draws)

    @property
    def unidentified_effects(self) -> list[str]:
        """The effects that the data do not determine, whose intervals in `to_frame` are unbounded."""
        return list(split_effects(effect for effect in self._effect_draws if not effect.is_identified))

    @cached_property
    def _effect_draws(self) -> list[Effect]:
        with self._isolate():
            return self.joint_draws.compute_effects()

    @cached_property
    def subtype_probabilities(self) -> pd.DataFrame:
        """Each subject's probability of each subtype. Columns are 1, 2, ..., the largest subtype first."""
        subtypes.require_subtypes(self.model)
        with self._isolate():
            return subtypes.compute_subtype_probabilities(self.joint_draws)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """One row a subject: each effect's median (or mode), `_sd`, `_lower` and `_upper`.

        For images, `extrapolated` marks the subjects beyond the fitted stages, whose intervals are wide.
        """
        low, high = get_tail_probabilities(level)
        with self._isolate():
            modes = _to_arrays(self.draws.dataset.compute_effects(self.modes, 0)) if self.modes else {}
        columns: dict[str, np.ndarray] = {}
        for name, chains in self.effects.items():
            draws = np.sort(chains.reshape(-1, chains.shape[-1]).T.copy())
            lower, median, upper = np.quantile(draws, [low, 0.5, high], axis=1).astype(float)
            columns |= {
                name: modes[name].astype(float) if modes else median,
                f"{name}_sd": draws.std(1, dtype=float),
                f"{name}_lower": lower,
                f"{name}_upper": upper,
            }
        unbounded = {
            name + suffix: value
            for name in self.unidentified_effects
            for suffix, value in (("_sd", np.inf), ("_lower", -np.inf), ("_upper", np.inf))
        }
        table = pd.DataFrame(columns | unbounded, index=self.subjects)
        if self.draws.lines is not None:
            with self._isolate():
                table["extrapolated"] = self.draws.lines.flag_extrapolated(self.draws.pool())
        if subtypes.has_subtypes(self.model):
            return table.join(subtypes.tabulate_assignments(self.subtype_probabilities))
        return table

    def group_effects(self, level: float = 0.95) -> pd.DataFrame:
        """Each group's deviations, by (effect, group): `estimate`, `sd`, `lower`, `upper`."""
        with self._isolate():
            return tabulate_group_effects(self.joint_draws, level)

    def predict(
        self,
        *args: Any,
        level: float = 0.95,
        interval: str = "measurement",
        site: str | None = None,
        **kwargs: Any,
    ) -> xr.Dataset:
        """For pairs of subject and time, the `estimate`, `lower` and `upper` (row, *feature shape).

        Args:
            *args: `subject`, an ID for each row or one for all, and `time`, likewise. With `time` alone,
                every subject at each time; with neither, the cohort's own visits. For your own model, its
                arguments for the same subjects, in which the observed values are placeholders.
            level: The interval's probability.
            interval: "measurement" for a new measurement, or "trajectory" to leave the noise out.
            site: For your own model with several observed sites, the one to predict.
            **kwargs: The same by name, and `predictors`: a table of them with a row for each prediction.
                In a model with `space=`, `as_coordinates=True` gives normal coordinates in place of points.
        """
        if not isinstance(self.draws.dataset, CohortDataset):
            values = self.sample_values(*args, interval=interval, site=site, **kwargs)
            return user_models.summarize_values(values, level)
        with self._isolate():
            return forecasts.predict_subjects(self.joint_draws, level, interval, *args, **kwargs)

    def sample_values(
        self, *args: Any, interval: str = "measurement", site: str | None = None, **kwargs: Any
    ) -> np.ndarray:
        """Predictive draws of shape (draw, row, *feature shape), for the arguments of `predict`."""
        dataset = self.draws.dataset
        with self._isolate():
            if isinstance(dataset, CohortDataset):
                return forecasts.sample_values(self.joint_draws, interval, *args, **kwargs)
            if args or kwargs:
                dataset = create_dataset(self.model, args, kwargs, is_fitted=True)
            observations = user_models.sample_observations(self.joint_draws, dataset)
        return user_models.select_site(observations, site, interval)

    def impute(self) -> np.ndarray:
        """The cohort's `values`, with each missing cell filled by its predictive mean."""
        with self._isolate():
            return forecasts.impute_values(self.joint_draws)

    def compute_deformation(self, subject: Any = None, time: Any = None) -> xr.Dataset:
        """The warp of the template, at the subjects' mean effects. The arguments are those of `predict`.

        `displacement` (row, *image shape, axis) leads from each pixel to its point of the template, in
        pixels. `jacobian` (row, *image shape) is the local area or volume as a multiple of the template's.
        """
        with self._isolate():
            return compute_subject_deformations(self.draws, subject, time)

    def stage(self, time: Any = None, level: float = 0.95) -> pd.DataFrame:
        """How far along each subject is: the time at which the typical subject has the same stage.

        Args:
            time: When to ask: one time, or one for each subject (a Series or dictionary by ID, or a list in
                the order of `subjects`). By default, each subject's last visit.
            level: The interval's probability.

        Returns:
            By ID: the `time` asked for, the median `estimate`, `lower` and `upper`.
        """
        with self._isolate():
            return staging.compute_stages(self.joint_draws, time, level)

    def crossing_probability(
        self,
        feature: str,
        threshold: float,
        horizons: Any,
        *,
        start: Any = None,
        direction: str | None = None,
    ) -> pd.DataFrame:
        """The probability that a feature's noise-free trajectory has reached a threshold by each horizon.

        A crossing counts at any time since the first visit, so the horizon 0 gives those who already have.
        In a model of events, it counts only before a terminal event such as death.

        Args:
            feature: The feature's name.
            threshold: A value in the feature's units.
            horizons: Lengths of time after `start`.
            start: Given like the `time` of `stage`. By default, each subject's last visit.
            direction: "above" or "below". By default, the way that the feature moves as subjects progress.

        Returns:
            A row for each subject and a column for each horizon.
        """
        with self._isolate():
            return threshold_crossing.compute_crossing_probability(
                self.joint_draws, feature, threshold, horizons, start, direction
            )

    def predict_event(self, horizon: Any, level: float = 0.95) -> xr.Dataset:
        """Each cause's cumulative incidence within each horizon, given the visits and survival so far.

        Args:
            horizon: Lengths of time after `start`, the last time at which a subject is known to be
                event-free. Without event columns, that is its last visit.
            level: The probability of the interval, which is for the subject's own risk.

        Returns:
            `estimate`, `lower` and `upper` by (subject, horizon, cause). They are NaN for a subject that has
            had its event, and so is not `at_risk`.
        """
        event_risk.require_events(self.model)
        with self._isolate():
            return event_risk.predict_event(self.joint_draws, horizon, level)

    @property
    def pareto_k(self) -> pd.Series:
        """For variational draws, the tail index of each subject's importance weights. Above 0.7 is poor."""
        if "pareto_k" not in self.statistics:
            raise ValueError(
                "Only variational draws have a Pareto k: check chains by R-hat, with to_arviz()."
            )
        return pd.Series(self.statistics["pareto_k"].cpu().numpy(), self.subjects, name="pareto_k")

    def sample_log_likelihood(self) -> np.ndarray | None:
        """(draw, subject or group) the marginal log likelihood under population draws, if there are any."""
        dataset = self.draws.dataset
        parameters = self._sample_parameters(dataset.budget.log_likelihood_work, _LOG_LIKELIHOOD_DRAW_LIMITS)
        if self.fit is None or parameters is None:
            return None
        values = compute_marginal_draws(dataset, parameters, self.draws.seed, self.fit.get_modes(dataset))
        return sum_by_group(dataset, values)[0]

    def to_arviz(self, *, log_likelihood: bool = True, use_priors: bool = True) -> xr.DataTree:
        """The draws of the subjects and of the population for ArviZ: a `DataTree`.

        The predictive groups keep about 100 draws; for large data fewer, and evenly spaced subjects.

        Args:
            log_likelihood: Whether to compute the group that `az.loo` needs. Only training subjects have it.
            use_priors: Whether the prior groups draw the parameters that have priors. If not, they hold new
                subjects of the fitted population.
        """
        is_training = self.fit is not None and self.fit.get_modes(self.draws.dataset) is not None
        values = self.sample_log_likelihood() if log_likelihood and is_training else None
        with self._isolate():
            return export.build_data_tree(self.joint_draws, values, use_priors)

    def _sample_parameters(
        self, work: float, limits: tuple[int, int], max_count: float = math.inf
    ) -> ParameterDraws | None:
        size = sum(values[0, 0, 0].numel() for values in self.samples.values())
        pair_count = clip_count(work / (self.draws.dataset.n_values * size), *limits) // 2
        return None if self.fit is None else self.fit.sample_parameters(int(min(2 * pair_count, max_count)))

    @contextmanager
    def _isolate(self) -> Iterator[None]:
        with isolate_state(self.draws.seed), torch.no_grad():
            yield

    def _format_headline(self) -> str:
        chain_count, draw_count = self.draws.shape
        draws = f"{chain_count} x {draw_count} draws"
        return f"Posterior of {len(self.subjects):,} subjects by {self.method}: {draws}"

    def __repr__(self) -> str:
        return f"{self._format_headline()}\n{self.to_frame()[list(self.effects)].round(3)!r}"

    def _repr_html_(self) -> str:
        table = self.to_frame().to_html(max_rows=10, float_format="{:.3g}".format)
        return f"<p>{self._format_headline()}</p>{table}"


def _to_arrays(effects: list[Effect]) -> dict[str, np.ndarray]:
    return {name: values.cpu().numpy() for name, values in split_effects(effects).items()}
