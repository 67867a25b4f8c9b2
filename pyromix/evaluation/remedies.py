"""Advice for a failed check, limited to the settings that the model does not have already."""

from collections.abc import Iterable, Mapping

from pyromix.data.labels import find_names, format_list
from pyromix.decoders import Linear
from pyromix.models import LongitudinalModel, MixedModel, RandomSlopes, Regression
from pyromix.models.config import MAX_LATENT_DIM

_NO_REMEDY = "No setting is left to change: look for errors in the data, and read the intervals with care."


def suggest_latent_dim(model: MixedModel) -> str:
    """Empty if a further dimension could explain nothing."""
    if type(model) is Regression:
        return "Use a model with individual effects, such as RandomSlopes."
    limit = model.design.n_outputs + isinstance(model, LongitudinalModel)
    if model.latent_dim >= min(limit, MAX_LATENT_DIM):
        return ""
    return (
        f"Refit with a larger latent_dim, such as {model.latent_dim + 1}; "
        "choose_latent_dim (pyromix compare --dims) finds how large."
    )


def suggest_outcomes(model: MixedModel, features: Iterable[str] | None = None) -> str:
    """For those of `features`, by default all, whose outcome the user has not declared."""
    names = model.design.features
    declared = model.options.outcomes or {}
    if not isinstance(declared, Mapping) or model.options.space is not None or not names:
        return ""
    excluded = {names[index] for index in find_names(list(declared), names, "feature")}
    if not (
        undeclared := [name for name in (names if features is None else features) if name not in excluded]
    ):
        return ""
    return (
        f"Declare how {format_list(undeclared)} was measured: Bounded for a floor or a ceiling, Ordinal for "
        "a few levels, LogNormal for skewed positive values (outcomes=, or --outcome)."
    )


def suggest_serial_residuals(model: MixedModel) -> str:
    if isinstance(model, RandomSlopes):
        return "Use LongitudinalModel, whose residuals are serially correlated."
    if not isinstance(model, LongitudinalModel) or model.options.serial or model.options.published:
        return ""
    is_possible = not model.measurements.residuals.has_memory
    return "Give each feature a random intercept, with serial=True." if is_possible else ""


def suggest_decoder(model: MixedModel) -> str:
    return "Leave out decoder=, so that curves can bend." if type(model.decoder) is Linear else ""


def suggest_hazard(model: MixedModel) -> str:
    assert model.events is not None
    config = model.events.config
    changes = ["the spline baseline"] * (config.baseline != "spline") + ["the default terms"] * (
        not config.is_shrunk
    )
    return f"Use {' and '.join(changes)}." if changes else ""


def join_remedies(*remedies: str) -> str:
    """The remedies that apply, as alternatives."""
    first, *others = list(filter(None, remedies)) or [_NO_REMEDY]
    return " ".join([first, *(f"Or {text[0].lower()}{text[1:]}" for text in others)])


def suggest_changes(model: MixedModel, features: Iterable[str] | None = None) -> str:
    """For forecasts or simulations that miss the data of `features`."""
    return join_remedies(suggest_outcomes(model, features), suggest_latent_dim(model), suggest_decoder(model))
