"""The report's tables. Those of the findings leave out the sources, which have no meaning of their own."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyromix.models import LongitudinalModel, MixedModel, RandomSlopes, Regression
from pyromix.prediction.subtypes import has_subtypes
from pyromix.results import Fit, Posterior

_MAX_ROWS = 1000
_MAX_EFFECTS = 4
_MAX_EFFECT_FEATURES = 15
_RISK_DRAW_COUNT = 200
_INTERVAL_COLUMNS = ["estimate", "lower", "upper"]
_SOURCE_PATTERN = r"source_\d+"
_EFFECT_LABELS = {
    "time_shift": "delay, in units of time",
    "log_pace": "pace, as a ratio",
    "level": "difference at the first visit",
    "rate": "difference in change per unit time",
}


@dataclass(frozen=True)
class SplitTable:
    """The rows for the findings and for the technical section. Either is None if there are none."""

    findings: pd.DataFrame | None = None
    technical: pd.DataFrame | None = None

    @classmethod
    def from_mask(cls, table: pd.DataFrame, is_technical: np.ndarray) -> SplitTable:
        """An unbounded interval is no finding either."""
        is_technical = is_technical | np.isinf(table["upper"].to_numpy())
        return cls(*(table[rows] if rows.any() else None for rows in (~is_technical, is_technical)))


def tabulate_population(fit: Fit, level: float) -> SplitTable:
    """A longitudinal model's noise and own levels are technical. Another model's SDs are its results."""
    table = fit.summary(level).rename_axis("quantity")
    pattern = r"(?:noise|own|group SD of source) "
    is_technical = table.index.str.match(pattern) & isinstance(fit.model, LongitudinalModel)
    return SplitTable.from_mask(table, np.asarray(is_technical))


def tabulate_covariates(fit: Fit, level: float) -> SplitTable:
    model = fit.model
    if not (isinstance(model, MixedModel) and model.design.covariates and model.compute_covariate_effects()):
        return SplitTable()
    table = fit.covariate_effects(level=level)[[*_INTERVAL_COLUMNS, "reference"]]
    if isinstance(model, Regression):
        return SplitTable(table)
    effects = table.index.get_level_values("effect")
    table.loc[effects == "log_pace", _INTERVAL_COLUMNS] = np.exp(
        table[_INTERVAL_COLUMNS][effects == "log_pace"]
    )
    is_source = np.asarray(effects.str.fullmatch(_SOURCE_PATTERN))
    return SplitTable.from_mask(table.rename(index=_EFFECT_LABELS, level="effect"), is_source)


def tabulate_feature_effects(fit: Fit, level: float) -> pd.DataFrame | None:
    model = fit.model
    if not (isinstance(model, LongitudinalModel | RandomSlopes) and model.design.covariates):
        return None
    if not model.design.time_scale.elapsed_mean or not 0 < len(model.design.features) <= _MAX_EFFECT_FEATURES:
        return None
    table = fit.feature_effects(level)[_INTERVAL_COLUMNS].query("effect in ('level', 'rate')")
    return table.rename(index=_EFFECT_LABELS, level="effect")


def tabulate_hazard_ratios(fit: Fit, level: float) -> SplitTable:
    if not isinstance(fit.model, MixedModel) or fit.model.events is None:
        return SplitTable()
    table = fit.compute_hazard_ratios(level)[_INTERVAL_COLUMNS]
    terms = table.index.get_level_values("term")
    pattern = _SOURCE_PATTERN + ("" if fit.model.config.has_progression else "|stage|log_pace")
    return SplitTable.from_mask(table, np.asarray(terms.str.fullmatch(pattern)))


def tabulate_individuals(posterior: Posterior, level: float) -> pd.DataFrame:
    """The first subjects' first effects, each as its estimate and interval, and their risks."""
    table = posterior.to_frame(level).head(_MAX_ROWS)
    model = posterior.model
    columns = {}
    if has_subtypes(model):
        largest = posterior.subtype_probabilities.max(axis=1)
        columns["subtype"] = [f"{k} ({p:.0%})" for k, p in zip(table["subtype"], largest, strict=False)]
    names = list(posterior.effects)[:_MAX_EFFECTS]
    for name in (n for n in names if not (isinstance(model, LongitudinalModel) and n.startswith("source_"))):
        values = table[[name, f"{name}_lower", f"{name}_upper"]].to_numpy()
        heading = name.replace("_", " ")
        if name == "log_pace":
            values = np.exp(values)
            heading = "pace"
        if name in posterior.unidentified_effects:
            columns[heading] = ["not identified"] * len(table)
            continue
        digits = int(np.clip(2 - np.floor(np.log10(np.median(np.abs(values)) + 1e-12) + 0.5), 0, 6))
        columns[heading] = ["{:.{n}f} ({:.{n}f} to {:.{n}f})".format(*row, n=digits) for row in values]
    if isinstance(model, MixedModel) and model.events is not None:
        columns |= _format_risks(posterior, model.design.time_scale.elapsed_mean, len(table))
    if posterior.draws.lines is not None:
        columns["beyond the fitted stages"] = ["yes" * is_flagged for is_flagged in table["extrapolated"]]
    return pd.DataFrame(columns, index=table.index.astype(str).rename(table.index.name or "subject"))


def _format_risks(posterior: Posterior, horizon: float, count: int) -> dict[str, list[str]]:
    horizon = float(f"{horizon or 1.0:.1g}")
    draws = posterior.draws.select_subjects(np.arange(count)).thin(_RISK_DRAW_COUNT)
    risks = Posterior(draws).predict_event(horizon)["estimate"].isel(horizon=0).to_pandas()
    return {
        f"risk of {cause} within {horizon:g}": ["had an event" if np.isnan(p) else f"{p:.0%}" for p in column]
        for cause, column in risks.items()
    }
