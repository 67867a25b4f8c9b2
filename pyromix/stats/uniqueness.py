"""The sufficient condition for a unique mean: the points lie in a small enough geodesic ball."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyromix.geometry import Manifold
from pyromix.geometry.arrays import Array, convert_like
from pyromix.geometry.functions import vector_norm
from pyromix.geometry.intrinsic import Intrinsic
from pyromix.stats.karcher import run_karcher_flow
from pyromix.stats.means import check_power
from pyromix.stats.sample import Sample, validate_sample


class Uniqueness(NamedTuple):
    """The outcome of `uniqueness_test`. False means "not proved": the mean is usually unique even so."""

    unique: bool
    radius: float
    limit: float
    center: Array

    def __bool__(self) -> bool:
        return self.unique


def uniqueness_radius(space: Intrinsic, p: float = 2) -> float:
    """½ min(injectivity radius, π/√κ), with κ the largest curvature; π/(2√κ) in its place for p < 2."""
    angle = math.pi if check_power(p) >= 2 else math.pi / 2
    conjugate_radius = angle / math.sqrt(space.max_curvature) if space.max_curvature > 0 else math.inf
    return min(space.injectivity_radius, conjugate_radius) / 2


def uniqueness_test(space: Manifold, points: Array, p: float = 2) -> Uniqueness:
    """Look for a ball around the points whose radius is under `uniqueness_radius`.

    For p = 2 each factor of a product has its own ball, and the one nearest its limit is reported. A median
    also needs points that do not lie on one geodesic, or an odd number of them.
    """
    sample = validate_sample(space, points, None)[0]
    factors = space.split_factors(sample.points) if p == 2 else [(space, sample.points)]
    balls = [_find_enclosing_ball(Sample(*factor, sample.weights)) for factor in factors]
    limits = [uniqueness_radius(factor, p) for factor, _ in factors]
    radius, limit = max(
        zip((radius for _, radius in balls), limits, strict=True),
        key=lambda pair: pair[0] / pair[1] if pair[1] else math.inf,
    )
    center = torch.cat([state for state, _ in balls])
    unique = radius < limit * (1 - 1e-12) and not (p == 1 and _is_median_degenerate(sample))
    return Uniqueness(unique, radius, limit, convert_like(space.decode(center), points))


def _is_median_degenerate(sample: Sample) -> bool:
    offsets = sample.compute_offsets(sample.points[0])
    _, singular_values, axes = torch.linalg.svd(offsets, full_matrices=False)
    if len(offsets) % 2 or (singular_values[1:] > 1e-10 * singular_values[0]).any():
        return False
    positions = (offsets @ axes[0]).sort().values
    return bool(
        positions[len(positions) // 2] - positions[len(positions) // 2 - 1] > 1e-10 * singular_values[0]
    )


def _find_enclosing_ball(sample: Sample, step_count: int = 300) -> tuple[Tensor, float]:
    """Approximate the smallest enclosing ball; the returned center and radius enclose all points."""
    space = sample.space
    state = best = run_karcher_flow(sample).state
    min_radius = math.inf
    for step in range(step_count):
        offsets = sample.compute_offsets(state)
        radius, farthest = vector_norm(offsets).max(0)
        if radius < min_radius:
            best = state
            min_radius = float(radius)
        state = space.step(state, offsets[farthest] / (step + 4))
    return best, min_radius
