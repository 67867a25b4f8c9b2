"""Points of a manifold as a table of their normal coordinates, which is what a model of tables fits."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyromix.data import Cohort, Layout
from pyromix.data.cohort import as_cohort
from pyromix.data.schema import ChartLayout
from pyromix.numerics.linear_algebra import get_dominant_signs

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import
    from pyromix.geometry import Manifold

_POINTS_PER_AXIS = 10  # with fewer, a principal axis would fit the noise
_DECIMALS = 12  # so that a coordinate which only rounding errors change is seen to be constant


@dataclass(frozen=True, eq=False)
class Chart:
    """Normal coordinates of `space` at a central point, along the principal axes of the training points."""

    space: Manifold
    layout: ChartLayout

    @classmethod
    def from_cohort(cls, space: Manifold, cohort: Cohort) -> Chart:
        """The chart that `cohort` is already in, or else one that is centered on its points."""
        if "chart" in cohort.layout:
            return cls(space, cohort.layout["chart"])
        states = _encode_points(space, cohort)[0]
        base = space.decode(space.guess(states, states.new_full((len(states),), 1 / len(states))))
        offsets = space.offset(space.encode_checked(base), states)
        count = min(space.dim, len(offsets) // _POINTS_PER_AXIS)
        leading = torch.linalg.svd(offsets - offsets.mean(0), full_matrices=False).Vh[:count]
        axes = torch.linalg.qr(leading.T, mode="complete").Q.T
        axes = axes * get_dominant_signs(axes, 1)
        return cls(space, {"base": base.tolist(), "axes": axes.tolist(), "points": cohort.layout})

    @cached_property
    def _base(self) -> Tensor:
        return self.space.encode_checked(self.layout["base"])

    @cached_property
    def _axes(self) -> Tensor:
        return self._base.new_tensor(self.layout["axes"])

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the dimensions of one point."""
        return tuple(f"point_dim_{index}" for index in range(len(self.space.shape)))

    def compute_points(self, coordinates: Tensor | np.ndarray) -> np.ndarray:
        """(..., *space.shape) the points at `coordinates` (..., dim)."""
        offsets = torch.as_tensor(coordinates).to(self._base) @ self._axes
        return self.space.decode(self.space.step(self._base, offsets)).numpy(force=True)

    def convert_to_coordinates(self, data: Any) -> Cohort:
        """A cohort, DataFrame or array of points, as a cohort whose features are their coordinates."""
        fitted = self.layout["points"]
        cohort = Cohort.from_frame(data, like=fitted) if isinstance(data, pd.DataFrame) else as_cohort(data)
        if "chart" in cohort.layout:
            if cohort.layout["chart"] == self.layout:
                return cohort
            cohort = Chart.from_cohort(self.space, cohort).convert_to_points(cohort)
        if fitted["features"] and set(fitted["features"]) <= set(cohort.features or ()):
            cohort = cohort.subset(features=fitted["features"])
        states, is_measured = _encode_points(self.space, cohort)
        values = np.full((cohort.n_visits, self.space.dim), np.nan)
        values[is_measured] = (self.space.offset(self._base, states) @ self._axes.T).numpy().round(_DECIMALS)
        features = [f"axis {number}" for number in range(1, self.space.dim + 1)]
        layout: Layout = {**cohort.layout, "features": features, "shape": [len(features)], "channels": 0}
        return _replace_values(cohort, values, {**layout, "chart": self.layout})

    def convert_to_points(self, cohort: Cohort) -> Cohort:
        """The inverse of `convert_to_coordinates`, in the form of the training points."""
        fitted = self.layout["points"]
        values = np.full((cohort.n_visits, *fitted["shape"]), np.nan)
        is_measured = ~np.isnan(cohort.values).any(1)
        values[is_measured] = self.compute_points(cohort.values[is_measured]).reshape(-1, *fitted["shape"])
        layout: Layout = {**cohort.layout, "features": fitted["features"], "shape": fitted["shape"]}
        del layout["chart"]
        return _replace_values(cohort, values, layout)


def _encode_points(space: Manifold, cohort: Cohort) -> tuple[Tensor, np.ndarray]:
    """The states of the measured visits, and which visits those are."""
    is_flat = cohort.shape == (math.prod(space.shape),)
    if cohort.shape != space.shape and not is_flat:
        raise ValueError(
            f"A point of {space} has the shape {space.shape}, or {math.prod(space.shape)} columns in a "
            f"table, and these values have the shape {cohort.shape}."
        )
    if cohort.censoring is not None:
        raise ValueError(f"A point of {space} cannot have a censored entry such as <0.5.")
    is_missing = np.isnan(cohort.values).reshape(cohort.n_visits, -1)
    is_measured = ~is_missing.any(1)
    for row in np.flatnonzero(~is_measured & ~is_missing.all(1))[:1]:
        raise ValueError(
            f"A visit of subject {cohort.subjects[cohort.subject_index[row]]} lacks some of its entries: "
            f"a point of {space} must be whole, or entirely NaN."
        )
    points = cohort.values.reshape(-1, *space.shape).astype(float)
    # In the input's order, so that an error names the user's row.
    order = np.argsort(cohort.row_order, kind="stable")
    points[~is_measured] = space.origin
    states = space.encode_checked(points[order], "values")[np.argsort(order)]
    return states[torch.tensor(is_measured)], is_measured


def _replace_values(cohort: Cohort, values: np.ndarray, layout: Layout) -> Cohort:
    features = tuple(layout["features"] or ()) or None
    return replace(cohort, _source=values, features=features, channels=0, layout=layout)
