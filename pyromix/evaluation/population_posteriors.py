"""The population posteriors after SAEM and after SVI, against the exact sampler."""

from collections.abc import Hashable, Mapping
from typing import Any

import pandas as pd
from torch import nn

from pyromix.inference import SAEM, SVI
from pyromix.results import Fit


def compare_population_posteriors(
    model: nn.Module, /, *args: Any, num_samples: int = 500, seed: int = 0, **kwargs: Any
) -> pd.DataFrame:
    """By method and quantity, the summary of SAEM, of SVI and of the exact sampler.

    `bias` is the estimate's distance from the exact median in exact posterior SDs, and `width_ratio` the
    length of the 95% interval over the exact one's.

    Args:
        model: Your own model, or a built-in one with the `Linear` decoder.
        *args: The arguments of `fit`, as are `kwargs`.
        num_samples: The exact sampler's draws in each chain.
        seed: The seed of every method.
    """
    fits: dict[Hashable, Fit] = {
        kind.name: kind(model, seed=seed, progress=False).fit(*args, **kwargs) for kind in (SAEM, SVI)
    }
    return compare_with_exact_sampler(fits, num_samples)


def compare_with_exact_sampler(fits: Mapping[Hashable, Fit], num_samples: int = 500) -> pd.DataFrame:
    """The table of `compare_population_posteriors` for fits of one model. The first starts the sampler."""
    fits = {**fits, "exact": next(iter(fits.values())).sample_exact_posterior(num_samples)}
    summaries = {name: pd.DataFrame(fit.summary()) for name, fit in fits.items()}
    exact = summaries["exact"]
    tables = {
        name: table.assign(
            bias=(table["estimate"] - exact["estimate"]) / exact["se"],
            width_ratio=(table["upper"] - table["lower"]) / (exact["upper"] - exact["lower"]),
        )
        for name, table in summaries.items()
    }
    return pd.concat(tables, names=["method", "quantity"])
