"""`check`, which runs every check on a fit, and the `Verdict` that it returns."""

import textwrap
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyromix.evaluation import event_checks, findings, structure
from pyromix.evaluation.findings import CAUTION, FAIL, PASS, Finding
from pyromix.evaluation.forecasts import build_sampling_options, sample_subjects
from pyromix.evaluation.residuals import sample_residuals, select_changing_pixels, select_checked_columns
from pyromix.evaluation.sequential import forecast_next_visits
from pyromix.evaluation.user_checks import check_user_model
from pyromix.evaluation.visit_quality import check_visit_quality
from pyromix.individual.dataset import require_cohort
from pyromix.likelihoods import StudentT
from pyromix.likelihoods.serial_residuals import SerialResiduals
from pyromix.models import MixedModel
from pyromix.results import Fit, Posterior
lazy from pyromix.plots import checks, events, figures
lazy from pyromix.plots.figures import Figure

# Up to this ratio of training subjects to checked subjects, the draws are taken from `fit.posterior`.
_MAX_POSTERIOR_REUSE_RATIO = 4
_MAX_OMITTED_FRACTION = 0.05  # below it, correlated residuals of images are the decoder's own error
PLOT_KINDS = ("vpc", "npde", "residuals", "calibration", "incidence")


@dataclass(eq=False, repr=False)
class Verdict:
    """The checks of a fit.

    Attributes:
        findings: By check, its `status` ("pass", "caution" or "fail"), `message` and `remedy`.
        tables: The statistics behind them, by name.
        posterior: The posterior of the subjects that were checked.
        n_subjects: The number of subjects from which those were drawn.
    """

    posterior: Posterior
    n_subjects: int
    findings: dict[str, Finding] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether no check failed. There may be cautions."""
        return not self.failures

    @property
    def failures(self) -> list[str]:
        return [name for name, finding in self.findings.items() if finding.status == FAIL]

    @property
    def cautions(self) -> list[str]:
        return [name for name, finding in self.findings.items() if finding.status == CAUTION]

    @property
    def headline(self) -> str:
        total = len(self.findings)
        cautions = len(self.cautions)
        if self.failures:
            return f"Do not rely on this fit yet: {len(self.failures)} of {total} checks failed."
        if cautions:
            return f"Use this fit with care: none of {total} checks failed, and {cautions} raised a caution."
        return f"This fit passed all {total} checks."

    def to_frame(self) -> pd.DataFrame:
        """One row a check, the worst first."""
        ranked = sorted(self.findings.items(), key=lambda item: (FAIL, CAUTION, PASS).index(item[1].status))
        return pd.DataFrame({name: asdict(finding) for name, finding in ranked}).T.rename_axis("check")

    def plot(self, kind: str = "vpc", *, features: Any = None) -> Figure:
        """Draw "vpc" (the visual predictive check), "npde", "residuals", "calibration" or "incidence"."""
        if kind not in PLOT_KINDS or kind not in self.tables:
            available = [name for name in PLOT_KINDS if name in self.tables]
            raise ValueError(f"These checks have the plots {available}, and not {kind!r}.")
        table = self.tables[kind]
        if kind == "calibration":
            return checks.plot_calibration(table)
        if kind == "incidence":
            return events.plot_incidence(table)
        time_label = figures.get_time_label(require_cohort(self.posterior.draws.dataset).model.design)
        match kind:
            case "vpc":
                return checks.plot_vpc(table, features, time_label)
            case "npde":
                return checks.plot_npde(table, features, time_label)
            case _:
                return checks.plot_residuals(table, features)

    def brief(self) -> str:
        """The headline, and the checks that did not pass."""
        return self._format_text(self.to_frame().query("status != 'pass'"))

    def _format_text(self, table: pd.DataFrame) -> str:
        lines = [self.headline]
        for name, status, message, remedy in table.itertuples():
            text = f"{status.upper():<8} {name}: {message} {remedy}"
            lines.append(textwrap.fill(text, 110, subsequent_indent=" " * 9, break_on_hyphens=False))
        return "\n".join(lines)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._format_text(self.to_frame())

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            return f"<p><b>{escape(self.headline)}</b></p>{self.to_frame().to_html()}"


def check(
    fit: Fit, cohort: Any = None, *, seed: int | None = None, num_samples: int | None = None
) -> Verdict:
    """Check a fit against its data. A large cohort is checked on subjects drawn at random.

    Your own model is checked for convergence, sampling, shrinkage and the coverage of its simulations.

    Args:
        fit: Any fit.
        cohort: The subjects to check it on: held-out ones, or any for a loaded fit. By default, its own.
        seed: By default, the fit's.
        num_samples: The draws in each chain of the subjects' posteriors, as in `Fit.personalize`.
    """
    seed = fit.seed if seed is None else seed
    dataset = fit.get_dataset() if cohort is None else fit.get_dataset(cohort)
    budget = dataset.budget
    sample = dataset.cohort
    if sample is not None:
        sample = sample_subjects(sample, budget.check_values, seed, budget.min_check_subjects)
    if num_samples is not None:
        data = () if cohort is None and sample is dataset.cohort else (cohort if sample is None else sample,)
        posterior = fit.personalize(*data, seed=seed, num_samples=num_samples)
    elif cohort is None and sample is dataset.cohort:
        posterior = fit.posterior
    elif (
        cohort is None
        and dataset.cohort
        and sample
        and dataset.n_subjects <= _MAX_POSTERIOR_REUSE_RATIO * sample.n_subjects
    ):
        posterior = Posterior(
            fit.posterior.draws.select_subjects(dataset.cohort.locate(sample.subjects)), fit
        )
    elif sample is None:
        posterior = fit.personalize(cohort, seed=seed)
    else:
        posterior = fit.personalize(sample, seed=seed, **build_sampling_options(fit, budget.check_draws))

    verdict = Verdict(posterior, dataset.n_subjects)
    results = verdict.findings
    results["convergence"] = findings.assess_convergence(
        fit.converged, int(fit.history["iteration"].iloc[-1])
    )
    if posterior.effects:
        estimates = verdict.tables["shrinkage"] = structure.tabulate_shrinkage(posterior)
        if "mixed" in estimates:
            results["sampling"] = findings.assess_mixing(estimates)
        elif posterior.method == "variational":
            results["sampling"] = findings.assess_variational_posterior(posterior.pareto_k)
        if len(posterior.subjects) > 1:
            results["shrinkage"] = findings.assess_shrinkage(estimates)
        if posterior.unidentified_effects:
            results["progression"] = findings.describe_missing_progression()
    if isinstance(fit.model, MixedModel):
        _check_built_in_model(verdict, fit, seed)
    else:
        user_findings, tables = check_user_model(posterior.draws, seed)
        results |= user_findings
        verdict.tables |= tables
    if dataset.cohort is not None:
        results |= check_visit_quality(dataset.cohort)
    return verdict


def _check_built_in_model[Model: MixedModel](verdict: Verdict, fit: Fit[Model], seed: int) -> None:
    results = verdict.findings
    tables = verdict.tables
    model = fit.model
    cohort = require_cohort(verdict.posterior.draws.dataset).cohort
    rng = np.random.default_rng(seed)
    columns = select_checked_columns(cohort, rng)
    has_effects = bool(verdict.posterior.effects)
    df, large_intercepts = _describe_noise(model)

    tables["jacobian"] = structure.compute_jacobian_spectrum(verdict.posterior, rng)
    tables["weights"] = structure.compute_weight_ranks(model.decoder)
    if model.config.has_progression:  # otherwise the stage rightly changes nothing
        results["immersion"] = findings.assess_immersion(
            tables["jacobian"], tables["weights"], model.latent_dim
        )

    residuals = sample_residuals(verdict.posterior, columns, rng)
    tables |= {"residuals": residuals.to_frame(), "outliers": residuals.count_outliers()}
    results["tails"] = findings.assess_tails(tables["outliers"], df, model.design.is_image)
    omitted = None if model.decoder_error is None else residuals.compute_omitted_fraction(columns)
    is_decoder_error = omitted is not None and omitted < _MAX_OMITTED_FRACTION
    if is_decoder_error:
        results["dimensions"] = findings.describe_decoder_error(omitted or 0.0)
    elif len(columns) > 1 and has_effects:
        tables["pattern"] = residuals.compute_feature_dependence()
        results["dimensions"] = findings.assess_latent_dim(
            tables["pattern"], len(columns), model, large_intercepts
        )
    if not is_decoder_error and (correlation := residuals.compute_serial_correlation()):
        results["residuals"] = findings.assess_serial_correlation(*correlation, model)

    if model.design.is_image and model.design.has_time:
        columns = select_changing_pixels(verdict.posterior, rng)
    sequential = forecast_next_visits(fit, cohort, columns, seed)
    tables |= {
        "calibration": sequential.tabulate_calibration(),
        "npde": sequential.npde,
        "npde_summary": sequential.summarize_npde(),
    }
    tables["vpc"] = sequential.tabulate_predictive_check()
    results["calibration"] = findings.assess_forecast_intervals(tables["calibration"], model)
    results["npde"] = findings.assess_npde(tables["npde_summary"], model)
    results["vpc"] = findings.assess_predictive_check(tables["vpc"], model)

    has_events = model.events is not None
    if has_events and cohort.events is not None:
        tables["incidence"] = event_checks.tabulate_incidence(model, cohort, seed)
        results["incidence"] = event_checks.assess_incidence(tables["incidence"], model)
    if cohort.time is not None and cohort.n_visits > cohort.n_subjects:
        tables["dropout"] = structure.tabulate_dropout(cohort)
    results["missing values"] = findings.describe_missing_values(cohort, tables.get("dropout"), has_events)


def _describe_noise(model: MixedModel) -> tuple[pd.DataFrame, list[str]]:
    """The noise's degrees of freedom, and the features whose random intercept SD exceeds their noise SD."""
    measurements = model.measurements
    names = np.array(model.design.features or ["pixels"])
    is_learned = [isinstance(outcome, StudentT) and outcome.df is None for outcome in model.config.outcomes]
    large_intercepts = []
    with torch.no_grad():
        values = measurements.outcomes.get_degrees_of_freedom().cpu().numpy()
        if isinstance(measurements.residuals, SerialResiduals):
            is_large = (
                measurements.residuals.process.intercept_sd * measurements.outcomes.unit
                > measurements.noise_std
            )
            large_intercepts = names[is_large.cpu().numpy()].tolist()
    return pd.DataFrame({"value": values, "learned": is_learned}, names), large_intercepts
