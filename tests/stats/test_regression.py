"""Geodesic regression."""

import math

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

from pyromix import geometry, stats

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SPACES = [
    geometry.Sphere(2),
    geometry.Hyperboloid(2),
    geometry.SPD(2),
    geometry.SE3(),
    geometry.KendallShapes(4),
    geometry.KendallShapes3D(6),
]


def create_geodesic(space, times):
    base = space.random_points(1, seed=1)[0]
    velocity = np.linspace(1, -0.5, space.dim) / math.sqrt(space.dim)
    return base, velocity, space.exp(base, space.from_coordinates(base, np.outer(times, velocity)))


def test_flat_space_gives_least_squares():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 2)) * [1, 100] + 2000
    y = rng.normal(size=(30, 3))
    weights = rng.uniform(size=30)
    actual = stats.GeodesicRegression(geometry.Euclidean(3)).fit(X, y, weights)
    expected = LinearRegression().fit(X, y, weights)
    assert_allclose(actual.coef_, expected.coef_.T)
    assert_allclose(actual.intercept_, expected.intercept_)
    assert_allclose(actual.predict(X), expected.predict(X), atol=1e-10)
    assert_allclose(actual.score(X, y, weights), actual.r2_)


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_noise_free_geodesic_is_recovered(space):
    times = np.linspace(0.2, 1.5, 9)
    base, velocity, points = create_geodesic(space, times)
    fit = stats.GeodesicRegression(space).fit(times, points)
    assert space.dist(fit.intercept_, base) < 1e-7
    assert_allclose(space.norm(fit.intercept_, fit.coef_), np.linalg.norm(velocity))
    assert space.dist(fit.predict(times), points).max() < 1e-7


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_residual_matches_scipy_least_squares(space):
    times = np.linspace(-1, 1, 25)
    base, velocity, noise_free = create_geodesic(space, times)
    points = space.random_points(1, 0.15, around=noise_free)[0]

    def compute_residuals(parameters):
        start = space.exp(base, space.from_coordinates(base, parameters[: space.dim]))
        fitted = space.exp(start, space.from_coordinates(start, np.outer(times, parameters[space.dim :])))
        return space.to_coordinates(points, space.log(points, fitted)).ravel()

    best = scipy.optimize.least_squares(compute_residuals, np.r_[0 * velocity, velocity], ftol=1e-10)
    assert_allclose(stats.GeodesicRegression(space).fit(times, points).residual_variance_, 2 * best.cost / 25)


def test_raw_landmarks_give_the_same_shape_regression():
    space = geometry.KendallShapes(6)
    times = np.linspace(-0.5, 0.5, 20)
    rng = np.random.default_rng(0)
    shapes = space.random_points(1, 0.02, around=create_geodesic(space, times)[2])[0]
    transformed = (shapes @ [1, 1j]) * rng.uniform(1, 900, (20, 1)) * np.exp(
        2j * np.pi * rng.uniform(size=(20, 1))
    ) + 55
    fits = [
        stats.GeodesicRegression(space).fit(times, each)
        for each in (shapes, np.stack([transformed.real, transformed.imag], -1))
    ]
    assert space.dist(*(fit.predict([0.7]) for fit in fits)) < 1e-7
    assert fits[1].r2_ > 0.8


def test_a_geodesic_that_wraps_around_the_sphere():
    space = geometry.Sphere(2)
    times = np.linspace(0, 11, 60)
    noise_free = create_geodesic(space, times)[2]
    fit = stats.GeodesicRegression(space).fit(times, space.random_points(1, 0.05, around=noise_free)[0])
    assert space.dist(fit.predict(times), noise_free).max() < 0.05


@pytest.mark.parametrize(
    ("X", "message"), [([0.1] * 3, "constant"), ([1, 2], "each point"), ([1, 2, np.nan], "nan")]
)
def test_invalid_covariates_raise(X, message):
    with pytest.raises(ValueError, match=message):
        stats.GeodesicRegression(geometry.Sphere(2)).fit(X, np.eye(3))
