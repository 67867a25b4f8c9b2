"""The functions of a numeric column that a formula may apply, with the knots that the training data set."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
lazy from formulaic.transforms import basis_spline, natural_cubic_spline

from pyromix.data.formulas import Factor
from pyromix.numerics.quantiles import compute_smoothed_quantiles

_ELEMENTWISE = {"log": np.log, "log2": np.log2, "log10": np.log10, "sqrt": np.sqrt}
_MIN_VALUES_PER_COLUMN = 5


@dataclass(frozen=True)
class Transform:
    """One column of `function`'s basis. It holds numbers only, none of which is one subject's value.

    Attributes:
        label: The column's name in results.
        typical: The rounded mean of the input. `poly` takes powers of the distance from it.
        degree: The exponent of a power, or the degree of a B-spline.
        knots: Those of a spline, including the two boundary knots.
        index: Which of a spline's basis functions this is, from 1.
    """

    function: str
    label: str
    typical: float
    degree: float = 1
    knots: list[float] | None = None
    index: int = 1

    def apply(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            result = self._compute(values)
        if (is_invalid := ~np.isfinite(result)).any():
            raise ValueError(f"{self.label} is undefined at {values[is_invalid][0]:g}: change the formula.")
        return result

    def _compute(self, values: np.ndarray) -> np.ndarray:
        if self.function in ("power", "poly"):
            return (values - self.typical * (self.function == "poly")) ** self.degree
        if self.knots is None:
            return _ELEMENTWISE[self.function](values)
        lower, *inner, upper = self.knots
        options: dict[str, Any] = {"knots": inner, "lower_bound": lower, "upper_bound": upper, "_state": {}}
        if self.function == "bs":
            return basis_spline(values, degree=int(self.degree), extrapolation="extend", **options)[
                self.index
            ]
        return natural_cubic_spline(values, **options)[self.index + 1]  # the first is left to the intercept


def fit_transforms(factor: Factor, values: np.ndarray) -> list[Transform]:
    """The columns of `factor`, given the training `values` of its input."""
    function, arguments = str(factor.function), factor.arguments
    digits = 1 - math.floor(math.log10(values.std()))
    typical = round(float(values.mean()), digits - 1)
    if function == "poly":
        degrees = range(1, arguments.get("degree", 1) + 1)
        return [Transform(function, f"{factor.text}[{degree}]", typical, degree) for degree in degrees]
    if function not in ("bs", "cr"):
        return [Transform(function, factor.text, typical, arguments.get("exponent", 1))]
    degree = arguments.get("degree", 3) if function == "bs" else 1
    count = arguments.get("df") or len(arguments["knots"]) + degree
    probabilities = torch.linspace(0, 1, count - degree + 2, device="cpu")
    knots = (
        compute_smoothed_quantiles(torch.tensor(values, device="cpu"), probabilities).numpy().round(digits)
    )
    if "knots" in arguments:
        knots[1:-1] = sorted(arguments["knots"])
    if (np.diff(knots) <= 0).any() or len(values) < _MIN_VALUES_PER_COLUMN * count:
        raise ValueError(
            f"{factor.text} needs distinct knots inside the data, and {_MIN_VALUES_PER_COLUMN} values for "
            f"each of its {count} columns. It has {len(values)}, and the knots {knots.tolist()}: lower df."
        )
    return [
        Transform(function, f"{factor.text}[{index}]", typical, degree, knots.tolist(), index)
        for index in range(1, count + 1)
    ]
