"""Bringing the contents of a file of any earlier format to the current one, a format at a time."""

import torch
from torch import Tensor

from pyromix.likelihoods.outcome_set import group_columns
from pyromix.likelihoods.outcomes import BUILT_IN_OUTCOMES
from pyromix.serialization.container import Contents, Json

_MEASUREMENTS = "observations.measurements"
_PROCESS_NAMES = {
    "active": "active",
    "log_level": "log_intercept_sd",
    "log_drift": "log_drift_sd",
    "log_return": "reversion_logit",
}
_FACTOR_NAMES = {"basis": "basis", "unit": "unit", "log_noise": "log_noise", "steps": "time_steps"}
_STACKING_NAMES = {
    "share": "share",
    "widening": "interval_scale",
    "lead": "ramp_time",
    "knots": "knots",
    "fixed": "fixed_effects",
    "residual": "log_residual_parameters",
    "covariance": "covariance",
}
_FORMAT_4_NAMES = {
    "root": "log_cholesky",
    "progression.log_spreads": "progression.log_sds",
    "likelihood.log_noise": f"{_MEASUREMENTS}.log_noise",
    "likelihood.sessions": f"{_MEASUREMENTS}.residuals.loadings",
    "likelihood.shifts": f"{_MEASUREMENTS}.fixed_effects.shifts.coefficients",
    "likelihood.trends": f"{_MEASUREMENTS}.fixed_effects.trends.coefficients",
    **{f"likelihood.serial.{a}": f"{_MEASUREMENTS}.residuals.process.{b}" for a, b in _PROCESS_NAMES.items()},
    **{
        f"likelihood.patterns.{a}": f"{_MEASUREMENTS}.residuals.factors.{b}" for a, b in _FACTOR_NAMES.items()
    },
    **{
        f"likelihood.patterns.serial.{a}": f"{_MEASUREMENTS}.residuals.factors.process.{b}"
        for a, b in _PROCESS_NAMES.items()
    },
    **{f"companion.{a}": f"stacking.{b}" for a, b in _STACKING_NAMES.items()},
}
_TIME_SCALE_NAMES = {"entry": "entry_mean", "elapsed": "elapsed_mean"}
_FORMAT_3_DEFAULT_DECODERS = (
    {"name": "MLP", "config": {"hidden": 16, "flexibility": 0.02}},
    {"name": "WarpedTemplate", "config": {"appearances": 8}},
    {"name": "Convolutional", "config": {"filters": 24}},
)


def migrate(contents: Contents) -> None:
    for step in (_migrate_from_1, _migrate_from_2, _migrate_from_3)[contents.format - 1 :]:
        step(contents)
        contents.format += 1


def _is_longitudinal(description: Json) -> bool:
    return "patterns" in description.get("spec", {})


def _migrate_from_1(contents: Contents) -> None:
    """Format 2 added the linear mixed model."""
    if _is_longitudinal(contents.description):
        contents.description["options"]["linear_share"] = 0
        contents.description["spec"]["companion"] = False


def _migrate_from_2(contents: Contents) -> None:
    """Format 3 added direct trends, and the origin of random slopes."""
    if contents.description["model"] == "RandomSlopes":
        contents.tensors["origin"] = torch.zeros(contents.description["spec"]["latent_dim"])


def _migrate_from_3(contents: Contents) -> None:
    """Format 4 has typed configuration, outcome families, and tensors in groups."""
    description = contents.description
    fit = description["fit"]
    extras = {
        name.removeprefix("fit/"): value
        for name, value in contents.tensors.items()
        if name.startswith("fit/")
    }
    tensors = {name: value for name, value in contents.tensors.items() if not name.startswith("fit/")}
    covariance = fit["covariance"] = fit.pop("uncertainty")
    factor = extras.pop("root")
    fit.setdefault("encoder", None)
    description["user_parts"] = [] if description.pop("built_in") else [f"model ({description['model']})"]
    if "spec" in description:
        # Each parameter's rows of the factor go through the same rearrangement as its entries.
        sizes = [tensors[name].numel() for name in covariance["names"]]
        rows = {
            name: part.T.reshape(factor.shape[1], *tensors[name].shape)
            for name, part in zip(covariance["names"], factor.split(sizes) if sizes else (), strict=True)
        }
        unknown = {name: tensors[name] for name in covariance["unknown"]}
        _describe_in_format_4(description, tensors)
        outcomes = description["config"]["outcomes"]
        tensors = _rearrange_tensors(tensors, outcomes)
        _add_format_4_tensors(tensors)
        rows = {name: part for name, part in _rearrange_tensors(rows, outcomes).items() if part.numel()}
        covariance["names"] = list(rows)
        covariance["unknown"] = list(_rearrange_tensors(unknown, outcomes))
        factor = torch.cat([part.reshape(len(part), -1).T for part in rows.values()]) if rows else factor
    contents.tensors = (
        {f"model/{name}": value for name, value in tensors.items()}
        | {f"encoder/{name}": value for name, value in extras.items()}
        | {"covariance/factor": factor}
    )


