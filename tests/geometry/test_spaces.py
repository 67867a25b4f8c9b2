"""Each classical space against closed forms and SciPy, and on inputs that are known to be hard."""

import math

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from pyromix import geometry
from pyromix.geometry.matrices import eigh_3x3


@pytest.mark.parametrize("x", [[0.0, 0, 1], [1.0, 0, 0], [-0.6, 0.48, 0.64]])
def test_the_log_of_an_antipode_has_length_pi(x):
    sphere = geometry.Sphere(2)
    x = np.array(x)
    assert_allclose(sphere.norm(x, sphere.log(x, -x)), math.pi)
    assert_allclose(sphere.exp(x, sphere.log(x, -x)), -x, atol=1e-14)
    assert_allclose(sphere.dist(x, -x), math.pi)


def test_octant_holonomy_equals_area():
    sphere = geometry.Sphere(2)
    (x, y, z) = np.eye(3)
    assert_allclose(sphere.transport(z, x, sphere.transport(y, z, sphere.transport(x, y, y))), z, atol=1e-14)


@pytest.mark.parametrize("angle", [1e-10, 1.0, math.pi - 1e-4, math.pi - 1e-9, math.pi])
def test_rotations_up_to_pi(angle):
    space = geometry.SO3()
    start = Rotation.random(40, random_state=0)
    axes = np.vstack([np.eye(3), [[1, -1, 0]], np.random.default_rng(0).normal(size=(36, 3))])
    rotation_vectors = angle * axes / np.linalg.norm(axes, axis=1, keepdims=True)
    for x in (start, Rotation.identity()):
        a = x.as_matrix()
        b = (x * Rotation.from_rotvec(rotation_vectors)).as_matrix()
        assert_allclose(space.dist(a, b), angle, atol=1e-14)
        assert_allclose(space.exp(a, space.log(a, b)), b, atol=1e-14)
        if angle < math.pi:
            assert_allclose(space.to_coordinates(a, space.log(a, b)), rotation_vectors, atol=1e-13)


def test_poses_have_a_left_invariant_distance():
    space = geometry.SE3(length=10)
    x, y, g = space.random_points(3, spread=1.0)
    angle = Rotation.from_matrix(x[:3, :3].T @ y[:3, :3]).magnitude()
    assert_allclose(space.dist(g @ x, g @ y), math.hypot(angle, np.linalg.norm(x[:3, 3] - y[:3, 3]) / 10))


@pytest.mark.parametrize("n", [3, 8])
@pytest.mark.parametrize("scale", [1e-12, 1e-4, 1.0, 1e9])
def test_spd_agrees_with_scipy_at_any_scale(n, scale):
    space = geometry.SPD(n)
    x, y = space.random_points(2)
    matrix_sqrt = scipy.linalg.sqrtm(x)
    log = scipy.linalg.logm(np.linalg.solve(matrix_sqrt, np.linalg.solve(matrix_sqrt, y).T))
    assert_allclose(space.log(scale * x, scale * y) / scale, matrix_sqrt @ log @ matrix_sqrt, atol=1e-10)
    assert_allclose(space.dist(scale * x, scale * y), np.linalg.norm(log))


def test_spd_distance_with_ill_conditioned_matrices():
    x = np.diag([1e-7, 1, 1e7])
    y = np.diag([1e7, 1, 1e-7])
    assert_allclose(geometry.SPD(3).dist(x, y), math.sqrt(2) * math.log(1e14))


@pytest.mark.parametrize("diagonal", [[1.0, 1, 1], [2.0, 2, 5]])
def test_spd_derivatives_at_repeated_eigenvalues(diagonal):
    space = geometry.SPD(3)
    x = torch.diag(torch.tensor(diagonal, dtype=torch.float64)).requires_grad_()
    y = (3 * x).detach().requires_grad_()
    v = torch.eye(3, dtype=torch.float64, requires_grad=True)
    for function, second in ((space.log, y), (space.dist, y), (space.exp, v)):
        assert torch.autograd.gradcheck(function, (x, second), fast_mode=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, (x, second), fast_mode=True)


@pytest.mark.parametrize("values", [[1, 1, 1], [1, 1, 2], [1, 2, 2], [1, 1 + 1e-9, 2], [1e-6, 1, 1e3]])
def test_the_closed_form_eigendecomposition(values):
    rotations = np.concatenate(
        [Rotation.random(200, random_state=0).as_matrix(), Rotation.create_group("O").as_matrix()]
    )
    matrices = torch.tensor((rotations * values) @ rotations.transpose(0, 2, 1))
    eigenvalues, vectors = eigh_3x3(matrices)
    assert_allclose((vectors * eigenvalues[:, None]) @ vectors.mT, matrices, atol=1e-14 * max(values))
    assert_allclose(vectors.mT @ vectors, np.broadcast_to(np.eye(3), matrices.shape), atol=1e-14)


