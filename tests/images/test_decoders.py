"""Every decoder is C¹ on every kind of image, and each reduced view matches the direct computation."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import pyromix as pmx
from pyromix.decoders import MLP, Convolutional, Linear, LowRank, WarpedTemplate
from pyromix.design import Batch
from pyromix.initialization import pretraining
from pyromix.numerics import grids

DECODERS = [Linear, MLP, LowRank, Convolutional, WarpedTemplate]
SHAPES = [((13, 22), 0), ((9, 7, 3), 3), ((7, 10, 5), 0), ((2, 3), 0)]


def build_random_decoder(kind, shape, channels):
    """A decoder with random weights, so that every parameter affects the output."""
    torch.manual_seed(0)
    decoder = kind()
    values = torch.randn(30, int(np.prod(shape)))
    decoder.build(3, shape, channels)
    decoder.adapt(values, torch.ones_like(values))
    for weight in decoder.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return decoder


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(("shape", "channels"), SHAPES)
def test_derivative_is_correct_and_continuous(kind, shape, channels):
    decoder = build_random_decoder(kind, shape, channels).double().requires_grad_(False)
    assert decoder(torch.zeros(2, 5, 3).double()).shape == (2, 5, *shape)
    direction = torch.tensor([1.0, -0.7, 0.4]).double()

    def compute_derivatives(count):
        points = torch.linspace(-0.5, 0.5, count).double()[:, None] * direction
        return points, torch.func.jvp(decoder, (points,), (direction.expand_as(points).clone(),))[1]

    points, coarse = compute_derivatives(60)
    differences = (decoder(points + 1e-6 * direction) - decoder(points - 1e-6 * direction)) / 2e-6
    torch.testing.assert_close(coarse, differences, atol=1e-3, rtol=1e-3)
    # A discontinuity in the derivative would not shrink on a finer grid.
    assert compute_derivatives(480)[1].diff(dim=0).abs().max() <= 0.3 * coarse.diff(dim=0).abs().max() + 1e-9


@pytest.mark.parametrize("kind", DECODERS)
def test_output_is_independent_of_batch_size(kind):
    decoder = build_random_decoder(kind, (9, 7, 3), 3)
    z = torch.randn(1500, 3)
    torch.testing.assert_close(decoder(z)[[0, -1]], decoder(z[[0, -1]]), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dim", [-1, -2, -3])
def test_slide_matches_scipy_quadratic_spline(dim):
    torch.manual_seed(1)
    images = torch.randn(2, 1, 5, 6, 7).double()
    shift = 4 * torch.randn(2, 1, 5, 6, 7).double()
    for image, displacement, resampled in zip(
        images, shift, grids.resample_axis(images, shift, dim), strict=True
    ):
        lines, steps = (x[0].movedim(dim, -1).flatten(0, 1).numpy() for x in (image, displacement))
        expected = [
            ndimage.map_coordinates(
                np.pad(line, 30, "edge"), [30 + np.arange(len(line)) + step], order=2, prefilter=False
            )
            for line, step in zip(lines, steps, strict=True)
        ]
        np.testing.assert_allclose(resampled[0].movedim(dim, -1).flatten(0, 1), expected, atol=1e-10)


@pytest.mark.parametrize("masked", [False, True])
def test_reduced_errors_differ_from_direct_errors_by_constant(masked):
    torch.manual_seed(0)
    observed = (torch.rand(60) > 0.3 * masked).float().expand(40, 60)
    values = (torch.randn(40, 5) @ torch.randn(5, 60) + 0.1 * torch.randn(40, 60)) * observed
    decoder = LowRank()
    decoder.build(2, (6, 10))
    decoder.adapt(values, observed)
    assert len(decoder.basis) == 5  # the rank above the noise
    decoder.network.linear.data.normal_()
    view = decoder.reduce(values, observed, 0)
    differences = []
    for z in torch.randn(2, 40, 2):
        direct_errors = ((decoder(z).flatten(1) - values) * observed).square().sum(1)
        differences.append(direct_errors - view.compute_residuals(z).square().sum(1))
    torch.testing.assert_close(*differences, atol=0.01, rtol=0)
    assert decoder.reduce(values, observed * (torch.rand(40, 60) > 0.1), 0) is None


def test_candidate_distances_match_direct_squared_errors():
    decoder = build_random_decoder(WarpedTemplate, (24, 24), 0)
    observed = (torch.rand(6, 576) > 0.2).float()
    values = torch.randn(6, 576) * observed
    subject = torch.tensor([0, 0, 1, 2, 2, 2])
    zeros = torch.zeros(6)
    batch = Batch(subject, values, observed, zeros, zeros, zeros[:3], zeros[:3], zeros)
    view = decoder.reduce(values, observed, 144)
    candidates = torch.randn(4, 3)
    direct_errors = torch.stack(
        [pretraining.compute_squared_errors(view, batch, candidate.expand(6, 3)) for candidate in candidates],
        1,
    )
    torch.testing.assert_close(
        pretraining.compute_distances(view, batch, candidates), direct_errors, atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("kind", [Convolutional, WarpedTemplate])
def test_image_decoder_rejects_table(kind):
    with pytest.raises(ValueError, match="pictures and volumes"):
        pmx.SAEM(pmx.GeneralizedPPCA(2, kind())).fit(np.random.default_rng(0).normal(size=(20, 4)))
