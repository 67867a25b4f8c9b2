"""Rendering of the report's template."""

import base64
import io
import warnings
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np

from pyromix import plots
from pyromix.data import atomic_path
from pyromix.evaluation.verdict import PLOT_KINDS, Verdict, check
from pyromix.exceptions import ExtrapolationWarning
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.numerics.intervals import get_tail_probabilities
from pyromix.plots.figures import Figure
from pyromix.prediction.subtypes import has_subtypes
from pyromix.report import tables
from pyromix.results import Fit
from pyromix.version import __version__

_MIN_DPI = 52  # below it, labels are unreadable, so a narrow screen scrolls


def write_report(
    fit: Fit, path: str | Path, cohort: Any = None, *, level: float = 0.95, num_samples: int | None = None
) -> Verdict:
    """Check a fit, write the report as one HTML file in place of any earlier one, and return the verdict.

    Unlike a saved model, the report shows subjects' IDs and measurements.

    Args:
        fit: Any fit.
        path: The file to write.
        cohort: The subjects to report on, which a loaded fit needs. By default, the training subjects.
        level: The probability of the intervals.
        num_samples: As in `evaluation.check`.
    """
    get_tail_probabilities(level)
    verdict = check(fit, cohort, num_samples=num_samples)
    posterior = verdict.posterior
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["cell"] = _format_cell
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
        figures = _draw_figures(fit, verdict, level)
    page = template.render(
        version=__version__,
        verdict=verdict,
        findings=verdict.to_frame(),
        tables=verdict.tables,
        structure=fit.structure,
        population=tables.tabulate_population(fit, level),
        covariates=tables.tabulate_covariates(fit, level),
        feature_effects=tables.tabulate_feature_effects(fit, level),
        treatment=fit.treatment_effects(level=level) if "arms" in figures else None,
        hazard_ratios=tables.tabulate_hazard_ratios(fit, level),
        has_events="events" in fit.structure,
        individuals=tables.tabulate_individuals(posterior, level),
        figures={name: _encode_figure(figure) for name, figure in figures.items()},
        widths={name: round(_MIN_DPI * figure.get_figwidth()) for name, figure in figures.items()},
        longitudinal=isinstance(fit.model, LongitudinalModel),
        cohort=posterior.draws.dataset.cohort,
        level=f"{100 * level:g}%",
    )
    with atomic_path(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
    return verdict


def _draw_figures(fit: Fit, verdict: Verdict, level: float) -> dict[str, Figure]:
    posterior = verdict.posterior
    model = fit.model
    figures = {"convergence": plots.convergence(fit)}
    if posterior.effects:
        figures["effects"] = plots.effects(posterior, level=level)
    if isinstance(model, LongitudinalModel):
        figures["curves"] = plots.curves(fit, sources=[], level=level)
        if model.n_sources:
            figures["sources"] = plots.curves(fit)
        if model.scores is not None:
            figures["scores"] = plots.curves(fit.scores, sources=[], level=level)
        if model.design.treatment:
            figures["arms"] = plots.plot_arms(fit, level=level)
    elif isinstance(model, MixedModel):
        figures["curves"] = plots.curves(fit)
    if isinstance(model, MixedModel):
        figures["subjects"] = plots.subjects(posterior, level=level)
    if has_subtypes(model):
        figures["subtypes"] = plots.plot_subtypes(fit, level=level)
    return figures | {kind: verdict.plot(kind) for kind in PLOT_KINDS if len(verdict.tables.get(kind, ()))}


def _format_cell(value: object) -> str:
    if not isinstance(value, float | np.floating):
        return str(value)
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if 1000 <= abs(float(value)) < 1e12 else f"{value:.3g}"


def _encode_figure(figure: Figure) -> str:
    """The figure as the data URL of an SVG image, whose text the browser draws in its own fonts."""
    buffer = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pyromix"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(
            buffer, format="svg", dpi=150, metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
