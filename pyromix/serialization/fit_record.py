"""Writing and reading all that a saved fit holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from torch import Tensor, nn

from pyromix.sampling import LiftedModel
from pyromix.sampling.encoder import Encoder
from pyromix.serialization.container import read_container, write_container
from pyromix.serialization.migrations import migrate
from pyromix.serialization.model_description import describe_model, rebuild_model
from pyromix.uncertainty import ParameterCovariance, PopulationPosterior

_SCALAR_FIELDS = ("method", "converged", "n_subjects", "seed", "guide")


@dataclass(frozen=True)
class FitRecord:
    """The fields of a `Fit` that are saved."""

    model: nn.Module
    method: str
    converged: bool
    history: pd.DataFrame
    n_subjects: int
    seed: int
    guide: str | None
    encoder: Encoder | None
    covariance: ParameterCovariance
    population_posterior: PopulationPosterior | None


def write_fit(record: FitRecord, path: str | Path) -> None:
    covariance = record.covariance
    fit = {name: getattr(record, name) for name in _SCALAR_FIELDS} | {
        "history": record.history.to_dict("list"),
        "covariance": {"names": covariance.names, "unknown": covariance.unknown},
        "encoder": record.encoder and record.encoder.sizes,
    }
    posterior = record.population_posterior
    groups: dict[str, Mapping[str, Tensor | None]] = {
        "model": record.model.state_dict(),
        "covariance": {
            name: getattr(covariance, name)
            for name in ("factor", "blocks", "block_entries", "between_factor", "model_factor")
        },
        "posterior": {}
        if posterior is None
        else {"factor": posterior.covariance.factor, "chains": posterior.chains, "offset": posterior.offset},
        "encoder": {} if record.encoder is None else record.encoder.state_dict(),
    }
    tensors = {
        f"{group}/{name}": value
        for group, members in groups.items()
        for name, value in members.items()
        if value is not None
    }
    write_container(path, describe_model(record.model) | {"fit": fit}, tensors)


def read_fit(path: str | Path, instance: nn.Module | None) -> FitRecord:
    """`instance` is a user's model, made as for the fit."""
    contents = read_container(Path(path))
    migrate(contents)
    groups: dict[str, dict[str, Tensor]] = {"model": {}}
    for key, value in contents.tensors.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = value
    model = rebuild_model(contents.description, instance, Path(path))
    try:
        if contents.description.get("has_population_sites"):
            model = LiftedModel.from_state(model, groups["model"])
        else:
            model.load_state_dict(groups["model"])
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"The model given is not made like the one saved in {path}: {cause}") from None
    fit = contents.description["fit"]
    encoder = Encoder(*fit["encoder"]) if fit["encoder"] else None
    if encoder is not None:
        encoder.load_state_dict(groups["encoder"])
    covariance = ParameterCovariance(**fit["covariance"] | groups["covariance"])
    posterior = None
    if (saved := groups.get("posterior")) is not None:
        posterior = PopulationPosterior(
            replace(covariance, factor=saved["factor"]), saved.get("chains"), saved.get("offset")
        )
    return FitRecord(
        model=model,
        history=pd.DataFrame(fit["history"]),
        encoder=encoder,
        covariance=covariance,
        population_posterior=posterior,
        **{name: fit[name] for name in _SCALAR_FIELDS},
    )
