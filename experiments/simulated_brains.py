"""Figures 8 to 10 of Louis, Charlier and Durrleman (2018), on simulated brain slices in place of ADNI's."""

import numpy as np
import pandas as pd
from figure_tools import build_parser, plot_image_rows, save_figure

# isort: split
from brains import simulate_cohort
from imaging import compute_correlations, reconstruct_images, split_subjects

import pyromix as pmx
from pyromix.evaluation import assign_folds
from pyromix.plots import figures


def plot_source_effects(fit: pmx.Fit) -> figures.Figure:
    """Differences are tripled, and drawn about mid grey."""
    ages = np.linspace(63, 87, 5)
    mean = fit.trajectory(ages).to_numpy()
    changes = {"change since 63": mean - mean[0]}
    for source in range(1, min(fit.model.latent_dim, 5)):
        changes[f"source {source}\nminus the mean"] = fit.trajectory(ages, source).to_numpy() - mean
    rows = {"mean": mean} | {name: (0.5 + 3 * change).clip(0, 1) for name, change in changes.items()}
    rows = {name: np.rot90(images, axes=(1, 2)) for name, images in rows.items()}
    return plot_image_rows(
        rows, "Simulated brains: trajectory and patterns (x3)", [f"age {age:g}" for age in ages]
    )


def plot_reconstructions(fit: pmx.Fit, subject: pmx.Cohort) -> figures.Figure:
    rows = {"measured": subject.values, "reconstructed": reconstruct_images(fit, subject)[0]}
    rows = {name: np.rot90(images, axes=(1, 2)) for name, images in rows.items()}
    return plot_image_rows(rows, "A held-out simulated subject", [f"age {age:.0f}" for age in subject.time])


def score_fit(fit: pmx.Fit, train: pmx.Cohort, test: pmx.Cohort, truth: pmx.data.Truth) -> dict[str, float]:
    """Errors on the held-out subjects, and on as many training ones."""
    train = train.subset(positions=np.arange(test.n_subjects))
    images, effects = reconstruct_images(fit, test)
    row = {
        "d": fit.model.latent_dim,
        "training": np.square(reconstruct_images(fit, train)[0] - train.values).mean(),
    }
    return row | {"held out": np.square(images - test.values).mean()} | compute_correlations(effects, truth)


def plot_errors_by_dimension(table: pd.DataFrame, noise: float) -> figures.Figure:
    figure, axes = figures.create_grid(1, 1, (5.2, 3.0))
    for part, color in (("held out", figures.BLUE), ("training", figures.ORANGE)):
        axes[0, 0].plot(table["d"], 1000 * table[part], "o-", color=color, label=part)
    axes[0, 0].axhline(1000 * noise**2, color=figures.GRAY, linestyle="--", label="noise variance")
    axes[0, 0].set(
        xlabel="latent dimension d", ylabel="MSE x 1000, simulated brains", ylim=0, xticks=table["d"]
    )
    return figures.finalize_figure(figure)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument(
        "--folds", type=int, default=10, choices=range(1, 11), help="how many of the ten to run"
    )
    parser.add_argument("--dimensions", type=int, nargs="+", default=[2, 3, 5, 8, 12], help="the values of d")
    arguments = parser.parse_args()
    cohort, truth = simulate_cohort(arguments.quick)
    folds = assign_folds(cohort, 10)
    rows = []
    for fold in range(1 if arguments.quick else arguments.folds):
        train, test = split_subjects(cohort, folds == fold)
        fit = pmx.SAEM(pmx.LongitudinalModel()).fit(train)
        rows.append(score_fit(fit, train, test, truth))
    print(
        "Simulated brains, by fold:", pd.DataFrame(rows).agg(["count", "mean", "std"]).to_string(), sep="\n"
    )
    save_figure(plot_source_effects(fit), arguments.out, "brains_patterns")
    save_figure(
        plot_reconstructions(fit, test.subset(positions=[0])), arguments.out, "brains_reconstructions"
    )

    # The last fold again, at each d. Random intercepts would hide what each dimension explains.
    rows = [
        score_fit(pmx.SAEM(pmx.LongitudinalModel(latent_dim, serial=False)).fit(train), train, test, truth)
        for latent_dim in ([2] if arguments.quick else arguments.dimensions)
    ]
    print("Simulated brains, by dimension:", pd.DataFrame(rows).to_string(index=False), sep="\n")
    save_figure(plot_errors_by_dimension(pd.DataFrame(rows), truth.noise_std), arguments.out, "brains_errors")


if __name__ == "__main__":
    main()
