"""One suite of properties, for every space."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pyromix import geometry

MIXING = torch.randn(2, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def decode_surface(z):
    return (z @ MIXING + 0.4 * torch.sin(z @ MIXING.flip(-1))).unflatten(-1, (2, 3))


SPACES = [
    geometry.Euclidean(3),
    geometry.Euclidean(2, 3),
    geometry.Sphere(1),
    geometry.Sphere(2),
    geometry.Sphere(40),
    geometry.Hyperboloid(3),
    geometry.SPD(3),
    geometry.SO3(),
    geometry.SE3(2.0),
    geometry.KendallShapes(3),
    geometry.KendallShapes(5),
    geometry.KendallShapes3D(16),
    geometry.Product(geometry.KendallShapes3D(12), geometry.Sphere(2)),
    geometry.Power(geometry.KendallShapes3D(9), 2),
    geometry.Product(geometry.Sphere(2), geometry.SPD(2), geometry.Euclidean(1)),
    geometry.Power(geometry.SE3(), 2),
    geometry.Power(geometry.SPD(2), 2),
    geometry.LearnedManifold(decode_surface, 2),
]
pytestmark = pytest.mark.parametrize("space", SPACES, ids=repr)


def sample_points(space, n=5, seed=0):
    return torch.tensor(space.random_points(n, spread=2 / math.sqrt(space.dim), seed=seed))


def sample_unit_coordinates(space, n=5, seed=1):
    draws = np.random.default_rng(seed).normal(size=(n, space.dim))
    return torch.tensor(draws / np.linalg.norm(draws, axis=-1, keepdims=True))


def test_exp_and_log_invert_each_other(space):
    x = sample_points(space)
    y = sample_points(space, seed=1)
    v = space.from_coordinates(x, 1.2 * sample_unit_coordinates(space))
    assert_allclose(space.log(x, space.exp(x, v)), v, atol=1e-10)
    assert space.dist(space.exp(x, space.log(x, y)), y).max() < 1e-10


def test_distance_is_a_metric_and_the_length_of_the_log(space):
    x, y, z = (sample_points(space, seed=seed) for seed in range(3))
    assert_allclose(space.dist(x, y), space.dist(y, x), atol=1e-10)
    assert_allclose(space.dist(x, y), space.norm(x, space.log(x, y)), atol=1e-10)
    assert (space.dist(x, z) <= space.dist(x, y) + space.dist(y, z) + 1e-10).all()
    assert (space.dist(x, x) == 0).all()
    neighbors = space.exp(x, space.from_coordinates(x, 1e-9 * sample_unit_coordinates(space)))
    assert_allclose(space.dist(x, neighbors), 1e-9, rtol=1e-3)


def test_transport_is_an_isometry_that_keeps_the_velocity(space):
    x = sample_points(space)
    y = sample_points(space, seed=1)
    u, v = (space.from_coordinates(x, sample_unit_coordinates(space, seed=seed)) for seed in (2, 3))
    transported = space.transport(x, y, u)
    assert_allclose(space.inner(y, transported, space.transport(x, y, v)), space.inner(x, u, v), atol=1e-10)
    assert_allclose(space.transport(x, y, space.log(x, y)), -space.log(y, x), atol=1e-9)
    assert_allclose(space.transport(y, x, transported), u, atol=1e-9)


def test_transport_agrees_with_the_pole_ladder(space):
    """The ladder uses only exp and log, and one rung is exact in a symmetric space."""
    x = sample_points(space)
    y = space.exp(x, space.from_coordinates(x, 0.6 * sample_unit_coordinates(space)))
    v = space.from_coordinates(x, 0.3 * sample_unit_coordinates(space, seed=2))
    rung_count, tolerance = (1, 1e-9) if space.is_locally_symmetric else (40, 1e-4)
    path = space.geodesic(x, y, np.linspace(0, 1, 2 * rung_count + 1))
    mirrored = space.exp(x, v / rung_count)
    for middle in path[1::2]:
        mirrored = space.exp(middle, -space.log(middle, mirrored))
    expected = (-1) ** rung_count * rung_count * space.log(y, mirrored)
    assert_allclose(space.transport(x, y, v), expected, atol=tolerance)


def test_geodesics_have_constant_speed(space):
    x = sample_points(space)
    y = sample_points(space, seed=1)
    path = space.geodesic(x, y, [0, 0.25, 1])
    assert path.shape == (3, *x.shape)
    assert_allclose(space.dist(x, path), torch.tensor([[0], [0.25], [1]]) * space.dist(x, y), atol=1e-10)


def test_frames_are_orthonormal_in_the_metric_tensor(space):
    x = sample_points(space)
    frame = space.frame(x)
    identity = np.broadcast_to(np.eye(space.dim), (5, space.dim, space.dim))
    assert_allclose(space.inner(x[:, None, None], frame[:, None], frame[:, :, None]), identity, atol=1e-10)
    assert_allclose(frame.flatten(2) @ space.metric_tensor(x) @ frame.flatten(2).mT, identity, atol=1e-10)


def test_volume_density_is_the_jacobian_of_exp(space):
    x = sample_points(space)[0]
    c = sample_unit_coordinates(space)[0]
    end = space.exp(x, space.from_coordinates(x, c))
    shifts = 1e-5 * torch.eye(space.dim, dtype=torch.float64)
    plus, minus = (space.log(end, space.exp(x, space.from_coordinates(x, c + s))) for s in (shifts, -shifts))
    jacobian = space.to_coordinates(end, plus - minus) / 2e-5
    assert_allclose(space.volume_density(x, space.from_coordinates(x, c)), jacobian.det().abs(), rtol=1e-6)


@pytest.mark.parametrize("distance", [0.0, 0.9])
def test_first_and_second_derivatives_at_origin(space, distance):
    """The origin of SPD is the identity, whose eigenvalues all coincide."""
    x = torch.tensor(space.origin)
    c = distance * sample_unit_coordinates(space)[0]
    y = space.exp(x, space.from_coordinates(x, c))
    shift = torch.zeros(space.dim, dtype=torch.float64, requires_grad=True)
    direction = sample_unit_coordinates(space, seed=4)[0]
    cost = space.squared_dist(space.exp(x, space.from_coordinates(x, shift)), y) / 2
    (gradient,) = torch.autograd.grad(cost, shift, create_graph=True)
    (product,) = torch.autograd.grad(gradient @ direction, shift)
    assert_allclose(gradient.detach(), -c, atol=1e-10)
    assert_allclose(product, space.create_distance_hessian(space.encode_checked(x), c)(direction), atol=1e-8)
    expansion = space.expand_distances(space.encode_checked(x), space.encode_checked(y[None]))
    assert_allclose(product, expansion.create_hessian(torch.ones(1, 1).double())(direction), atol=1e-6)
    assert_allclose(product, expansion.apply_hessians(direction).flatten(), atol=1e-6)


@pytest.mark.parametrize("at_origin", [True, False])
def test_gradients_are_finite_at_zero_distance(space, at_origin):
    x = (torch.tensor(space.origin) if at_origin else sample_points(space)).requires_grad_()
    y = x.detach().clone().requires_grad_()
    zero = torch.zeros_like(x, requires_grad=True)
    results = [
        space.dist(x, y),
        space.log(x, y),
        space.exp(x, zero),
        space.norm(x, zero),
        space.transport(x, y, zero),
        space.geodesic(x, y, 0.3),
        space.volume_density(x, zero),
        space.project(x),
    ]
    gradients = torch.autograd.grad(sum(result.sum() for result in results), (x, y, zero))
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_array_type_and_batch_shape_are_preserved(space):
    x = sample_points(space)
    y = sample_points(space, seed=1)
    assert isinstance(space.log(x.numpy(), y.numpy()), np.ndarray)
    assert isinstance(space.dist(x[0].tolist(), y[0].tolist()), float)
    assert space.log(x.float(), y.float()).dtype == torch.float32
    assert space.dist(x[:0], y[0]).shape == (0,)
    distances = space.dist(x[:, None], y[:3])
    assert_allclose(distances[4, 2], space.dist(x[4], y[2]), atol=1e-10)


def test_projection_is_idempotent(space):
    x = sample_points(space)
    assert_allclose(space.project(x), x, atol=1e-10)
    noisy = x + 0.01 * torch.tensor(np.random.default_rng(0).normal(size=x.shape))
    assert space.dist(space.project(noisy), x).max() < 0.5


def test_invalid_array_error_names_argument(space):
    x = sample_points(space)
    with pytest.raises(ValueError, match="y has shape"):
        space.dist(x, np.zeros((5, 99)))
    with pytest.raises(ValueError, match="do not broadcast"):
        space.dist(x, x[:3])
    x[3] = math.nan
    with pytest.raises(ValueError, match=r"x\[3, .* is nan"):
        space.check(x)
