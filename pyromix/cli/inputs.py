"""Construction of the cohort, the model and the inference method from a command's options."""

from argparse import Namespace
from typing import Any

lazy import numpy as np

import pyromix as pmx
from pyromix.cli.arguments import DECODERS, MODELS, OUTCOMES, READER_OPTIONS
lazy from pyromix.data import Cohort, Layout
lazy from pyromix.data.labels import find_names


def read_training_data(options: Namespace) -> Cohort:
    if options.model == "longitudinal" and not (options.subject and options.time):
        raise ValueError(
            "The longitudinal model needs the columns --subject and --time; for one row per subject, "
            "use --model ppca."
        )
    return read_data(options)


def read_data(options: Namespace, like: Layout | None = None) -> Cohort:
    """Read the cohort in `options.data`. The layout `like` supplies the defaults of the options."""
    keywords = {name: value for name in READER_OPTIONS if (value := getattr(options, name)) is not None}
    keywords |= {name: True for name, value in keywords.items() if value == []}  # an option with no causes
    if options.data.suffix.lower() != ".npy":
        return pmx.read_cohort(options.data, like=like, **keywords)
    if extra := sorted(keywords.keys() - {"mask", "channels"}):
        raise ValueError(f"{extra[0]}= is for tables, and {options.data} is an array with a row per subject.")
    try:
        values = np.load(options.data)
    except ValueError, EOFError:
        raise ValueError(f"{options.data} is not a NumPy array of numbers, or is truncated.") from None
    defaults: dict[str, Any] = {"features": like["features"], "channels": like["channels"]} if like else {}
    return pmx.Cohort.from_arrays(values, **defaults | keywords)


def build_model(options: Namespace, cohort: Cohort) -> Any:
    decoder = options.decoder and getattr(pmx.decoders, DECODERS[options.decoder])()
    outcomes = parse_outcomes(options.outcome, cohort)
    return getattr(pmx, MODELS[options.model])(
        latent_dim=options.latent_dim,
        decoder=decoder,
        outcomes=outcomes,
        **_read_subtype_options(options),
        **_read_random_terms(options),
        **_build_hazard_keyword(options),
    )


def _read_random_terms(options: Namespace) -> dict[str, Any]:
    given = {name: value for name in ("random", "group_random") if (value := getattr(options, name, None))}
    if given and options.model != "slopes":
        raise ValueError("--random and --group-random need --model slopes.")
    return given


def _read_subtype_options(options: Namespace) -> dict[str, Any]:
    given = {name: value for name in ("n_subtypes", "membership") if (value := getattr(options, name, None))}
    if given and options.model in ("regression", "plda"):
        raise ValueError(f"--model {options.model} has no subtypes: use longitudinal, slopes or ppca.")
    return given


def _build_hazard_keyword(options: Namespace) -> dict[str, Any]:
    """The model's `hazard=`, if any of its options was given."""
    names = {"terms": "hazard_terms", "baseline": "baseline", "exclusive_covariates": "exclusive_covariates"}
    given = {keyword: value for keyword, name in names.items() if (value := getattr(options, name, None))}
    if given and options.model not in ("longitudinal", "slopes"):
        raise ValueError(f"--model {options.model} has no hazard: use --model longitudinal or slopes.")
    return {"hazard": pmx.Hazard(**given)} if given else {}


def build_method(options: Namespace, cohort: Cohort, name: str | None = None) -> Any:
    """Build the SAEM or SVI object that `options` describes. `name` overrides `options.method`."""
    settings = {key: getattr(options, key, None) for key in ("max_iterations", "device", "checkpoint")}
    return getattr(pmx, (name or options.method).upper())(
        build_model(options, cohort),
        seed=options.seed,
        **{key: value for key, value in settings.items() if value is not None},
    )


def parse_outcomes(texts: list[str], cohort: Cohort) -> Any:
    """Parse `texts` such as `MMSE=bounded:0:30` into the `outcomes` of a model."""
    outcome_by_name = {
        name: _parse_outcome(kind) for name, _, kind in (text.rpartition("=") for text in texts)
    }
    default_outcome = outcome_by_name.pop("", None)
    if not outcome_by_name or cohort.features is None:
        return outcome_by_name or default_outcome
    features = cohort.features
    matched_features = [features[i] for i in find_names(list(outcome_by_name), list(features), "feature")]
    return (dict.fromkeys(features, default_outcome) if default_outcome else {}) | dict(
        zip(matched_features, outcome_by_name.values(), strict=True)
    )


def _parse_outcome(text: str) -> Any:
    kind, *arguments = text.strip().split(":")
    kind = kind.lower()
    if kind not in OUTCOMES:
        raise ValueError(f"--outcome has no kind {kind!r}: use one of {', '.join(OUTCOMES)}.")
    outcome = getattr(pmx, OUTCOMES[kind])
    if kind in ("poisson", "negative-binomial"):
        return outcome(":".join(arguments) or None)
    argument_counts = {
        "gaussian": (0,),
        "lognormal": (0,),
        "student": (0, 1),
        "bounded": (2,),
        "rounded": (0, 2),
        "beta": (0, 2),
    }
    try:
        has_open_ends = kind in ("bounded", "rounded")
        numbers = [None if has_open_ends and not argument else float(argument) for argument in arguments]
    except ValueError:
        numbers = None
    if numbers is None or len(numbers) not in argument_counts.get(kind, (len(numbers),)):
        raise ValueError(
            f"--outcome cannot use the numbers of {text!r}: write as in MMSE=bounded:0:30, dose=bounded:0: "
            "(no ceiling), IST=student:4 or grade=ordinal:1:2:3."
        )
    if kind == "logit":
        return outcome(numbers or None, link="logit")
    return outcome(*numbers) if kind in argument_counts else outcome(numbers or None)
