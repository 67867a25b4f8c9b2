"""Quadrature rules for cumulative hazards, and the incidence that piecewise constant hazards imply."""

from functools import cache

import numpy as np
from numpy.polynomial import legendre
from torch import Tensor

_MIN_TOTAL_HAZARD = 1e-12


@cache
def get_gauss_rule(count: int, power: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on [0, 1], after the substitution t = s^`power`.

    A power of 2 integrates a Weibull hazard, whose derivative is unbounded at 0.
    """
    nodes, weights = legendre.leggauss(count)
    nodes = (nodes + 1) / 2
    return nodes**power, weights / 2 * power * nodes ** (power - 1)


@cache
def get_lobatto_nodes(count: int) -> np.ndarray:
    """Nodes on [0, 1] that include both ends, and between which polynomial interpolation is stable."""
    inner = legendre.Legendre.basis(count - 1).deriv().roots().real
    return np.concatenate([[0.0], (inner + 1) / 2, [1.0]])


def build_interpolation_matrix(nodes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(points, nodes), which maps values at `nodes` in [0, 1] to their polynomial's values at `points`."""
    at_points, at_nodes = (legendre.legvander(2 * x - 1, len(nodes) - 1) for x in (points, nodes))
    return at_points @ np.linalg.inv(at_nodes)


def compute_incidence_increments(hazards: Tensor) -> Tensor:
    """The probability of a first event in each interval, from cumulative hazards (..., intervals, causes)."""
    total = hazards.sum(-1, keepdim=True).clamp(min=_MIN_TOTAL_HAZARD)
    earlier = total.cumsum(-2).roll(1, -2)
    earlier[..., 0, :] = 0
    return (-earlier).exp() * -(-total).expm1() * (hazards / total)
