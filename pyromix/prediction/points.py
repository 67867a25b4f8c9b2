"""Predictions as points of a manifold."""

from collections.abc import Iterable
from typing import Any

import numpy as np
lazy import xarray as xr

from pyromix.design.charts import Chart
from pyromix.numerics.intervals import get_tail_probabilities
from pyromix.prediction.predictive import PredictiveChunk, check_interval


def collect_points(
    chart: Chart, chunks: Iterable[PredictiveChunk], labels: dict[str, Any], level: float, interval: str
) -> xr.Dataset:
    """The `estimate`, each entry's `lower` and `upper`, and the `radius` of the ball that holds `level`."""
    probabilities = get_tail_probabilities(level)
    check_interval(interval)
    row_count = len(next(iter(labels.values())))
    results = np.empty((3, row_count, *chart.space.shape))
    radius = np.empty(row_count)
    for chunk in chunks:
        estimate = results[0, chunk.rows] = chart.compute_points(chunk.point.compute_mean())
        draws = chart.compute_points(chunk.distribution.sample(interval))
        results[1:, chunk.rows] = np.quantile(draws, probabilities, axis=0)
        radius[chunk.rows] = np.quantile(chart.space.dist(estimate, draws), level, axis=0)
    variables = zip(("estimate", "lower", "upper"), results, strict=True)
    return xr.Dataset(
        {name: (("row", *chart.dims), values) for name, values in variables} | {"radius": (("row",), radius)},
        {name: ("row", values) for name, values in labels.items()},
        attrs={"level": level, "interval": interval},
    )
