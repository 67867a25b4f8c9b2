"""Simulated image cohorts, with known paces, time shifts and sources."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pyromix.data.cohort import Cohort
from pyromix.data.simulation.truth import Population, Truth, sigmoid


def validate_image_shape(shape: tuple[int, ...]) -> None:
    """Raise a ValueError unless `shape` is that of a 2-D image or a volume."""
    if len(shape) not in (2, 3) or min(shape) < 2:
        raise ValueError(f"shape= must be two or three sizes of at least 2, not {shape}.")


def render_cohort(
    population: Population,
    render_subject: Callable[[int, np.ndarray], Any],
    noise: float,
    rng: np.random.Generator,
    **options: Any,
) -> tuple[Cohort, Truth]:
    """Build a cohort by adding noise to each subject's images, `render_subject(subject, stages)`."""
    if noise < 0:
        raise ValueError("noise= is a standard deviation, and cannot be negative.")
    clean = np.concatenate(
        [np.asarray(render_subject(i, stages), np.float32) for i, stages in enumerate(population.stage)]
    )
    images = rng.standard_normal(clean.shape, np.float32)
    images *= noise
    images += clean
    cohort = Cohort.from_arrays(
        images, subject=population.ids.ravel(), time=population.time.ravel(), **options
    )
    del images
    return cohort, population.build_truth(cohort, clean, noise)


def simulate_crosses(
    n_subjects: int = 200, n_visits: int = 7, *, noise: float = 0.05, size: int = 64, seed: int = 0
) -> tuple[Cohort, Truth]:
    """Crosses whose arms shorten, after the figures of Louis, Charlier and Durrleman (2018).

    At 64x64 an arm is 6 + 20 sigmoid(-stage / 8) pixels long. The two sources tilt the left and the right
    arm. Other sizes show the same image at another resolution. `noise` is a standard deviation.
    """
    rng = np.random.default_rng(seed)
    population = Population.sample(rng, n_subjects, n_visits, 2, mean_time=0, duration=12)
    pixels = (np.arange(size, dtype=np.float32) - (size - 1) / 2) * 64 / size
    y, x = -pixels[:, None], pixels[None, :]

    def render_subject(subject: int, stages: np.ndarray) -> np.ndarray:
        left, right = 0.25 * population.sources[subject]
        angles = np.array([np.pi / 2, -np.pi / 2, np.pi - left, right], np.float32)[:, None, None]
        along, across = x * np.cos(angles) + y * np.sin(angles), y * np.cos(angles) - x * np.sin(angles)
        length = (6 + 20 * sigmoid(-stages / 8)).astype(np.float32)[:, None, None, None]
        distance = np.sqrt(((along - np.clip(along, 0, length)) ** 2 + across**2).min(axis=1))
        return sigmoid((3 - distance) / 0.6)

    return render_cohort(population, render_subject, noise, rng, channels=0)


def simulate_lesions(
    n_subjects: int = 200,
    n_visits: int = 5,
    *,
    shape: tuple[int, ...] = (64, 64),
    colour: bool = False,
    noise: float = 0.05,
    seed: int = 0,
) -> tuple[Cohort, Truth]:
    """A lesion that grows, brightens and then darkens at its core, in tissue that fades.

    The three sources translate the lesion, change its aspect ratio, and add an intensity gradient.

    Args:
        n_subjects: The number of subjects.
        n_visits: The number of images of each, over ten years around the age of 60.
        shape: Two sizes for 2-D images, or three for volumes.
        colour: Add a last axis of red, green and blue.
        noise: The noise's standard deviation. Clean values lie in [0, 1].
        seed: The seed of the simulation's random generator.
    """
    validate_image_shape(shape)
    rng = np.random.default_rng(seed)
    population = Population.sample(rng, n_subjects, n_visits, 3, mean_time=60, duration=10, jitter=0.2)
    axes = np.meshgrid(*(np.linspace(-1, 1, n, dtype=np.float32) for n in shape), indexing="ij", sparse=True)
    y, x, depth = axes[0], axes[1], sum(axis**2 for axis in axes[2:])
    organ_mask = sigmoid((0.9 - np.sqrt(y**2 + x**2 + depth)) / 0.03)
    texture = 0.05 * np.sin(9 * x) * np.cos(7 * y)

    def render_subject(subject: int, stages: np.ndarray) -> np.ndarray:
        translation, log_aspect, gradient = population.sources[subject].tolist()
        progress = sigmoid(stages / 8).astype(np.float32).reshape(-1, *(1,) * len(shape))
        ratio = float(np.exp(0.3 * log_aspect))
        distance = np.sqrt(y**2 * ratio + (x - 0.08 * translation) ** 2 / ratio + depth)
        radius = 0.15 + 0.35 * progress
        lesion = sigmoid((radius - distance) / 0.03)
        lesion_intensity = 0.6 + 0.4 * progress - 0.7 * progress**2 * np.exp(-4 * (distance / radius) ** 2)
        tissue = 0.45 - 0.2 * progress + texture + 0.15 * np.tanh(0.4 * gradient * y)
        if not colour:
            return organ_mask * (tissue + lesion * (lesion_intensity - tissue))
        channel_gains = [(0.9, 1.0), (1.0, 1 - 0.8 * progress), (0.7, 0.2)]
        return np.stack(
            [
                organ_mask * ((1 - lesion) * a * tissue + lesion * b * lesion_intensity)
                for a, b in channel_gains
            ],
            axis=-1,
        )

    return render_cohort(population, render_subject, noise, rng, channels=3 if colour else 0)
