"""The result of SAEM or SVI: a fitted population, and everything that follows from it."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn
lazy import xarray as xr

from pyromix.data import Cohort
from pyromix.design import Queries, parse_times
from pyromix.exceptions import ConvergenceWarning
from pyromix.individual.chunks import iterate_own_chunks
from pyromix.individual.groups import sum_by_group
from pyromix.individual.marginal import compute_marginal_table
from pyromix.individual.mixing import resample_low_ess_chains
from pyromix.individual.personalization import sample_posterior, sample_variational_posterior
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.models.longitudinal import require_scores
from pyromix.models.population import get_population
from pyromix.numerics.intervals import get_tail_probabilities
from pyromix.numerics.rng import isolate_state
from pyromix.prediction import (
    contrasts,
    learned_geometry,
    population,
    power,
    simulation,
    subtypes,
    user_models,
)
from pyromix.prediction.deformation import compute_deformations
from pyromix.prediction.feature_effects import tabulate_feature_effects
from pyromix.prediction.hazard_ratios import tabulate_hazard_ratios
from pyromix.prediction.treatment_effects import tabulate_treatment_effects
from pyromix.prediction.trial_simulation import STUDY_OPTIONS, Inclusion, StudyPlan, simulate_study
from pyromix.results.fitted_model import FittedModel
from pyromix.results.posterior import Posterior
from pyromix.results.summary import Summary, tabulate_chains, tabulate_quantities
from pyromix.serialization import FitRecord, read_fit, write_fit
from pyromix.uncertainty.exact import sample_exact_posterior
from pyromix.uncertainty.parameter_count import count_parameters
lazy from pyromix.geometry import LearnedManifold

_MAX_R_HAT = 1.05


class Fit[Model: nn.Module](FittedModel[Model]):
    """A fitted model.

    Attributes:
        model: The fitted copy of the model. With population-level sites, it wraps yours as `model.module`.
        method: "SAEM" or "SVI".
        converged: Whether the fit stopped by itself.
        history: One row for each round of iterations: its phase, the objective and the population quantities.
        n_subjects: The number of training subjects.
        seed: The seed of the fit, and the default of all that is drawn from it.
        guide: The guide of a variational fit.
    """

    @cached_property
    def posterior(self) -> Posterior:
        """The posterior of the training subjects, sampled on first use."""
        if self.training is None:
            raise ValueError(
                "A saved model holds no subjects: call `personalize(cohort)` for their posterior."
            )
        return self.personalize()

    @cached_property
    def scores(self) -> Fit[LongitudinalModel]:
        """In a model of images and scores, the population of the scores. It holds no subjects."""
        model = require_scores(self.model).build_score_model()
        fit = Fit(model, self.method, self.converged, self.history, self.n_subjects, self.seed)
        fit.population_posterior = None
        fit.covariance = self.covariance.select_shared(self.model, model)
        return fit

    def to_arviz(self, *, log_likelihood: bool = True, use_priors: bool = True) -> xr.DataTree:
        """The posterior of the population and the training subjects: see `Posterior.to_arviz`."""
        return self.posterior.to_arviz(log_likelihood=log_likelihood, use_priors=use_priors)

    def sample_exact_posterior(
        self,
        num_samples: int = 500,
        *,
        warmup_steps: int | None = None,
        num_chains: int = 4,
        seed: int | None = None,
    ) -> Fit[Model]:
        """A copy of this fit whose population draws come from MCMC over the population and subjects together.

        Its `summary` has `r_hat` and `ess`. It needs your own model, or a table with the `Linear` decoder.
        """
        dataset = self.get_dataset()
        assert self.training is not None
        seed = self.seed if seed is None else seed
        posterior, draws = sample_exact_posterior(
            dataset,
            self.training.modes,
            self.population_posterior,
            seed,
            num_chains,
            num_samples,
            warmup_steps,
        )
        exact = replace(self)
        exact.covariance = self.covariance
        exact.population_posterior = posterior
        exact.posterior = exact.personalize(method="mcmc", seed=seed)
        exact.posterior.joint_draws = draws
        if len(unmixed := exact.summary().query(f"r_hat > {_MAX_R_HAT}").index):
            message = f"R-hat exceeds {_MAX_R_HAT} for {list(unmixed)}: raise num_samples and warmup_steps."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return exact

    def personalize(
        self,
        *args: Any,
        method: str | None = None,
        num_samples: int | None = None,
        warmup_steps: int | None = None,
        num_chains: int = 4,
        seed: int | None = None,
        fixed_population: bool = False,
        **kwargs: Any,
    ) -> Posterior:
        """The posterior of any subjects. Their data do not change the population.

        Args:
            *args: A cohort, or the arguments of your own model. By default, the training subjects.
            method: "mcmc" for the full posterior, "variational" for a normal fitted by the ELBO, or
                "mode" for the mode with a Laplace approximation. By default, the fit's own kind.
            num_samples: Draws for each chain: 250, or fewer for large data. Variational draws are
                one chain of 1,000.
            warmup_steps: Draws discarded before them. By default, up to about 80.
            num_chains: The number of chains.
            seed: By default, the fit's.
            fixed_population: Hold the population at its estimate, instead of averaging over its draws.
            **kwargs: Keyword arguments of your own model.
        """
        dataset = self.get_dataset(*args, **kwargs)
        seed = self.seed if seed is None else seed
        start = self.get_modes(dataset)
        match method or ("mcmc" if self.guide is None else "variational"):
            case "variational":
                guide = self.guide or "full"
                draws = sample_variational_posterior(dataset, guide, self.encoder, num_samples, seed, start)
            case "mcmc" | "mode" as chosen:
                draws = sample_posterior(dataset, chosen, num_samples, warmup_steps, num_chains, seed, start)
                resample_low_ess_chains(draws)
            case _:
                raise ValueError(f"method must be 'mcmc', 'variational' or 'mode', not {method!r}.")
        return Posterior(draws, None if fixed_population else self)

    def personalize_in_chunks(self, cohort: Any, **options: Any) -> Iterator[tuple[int, Posterior]]:
        """Each chunk's index and posterior, so that memory does not grow with the cohort.

        Under `torchrun`, each process gets its share of the chunks. `options` are those of `personalize`.
        """
        whole = self._require(MixedModel).conform(cohort)
        for index, indices in iterate_own_chunks(whole):
            yield index, self.personalize(whole.subset(positions=indices), **options)

    def marginal_log_likelihood(
        self,
        *args: Any,
        num_samples: int | None = None,
        seed: int | None = None,
        return_error: bool = False,
        **kwargs: Any,
    ) -> Any:
        """A Series of each subject's log likelihood in the data's units, with its latents integrated out.

        Where subjects are nested in groups, it has an entry for each group.

        Args:
            *args: A cohort, or the arguments of your own model. By default, the training subjects.
            num_samples: Importance samples for each subject: 4,096, or fewer for large data.
            seed: By default, the fit's.
            return_error: Also return the Monte Carlo standard errors, as a second Series.
            **kwargs: Keyword arguments of your own model.
        """
        dataset = self.get_dataset(*args, **kwargs)
        seed = self.seed if seed is None else seed
        table = compute_marginal_table(dataset, num_samples, seed, self.get_modes(dataset))
        totals, labels = sum_by_group(dataset, np.stack([table["log_likelihood"], table["error"] ** 2]))
        table = pd.DataFrame({"log_likelihood": totals[0], "error": np.sqrt(totals[1])}, labels)
        return (table["log_likelihood"], table["error"]) if return_error else table["log_likelihood"]

    def compute_information_criteria(self) -> pd.Series:
        """`log_likelihood`, `n_parameters`, `aic` and `bic`, whose sample size is the number of subjects."""
        dataset = self.get_dataset()
        assert self.training is not None
        with self._isolate():
            count = count_parameters(dataset, self.training.modes)
        total = self.marginal_log_likelihood().sum()
        criteria = {"aic": 2 * count - 2 * total, "bic": math.log(self.n_subjects) * count - 2 * total}
        return pd.Series({"log_likelihood": total, "n_parameters": count} | criteria)

    def summary(self, level: float = 0.95) -> Summary:
        """Population quantities in the data's units, with `se`, `lower` and `upper`, and the structure."""
        get_tail_probabilities(level)
        posterior = vars(self).get("population_posterior")  # exact chains are never computed on first use
        with self._isolate():
            if posterior is None or posterior.chains is None:
                offset = self._get_mean_offset()
                table = tabulate_quantities(self.model, self.covariance, level, self.n_subjects, offset)
            else:
                table = tabulate_chains(self.model, self.covariance.names, posterior.chains, level)
            return Summary(table, self.structure)

    def covariate_effects(self, level: float = 0.95) -> pd.DataFrame:
        """The covariates' effects, indexed by (covariate, effect): `estimate`, `lower`, `upper` and `se`.

        An effect is per unit of a numeric covariate, or for a category such as `sex[M]` against the column
        `reference`. `depends_on_convention` marks those that rest on how stage and sources are told apart.
        """
        model = self._require(MixedModel)
        contrasts.require_covariates(model)
        with self._isolate():
            return contrasts.tabulate_covariate_effects(model, self.covariance, level, self.n_subjects)

    def feature_effects(self, level: float = 0.95) -> pd.DataFrame:
        """The covariates' effects on each feature in its own units, indexed by (covariate, feature, effect).

        `level` is the whole effect on the mean at entry. `rate` is that on its change per unit time, from
        entry to twice the mean time since entry. `direct_level` and `direct_rate` are the terms that bypass
        the latent variables, before any floor or ceiling.
        """
        model = self._require(MixedModel)
        contrasts.require_covariates(model)
        with self._isolate():
            return tabulate_feature_effects(model, self.covariance, level, self.n_subjects, self.seed)

    def treatment_effects(self, horizon: float | None = None, level: float = 0.95) -> pd.DataFrame:
        """Each arm against the control, by (arm, effect): `estimate`, `lower`, `upper`, `se` and `p_value`.

        The effects are `percent slowing`, `time saved` by `horizon`, and each feature's `difference in
        change` by then and `symptomatic effect`. A last row tests whether all features are slowed alike.

        Args:
            horizon: A time since the first visit. By default, twice its mean over the visits.
            level: The intervals' probability.
        """
        model = self._require(LongitudinalModel)
        with self._isolate():
            return tabulate_treatment_effects(
                model, self.covariance, horizon, level, self.n_subjects, self.seed
            )

    def compute_hazard_ratios(self, level: float = 0.95) -> pd.DataFrame:
        """By (cause, term), the hazard ratio for one unit of the term with the other terms held fixed.

        The columns are `estimate`, `lower`, `upper`, `log_estimate` and `log_se`.
        """
        model = self._require(MixedModel)
        with self._isolate():
            return tabulate_hazard_ratios(model, self.covariance, level, self.n_subjects)

    def contrast(
        self,
        time: Any,
        covariates_a: Mapping[str, Any],
        covariates_b: Mapping[str, Any],
        *,
        predictors: Any = None,
        level: float = 0.95,
        simultaneous: bool = False,
    ) -> xr.Dataset:
        """The population's curve for `covariates_a` minus that for `covariates_b`, in the data's units.

        It has `estimate`, `lower`, `upper` and `se`, of shape (row, *feature shape). The interval is that of
        the difference of the means, and comes from the uncertainty of the fit. With `simultaneous`, all the
        intervals hold together with probability `level` or more. Other arguments are as in `predict`.
        """
        model = self._require(MixedModel)
        if not model.design.treatment:
            contrasts.require_covariates(model)
        queries = Queries.for_population(model.design, time, predictors)
        groups = covariates_a, covariates_b
        return contrasts.compute_contrast(
            model, self.covariance, queries, groups, level, self.n_subjects, self.seed, simultaneous
        )

    @property
    def structure(self) -> dict[str, str]:
        """What was fitted and how it went, in words."""
        status = "converged" if self.converged else "DID NOT CONVERGE"
        iteration_count = int(self.history["iteration"].iloc[-1])
        method = self.method if self.guide is None else f"{self.method} ({self.guide} guide)"
        return get_population(self.model).describe() | {
            "fit": f"{method} on {self.n_subjects:,} subjects; {status} in {iteration_count} iterations"
        }

    @property
    def noise_std(self) -> Any:
        """The noise's SD in the data's units: a Series by feature, or one number for images."""
        model = self._require(MixedModel)
        with self._isolate():
            noise = model.measurements.noise_std.cpu().numpy()
        return (
            float(noise[0])
            if model.design.is_image
            else pd.Series(noise, model.design.features, name="noise_std")
        )

    def predict(
        self,
        *args: Any,
        level: float = 0.95,
        interval: str = "measurement",
        site: str | None = None,
        subtype: int | None = None,
        **kwargs: Any,
    ) -> xr.Dataset:
        """The population's curve: the mean over subjects at each time, with the interval that holds them.

        A built-in model takes `time`, `covariates` and `predictors`; covariates that are not given are at
        their mean. With `subtype`, the subjects are all of that subtype. The other arguments, and those of
        your own model, are as in `Posterior.predict`.
        """
        with self._isolate(), subtypes.select_subtype(self.model, subtype):
            if not isinstance(self.model, MixedModel):
                parameters = self.sample_parameters(user_models.PARAMETER_DRAW_COUNT)
                draws = user_models.sample_new_subjects(self.get_dataset(*args, **kwargs), parameters)
                values = user_models.sample_observations(draws, draws.dataset)
                return user_models.summarize_values(user_models.select_site(values, site, interval), level)
            parameters = self.sample_parameters(population.PARAMETER_DRAW_COUNT)
            return population.predict_curve(self.model, parameters, level, interval, *args, **kwargs)

    def predict_subtypes(
        self,
        time: Any = None,
        covariates: Mapping[str, Any] | None = None,
        *,
        predictors: Any = None,
        level: float = 0.95,
    ) -> xr.Dataset:
        """The curve of each subtype's typical subject, who enters at the mean time and has median effects.

        It has `estimate`, `lower`, `upper` and `se`, of shape (subtype, row, *feature shape). The interval
        comes from the uncertainty of the fit. Arguments are as in `predict`.
        """
        subtypes.require_subtypes(self.model)
        model = self._require(MixedModel)
        queries = Queries.for_population(model.design, time, predictors)
        with self._isolate():
            return subtypes.compute_subtype_curves(
                model, self.covariance, queries, covariates, level, self.n_subjects
            )

    def trajectory(
        self, time: Any, source: int | None = None, shift: float = 1.0, *, as_coordinates: bool = False
    ) -> xr.DataArray:
        """The mean geodesic Ψ_w(e₁t), or its parallel `shift` standard deviations along source 1, 2, ..."""
        with self._isolate():
            model = self._require(LongitudinalModel)
            return learned_geometry.compute_trajectory(model, time, source, shift, as_coordinates)

    def compute_deformation(self, time: Any) -> xr.Dataset:
        """The typical subject's deformation at each time: see `Posterior.compute_deformation`."""
        model = self._require(LongitudinalModel)
        times = parse_times(time)
        with self._isolate():
            return compute_deformations(model, model.compute_curve_positions(times), {"time": times})

    def simulate(
        self,
        *args: Any,
        seed: int | None = None,
        return_effects: bool = False,
        population: str = "estimate",
        **kwargs: Any,
    ) -> Any:
        """New subjects drawn from the model: a cohort, or for your own model its observed sites by name.

        Args:
            *args: `like`: a cohort whose visits, covariates and missing cells to copy, or a number of
                subjects, by default 100. For your own model its arguments, by default the training ones.
            seed: By default, the fit's.
            return_effects: Also return the subjects' true effects as a DataFrame, with a column for
                each site of a further observation model.
            population: The parameters: the "estimate", or one draw from the "posterior" or the "prior".
            **kwargs: For a number of subjects, `n_visits` (5, or 1 for a model without times) and
                `covariates` (each one's value: one for all, or one for each subject). Also `visits`,
                `slowing`, `dropout` and `inclusion`, as in `compute_power`; `slowing` adds two arms.
        """
        with self._isolate(seed):
            if isinstance(self.model, MixedModel) and STUDY_OPTIONS & set(kwargs):
                like = (kwargs.pop("like"),) if "like" in kwargs else ()
                run = partial(simulate_study, self.model, self._plan_study(**kwargs), *args, *like)
            elif isinstance(self.model, MixedModel):
                dataset = simulation.build_template(self.model, *args, **kwargs)
                run = partial(simulation.simulate_like, dataset)
            else:
                run = partial(user_models.simulate_arguments, self.get_dataset(*args, **kwargs))
            parameters = self._select_parameters(population)
            result = (
                run()
                if parameters is None
                else parameters.map_model(self.model, lambda _: run(), None, True)[0]
            )
        data = result.data
        if isinstance(data, Cohort) and (chart := self._require(MixedModel).chart) is not None:
            data = chart.convert_to_points(data)
        return (data, result.effects) if return_effects else data

    def compute_power(
        self,
        n_subjects: Any,
        slowing: float,
        visits: Any = None,
        *,
        dropout: float = 0.0,
        inclusion: Inclusion = None,
        covariates: Mapping[str, Any] | pd.DataFrame | None = None,
        feature: str | None = None,
        fast_fraction: float | None = 0.5,
        level: float = 0.95,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """The power of a two-arm trial in subjects like those of this natural-history fit.

        Args:
            n_subjects: The sample sizes, each over both arms.
            slowing: The fraction by which the treatment slows progression, such as 0.3.
            visits: The times since entry, from 0. By default, five over the fit's typical follow-up.
            dropout: The fraction of subjects who leave before the last visit, at a constant rate.
            inclusion: A condition on the first visit's features, time and covariates, such as
                "MMSE >= 20 and age < 85", or a function of a DataFrame of them.
            covariates: Their values, or a table of them to draw from. By default, the training subjects'.
            feature: The score of the linear mixed model. By default, the one with the most power.
            fast_fraction: The fraction of eligible subjects that an enriched trial enrolls, or None.
            level: One minus the two-sided significance level.
            seed: By default, the fit's.

        Returns:
            By sample size: the `power` of the test of slowing, the `linear_power` of a linear mixed model of
            one score, and the `enriched_power` with predicted fast progressors, each with its Monte Carlo
            error in `_se`. `attrs` has the `required_subjects` for 80% power, the `feature`, the
            `eligible_fraction`, and the `enrichment_rule`, which is valid as `inclusion`.
        """
        model = self._require(LongitudinalModel)
        seed = self.seed if seed is None else seed
        with self._isolate(seed):
            plan = self._plan_study(
                visits=visits, slowing=slowing, dropout=dropout, inclusion=inclusion, covariates=covariates
            )
            return power.compute_power(model, plan, n_subjects, feature, fast_fraction, level, seed)

    def _plan_study(self, **options: Any) -> StudyPlan:
        cohort = None if self.training is None else self.training.dataset.cohort
        return StudyPlan.from_options(self._require(MixedModel), cohort, **options)

    @cached_property
    def manifold(self) -> LearnedManifold:
        """The learned geometry: the latent space's Euclidean metric, pushed forward by Ψ_w."""
        return learned_geometry.build_manifold(self._require(MixedModel), self.seed)

    def save(self, path: str | Path, *, keep_checkpoint: bool = False) -> None:
        """Write the population model to one file. It holds no subject's ID or visits.

        The checkpoint of a converged fit is then deleted, unless `keep_checkpoint` is set.
        """
        subtypes.warn_of_small_subtypes(self.model, self.n_subjects)
        write_fit(FitRecord(**{field.name: getattr(self, field.name) for field in fields(FitRecord)}), path)
        if self.training is not None and self.converged and not keep_checkpoint:
            self.training.delete_checkpoint()

    def __repr__(self) -> str:
        return "Fit(" + "; ".join(f"{name}: {text}" for name, text in self.structure.items()) + ")"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def load(path: str | Path, model: nn.Module | None = None) -> Fit:
    """Open a saved fit. If its model, decoder or outcome is your own, pass an equivalent instance."""
    with isolate_state(0):
        saved = dict(vars(read_fit(path, model)))
    covariance = saved.pop("covariance")
    posterior = saved.pop("population_posterior")
    fit = Fit(**saved)
    fit.population_posterior = posterior
    fit.covariance = covariance
    return fit
