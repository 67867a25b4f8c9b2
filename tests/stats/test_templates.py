"""Template bias and its correction."""

import math

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation
from sklearn.exceptions import ConvergenceWarning

from pyromix import geometry, stats

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PLANE = stats.Rotations(geometry.Euclidean(2))


@pytest.mark.parametrize(
    ("dim", "noise", "mean"), [(2, 0.3, 1.0462225999), (2, 0.5, 1.1361917140), (3, 0.5, 1.2471156366)]
)
def test_the_bias_of_a_rotated_vector(dim, noise, mean):
    quotient = stats.Rotations(geometry.Euclidean(dim))
    template = np.eye(dim)[1]
    assert_allclose(template + quotient.bias(template, noise, 2**17), mean * template, atol=3e-5)
    assert_allclose(quotient.asymptotic_bias(template, noise), noise**2 / 2 * (dim - 1) * template, atol=1e-6)


@pytest.mark.parametrize("colatitude", [0.6, math.pi / 2, 2.2])
def test_the_bias_on_the_sphere_is_toward_the_equator(colatitude):
    quotient = stats.AxialRotations(geometry.Sphere(2))
    template = np.array([math.sin(colatitude), 0, math.cos(colatitude)])
    expected = 0.05**2 / 2 / math.tan(colatitude) * np.array([math.cos(colatitude), 0, -math.sin(colatitude)])
    assert_allclose(quotient.asymptotic_bias(template, 0.05), expected, atol=1e-9)
    assert_allclose(quotient.bias(template, 0.05), expected, atol=1e-5)


def test_iterated_bootstrap_on_infinite_sample():
    fit = stats.TemplateEstimator(PLANE, noise=0.5, n_bootstrap=2**17).fit([[0, 1.1361917140]])
    assert_allclose(fit.history_[:4, 1], [1.136192, 1.018509, 1.002827, 1.000439], atol=3e-5)
    assert_allclose(fit.estimate_, [0, 1], atol=1e-4)


def test_template_and_noise_are_estimated_together():
    radii = scipy.stats.rice(2, scale=0.5).ppf((np.arange(2000) + 0.5) / 2000)
    angles = np.random.default_rng(0).uniform(0, 7, 2000)
    fit = stats.TemplateEstimator(PLANE).fit(radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1))
    assert_allclose(np.linalg.norm([fit.uncorrected_, fit.estimate_], axis=1), [1.1362, 1], atol=2e-3)
    assert_allclose(fit.noise_, 0.5, atol=2e-3)


def test_landmarks_under_unknown_rotations():
    space = geometry.Euclidean(4, 3)
    rng = np.random.default_rng(0)
    template = rng.normal(size=(4, 3))
    quotient = stats.Rotations(space)
    copies = (template + 0.5 * rng.normal(size=(1500, 4, 3))) @ Rotation.random(
        1500, random_state=0
    ).as_matrix()
    fit = stats.TemplateEstimator(quotient, n_bootstrap=1024).fit(copies)
    corrected, uncorrected = space.dist(quotient.align([fit.estimate_, fit.uncorrected_], template), template)
    assert corrected < 2 * 0.5 * math.sqrt(9 / 1500) < uncorrected


def test_excessive_noise_warns():
    with pytest.warns(ConvergenceWarning, match="noise may be too large"):
        stats.TemplateEstimator(PLANE, noise=2.0, max_iter=20).fit([[1.0, 0]])
