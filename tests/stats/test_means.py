"""Means, medians and the test of uniqueness."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from pyromix import ConvergenceWarning, geometry, stats

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SPHERE = geometry.Sphere(2)
SPACES = [
    geometry.Euclidean(2, 2),
    SPHERE,
    geometry.Hyperboloid(3),
    geometry.SPD(3),
    geometry.SPD(7),
    geometry.SE3(),
    geometry.KendallShapes(5),
    geometry.KendallShapes3D(6),
    geometry.Product(SPHERE, geometry.SPD(2)),
    geometry.Power(geometry.SPD(2), 2),
    geometry.LearnedManifold(lambda z: torch.cat([z, z.sin()], -1), 2),
]


def sample_points(space, n=120, spread=0.7, seed=0):
    return space.random_points(n, spread / math.sqrt(space.dim), space.random_points(1, seed=9)[0], seed)


@pytest.mark.parametrize("space", SPACES, ids=repr)
@pytest.mark.parametrize("p", [1, 1.5, 2, 4])
def test_the_weighted_gradient_vanishes(space, p):
    points = sample_points(space)
    weights = np.random.default_rng(0).uniform(size=120)
    fit = stats.FrechetMean(space, p).fit(points, sample_weight=weights)
    offsets = space.to_coordinates(fit.estimate_, space.log(fit.estimate_, points))
    distances = np.linalg.norm(offsets, axis=1)
    assert np.linalg.norm(np.average(offsets * distances[:, None] ** (p - 2), 0, weights)) < 1e-9
    assert_allclose(fit.variance_, np.average(distances**p, weights=weights))


@pytest.mark.parametrize("c", [1, 2, 3, 4, 8])
def test_the_flow_converges_where_unit_steps_diverge(c):
    rotations = Rotation.from_euler("z", [[0], [60], [120]], degrees=True).as_matrix()[:, :2, :2]
    space = geometry.SPD(2)
    points = rotations @ np.diag([math.exp(c), math.exp(-c)]) @ rotations.transpose(0, 2, 1)
    for init in (None, points[1]):
        assert_allclose(stats.FrechetMean(space, init=init).fit(points).estimate_, np.eye(2), atol=1e-8)
    if c <= 4:
        unit_step_iterate = points[1]
        for _ in range(60):
            unit_step_iterate = space.exp(unit_step_iterate, space.log(unit_step_iterate, points).mean(0))
        assert (space.dist(unit_step_iterate, np.eye(2)) < 1e-2) == (c <= 2)


@pytest.mark.parametrize("scale", [1.0, 1e-4, 1e-9])
def test_two_tensors_average_to_their_midpoint(scale):
    a, b = geometry.SPD(3).random_points(2, spread=1.5)
    midpoint = a @ scipy.linalg.sqrtm(np.linalg.solve(a, b))
    assert_allclose(
        stats.FrechetMean(geometry.SPD(3)).fit(scale * np.stack([a, b])).estimate_, scale * midpoint
    )


def test_two_poses_average_within_the_group():
    poses = np.tile(np.eye(4), (2, 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec([[0, 0, 3.0], [0, 0, -3.0]]).as_matrix()
    poses[1, :3, 3] = [2, 4, 6]
    expected = [[-1, 0, 0, 1], [0, -1, 0, 2], [0, 0, 1, 3], [0, 0, 0, 1]]
    assert_allclose(stats.FrechetMean(geometry.SE3()).fit(poses).estimate_, expected, atol=1e-10)


@pytest.mark.parametrize("translation_scale", [1, 1e7])
def test_the_mean_spine_has_the_mean_rotations_and_translations(translation_scale):
    space = geometry.Power(geometry.SE3(), 16)
    spines = sample_points(space, 307, spread=4)
    spines[..., :3, 3] *= translation_scale
    mean = stats.FrechetMean(space).fit(spines).estimate_
    assert_allclose(mean[:, :3, 3], spines[..., :3, 3].mean(0))
    rotations = Rotation.from_matrix(
        (mean[:, :3, :3].transpose(0, 2, 1) @ spines[..., :3, :3]).reshape(-1, 3, 3)
    )
    assert_allclose(rotations.as_rotvec().reshape(307, 16, 3).mean(0), 0, atol=1e-9)


def test_a_mean_far_from_the_origin_of_the_hyperboloid():
    space = geometry.Hyperboloid(2)
    center = space.exp(space.origin, [0, 9, 12])
    offsets = np.array([[1, 0], [0, 2], [-1, -2]]) * 0.7
    points = space.exp(center, space.from_coordinates(center, offsets))
    assert space.dist(stats.FrechetMean(space).fit(points).estimate_, center) < 1e-7


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dim", [1, 2])
def test_dispersed_data_reach_global_minimum(dim, seed):
    space = geometry.Sphere(dim)
    points, grid = (space.project(np.random.default_rng(seed).normal(size=(n, dim + 1))) for n in (15, 4000))
    assert (
        stats.FrechetMean(space).fit(points).variance_
        <= space.squared_dist(grid[:, None], points).mean(1).min()
    )


def test_symmetric_data_do_not_end_in_a_saddle():
    square = np.array([[1.0, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]])
    with pytest.warns(UserWarning, match="several equally good means"):
        assert_allclose(abs(stats.FrechetMean(SPHERE).fit(square).estimate_), [0, 0, 1], atol=1e-8)
    with pytest.warns(UserWarning, match="several equally good means"):
        assert_allclose(stats.FrechetMean(SPHERE).fit(square[::2]).variance_, math.pi**2 / 4)


def test_medians_with_closed_forms():
    line = np.random.default_rng(0).standard_cauchy(size=(51, 1))
    assert_allclose(stats.GeometricMedian(geometry.Euclidean(1)).fit(line).estimate_, np.median(line, 0))
    plane = stats.GeometricMedian(geometry.Euclidean(2))
    assert_allclose(
        plane.fit([[0, 0], [5, 0.5], [-3, 0.5]]).estimate_, [0, 0], atol=1e-12
    )  # an angle over 120°
    assert_allclose(
        plane.fit([[0, 0], [9, 0], [1, 1], [1, -7]]).estimate_, [1, 0], atol=1e-8
    )  # the diagonals
    points = sample_points(SPHERE, 5)
    assert_allclose(
        stats.GeometricMedian(SPHERE).fit(points, sample_weight=[1, 1, 5, 1, 1]).estimate_, points[2]
    )


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_equal_points_are_their_own_mean(space, p):
    point = sample_points(space, 1)
    for copies in (1, 3):
        assert (
            space.dist(stats.FrechetMean(space, p).fit(point.repeat(copies, 0)).estimate_, point[0]) < 1e-12
        )


def test_the_inductive_mean_is_exact_in_flat_space_and_near_elsewhere():
    points = sample_points(geometry.Euclidean(3))
    weights = np.arange(120)
    fit = stats.InductiveMean(geometry.Euclidean(3)).fit(points, sample_weight=weights)
    assert_allclose(fit.estimate_, np.average(points, 0, weights))
    space = geometry.SPD(2)
    points = sample_points(space)
    assert (
        space.dist(*(mean(space).fit(points).estimate_ for mean in (stats.InductiveMean, stats.FrechetMean)))
        < 0.01
    )


@pytest.mark.parametrize("space", [SPHERE, geometry.SPD(2)], ids=repr)
def test_the_stochastic_mean_is_within_its_monte_carlo_error(space):
    points = sample_points(space)
    weights = np.arange(120.0) ** 4
    rng_state = torch.get_rng_state()
    exact = stats.FrechetMean(space).fit(points, sample_weight=weights)
    first, second = (stats.StochasticMean(space, 100).fit(points, sample_weight=weights) for _ in range(2))
    assert space.dist(first.estimate_, exact.estimate_) < 3 * math.sqrt(4 / 3 * exact.variance_ / 3200)
    assert np.array_equal(first.estimate_, second.estimate_)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_sample_limited_mean_minimizes_over_rows():
    points = sample_points(SPHERE)
    weights = np.arange(120) % 3
    costs = SPHERE.squared_dist(points[:, None], points) @ weights
    fit = stats.SampleLimitedMean(SPHERE).fit(points, sample_weight=weights)
    assert fit.index_ == np.where(weights > 0, costs, np.inf).argmin()
    assert_allclose(fit.estimate_, points[fit.index_])


def test_uniqueness():
    spaces = [SPHERE, geometry.SO3(), geometry.KendallShapes(4), geometry.SPD(2)]
    assert [stats.uniqueness_radius(space) for space in spaces] == [
        math.pi / 2,
        math.pi / 2,
        math.pi / 4,
        math.inf,
    ]
    assert stats.uniqueness_radius(SPHERE, p=1) == math.pi / 4
    angles = np.array([0, 0, 0, 0, 0, 2.1, 4.2])
    ring = SPHERE.exp([1, 0, 0], 1.4 * np.stack([0 * angles, np.cos(angles), np.sin(angles)], 1))
    result = stats.uniqueness_test(SPHERE, ring)
    assert result.unique
    assert 1.4 - 1e-9 <= result.radius < 1.41
    assert not stats.uniqueness_test(SPHERE, np.vstack([np.eye(3), -np.eye(3)]))
    assert not stats.uniqueness_test(geometry.Euclidean(1), [[0], [1]], p=1)
    assert stats.uniqueness_test(geometry.SE3(), geometry.SE3().random_points(20, [0.1] * 3 + [100] * 3))


def test_reaching_max_iter_warns():
    with pytest.warns(ConvergenceWarning, match="increase max_iter"):
        fit = stats.FrechetMean(SPHERE, init=[0, 0, 1], max_iter=1).fit(sample_points(SPHERE))
    assert not fit.converged_