def _describe_in_format_4(description: Json, tensors: dict[str, Tensor]) -> None:
    is_longitudinal = _is_longitudinal(description)
    spec = description.pop("spec")
    outcomes = [{"kind": outcome.pop("kind"), "fields": outcome} for outcome in spec["outcomes"]]
    features = spec["layout"]["features"]
    time_scale = {_TIME_SCALE_NAMES.get(name, name): value for name, value in (spec["clock"] or {}).items()}
    description["config"] = {
        "design": {
            "layout": spec["layout"],
            "covariates": {"columns": list(map(_describe_column, spec["covariates"]))},
            "predictors": {"columns": list(map(_describe_column, spec["predictors"]))},
            "time_scale": time_scale,
            "has_time": bool(time_scale),
        },
        "latent_dim": spec["latent_dim"],
        "outcomes": outcomes,
        "has_serial_residuals": spec["serial"],
        "has_shared_noise": spec["shared_noise"],
        "factor_count": spec.get("patterns", 0),
        "fixed_effects": [name for name in ("shifts", "trends") if f"likelihood.{name}" in tensors],
        "has_stacking": spec.get("companion", False),
        "has_blended_forecasts": True,
    }
    # Format 3 does not say which choices were the user's. A refit keeps those that were no default.
    is_robust = (
        is_longitudinal and features and len(features) < 16 and not description["options"]["published"]
    )
    default = (
        {"kind": "StudentT", "fields": {"df": None, "varying": True}}
        if is_robust
        else {"kind": "Gaussian", "fields": {}}
    )
    given: Json | None = None
    if any(outcome != default for outcome in outcomes):
        pairs = zip(features or (), outcomes, strict=False)
        given = (
            {"by_feature": {name: outcome for name, outcome in pairs if outcome != default}}
            if features
            else outcomes[0]
        )
    description["options"]["outcomes"] = given
    description["options"] |= {"n_subtypes": 1, "membership": []}
    if "root" in tensors:  # RandomSlopes, or a subclass
        description["options"] |= {"random": None, "group_random": None}
    for_tables, for_sequences, for_pictures = _FORMAT_3_DEFAULT_DECODERS
    default_decoder = for_tables if features else for_sequences if is_longitudinal else for_pictures
    description["has_default_decoder"] = description["decoder"] == default_decoder
    if description["decoder"] is None:
        description["user_parts"].append("decoder")


def _add_format_4_tensors(tensors: dict[str, Tensor]) -> None:
    """Neutral values for what format 3 lacks."""
    if "progression.log_speed" in tensors:
        tensors["progression.fitted_stages"] = torch.tensor([-torch.inf, torch.inf])
    if (trends := tensors.get(f"{_MEASUREMENTS}.fixed_effects.trends.coefficients")) is not None:
        tensors[f"{_MEASUREMENTS}.fixed_effects.trends.direction"] = torch.zeros_like(trends[0])
    if (fixed_effects := tensors.get("stacking.fixed_effects")) is not None:
        tensors["stacking.error_factors"] = fixed_effects.new_zeros(0, *fixed_effects.shape)
    if "log_cholesky" in tensors:
        tensors["covariate_slopes"] = torch.zeros(0, len(tensors["origin"]))


def _describe_column(entry: Json) -> Json:
    kept = {name: entry[name] for name in ("name", "unit", "level", "levels")}
    return kept | {"center": entry["centre"], "binary_values": entry.get("pair")}


def _rearrange_tensors(tensors: dict[str, Tensor], outcomes: list[Json]) -> dict[str, Tensor]:
    """Rename the tensors, and split those with a last axis over all features among the outcome families."""
    tensors = dict(tensors)
    by_feature = {
        new: tensors.pop(f"likelihood.{old}")
        for old, new in (
            ("scales.centre", "center"),
            ("scales.unit", "unit"),
            ("scales.resolution", "resolution"),
            ("tails", "tail_weight"),
            ("growth_rate", "scale_slope"),
        )
        if f"likelihood.{old}" in tensors
    }
    gaps = {
        column: tensors.pop(f"likelihood.scales.log_gaps.{column}", None) for column in range(len(outcomes))
    }
    result = {_FORMAT_4_NAMES.get(name, name): value for name, value in tensors.items()}
    groups = group_columns([BUILT_IN_OUTCOMES[outcome["kind"]](**outcome["fields"]) for outcome in outcomes])
    for number, columns in enumerate(groups):
        names = {"center", "unit", "resolution"}
        if outcomes[columns[0]]["kind"] == "StudentT":
            is_varying = any(outcomes[column]["fields"]["varying"] for column in columns)
            names |= {"tail_weight", "scale_slope"} if is_varying else {"tail_weight"}
        prefix = f"{_MEASUREMENTS}.outcomes.families.{number}"
        result |= {
            f"{prefix}.{name}": value[..., columns] for name, value in by_feature.items() if name in names
        }
        if parts := [part for column in columns if (part := gaps[column]) is not None]:
            result[f"{prefix}.log_gaps"] = torch.stack(parts, -1)
    return result
