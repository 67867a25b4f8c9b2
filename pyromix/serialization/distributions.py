"""Standard distributions as JSON, for the priors of a saved model."""

import pyro.distributions as dist
import torch
from torch.distributions import Distribution

from pyromix.serialization.container import Json

# Those whose constructor takes exactly the keys of `arg_constraints`.
_KINDS = (
    "Beta",
    "Cauchy",
    "Exponential",
    "Gamma",
    "HalfCauchy",
    "HalfNormal",
    "InverseGamma",
    "Laplace",
    "LogNormal",
    "Logistic",
    "Normal",
    "StudentT",
    "Weibull",
)


def describe_distribution(distribution: Distribution) -> Json | None:
    """None for a distribution that only an instance of the model can supply."""
    kind = type(distribution).__name__
    if kind not in _KINDS or type(distribution) not in (
        getattr(dist, kind),
        getattr(torch.distributions, kind, None),
    ):
        return None
    arguments = {name: getattr(distribution, name).tolist() for name in distribution.arg_constraints}
    return {"kind": kind, "arguments": arguments}


def rebuild_distribution(saved: Json) -> Distribution:
    if saved["kind"] not in _KINDS:
        raise ValueError(f"The file has a prior of the unknown kind {saved['kind']!r}.")
    arguments = {name: torch.tensor(value) for name, value in saved["arguments"].items()}
    return getattr(dist, saved["kind"])(**arguments)
