"""The table that `Fit.summary` returns: the population quantities with their standard errors."""

from html import escape
from operator import methodcaller
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor, nn

from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.models.population import get_population
from pyromix.models.quantities import POSITIVE
from pyromix.numerics.autodiff import flatten_tensors
from pyromix.numerics.intervals import (
    compute_bounded_interval,
    get_student_multiplier,
    get_tail_probabilities,
)
from pyromix.uncertainty import ParameterCovariance

_MIN_DIAGNOSTIC_DRAWS = 4  # in a chain


class Summary(pd.DataFrame):
    """A DataFrame of population quantities that prints the fit's `structure` above them."""

    _metadata: ClassVar[list[str]] = ["structure"]
    structure: dict[str, str]

    def __init__(self, table: Any, structure: dict[str, str]) -> None:
        super().__init__(table)
        self.structure = structure

    def __repr__(self) -> str:
        width = max(map(len, self.structure))
        lines = [f"{name:<{width}}  {text}" for name, text in self.structure.items()]
        return "\n".join([*lines, "", self.to_string(float_format="{:.4g}".format, max_rows=120)])

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th>{escape(k)}</th><td>{escape(v)}</td></tr>" for k, v in self.structure.items()
        )
        return f"<table>{rows}</table>" + self.to_html(float_format="{:.4g}".format, max_rows=120)


@torch.enable_grad()
def tabulate_quantities(
    model: nn.Module,
    covariance: ParameterCovariance,
    level: float,
    n_subjects: int,
    offset: Tensor | None = None,
) -> pd.DataFrame:
    """Each quantity's `estimate`, `se`, `lower` and `upper`, by the delta method on its unbounded scale.

    The interval of an SD is centered on its value at the parameters plus `offset`.
    """
    rows = {}
    centers = {} if offset is None else _compute_shifted_sds(model, covariance.names, offset)
    for quantity in get_population(model).compute_quantities():
        estimate = quantity.value.item()
        propagate = methodcaller("propagate_by_gradient", model, quantity.value, strict=True)
        error, unit_count = map(float, covariance.compute_errors(model, n_subjects, propagate))
        multiplier = get_student_multiplier(level, unit_count)
        lower, upper = compute_bounded_interval(estimate, error, multiplier, quantity.bounds)
        ratio = centers[quantity.label] / estimate if quantity.label in centers and estimate else 1.0
        rows[quantity.label] = [estimate, error, min(ratio * lower, estimate), max(ratio * upper, estimate)]
    table = pd.DataFrame.from_dict(rows, "index", columns=["estimate", "se", "lower", "upper"])
    return _unbound_unidentified(table, model)


def _compute_shifted_sds(model: nn.Module, names: list[str], offset: Tensor) -> dict[str, float]:
    def read_sds(_: int) -> dict[str, float]:
        quantities = get_population(model).compute_quantities()
        return {
            quantity.label: float(quantity.value) for quantity in quantities if quantity.bounds is POSITIVE
        }

    estimate = flatten_tensors(model.get_parameter(name) for name in names).detach().cpu()
    return ParameterDraws(names, (estimate + offset)[None]).map_model(model, read_sds)[0]


def _unbound_unidentified(table: pd.DataFrame, model: nn.Module) -> pd.DataFrame:
    for quantity in get_population(model).compute_quantities():
        if not quantity.is_identified:
            table.loc[quantity.label, ["se", "lower", "upper"]] = [np.inf, *quantity.bounds]
    return table


def tabulate_chains(model: nn.Module, names: list[str], chains: Tensor, level: float) -> pd.DataFrame:
    """The same from `chains` (chain, draw, entries) of the parameters `names`, with `r_hat` and `ess`.

    The diagnostics are those of the quantities' ranks, since raw parameters may be unidentified.
    """
    population = get_population(model)

    def read_quantities(_: int) -> list[float]:
        return [float(quantity.value) for quantity in population.compute_quantities()]

    parameters = ParameterDraws(names, chains.flatten(0, 1), is_local=False)
    values = np.array(parameters.map_model(model, read_quantities, use_conventions=True))
    estimate, lower, upper = np.quantile(values, [0.5, *get_tail_probabilities(level)], axis=0)
    table = pd.DataFrame(
        {
            "estimate": estimate,
            "se": values.std(0),
            "lower": lower,
            "upper": upper,
            "r_hat": np.nan,
            "ess": np.nan,
        },
        [quantity.label for quantity in population.compute_quantities()],
    )
    if chains.shape[1] >= _MIN_DIAGNOSTIC_DRAWS:
        ranks = torch.tensor(pd.DataFrame(values).rank().to_numpy() / (len(values) + 1))
        scores = torch.special.ndtri(ranks).reshape(*chains.shape[:2], -1)
        varies = np.ptp(values, axis=0) > 0
        table.loc[varies, "r_hat"] = split_gelman_rubin(scores[..., varies]).numpy()
        table.loc[varies, "ess"] = effective_sample_size(scores[..., varies]).numpy()
    return _unbound_unidentified(table, model)
