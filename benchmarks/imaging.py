"""Scores against simulated truth, forecasts, and the published baseline, for the image benchmarks."""

import time
import warnings
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from torch import nn

import pyromix as pmx
from pyromix.design import Batch
from pyromix.design.time_scale import get_row_offsets
from pyromix.evaluation.forecasts import rank_visits
from pyromix.initialization import Initialization, image_progression, ppca

PUBLISHED_ITERATIONS = 200


def compute_rmse(images: np.ndarray, references: np.ndarray) -> float:
    """The mean over images of each one's root mean squared error."""
    return float(np.sqrt(np.square(images - references).reshape(len(images), -1).mean(1)).mean())


def split_subjects(cohort: pmx.Cohort, held_out: np.ndarray) -> tuple[pmx.Cohort, pmx.Cohort]:
    """The training subjects, and the test subjects, for which `held_out` is true."""
    return cohort.subset(subjects=cohort.subjects[~held_out]), cohort.subset(
        subjects=cohort.subjects[held_out]
    )


def select_last_quarter(cohort: pmx.Cohort) -> np.ndarray:
    return np.arange(cohort.n_subjects) >= 0.75 * cohort.n_subjects


def get_clean_images(cohort: pmx.Cohort, truth: pmx.data.Truth, subset: pmx.Cohort) -> np.ndarray:
    return truth.clean[np.isin(cohort.subject_index, cohort.locate(subset.subjects))]


def reconstruct_images(fit: pmx.Fit, cohort: pmx.Cohort) -> tuple[np.ndarray, pd.DataFrame]:
    """Each visit's fitted image and each subject's effects, at the posterior mode as in the paper."""
    posterior = fit.personalize(cohort, method="mode", num_samples=2, num_chains=1)
    return posterior.predict()["estimate"].to_numpy(), posterior.to_frame()


def compute_correlations(effects: pd.DataFrame, truth: pmx.data.Truth) -> dict[str, float]:
    return {
        f"{label} correlation": effects[name].corr(truth.effects[name])
        for name, label in (("log_pace", "pace"), ("time_shift", "time shift"))
    }


def forecast_images(
    fit: pmx.Fit, cohort: pmx.Cohort, is_history: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Forecasts of the visits outside `is_history`, and for each the last image of its history."""
    history = cohort.subset(visits=is_history)
    posterior = fit.personalize(history, method="mode", num_samples=2, num_chains=1)
    subject_indices = cohort.subject_index[~is_history]
    with warnings.catch_warnings(action="ignore", category=pmx.ExtrapolationWarning):
        estimate = posterior.predict(cohort.subjects[subject_indices], cohort.time[~is_history])[
            "estimate"
        ].to_numpy()
    return estimate, history.values[get_row_offsets(history)[subject_indices + 1] - 1]


def compute_forecast_errors(fit: pmx.Fit, cohort: pmx.Cohort, history_length: int) -> dict[str, float]:
    """The error on the measured images that follow each subject's first `history_length`."""
    is_history = rank_visits(cohort) < history_length
    estimate, last_images = forecast_images(fit, cohort, is_history)
    future = cohort.values[~is_history]
    return {
        "forecast RMSE": compute_rmse(estimate, future),
        "carried forward": compute_rmse(last_images, future),
    }


def build_published_network(latent_dim: int) -> nn.Module:
    """The authors' decoder of 64x64 images, which has 4,313 weights for three latent dimensions."""
    layers = [nn.Linear(latent_dim, latent_dim), nn.Tanh(), nn.Unflatten(1, (latent_dim, 1, 1))]
    for in_channels, out_channels, size in (
        (latent_dim, 32, 4),
        (32, 16, 2),
        (16, 8, 2),
        (8, 4, 2),
        (4, 1, 2),
    ):
        layers += [nn.ConvTranspose2d(in_channels, out_channels, size, size), nn.ELU()]
    return nn.Sequential(*layers)


def estimate_published_seconds(
    model: pmx.models.MixedModel, cohort: pmx.Cohort, timed_iteration_count: int = 3
) -> float:
    """Seconds for 200 published iterations, scaled from the fastest timed one, without initialization."""
    seconds = []

    class TimedSAEM(pmx.PublishedSAEM):
        def iterate(self, *args) -> None:
            start = time.perf_counter()
            super().iterate(*args)
            seconds.append(time.perf_counter() - start)

    def initialize_at_zero(model: pmx.models.MixedModel, batch: Batch, *_) -> Initialization:
        shapes = {"sources": (model.latent_dim,)}
        if isinstance(model, pmx.LongitudinalModel):
            shapes = {"sources": (model.n_sources,), "log_pace": (), "stage": ()}
        return Initialization({name: torch.zeros(batch.n_subjects, *shape) for name, shape in shapes.items()})

    # The published algorithm has no pretraining.
    with (
        patch.object(image_progression, "initialize_images", initialize_at_zero),
        patch.object(ppca, "initialize_ppca", initialize_at_zero),
        warnings.catch_warnings(action="ignore", category=pmx.ConvergenceWarning),
    ):
        TimedSAEM(model, max_iterations=timed_iteration_count, learning_rate=1e-4).fit(cohort)
    return PUBLISHED_ITERATIONS * min(seconds)
