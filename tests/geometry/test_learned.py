"""The learned manifold, on decoders whose geometry is known."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pyromix.geometry import LearnedManifold


def decode_paraboloid(z):
    return torch.cat([z, z.square().sum(-1, keepdim=True)], -1)


def decode_blob(z):
    axis = torch.linspace(-5, 5, 32, dtype=torch.float64)
    rows, columns = (torch.exp(-((axis - z[..., i, None]) ** 2)) for i in range(2))
    return rows[..., :, None] * columns[..., None, :]


def test_geodesics_are_images_of_latent_lines():
    space = LearnedManifold(decode_paraboloid, 2)
    a = np.array([-1.0, 0.5])
    b = np.array([2.0, 4.5])
    x = space.from_latent(a)
    y = space.from_latent(b)
    assert_allclose(space.dist(x, y), 5)
    assert_allclose(space.geodesic(x, y, 0.5), [0.5, 2.5, 6.5])
    assert_allclose(space.log(x, y), [3, 4, -2])


def test_pullback_and_pushforward_metrics():
    space = LearnedManifold(decode_paraboloid, 2)
    z = np.array([1.0, 0.5])
    jacobian = np.vstack([np.eye(2), 2 * z])
    assert_allclose(space.pullback_metric(z), jacobian.T @ jacobian)
    assert_allclose(
        space.metric_tensor(space.from_latent(z)), np.linalg.pinv(jacobian @ jacobian.T), atol=1e-12
    )


def test_projection_finds_the_nearest_point_and_has_its_derivative():
    space = LearnedManifold(decode_paraboloid, 2)
    observations = torch.tensor(np.random.default_rng(0).normal(size=(20, 3)) + np.array([0, 0, 1.0]))
    grid = decode_paraboloid(torch.cartesian_prod(*[torch.linspace(-2.5, 2.5, 200, dtype=torch.float64)] * 2))
    distances = (space.project(observations) - observations).norm(dim=-1)
    assert (distances <= torch.cdist(observations, grid).amin(-1) + 1e-12).all()
    point = torch.tensor([1.0, 0.5, 0.8], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(space.project, point, eps=1e-4, atol=1e-4)


def test_noise_std_scales_outputs():
    space = LearnedManifold(lambda z: torch.cat([z, 100 * z], -1), 1, noise_std=[1, 100])
    assert_allclose(space.to_latent([1.0, 300.0]), [2])
    assert_allclose(space.pullback_metric([0.0]), [[10001]])


def test_images_are_projected_from_many_anchors():
    anchors = np.random.default_rng(0).normal(size=(1000, 2))
    space = LearnedManifold(decode_blob, 2, anchors)
    latent = np.array([[2.5, -2.0], [-0.3, 0.1]])
    images = space.from_latent(latent)
    assert_allclose(space.dist(*images), np.linalg.norm(latent[0] - latent[1]))
    noisy = images + 0.02 * np.random.default_rng(1).normal(size=images.shape)
    assert_allclose(space.to_latent(noisy), latent, atol=0.03)


def test_helix_projection_finds_global_minimum():
    space = LearnedManifold(lambda z: torch.cat([(6 * z).cos(), (6 * z).sin(), 0.05 * z], -1), 1)
    latent = np.linspace(-3, 3, 61)[:, None]
    assert_allclose(space.dist(space.origin, space.from_latent(latent)), abs(latent[:, 0]), atol=1e-9)


def test_invalid_decoders_and_points_raise():
    with pytest.raises(ValueError, match="2 outputs cannot immerse 3"):
        LearnedManifold(lambda z: z[..., :2], 3)
    with pytest.raises(ValueError, match="no immersion"):
        LearnedManifold(lambda z: decode_paraboloid(z.sum(-1, keepdim=True)), 2)
    with pytest.raises(ValueError, match="no immersion at the latent position"):
        LearnedManifold(lambda z: torch.cat([z**2, z**3], -1), 1).frame([0.0, 0.0])
    with pytest.raises(ValueError, match=r"y\[1\] is not on .* is 1; space.project"):
        LearnedManifold(decode_paraboloid, 2).dist([0, 0, 0], [[1, 0, 1], [0, 0, -1]])