@pytest.mark.parametrize("radius", [5, 12, 20])
def test_the_hyperboloid_far_from_its_origin(radius):
    space = geometry.Hyperboloid(2)
    x = np.array([math.cosh(radius), 0.6 * math.sinh(radius), 0.8 * math.sinh(radius)])
    v = space.from_coordinates(x, [0.3, -0.4])
    y = space.exp(x, v)
    tolerance = 1e-15 * math.exp(radius)
    with mpmath.workdps(60):
        a = mpmath.matrix(x[1:])
        b = mpmath.matrix(y[1:])
        expected = float(mpmath.acosh(mpmath.sqrt((1 + (a.T * a)[0]) * (1 + (b.T * b)[0])) - (a.T * b)[0]))
    assert_allclose(
        [space.dist(x, y), space.norm(y, space.transport(x, y, v)), 0.5], expected, atol=tolerance
    )
    assert space.dist(x, x) == 0
    assert_allclose(space.dist(x, space.origin), radius, atol=tolerance)


def test_shapes_ignore_position_size_and_rotation():
    space = geometry.KendallShapes(6)
    (a, b) = np.random.default_rng(0).normal(size=(2, 6, 2))
    transformed = 250 * a @ [[0.6, 0.8], [-0.8, 0.6]] + [1000, -40]
    z, w = ((c - c.mean(0)) @ [1, 1j] for c in (a, b))
    assert space.dist(a, transformed) < 1e-12
    assert_allclose(
        space.dist(transformed, b), np.arccos(abs(np.vdot(z, w)) / np.linalg.norm(z) / np.linalg.norm(w))
    )
    assert_allclose(
        geometry.KendallShapes(3).dist(t := geometry.KendallShapes(3).origin, t * [1, -1]), math.pi / 2
    )


def test_volumes():
    assert_allclose([geometry.Sphere(2).volume, geometry.Sphere(3).volume], [4 * math.pi, 2 * math.pi**2])
    assert_allclose(geometry.KendallShapes(3).volume, math.pi)  # a sphere of radius ½
    assert_allclose(geometry.Power(geometry.Sphere(1), 2).volume, 4 * math.pi**2)
    assert geometry.SE3().volume == math.inf


def test_products_join_and_split():
    space = geometry.Product(geometry.Sphere(2), geometry.SPD(2))
    x = space.join([1, 0, 0], np.eye(2))
    y = space.join([0, 1, 0], np.diag([math.e, 1]))
    assert_allclose(space.dist(x, y), math.hypot(math.pi / 2, 1))
    assert_allclose(space.split(y)[1], np.diag([math.e, 1]))


@pytest.mark.parametrize(
    ("space", "invalid_point", "message"),
    [
        (geometry.Sphere(2), [1.1, 0, 0], "length differs from 1 by 0.1"),
        (geometry.Hyperboloid(1), [-1.0, 0], "first entry differs .* by 2"),
        (geometry.SPD(2), [[1, 2], [2, 1]], "smallest eigenvalue is -1"),
        (geometry.SPD(2), [[1, 0.1], [0, 1]], "asymmetric by 0.04"),
        (geometry.SO3(), 1.1 * np.eye(3), "differs from I by 0.21"),
        (geometry.SO3(), np.diag([1, 1, -1]), "reflection"),
        (geometry.SE3(), np.diag([1, 1, 1, 1.5]), "last row .* by 0.5"),
        (geometry.KendallShapes(3), np.full((3, 2), 0.1), "size is 0"),
        (geometry.Product(geometry.Euclidean(1), geometry.Sphere(1)), [0, 0, 2], "factor 1, .* by 1"),
    ],
)
def test_off_manifold_error_names_index(space, invalid_point, message):
    points = space.random_points(4)
    points[2] = invalid_point
    with pytest.raises(ValueError, match=rf"y\[2\] is not on .*{message}"):
        space.log(space.origin, points)


def test_errors_name_invalid_copy_and_non_tangent_vector():
    space = geometry.Power(geometry.SE3(), 16)
    spines = space.random_points(4)
    spines[3, 7, 0, 0] += 0.1
    with pytest.raises(ValueError, match=r"x\[3, 7\] is not on Power"):
        space.check(spines)
    with pytest.raises(ValueError, match=r"v is not tangent .* length 0.5"):
        geometry.Sphere(2).exp([1, 0, 0], [0.5, 1, 0])


@pytest.mark.parametrize(
    "space", [geometry.Sphere(2), geometry.Hyperboloid(2), geometry.SPD(3), geometry.SE3()]
)
def test_points_printed_with_six_decimals_are_accepted(space):
    points = space.random_points(50)
    assert space.dist(points.round(6), points).max() < 1e-4
