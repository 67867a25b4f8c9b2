"""A model's options and configuration as JSON, and the model that they rebuild."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path

from torch import nn

from pyromix.data.labels import find_names
from pyromix.decoders import Decoder
from pyromix.design import CodedColumn, Coding, Design, TimeScale
from pyromix.design.exposures import Exposure
from pyromix.likelihoods.hazard_config import Hazard, HazardConfig
from pyromix.likelihoods.outcomes import BUILT_IN_OUTCOMES, Outcome, Outcomes
from pyromix.models import BUILT_IN_MODELS, MixedModel
from pyromix.models.config import ModelConfig
from pyromix.models.core import BUILT_IN_OBSERVATIONS
from pyromix.models.population import get_user_module
from pyromix.sampling import LiftedModel
from pyromix.serialization.container import Json
from pyromix.serialization.distributions import describe_distribution, rebuild_distribution
from pyromix.serialization.spaces import describe_space, rebuild_space


def describe_model(model: nn.Module) -> Json:
    """`user_parts` names what only an instance of the model can supply."""
    name = type(get_user_module(model)).__name__
    is_built_in = type(model) in BUILT_IN_MODELS.values()
    description: Json = {"model": name, "user_parts": [] if is_built_in else [f"model ({name})"]}
    if not isinstance(model, MixedModel):
        return description | {"has_population_sites": isinstance(model, LiftedModel)}
    decoder = None
    if type(model.decoder) in Decoder.built_in.values():
        decoder = {"name": type(model.decoder).__name__, "config": model.decoder.config}
    else:
        description["user_parts"].append("decoder")
    score_outcomes = model.config.scores.outcomes if model.config.scores else ()
    if not all(map(_is_built_in, model.config.outcomes + score_outcomes)):
        description["user_parts"].append("outcome")
    if set(model.observations).difference(BUILT_IN_OBSERVATIONS):
        description["user_parts"].append("observation model")
    priors = {name: describe_distribution(prior) for name, prior in model.prior_overrides.items()}
    if None in priors.values():
        description["user_parts"].append("prior")
    space = model.options.space and describe_space(model.options.space)
    if model.options.space and space is None:
        description["user_parts"].append("space")
    return description | {
        "priors": priors,
        "decoder": decoder,
        "has_default_decoder": model.has_default_decoder,
        "options": _get_fields(model.options)
        | {"outcomes": _describe_outcomes(model.options.outcomes), "space": space},
        "config": _describe_config(model.config),
    }


def rebuild_model(description: Json, instance: nn.Module | None, path: Path) -> nn.Module:
    """A model with uninitialized parameters. `instance` is a user's model, made as for the fit."""
    if instance is None and description["user_parts"]:
        raise ValueError(
            f"{path} was fitted with your own {' and '.join(description['user_parts'])}: "
            "open it with load(path, model=instance)."
        )
    model = BUILT_IN_MODELS[description["model"]]() if instance is None else copy.deepcopy(instance)  # type: ignore[call-arg]
    if not isinstance(model, MixedModel) or "config" not in description:
        return model
    if description["decoder"] is not None:
        model.decoder = Decoder.built_in[description["decoder"]["name"]](**description["decoder"]["config"])
    elif model.has_default_decoder:
        raise ValueError(f"{path} was fitted with your own decoder: give the model that decoder=.")
    model.has_default_decoder = description["has_default_decoder"]
    overrides = {}
    for name, saved in description.get("priors", {}).items():
        if saved is None and name not in model.prior_overrides:
            raise ValueError(f"{path} was fitted with your own prior {name!r}: give the model those priors=.")
        overrides[name] = model.prior_overrides[name] if saved is None else rebuild_distribution(saved)
    model.prior_overrides = overrides
    config = _rebuild_config(description["config"], model.options.outcomes, path)
    options = {"hazard": None, "space": None} | description["options"]
    if "space" not in description["user_parts"]:
        options["space"] = options["space"] and rebuild_space(options["space"])
    elif model.options.space is None:
        raise ValueError(f"{path} was fitted with your own space: give the model that space=.")
    else:
        options["space"] = model.options.space
    options["hazard"] = options["hazard"] and Hazard(**options["hazard"])
    given = (
        model.options.outcomes
        if "outcome" in description["user_parts"]
        else _rebuild_outcomes(options["outcomes"])
    )
    if set(options) != set(_get_fields(model.options)):
        raise ValueError(
            f"{path} holds a {description['model']}, and the model given is a {type(model).__name__}."
        )
    model.options = replace(model.options, **options | {"outcomes": given})
    model.build(config)
    return model


