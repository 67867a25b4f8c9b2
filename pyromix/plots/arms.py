"""The mean course of each arm of a trial, and its contrast with the control."""

from itertools import cycle
from typing import Any

import numpy as np

from pyromix.models import LongitudinalModel
from pyromix.numerics.intervals import get_student_multiplier
from pyromix.plots import figures
from pyromix.plots.figures import BLACK, GRAY, Figure
from pyromix.prediction.treatment_effects import compute_arm_curves, parse_horizon, require_treatment
from pyromix.results import Fit

_TIME_COUNT = 7


def plot_arms(fit: Fit, horizon: float | None = None, *, features: Any = None, level: float = 0.95) -> Figure:
    """Each arm's mean since the first visit, and below it each arm minus the control, with its interval.

    Args:
        fit: A fit of a cohort with `treatment=`.
        horizon: The last time to draw, as in `Fit.treatment_effects`.
        features: The features to draw. By default, up to six.
        level: The intervals' probability.
    """
    model = fit.model
    if not isinstance(model, LongitudinalModel):
        raise TypeError(f"Arms need a LongitudinalModel, and the fit is of a {type(model).__name__}.")
    require_treatment(model)
    design = model.design
    multiplier = get_student_multiplier(level, fit.n_subjects)
    horizon = parse_horizon(design, horizon)
    knots = np.minimum(np.multiply(model.config.onset_knots, design.time_scale.unit), horizon)
    times = np.union1d(np.linspace(0, horizon, _TIME_COUNT), knots)
    columns = figures.select_features(design.features, features)
    means, errors = compute_arm_curves(model, fit.covariance, times, fit.seed, columns)
    figure, axes = figures.create_grid(2, len(columns), (2.2, 1.7) if len(columns) > 1 else (4.4, 1.9))
    for index, (mean_axis, contrast_axis) in enumerate(axes.T):
        control, *others = means[..., index]
        mean_axis.plot(times, control, "--", color=BLACK, label=figures.truncate_text(design.arms[0]))
        contrast_axis.axhline(0, color=GRAY, linewidth=1)
        for arm, mean, error, color in zip(
            design.arms[1:], others, errors[..., index], cycle(figures.COLORS)
        ):
            contrast = mean - control
            limits = contrast - multiplier * error, contrast + multiplier * error
            mean_axis.plot(times, mean, color=color, label=figures.truncate_text(arm))
            contrast_axis.plot(times, contrast, color=color)
            contrast_axis.fill_between(times, *limits, color=color, alpha=0.2, linewidth=0)
        for axis, label in ((mean_axis, "mean"), (contrast_axis, "difference from control")):
            figures.set_title(axis, design.features[columns[index]])
            axis.set(xlabel="time since the first visit", ylabel=label if index == 0 else "")
    return figures.finalize_figure(figure)
