"""The covariance, the normal distribution and the Mahalanobis test."""

import math

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from pyromix import geometry, stats

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SPHERE = geometry.Sphere(2)


def create_normal(space, **parameters):
    return stats.RiemannianNormal.from_parameters(space, space.origin, **parameters)


@pytest.mark.parametrize(
    ("space", "normalizer", "variance"),
    [
        (SPHERE, 1.4462142165, 0.4590359027),
        (geometry.Sphere(3), 1.5492471588, 0.6353735204),
        (geometry.Hyperboloid(2), 1.7084813983, 0.5423527113),
    ],
)
def test_isotropic_reference_values(space, normalizer, variance):
    for normal in (
        create_normal(space, sigma=0.5),
        create_normal(space, concentration=4 * np.eye(space.dim)),
    ):
        assert_allclose(
            [math.exp(normal.log_normalizer_), normal.variance_], [normalizer, variance], atol=1e-10
        )
    squared = space.squared_dist(space.origin, create_normal(space, sigma=0.5).sample(4000))
    assert abs(squared.mean() - variance) < 4 * squared.std() / math.sqrt(4000)


def test_the_normalizer_on_spd_has_its_closed_form():
    sigma = 0.8  # SPD(2) is a line times a hyperbolic plane of curvature -½
    plane = scipy.integrate.quad(
        lambda r: math.exp(-(r**2) / (2 * sigma**2)) * math.sinh(r / 2**0.5) * 2**0.5, 0, 30
    )
    exact = math.log(math.sqrt(2 * math.pi) * sigma * 2 * math.pi * plane[0])
    assert_allclose(create_normal(geometry.SPD(2), sigma=sigma).log_normalizer_, exact, atol=1e-4)


@pytest.mark.parametrize(
    "space", [geometry.SO3(), geometry.KendallShapes(4), geometry.Power(SPHERE, 2)], ids=repr
)
def test_large_sigma_gives_uniform_distribution(space):
    assert_allclose(math.exp(create_normal(space, sigma=1e4).log_normalizer_), space.volume, rtol=5e-3)


def test_anisotropic_density_is_normalized_and_matches_samples():
    space = geometry.SO3()
    normal = create_normal(space, concentration=[[2, 0.5, 0], [0.5, 0.4, 0], [0, 0, 1]])
    uniform = Rotation.random(40000, random_state=0).as_matrix()
    ratios = np.exp(normal.score_samples(uniform)) * space.volume
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / 200
    draws = normal.sample(4000)
    truth = ratios * space.squared_dist(space.origin, uniform)
    squared = space.squared_dist(space.origin, draws)
    assert abs(squared.mean() - truth.mean()) < 4 * math.hypot(squared.std() / 4000**0.5, truth.std() / 200)
    assert len(np.unique(squared)) == 4000


@pytest.mark.parametrize(("space", "ricci"), [(SPHERE, 1), (geometry.Hyperboloid(2), -1)])
def test_small_covariance_follows_ricci_expansion(space, ricci):
    normal = create_normal(space, concentration=np.diag([100.0, 400.0]))
    assert_allclose(
        normal.concentration_, np.linalg.inv(normal.covariance_) - ricci * np.eye(2) / 3, atol=0.01
    )
    flat = math.log(2 * math.pi * math.sqrt(np.linalg.det(normal.covariance_)))
    assert_allclose(normal.log_normalizer_, flat, atol=1e-4)


@pytest.mark.parametrize("space", [SPHERE, geometry.Hyperboloid(2)], ids=repr)
def test_fitting_recovers_the_parameters(space):
    points = create_normal(space, sigma=0.8).sample(4000)
    assert_allclose(
        stats.RiemannianNormal(space, isotropic=True).fit(points).sigma_, 0.8, rtol=4 / math.sqrt(8000)
    )
    points = create_normal(space, concentration=np.diag([1.5, 6.0])).sample(4000)
    fit = stats.RiemannianNormal(space).fit(points)
    assert_allclose(np.linalg.eigvalsh(fit.concentration_), [1.5, 6], rtol=4 * math.sqrt(2 / 4000))
    assert_allclose(fit.covariance_, stats.Covariance(space).fit(points).covariance_, atol=1e-5)


def test_flat_space_gives_the_usual_normal():
    space = geometry.Euclidean(3)
    points = space.random_points(30, [1, 200, 0.01])
    covariance = np.cov(points.T, bias=True)
    assert_allclose(stats.Covariance(space).fit(points).covariance_, covariance)
    expected = scipy.stats.multivariate_normal(points.mean(0), covariance).logpdf(points)
    assert_allclose(stats.RiemannianNormal(space).fit(points).score_samples(points), expected, atol=1e-4)


def test_mahalanobis_averages_the_dimension_and_its_test_is_calibrated():
    space = geometry.SPD(2)
    points = space.random_points(300 * 9, [0.1, 0.2, 0.05]).reshape(300, 9, 2, 2)
    assert_allclose(stats.Covariance(space).fit(points[0]).mahalanobis(points[0]).mean(), 3)
    pvalues = [stats.Covariance(space).fit(group[:8]).test(group[8]).pvalue for group in points]
    assert scipy.stats.kstest(pvalues, "uniform").pvalue > 0.01
    statistic, pvalue = create_normal(space, sigma=0.1).test(points[0])
    assert_allclose(pvalue, scipy.stats.chi2(3).sf(statistic))


def test_singular_covariance_raises():
    points = geometry.SPD(3).random_points(5)
    with pytest.raises(ValueError, match="singular"):
        stats.Covariance(geometry.SPD(3)).fit(points).mahalanobis(points)
