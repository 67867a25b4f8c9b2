"""The displacement field and the Jacobian determinant of the warped template."""

import nibabel
import numpy as np
import pytest
import torch
from scipy import ndimage, special, stats

import pyromix as pmx
from pyromix.decoders import WarpedTemplate
from pyromix.numerics.rng import isolate_state


@pytest.mark.parametrize("shape", [(24, 32), (16, 20, 18)])
def test_resampling_the_template_by_the_displacement_gives_the_image(shape):
    template = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 3)
    template = torch.tensor(template / template.std()).float()
    with isolate_state(0), torch.no_grad():
        decoder = WarpedTemplate(appearances=0)
        decoder.build(2, shape)
        decoder.adapt(template.view(1, -1), torch.ones(1, template.numel()))
        decoder.network.linear.normal_(std=2.5)
        image = decoder(torch.ones(1, 2))[0].numpy()
        displacement = decoder.compute_displacement(torch.ones(1, 2))[0].numpy()
    expected = ndimage.map_coordinates(template, np.indices(shape) + displacement, mode="nearest")
    assert (image - expected).std() < 0.15 * (image - template.numpy()).std()


def test_the_jacobian_measures_the_growth_of_a_disk(tmp_path):
    rng = np.random.default_rng(0)
    subject, years = np.divmod(np.arange(60), 3)
    radius = rng.normal(4, 0.3, 20)[subject] + years
    distance = np.hypot(*(np.indices((20, 20)) - 9.5))
    images = special.expit(2 * (radius[:, None, None] - distance)) + rng.normal(0, 0.02, (60, 20, 20))
    cohort = pmx.Cohort.from_arrays(images, subject=subject, time=years)
    fit = pmx.SAEM(pmx.LongitudinalModel(1, WarpedTemplate(appearances=0))).fit(cohort)

    # Every image of the disk has the same area in the template.
    jacobian = fit.personalize(method="mode").compute_deformation([0, 1])["jacobian"].to_numpy()
    areas = (images[:6] / jacobian).sum((1, 2))
    assert np.ptp(areas) < 0.15 * areas.mean() < 0.25 * np.ptp(images[:6].sum((1, 2)))
    typical = fit.compute_deformation([0, 2])["jacobian"]
    paths = pmx.data.write_images(typical, tmp_path, ["0.nii.gz", "2.nii.gz"], like=cohort)
    first, last = (
        stats.hmean(nibabel.load(path).get_fdata().reshape(20, 20)[distance < mean_radius])
        for path, mean_radius in zip(paths, (4, 6), strict=True)
    )
    assert last / first == pytest.approx((6 / 4) ** 2, rel=0.2)
