"""The rows of the summary that describe the baseline hazards."""

from pyromix.design import TimeScale
from pyromix.likelihoods.baseline_hazards import WeibullBaseline
from pyromix.likelihoods.events import EventModel
from pyromix.models.quantities import POSITIVE, Quantity


def compute_baseline_quantities(events: EventModel, scale: TimeScale) -> list[Quantity]:
    """By cause, the hazard at the mean visit time with every term at its center, and any Weibull shape."""
    baseline = events.baseline
    hazard = (
        baseline(baseline.build_basis(baseline.level.new_tensor(scale.mean_follow_up))).exp() / scale.unit
    )
    by_name = {"baseline hazard": hazard}
    if isinstance(baseline, WeibullBaseline):
        by_name["Weibull shape"] = baseline.shape
    return [
        Quantity(name, value, cause, POSITIVE)
        for name, values in by_name.items()
        for cause, value in zip(events.config.causes, values.unbind(), strict=True)
    ]
