"""Plots of a fit. Each returns a matplotlib Figure: show it in a notebook, or call its `savefig`."""

from pyromix.plots.arms import plot_arms
from pyromix.plots.events import plot_risk
from pyromix.plots.individuals import effects, subjects
from pyromix.plots.population import convergence, curves
from pyromix.plots.subtypes import plot_subtypes

__all__ = ["convergence", "curves", "effects", "plot_arms", "plot_risk", "plot_subtypes", "subjects"]
