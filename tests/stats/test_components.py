"""The generalizations of PCA, and what every estimator promises."""

import math
import pickle

import numpy as np
import pytest
import scipy.optimize
import torch
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from pyromix import geometry, stats

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
METHODS = [stats.TangentPCA, stats.PrincipalGeodesicAnalysis, stats.GeodesicPCA]
SPHERE = geometry.Sphere(2)


def sample_points(space, n=40, spread=0.5):
    return space.random_points(n, spread * np.linspace(1, 0.3, space.dim), space.random_points(1, seed=9)[0])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n", [4, 40])
def test_flat_space_gives_pca(method, n):
    space = geometry.Euclidean(5)
    points = 1000 * sample_points(space, n) @ np.random.default_rng(0).normal(size=(5, 5))
    actual = method(space, 2).fit(points)
    expected = PCA(2).fit(points)
    for name in ("mean_", "components_", "explained_variance_", "explained_variance_ratio_"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-6)
    assert_allclose(actual.transform(points), expected.transform(points), atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_learned_manifold_gives_pca_of_the_latents(method):
    space = geometry.LearnedManifold(lambda z: torch.cat([z.sinh(), z.cos()], -1), 3)
    latents = sample_points(geometry.Euclidean(3))
    fit = method(space, 2).fit(space.from_latent(latents))
    assert_allclose(fit.transform(space.from_latent(latents)), PCA(2).fit_transform(latents), atol=1e-7)


@pytest.mark.parametrize(
    "space", [SPHERE, geometry.Hyperboloid(3), geometry.SPD(2), geometry.SE3()], ids=repr
)
def test_first_residual_decreases_with_model_flexibility(space):
    points = sample_points(space, spread=0.7)
    tangent, exact, free = (-method(space, 1).fit(points).score(points) for method in METHODS)
    assert free < exact < tangent


@pytest.mark.parametrize(
    "space",
    [
        geometry.Sphere(3),
        geometry.Hyperboloid(3),
        geometry.SO3(),
        geometry.SPD(2),
        geometry.KendallShapes(4),
        geometry.KendallShapes3D(6),
    ],
    ids=repr,
)
def test_projection_is_the_nearest_point_of_the_subspace(space):
    points = sample_points(space, 12, spread=0.4)
    fit = stats.PrincipalGeodesicAnalysis(space, 2).fit(points)
    scores = fit.transform(points)
    distances = space.dist(fit.project(points), points)
    assert_allclose(fit.unexplained_variance_[2], (distances**2).mean())
    for perturbation in 1e-4 * np.vstack([np.eye(2), -np.eye(2)]):
        assert (space.dist(fit.inverse_transform(scores + perturbation), points) > distances).all()


def test_geodesic_pca_finds_a_great_circle_that_misses_the_mean():
    angles = np.linspace(-2.6, 2.6, 41)
    points = SPHERE.project(np.stack([np.cos(angles), np.sin(angles), 0.2 + 0 * angles], 1))
    fit = stats.GeodesicPCA(SPHERE, 2).fit(points)
    normals = SPHERE.project(np.random.default_rng(0).normal(size=(20000, 3)))
    assert fit.unexplained_variance_[1] <= (np.arcsin(normals @ points.T) ** 2).mean(1).min()
    assert_allclose(fit.components_ @ fit.components_.T, np.eye(2), atol=1e-12)


def test_the_spd_spectrum_is_affine_invariant():
    space = geometry.SPD(3)
    change = np.array([[5, 1, 0], [0, 1, 2], [0.3, 0, 0.01]])
    points = sample_points(space, 150)
    spectra = [
        stats.TangentPCA(space).fit(each).explained_variance_ for each in (points, change @ points @ change.T)
    ]
    assert_allclose(*spectra)


@pytest.mark.parametrize(
    "space", [geometry.KendallShapes(5), geometry.Power(geometry.SE3(), 2), geometry.SPD(3)], ids=repr
)
def test_tangent_pca_inverts_on_points_of_any_shape(space):
    points = sample_points(space, spread=0.2)
    fit = stats.TangentPCA(space).fit(points)
    assert fit.components_.shape == (space.dim, *space.shape)
    assert space.dist(fit.inverse_transform(fit.transform(points)), points).max() < 1e-10
    assert_allclose(np.cov(fit.transform(points).T), np.diag(fit.explained_variance_), atol=1e-10)


@pytest.mark.parametrize("radius", [0.3, 1.0, math.pi / 2])
def test_nested_spheres_recover_a_small_circle(radius):
    axis = SPHERE.project([1.0, 2, 2])
    angles = np.linspace(0, 2.5, 20)
    points = SPHERE.exp(
        axis, SPHERE.from_coordinates(axis, radius * np.stack([np.cos(angles), np.sin(angles)], 1))
    )
    fit = stats.PrincipalNestedSpheres(SPHERE).fit(points)
    assert_allclose([abs(fit.axes_[0] @ axis), fit.radii_[0]], [1, radius], atol=1e-12)
    assert_allclose(abs(fit.transform(points)[:, 0]), math.sin(radius) * abs(angles - 1.25), atol=1e-10)


@pytest.mark.parametrize("great", [False, True])
def test_nested_spheres_invert(great):
    space = geometry.Sphere(4)
    points = sample_points(space)
    fit = stats.PrincipalNestedSpheres(space, great=great).fit(points)
    assert_allclose(fit.inverse_transform(fit.transform(points)), points, atol=1e-12)
    assert_allclose(fit.transform(fit.mean_), 0, atol=1e-12)
    if great:
        hyperplane = stats.BarycentricSubspaceAnalysis(space, 3, "pbs").fit(points)
        assert_allclose(fit.explained_variance_[-1], hyperplane.unexplained_variance_[-1])


def test_probabilistic_pga_is_tipping_and_bishop_in_flat_space():
    space = geometry.Euclidean(4)
    points = space.random_points(200, [3, 2, 0.5, 0.5]) + 10
    values, vectors = np.linalg.eigh(np.cov(points.T, bias=True))
    noise = values[:2].mean()
    fit = stats.ProbabilisticPGA(space, 2).fit(points)
    scales = np.sqrt(values[:1:-1] - noise)
    assert_allclose([fit.noise_std_, *fit.scales_], [math.sqrt(noise), *scales], rtol=0.02)
    assert_allclose(abs(fit.components_ @ vectors[:, :1:-1]), np.eye(2), atol=0.03)
    posterior_means = (points[:20] - fit.mean_) @ fit.components_.T * scales / values[:1:-1]
    assert_allclose(fit.transform(points[:20]), posterior_means, atol=0.1)


def test_probabilistic_pga_maximizes_the_likelihood_on_a_sphere():
    rng = np.random.default_rng(0)
    centers = SPHERE.exp([1, 0, 0], np.outer(rng.normal(size=150), [0, 0.9, 0]))
    points = SPHERE.random_points(1, 0.25, around=centers)[0]
    z = np.linspace(-5, 5, 201)
    angles = np.linspace(0, math.pi, 2001)

    def unpack_parameters(parameters):
        rotation = Rotation.from_rotvec(parameters[:3]).as_matrix()
        (scale, noise) = np.exp(parameters[3:])
        return rotation[0], rotation[1], scale, noise

    def compute_deviance(parameters):
        """With the one latent variable integrated out on a grid."""
        mean, axis, scale, noise = unpack_parameters(parameters)
        distances = np.arccos(
            points @ (np.outer(mean, np.cos(scale * z)) + np.outer(axis, np.sin(scale * z)))
        )
        normalizer = (np.exp(-(angles**2) / (2 * noise**2)) * np.sin(angles)).sum()
        return -np.log(np.exp(-(distances**2) / (2 * noise**2) - z**2 / 2).sum(1) / normalizer).sum()

    mean, axis, scale, noise = unpack_parameters(
        scipy.optimize.minimize(compute_deviance, [0, 0, 0, 0, -1.4]).x
    )
    fit = stats.ProbabilisticPGA(SPHERE).fit(points)
    error = 1 / math.sqrt(
        2 * 1000
    )  # the Monte Carlo error of a standard deviation, from the 1,000 draws of a SAEM step
    assert_allclose([fit.noise_std_, fit.scales_[0]], [noise, scale], rtol=2 * error)
    assert SPHERE.dist(fit.mean_, mean) < 2 * error
    assert min(SPHERE.dist(fit.components_[0], sign * axis) for sign in (1, -1)) < 2 * error


@pytest.mark.parametrize(
    "method", [*METHODS, stats.BarycentricSubspaceAnalysis, stats.PrincipalNestedSpheres]
)
def test_integer_weights_equal_repeated_points(method):
    points = sample_points(SPHERE, 15)
    weights = np.arange(15) % 3
    weighted = method(SPHERE, 1).fit(points, sample_weight=weights)
    assert_allclose(
        weighted.project(points), method(SPHERE, 1).fit(points.repeat(weights, 0)).project(points), atol=1e-4
    )


def test_estimators_work_in_scikit_learn():
    space = geometry.SPD(2)
    points = sample_points(space)
    labels = np.arange(40) % 2
    points[labels == 1] *= 20
    pipeline = make_pipeline(stats.TangentPCA(space, 2), LogisticRegression())
    assert cross_val_score(pipeline, points, labels, cv=2).min() > 0.9
    fit = pickle.loads(pickle.dumps(stats.TangentPCA(space, 1).fit(torch.tensor(points))))
    assert isinstance(fit.mean_, torch.Tensor)
    assert clone(stats.GeometricMedian(space, tol=1e-6)).tol == 1e-6
    with pytest.raises(NotFittedError):
        clone(fit).transform(points)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": [1.0, 0, 0]}, r"has shape \(n, 3\)"),
        ({"X": np.eye(3)[:1]}, "at least 2 points"),
        ({"X": np.ones((4, 3))}, r"X\[0\] is not on Sphere"),
        ({"X": [[1, 0, 0], [1, 0]]}, "rectangular"),
        ({"X": np.eye(3), "sample_weight": [1, -1, 1]}, "none negative"),
        ({"X": np.eye(3)[:2]}, "n_components must be an integer from 1 to 1"),
    ],
)
def test_invalid_samples_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        stats.TangentPCA(SPHERE, 2).fit(**arguments)
