"""Figures 4 to 6 of Louis, Charlier and Durrleman (2018): the longitudinal model on crosses."""

import numpy as np
import pandas as pd
from figure_tools import build_parser, plot_image_rows, save_figure

# isort: split
from crosses import NOISE_SDS, fit_and_score, simulate_cohort, tabulate_accuracy

import pyromix as pmx
from pyromix.plots import figures

ERRORS = ["train, noisy", "test, noisy", "train, clean", "test, clean"]


def get_noise_history(fit: pmx.Fit) -> pd.Series:
    """The pretraining errors at the full resolution, at negative iterations, and then SAEM's estimates."""
    start = pd.Series(fit.training.pretraining_errors)
    start.index -= start.index.max()
    return pd.concat([start, fit.history.set_index("iteration")["noise SD"]])


def plot_noise_and_errors(
    noise_histories: dict[float, list[pd.Series]], runs: pd.DataFrame
) -> figures.Figure:
    figure, ((pretraining_axis, saem_axis, error_axis),) = figures.create_grid(1, 3, (2.7, 2.6))
    for color, (noise, series) in zip(figures.COLORS, noise_histories.items(), strict=False):
        mean = pd.concat(series, axis=1).sort_index().ffill().mean(axis=1)
        for axis, part in ((pretraining_axis, mean[mean.index <= 0]), (saem_axis, mean[mean.index > 0])):
            axis.plot(part, color=color, label=f"noise {noise}")
            axis.axhline(noise, color=color, linestyle="--", linewidth=0.8)
        heights = runs[runs["noise"] == noise][ERRORS].mean()
        error_axis.bar(np.arange(4) + 0.27 * (NOISE_SDS.index(noise) - 1), heights, 0.27, color=color)
    pretraining_axis.set(xlabel="steps before pretraining ends", ylabel="estimated noise SD", ylim=(0, 0.1))
    saem_axis.set(xlabel="SAEM iteration", ylabel="estimated noise SD", ylim=(0, 0.1))
    error_axis.set(ylabel="RMSE", xticks=range(4), xticklabels=[name.replace(", ", "\n") for name in ERRORS])
    return figures.finalize_figure(figure)


def plot_parallels(fit: pmx.Fit) -> figures.Figure:
    times = np.linspace(-12, 12, 7)
    rows = {"geodesic": fit.trajectory(times)}
    rows |= {f"source {k}": fit.trajectory(times, k) for k in range(1, fit.model.latent_dim)}
    return plot_image_rows(rows, "The geodesic, and its parallels at +1 SD", [f"t = {t:g}" for t in times])


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--sets", type=int, default=10, help="data sets for each noise level")
    arguments = parser.parse_args()
    quick = arguments.quick
    rows = []
    noise_histories = {}
    for noise_index, noise in enumerate(NOISE_SDS[:1] if quick else NOISE_SDS):
        for number in range(1 if quick else arguments.sets):
            fit, row = fit_and_score(noise, 100 * (noise_index + 1) + number, quick, ("train", "test"))
            rows.append(row)
            noise_histories.setdefault(noise, []).append(get_noise_history(fit))
    print(tabulate_accuracy(pd.DataFrame(rows)).round(4).to_string(index=False))
    cohort = simulate_cohort(0.05, 0, quick)[0]
    subjects = {f"subject {i + 1}": cohort.values[cohort.subject_index == i] for i in range(3)}
    save_figure(plot_noise_and_errors(noise_histories, pd.DataFrame(rows)), arguments.out, "crosses_noise")
    save_figure(
        plot_image_rows(subjects, "Simulated subjects, visit by visit"), arguments.out, "crosses_subjects"
    )
    save_figure(plot_parallels(fit), arguments.out, "crosses_geodesic")


if __name__ == "__main__":
    main()
