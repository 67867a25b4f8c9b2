"""Three-dimensional Kendall shapes against SciPy, closed forms and the planar space."""

import math

import numpy as np
import pytest
import scipy.spatial
import torch
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from pyromix import geometry, stats

TETRAHEDRON = np.array([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])


def to_preshape(landmarks):
    centered = landmarks - landmarks.mean(-2, keepdims=True)
    return centered / np.linalg.norm(centered, axis=(-2, -1), keepdims=True)


def embed_in_3d(planar):
    return np.concatenate([planar, np.zeros_like(planar[..., :1])], -1)


@pytest.mark.parametrize("landmark_count", [4, 5, 30])
def test_distance_and_alignment_match_kabsch(landmark_count):
    space = geometry.KendallShapes3D(landmark_count)
    for x, y in np.random.default_rng(0).normal(size=(10, 2, landmark_count, 3)):
        rotation, chord = Rotation.align_vectors(to_preshape(x), to_preshape(y))
        assert_allclose(space.dist(x, y), 2 * math.asin(chord / 2))
        assert_allclose(space.exp(x, space.log(x, y)), rotation.apply(to_preshape(y)), atol=1e-12)


def test_distance_matches_procrustes_disparity_and_ignores_similarity_transforms():
    space = geometry.KendallShapes3D(8)
    x, y = space.random_points(2, spread=0.05)
    transformed = 250 * Rotation.random(random_state=0).apply(x) + [1000, -40, 3]
    assert space.dist(x, transformed) < 1e-12
    assert_allclose(math.sin(space.dist(transformed, y)) ** 2, scipy.spatial.procrustes(x, y)[2])


def test_mirror_image_of_regular_tetrahedron_has_closed_form_distance():
    space = geometry.KendallShapes3D(4)
    mirrored = TETRAHEDRON * [1, 1, -1]
    assert_allclose(space.dist(TETRAHEDRON, mirrored), math.acos(1 / 3))
    assert space.dist(space.exp(TETRAHEDRON, space.log(TETRAHEDRON, mirrored)), mirrored) < 1e-12


def test_coplanar_configurations_agree_with_planar_space():
    planar = geometry.KendallShapes(6)
    space = geometry.KendallShapes3D(6)
    points = planar.random_points(20, spread=0.1)
    x, y, z = points[:3]
    velocity = planar.log(x, z)
    assert_allclose(space.log(embed_in_3d(x), embed_in_3d(z)), embed_in_3d(velocity), atol=1e-12)
    assert_allclose(
        space.transport(embed_in_3d(x), embed_in_3d(y), embed_in_3d(velocity)),
        embed_in_3d(planar.transport(x, y, velocity)),
        atol=1e-11,
    )
    expected = embed_in_3d(stats.FrechetMean(planar).fit(points).estimate_)
    assert space.dist(stats.FrechetMean(space).fit(embed_in_3d(points)).estimate_, expected) < 1e-9
    # A reflection of the plane is a rotation of space.
    assert space.dist(embed_in_3d(x), embed_in_3d(x * [1, -1])) < 1e-12 < 1 < planar.dist(x, x * [1, -1])


def test_transport_does_not_depend_on_rotation_of_end_point():
    space = geometry.KendallShapes3D(4)
    x, y, z = space.random_points(3, spread=0.2)
    rotation = Rotation.random(random_state=0)
    expected = rotation.apply(space.transport(x, y, space.log(x, z)))
    assert_allclose(space.transport(x, rotation.apply(y), space.log(x, z)), expected, atol=1e-11)


def test_derivatives_at_repeated_singular_values():
    space = geometry.KendallShapes3D(4)
    x = torch.tensor(TETRAHEDRON, requires_grad=True)
    y = torch.tensor(TETRAHEDRON * [1, 1, 2], requires_grad=True)
    for function in (space.log, space.squared_dist):
        assert torch.autograd.gradcheck(function, (x, y), fast_mode=True)
        assert torch.autograd.gradgradcheck(function, (x, y), fast_mode=True)


@pytest.mark.parametrize("landmark_count", [4, 9])
def test_volume_matches_monte_carlo_integral_over_preshapes(landmark_count):
    preshapes = to_preshape(np.random.default_rng(0).normal(size=(20000, landmark_count, 3)))
    tangents = np.cross(np.eye(3)[:, None], preshapes[:, None]).reshape(20000, 3, -1)
    orbit_volumes = geometry.SO3().volume * np.sqrt(np.linalg.det(tangents @ tangents.mT))
    draws = geometry.Sphere(3 * landmark_count - 4).volume / orbit_volumes
    assert abs(geometry.KendallShapes3D(landmark_count).volume - draws.mean()) < 4 * draws.std() / 20000**0.5


def test_singular_configurations_raise():
    with pytest.raises(
        ValueError, match=r"x\[1\] is not on KendallShapes3D\(4\): its landmarks are collinear"
    ):
        geometry.KendallShapes3D(4).check([TETRAHEDRON, np.outer([0, 1, 3, 7], [1, 2, 3])])
    with pytest.raises(ValueError, match="size is 0"):
        geometry.KendallShapes3D(4).check(np.ones((4, 3)))
    with pytest.raises(ValueError, match="landmarks must be an integer of at least 4"):
        geometry.KendallShapes3D(3)


def test_methods_that_need_bounded_curvature_or_symmetry_report_it():
    space = geometry.KendallShapes3D(4)
    points = space.random_points(30, spread=0.05)
    assert not stats.uniqueness_test(space, points)
    for estimator in (stats.RiemannianNormal(space), stats.ProbabilisticPGA(space)):
        with pytest.raises(NotImplementedError, match="locally symmetric"):
            estimator.fit(points)


def test_subspace_estimators_recover_a_geodesic():
    space = geometry.KendallShapes3D(5)
    path = space.geodesic(*space.random_points(2, spread=0.15), np.linspace(0, 1, 10))
    noisy = (
        space.random_points(1, spread=0.005, around=path)[0] @ Rotation.random(10, random_state=0).as_matrix()
    )
    for estimator in (stats.GeodesicPCA(space), stats.BarycentricSubspaceAnalysis(space)):
        assert estimator.fit(noisy).converged_
        assert space.dist(estimator.project(path), path).max() < 0.015
