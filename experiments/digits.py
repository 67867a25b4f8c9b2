"""Figures 2 and 3 of Louis, Charlier and Durrleman (2018): generalized PPCA on MNIST."""

import numpy as np
import pandas as pd
from figure_tools import build_parser, plot_image_rows, save_figure

# isort: split
from imaging import reconstruct_images
from mnist import Digits, compute_reconstruction_errors, fit_digits, flatten_images, sample_prior_images
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE, Isomap
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import pyromix as pmx
from pyromix.plots import figures


def plot_errors_by_dimension(table: pd.DataFrame) -> figures.Figure:
    figure, axes = figures.create_grid(1, 1, (5.2, 3.0))
    for method, color in (("model", figures.BLUE), ("PCA", figures.ORANGE)):
        for part, line in (("held out", "o-"), ("training", "o--")):
            name = f"{method}, {part}"
            axes[0, 0].plot(table["d"], table[name], line, color=color, label=name)
    axes[0, 0].set(xlabel="latent dimension d", ylabel="mean squared error", ylim=0, xticks=table["d"])
    return figures.finalize_figure(figure)


def compute_neighbor_accuracy(points: np.ndarray, labels: np.ndarray) -> float:
    """The cross-validated accuracy of a five-nearest-neighbor classifier on `points`."""
    return cross_val_score(KNeighborsClassifier(5), points, labels, cv=2 if len(labels) < 100 else 5).mean()


def plot_embeddings(fit: pmx.Fit, digits: Digits) -> figures.Figure:
    """`fit` has two latent dimensions, which are the map."""
    pixels = flatten_images(digits.train)
    embedding_by_name = {
        "PCA": PCA(2, random_state=0).fit_transform(pixels),
        "Isomap": Isomap().fit_transform(pixels),
        "t-SNE": TSNE(random_state=0).fit_transform(pixels),
        "The latents, d = 2": reconstruct_images(fit, digits.train)[1][["source_1", "source_2"]].to_numpy(),
    }
    figure, axes = figures.create_grid(1, 4, (2.3, 2.3))
    for axis, (name, points) in zip(axes[0], embedding_by_name.items(), strict=True):
        for digit in range(10):
            axis.scatter(*points[digits.labels == digit].T, s=6, color=f"C{digit}", label=str(digit))
        score = compute_neighbor_accuracy(points, digits.labels)
        axis.set(xticks=[], yticks=[], xlabel=f"5-NN accuracy {score:.0%}")
        figures.set_title(axis, name)
        print(f"{name}: {score:.3f}")
    return figures.finalize_figure(figure)


def plot_gallery(fit: pmx.Fit, digits: Digits) -> figures.Figure:
    originals = digits.test[:10]
    masked = np.where(np.random.default_rng(0).random(originals.shape) < 0.5, np.nan, originals)
    rows = {
        "held out": originals,
        "reconstructed": reconstruct_images(fit, originals)[0],
        "half hidden": np.nan_to_num(masked, nan=0.4),
        "from that half": reconstruct_images(fit, masked)[0],
        "prior samples": sample_prior_images(fit, 10),
    }
    return plot_image_rows(rows, f"MNIST with {fit.model.latent_dim} latent dimensions")


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument(
        "--dimensions", type=int, nargs="+", default=[2, 5, 10, 15, 20], help="the values of d"
    )
    arguments = parser.parse_args()
    digits = Digits.sample(arguments.quick)
    rows = []
    dimensions = [2] if arguments.quick else arguments.dimensions
    for latent_dim in dimensions:
        fit, pca, _ = fit_digits(digits, latent_dim)
        row = {"d": latent_dim}
        for part, images in (("training", digits.train[:500]), ("held out", digits.test)):
            row[f"model, {part}"], row[f"PCA, {part}"] = compute_reconstruction_errors(fit, pca, images)
        rows.append(row)
        if latent_dim == 2:
            save_figure(plot_embeddings(fit, digits), arguments.out, "digits_embeddings")
        if latent_dim == min(dimensions, key=lambda d: abs(d - 10)):
            save_figure(plot_gallery(fit, digits), arguments.out, "digits_gallery")
    print(pd.DataFrame(rows).round(4).to_string(index=False))
    save_figure(plot_errors_by_dimension(pd.DataFrame(rows)), arguments.out, "digits_errors")


if __name__ == "__main__":
    main()
