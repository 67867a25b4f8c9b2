"""Affine spans, and barycentric subspace analysis."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pyromix import geometry, stats
from pyromix.stats.barycenters import Span
from pyromix.stats.flag_optimization import optimize_flag
from pyromix.stats.sample import validate_sample

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BSA = stats.BarycentricSubspaceAnalysis
WEIGHTS = np.array([[0.2, 0.3, 0.5], [1.3, -0.5, 0.2], [-0.4, -0.3, 1.7]])
VARIABLE_CURVATURE_SPACES = [
    geometry.SPD(2),
    geometry.KendallShapes(4),
    geometry.KendallShapes3D(5),
    geometry.Power(geometry.SE3(), 3),
]


def sample_points(space, n, spread=0.5, seed=0):
    return space.random_points(n, spread * np.linspace(1, 0.3, space.dim), seed=seed)


def test_flat_barycenters_are_affine_combinations():
    references = sample_points(geometry.Euclidean(4), 3)
    span = stats.AffineSpan(geometry.Euclidean(4), references)
    assert_allclose(span.barycenter(-7 * WEIGHTS), WEIGHTS @ references)
    with pytest.raises(ValueError, match="sum to zero"):
        span.barycenter([1, -1, 0])
    with pytest.raises(ValueError, match="affinely dependent"):
        stats.AffineSpan(geometry.Euclidean(4), references[[0, 1, 1]]).project(references)


def test_the_span_on_a_sphere_is_the_great_subsphere_with_known_weights():
    space = geometry.Sphere(4)
    references = sample_points(space, 3)
    others = sample_points(space, 20, spread=1.5, seed=1)
    span = stats.AffineSpan(space, references)
    points = space.project(WEIGHTS @ references)
    weights = WEIGHTS * np.sinc(space.dist(points[:, None], references) / np.pi)
    assert_allclose(span.weights(points), weights / weights.sum(1, keepdims=True))
    assert_allclose(span.barycenter(weights), points, atol=1e-10)
    assert_allclose(
        span.project(others), space.project(others @ np.linalg.pinv(references) @ references), atol=1e-10
    )
    assert span.contains(points).all()
    assert span.contains(points[0]).shape == span.index(points[0]).shape == ()
    assert not span.contains(others).any()


@pytest.mark.parametrize("space", VARIABLE_CURVATURE_SPACES, ids=repr)
def test_projection_where_curvature_varies(space):
    # In 3-D shape space, negative weights push the barycenter of distant references onto the cut locus.
    scale = 1 if space.is_locally_symmetric else 0.5
    references = sample_points(space, 3, 0.3 * scale)
    points = sample_points(space, 4, 0.2 * scale, seed=1)
    span = stats.AffineSpan(space, references)
    barycenters = span.barycenter(WEIGHTS)
    logs = space.to_coordinates(barycenters[:, None], space.log(barycenters[:, None], references))
    assert_allclose(np.einsum("nk,nkd->nd", WEIGHTS, logs), 0, atol=1e-10)
    assert_allclose(span.weights(barycenters), WEIGHTS, atol=1e-7)
    assert span.contains(span.project(points)).all()
    perturbed = (
        span.weights(points) + 1e-3 * np.array([[1, -1, 0], [-1, 1, 0], [0, 1, -1], [0, -1, 1]])[:, None]
    )
    assert (space.dist(span.barycenter(perturbed), points) > space.dist(span.project(points), points)).all()


@pytest.mark.parametrize("space", [geometry.Sphere(3), geometry.Hyperboloid(3)], ids=repr)
def test_the_hessian_has_its_closed_form(space):
    *references, x = sample_points(space, 4, 0.9)
    angles = space.dist(x, references)
    weights = WEIGHTS[1]
    if isinstance(space, geometry.Sphere):
        J = np.eye(4)
        transverse = angles / np.tan(angles)
        tangent = np.eye(4) - np.outer(x, x)
    else:
        J = np.diag([-1.0, 1, 1, 1])
        transverse = angles / np.tanh(angles)
        tangent = J + np.outer(J @ x, J @ x)
    radial = [np.outer(J @ u, J @ u) for u in space.log(x, references) / angles[:, None]]
    ambient = sum(w * (r + a * (tangent - r)) for w, r, a in zip(weights, radial, transverse, strict=True))
    frame = space.frame(x)
    assert_allclose(
        stats.AffineSpan(space, references).hessian(x, weights), frame @ ambient @ frame.T, atol=1e-13
    )


def test_index_distinguishes_minima_from_saddles():
    space = geometry.Sphere(2)
    references = sample_points(space, 3, 1.2)
    points = space.project(np.random.default_rng(0).normal(size=(60, 3)))
    span = stats.AffineSpan(space, references)
    index = span.index(points)
    weights = span.weights(points)
    angles = np.linspace(0, np.pi, 200)[:, None, None]
    steps = 1e-3 * np.concatenate([np.cos(angles), np.sin(angles)], -1)
    neighbors = (space.exp(points, space.from_coordinates(points, sign * steps)) for sign in (1, -1, 0))
    plus, minus, central = (
        (space.squared_dist(each[..., None, :], references) * weights).sum(-1) for each in neighbors
    )
    assert np.array_equal(index == 0, (plus + minus > 2 * central).all(0))
    assert 0 < (index == 0).mean() < 1


@pytest.mark.parametrize("method", ["bsa", "pbs", "fbs"])
def test_free_flags_are_the_pca_flag_in_flat_space(method):
    space = geometry.Euclidean(5)
    points = sample_points(space, 50) @ np.random.default_rng(0).normal(size=(5, 5))
    values, vectors = np.linalg.eigh(np.cov(points.T, bias=True))
    fit = BSA(space, 2, method).fit(points)
    assert_allclose(fit.accumulated_unexplained_variance_, values[::-1] @ np.minimum(np.arange(1, 6), 3))
    plane = vectors[:, -2:] @ vectors[:, -2:].T
    assert_allclose(fit.project(points), points.mean(0) + (points - points.mean(0)) @ plane, atol=1e-8)
    assert_allclose(fit.inverse_transform(fit.transform(points[:5])), fit.project(points[:5]), atol=1e-8)


def test_the_free_search_reaches_the_pca_flag_from_a_poor_start():
    space = geometry.Euclidean(4)
    points = sample_points(space, 50)
    sample = validate_sample(space, points, None)[0]
    _, cost, converged = optimize_flag(sample, sample.points[:3], [1, 2, 3], torch.ones(2).double(), 300)
    assert converged
    assert_allclose(cost, np.linalg.eigvalsh(np.cov(points.T, bias=True)) @ [3, 3, 2, 1])


def test_the_gradient_in_the_references_matches_differences():
    space = geometry.SPD(2)
    sample = validate_sample(space, sample_points(space, 8), None)[0]
    direction = torch.tensor(np.random.default_rng(0).normal(size=(2, 3)))

    def compute_cost(t):
        return Span(space, space.step(sample.points[:2], t * direction)).compute_unexplained_variance(sample)[
            0
        ]

    t = torch.zeros((), dtype=torch.float64, requires_grad=True)
    assert_allclose(
        torch.autograd.grad(compute_cost(t), t)[0],
        (compute_cost(1e-5) - compute_cost(-1e-5)) / 2e-5,
        rtol=1e-5,
    )


def test_free_flags_have_lower_cost_than_sample_limited_flags():
    space = geometry.SPD(2)
    points = sample_points(space, 10)
    free, limited = (BSA(space, 1, sample_limited=each).fit(points) for each in (False, True))
    exact = stats.PrincipalGeodesicAnalysis(space).fit(points).unexplained_variance_.sum()
    assert limited.exhaustive_
    assert free.accumulated_unexplained_variance_ < exact < limited.accumulated_unexplained_variance_


@pytest.mark.parametrize(
    "space", [geometry.Euclidean(4), geometry.Sphere(3), geometry.Hyperboloid(3)], ids=repr
)
def test_sample_limited_searches_equal_brute_force(space):
    points = sample_points(space, 12)
    cost = {
        frozenset(rows): space.squared_dist(
            stats.AffineSpan(space, points[list(rows)]).project(points), points
        ).mean()
        for size in (1, 2, 3)
        for rows in itertools.combinations(range(12), size)
    }
    profiles = [
        tuple(cost[frozenset(flag[:k])] for k in (1, 2, 3)) for flag in itertools.permutations(range(12), 3)
    ]
    expected = {
        "fbs": min(profiles),
        "pbs": min(profiles, key=lambda p: p[::-1]),
        "bsa": min(profiles, key=sum),
    }
    for method, profile in expected.items():
        fit = BSA(space, 2, method, sample_limited=True).fit(points)
        assert fit.exhaustive_
        assert_allclose(fit.unexplained_variance_, profile)
        assert_allclose(fit.references_, points[fit.indices_], atol=1e-14)


@pytest.mark.parametrize("method", ["bsa", "pbs"])
def test_exchange_search_approximates_exhaustive_search(method):
    space = geometry.Sphere(5)
    points = sample_points(space, 40)
    exhaustive, heuristic = (BSA(space, 2, method, True, limit).fit(points) for limit in (None, 100))
    assert (exhaustive.exhaustive_, heuristic.exhaustive_) == (True, False)
    part = slice(-1, None) if method == "pbs" else slice(None)
    assert_allclose(
        heuristic.unexplained_variance_[part].sum(), exhaustive.unexplained_variance_[part].sum(), rtol=0.02
    )


def test_repeated_points_are_never_both_references():
    space = geometry.Sphere(3)
    points = sample_points(space, 4).repeat(2, 0)
    assert len(set(BSA(space, 2, sample_limited=True).fit(points).indices_ // 2)) == 3
    for limited in (False, True):
        with pytest.raises(ValueError, match="fewer than 2 dimensions"):
            BSA(space, 2, sample_limited=limited).fit(points[:4])
