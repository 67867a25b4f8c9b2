"""Simulated brain scans: individual anatomy and atrophy on the MNI152 template."""

import numpy as np
lazy from scipy import ndimage

from pyromix.data.cohort import Cohort
from pyromix.data.extras import import_extra
from pyromix.data.simulation.images import render_cohort, validate_image_shape
from pyromix.data.simulation.truth import Population, Truth, sigmoid

_FIELD_OF_VIEW = 200.0  # mm
_CENTRE = np.array([0.0, -17.0, 10.0])  # In MNI coordinates. The slice at this height crosses the ventricles.


def simulate_brains(
    n_subjects: int = 200,
    n_visits: int = 5,
    *,
    shape: tuple[int, ...] = (128, 128),
    anatomy: float = 0.3,
    noise: float = 0.02,
    seed: int = 0,
) -> tuple[Cohort, Truth]:
    """Simulated T1 scans in which the ventricles and sulci widen and the grey matter darkens.

    The four sources change the brain's width, its length, its twist and its bend. The template is
    ICBM 152 (2009a) of the McConnell Brain Imaging Centre, which nilearn ships.

    Args:
        n_subjects: The number of subjects.
        n_visits: The number of scans of each, over eight years around the age of 75.
        shape: Two sizes for an axial slice, or three for a volume.
        anatomy: The size, in mm, of a smooth subject-specific deformation that no source explains.
        noise: The noise's standard deviation. Clean values lie in [0, 1].
        seed: The seed of the simulation's random generator.
    """
    validate_image_shape(shape)
    rng = np.random.default_rng(seed)
    population = Population.sample(rng, n_subjects, n_visits, 4, mean_time=75, duration=8, jitter=0.2)
    spacing = _FIELD_OF_VIEW / np.array(shape)
    affine = np.diag(np.append(spacing, np.ones(4 - len(shape))))
    affine[:3, 3] = _CENTRE
    affine[: len(shape), 3] -= (_FIELD_OF_VIEW - spacing) / 2
    # Millimetres from the centre, of shape (axis, *shape).
    grid = (
        np.stack(np.meshgrid(*((np.arange(n) + 0.5) / n - 0.5 for n in shape), indexing="ij"))
        * _FIELD_OF_VIEW
    )
    t1, grey, white, centre = _load_template(len(shape))
    atrophy_field = _compute_atrophy_field(1 - np.clip(grey + white, 0, 1), centre, grid)
    healthy = ndimage.gaussian_filter(t1, spacing / 3)
    darkening = 0.25 * ndimage.gaussian_filter(t1 * grey, spacing / 3)
    source_fields = _compute_source_fields(grid)
    kernels = [np.exp(-0.5 * ((np.linspace(0, 7, n)[:, None] - np.arange(8)) / 0.8) ** 2) for n in shape]

    def render_subject(subject: int, stages: np.ndarray) -> list[np.ndarray]:
        deformation = rng.normal(0, anatomy, (len(shape),) + (8,) * len(shape))
        for kernel in kernels:
            deformation = np.tensordot(
                deformation, kernel / np.linalg.norm(kernel, axis=1, keepdims=True), (1, 1)
            )
        coordinates = (
            grid
            + deformation
            + np.tensordot(population.sources[subject], source_fields, 1)
            + centre.reshape(-1, *(1,) * len(shape))
        )
        return [
            ndimage.map_coordinates(
                healthy - atrophy * darkening, coordinates + atrophy * atrophy_field, order=1
            )
            for atrophy in sigmoid(stages / 8).tolist()
        ]

    return render_cohort(population, render_subject, noise, rng, channels=0, affine=affine)


def _load_template(n_axes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Load the T1, grey and white matter maps at 1 mm, and the central voxel of the field of view."""
    datasets = import_extra("nilearn.datasets", "experiments")
    scans = [getattr(datasets, f"load_mni152_{kind}template")(resolution=1) for kind in ("", "gm_", "wm_")]
    centre = _CENTRE - scans[0].affine[:3, 3]
    axial_index = slice(None) if n_axes == 3 else int(centre[2])
    t1, grey, white = (np.asarray(scan.dataobj, np.float32)[:, :, axial_index] for scan in scans)
    return t1, grey, white, centre[:n_axes]


def _compute_atrophy_field(fluid: np.ndarray, centre: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return the backward displacement at full atrophy, in mm, along the gradient of `fluid`."""

    def compute_gradient_field(
        region: np.ndarray, smoothing_mm: float, max_displacement: float
    ) -> np.ndarray:
        slopes = np.gradient(ndimage.gaussian_filter(region, smoothing_mm, mode="nearest"))
        max_norm = np.linalg.norm(slopes, axis=0).max()
        voxels = grid + centre.reshape(-1, *(1,) * len(grid))
        return (
            np.stack([ndimage.map_coordinates(slope, voxels, order=1) for slope in slopes])
            * max_displacement
            / max_norm
        )

    offsets = np.meshgrid(*map(np.arange, fluid.shape), indexing="ij", sparse=True)
    ventricle_mask = (
        sum(((x - c) / r) ** 2 for x, c, r in zip(offsets, centre, (36, 52, 24), strict=False)) < 1
    )
    return compute_gradient_field(fluid * ventricle_mask, 6, 5) + compute_gradient_field(fluid, 3, 2.5)


def _compute_source_fields(grid: np.ndarray) -> np.ndarray:
    """Return the displacement, in mm, per unit of each source."""
    x, y = grid[0] / 70, grid[1] / 85
    source_fields = np.zeros((4, *grid.shape))
    source_fields[0, 0], source_fields[1, 1], source_fields[2, 1], source_fields[3, 0] = (
        2 * x,
        2.5 * y,
        2 * x * np.cos(y),
        2.5 * (y**2 - 0.4),
    )
    return source_fields
