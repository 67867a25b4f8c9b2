"""Generalized PPCA on MNIST against PCA: held-out error, imputation, samples, and speed."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from common import build_parser, publish_table, time_call
from imaging import estimate_published_seconds, reconstruct_images
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from torch import nn

import pyromix as pmx

DIMENSIONS = (2, 10, 20)


@dataclass(frozen=True)
class Digits:
    train: np.ndarray
    test: np.ndarray
    labels: np.ndarray  # of the training digits

    @classmethod
    def sample(cls, quick: bool, seed: int = 1) -> Digits:
        images, labels = pmx.data.load_mnist()
        order = np.random.default_rng(seed).permutation(len(images))
        train, test = (order[:60], order[60:80]) if quick else (order[:1000], order[1000:1500])
        return cls(images[train], images[test], labels[train])


def flatten_images(images: np.ndarray) -> np.ndarray:
    return images.reshape(len(images), -1)


def compute_reconstruction_errors(fit: pmx.Fit, pca: PCA, images: np.ndarray) -> tuple[float, float]:
    """The mean squared error of the model's reconstructions, and of PCA's."""
    linear = pca.inverse_transform(pca.transform(flatten_images(images)))
    return np.square(reconstruct_images(fit, images)[0] - images).mean(), np.square(
        linear - flatten_images(images)
    ).mean()


def compute_imputation_errors(fit: pmx.Fit, pca: PCA, images: np.ndarray) -> tuple[float, float]:
    """Both errors on a hidden half of the pixels. PCA imputes the mean of Tipping and Bishop's model."""
    hidden = np.random.default_rng(0).random(images.shape) < 0.5
    imputed = reconstruct_images(fit, np.where(hidden, np.nan, images))[0]
    loadings = pca.components_ * np.sqrt(pca.explained_variance_ - pca.noise_variance_)[:, None]
    observed_loadings = loadings * ~flatten_images(hidden)[:, None]
    precision = observed_loadings @ loadings.T + pca.noise_variance_ * np.eye(len(loadings))
    scores = np.linalg.solve(precision, observed_loadings @ (flatten_images(images) - pca.mean_)[..., None])[
        ..., 0
    ]
    linear = (pca.mean_ + scores @ loadings).reshape(images.shape)
    return np.square(imputed - images)[hidden].mean(), np.square(linear - images)[hidden].mean()


def sample_prior_images(fit: pmx.Fit, count: int) -> np.ndarray:
    """Images without noise at draws from the prior."""
    return fit.manifold.from_latent(np.random.default_rng(0).normal(size=(count, fit.model.latent_dim)))


def compute_classifier_confidence(classifier: LogisticRegression, images: np.ndarray) -> float:
    """The mean probability that a classifier of real digits gives to its predicted class."""
    return classifier.predict_proba(flatten_images(images)).max(1).mean()


def fit_digits(digits: Digits, latent_dim: int) -> tuple[pmx.Fit, PCA, float]:
    fit, seconds = time_call(pmx.SAEM(pmx.GeneralizedPPCA(latent_dim)).fit, digits.train)
    return fit, PCA(latent_dim, svd_solver="full").fit(flatten_images(digits.train)), seconds


def measure_accuracy(fit: pmx.Fit, pca: PCA, digits: Digits) -> dict[str, float]:
    classifier = LogisticRegression(max_iter=500).fit(flatten_images(digits.train), digits.labels)
    model_error, linear = compute_reconstruction_errors(fit, pca, digits.test)
    imputed, linear_imputed = compute_imputation_errors(fit, pca, digits.test[:200])
    scores = np.random.default_rng(0).normal(size=(200, pca.n_components_)) * np.sqrt(pca.explained_variance_)
    return {
        "d": pca.n_components_,
        "held-out MSE": model_error,
        "PCA": linear,
        "ratio": model_error / linear,
        "hidden pixels' MSE": imputed,
        "hidden, PCA": linear_imputed,
        "samples' legibility": compute_classifier_confidence(classifier, sample_prior_images(fit, 200)),
        "PCA's samples": compute_classifier_confidence(classifier, pca.inverse_transform(scores)),
        "real digits": compute_classifier_confidence(classifier, digits.test),
    }


def measure_speed(seconds: float, digits: Digits, latent_dim: int) -> dict[str, float]:
    """The baseline trains a small MLP, which is cheaper to step than the default decoder."""
    layers = [nn.Linear(latent_dim, 64), nn.ELU(), nn.Linear(64, 128), nn.ELU(), nn.Linear(128, 784)]
    baseline = estimate_published_seconds(
        pmx.GeneralizedPPCA(latent_dim, nn.Sequential(*layers)), digits.train
    )
    return {
        "d": latent_dim,
        "seconds": seconds,
        "published seconds": baseline,
        "times faster": baseline / seconds,
    }


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--only", choices=["accuracy", "speed"], help="measure one of the two tables")
    arguments = parser.parse_args()
    digits = Digits.sample(arguments.quick)
    tables = {"mnist": [], "mnist_speed": []}
    for latent_dim in [2] if arguments.quick else DIMENSIONS:
        fit, pca, seconds = fit_digits(digits, latent_dim)
        if arguments.only != "speed":
            tables["mnist"].append(measure_accuracy(fit, pca, digits))
        if arguments.only != "accuracy":
            tables["mnist_speed"].append(measure_speed(seconds, digits, latent_dim))
    for name, rows in tables.items():
        if rows:
            publish_table(name, pd.DataFrame(rows), arguments.quick)


if __name__ == "__main__":
    main()