def _describe_config(config: ModelConfig) -> Json:
    return _get_fields(config) | {
        "design": asdict(config.design),
        "outcomes": list(map(_describe_outcome, config.outcomes)),
        "scores": config.scores and _describe_config(config.scores),
    }


def _rebuild_config(saved: Json, given: Outcomes, path: Path) -> ModelConfig:
    design = _rebuild_design(saved["design"])
    outcomes = tuple(
        _rebuild_outcome(outcome) or _find_user_outcome(given, design, index, outcome, path)
        for index, outcome in enumerate(saved["outcomes"])
    )
    rebuilt: Json = {"design": design, "outcomes": outcomes, "fixed_effects": tuple(saved["fixed_effects"])}
    if hazard := saved.get("hazard"):
        rebuilt["hazard"] = HazardConfig(**hazard)
    if scores := saved.get("scores"):
        rebuilt["scores"] = _rebuild_config(scores, given, path)
    return ModelConfig(**saved | rebuilt)


def _get_fields(instance: object) -> Json:
    values = {field.name: getattr(instance, field.name) for field in fields(instance)}  # type: ignore[arg-type]
    return values | ({"hazard": asdict(values["hazard"])} if values["hazard"] else {})


def _is_built_in(outcome: Outcome) -> bool:
    return type(outcome) in BUILT_IN_OUTCOMES.values()


def _describe_outcome(outcome: Outcome) -> Json:
    return {"kind": type(outcome).__name__, "fields": asdict(outcome) if _is_built_in(outcome) else None}


def _describe_outcomes(outcomes: Outcomes) -> Json | None:
    if isinstance(outcomes, Mapping):
        return {"by_feature": {str(name): _describe_outcome(outcome) for name, outcome in outcomes.items()}}
    return None if outcomes is None else _describe_outcome(outcomes)


def _rebuild_outcome(saved: Json) -> Outcome | None:
    return None if saved["fields"] is None else BUILT_IN_OUTCOMES[saved["kind"]](**saved["fields"])


def _rebuild_outcomes(saved: Json | None) -> Outcomes:
    if saved is None or "by_feature" not in saved:
        return saved and _rebuild_outcome(saved)  # type: ignore[return-value]
    return {
        name: outcome for name, entry in saved["by_feature"].items() if (outcome := _rebuild_outcome(entry))
    }


def _find_user_outcome(outcomes: Outcomes, design: Design, index: int, saved: Json, path: Path) -> Outcome:
    if isinstance(outcomes, Mapping):
        indices = find_names(list(outcomes), design.features, "feature")
        outcomes = dict(zip(indices, outcomes.values(), strict=True)).get(index)
    if outcomes is None or type(outcomes).__name__ != saved["kind"]:
        raise ValueError(
            f"{path} was fitted with your own outcome {saved['kind']}: give the model those outcomes=."
        )
    return outcomes


def _rebuild_design(saved: Json) -> Design:
    covariates, predictors, treatment, hazard_covariates = (
        Coding(
            tuple(CodedColumn.from_fields(column) for column in saved.get(name, {"columns": ()})["columns"])
        )
        for name in ("covariates", "predictors", "treatment", "hazard_covariates")
    )
    exposures = tuple(Exposure(**exposure) for exposure in saved.get("exposures", ()))
    time_scale = TimeScale(**saved["time_scale"])
    return Design(
        saved["layout"],
        covariates,
        predictors,
        time_scale,
        saved["has_time"],
        treatment,
        hazard_covariates,
        exposures,
    )
