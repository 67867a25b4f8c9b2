"""The paper's crosses: accuracy at three noise levels, and speed against the published fit."""

import pandas as pd
from common import build_parser, get_peak_gigabytes, publish_table, time_call
from imaging import (
    build_published_network,
    compute_correlations,
    compute_rmse,
    estimate_published_seconds,
    get_clean_images,
    reconstruct_images,
    select_last_quarter,
    split_subjects,
)

import pyromix as pmx

NOISE_SDS = (0.025, 0.05, 0.075)
PUBLISHED_RMSE = {0.025: 0.034, 0.05: 0.033, 0.075: 0.037}


def simulate_cohort(noise: float, seed: int, quick: bool) -> tuple[pmx.Cohort, pmx.data.Truth]:
    return pmx.data.simulate_crosses(24 if quick else 200, 3 if quick else 7, noise=noise, seed=seed)


def fit_and_score(
    noise: float, seed: int, quick: bool, scored_splits: tuple[str, ...] = ("test",)
) -> tuple[pmx.Fit, dict]:
    """Fit one data set with the defaults, and score its training or test subjects."""
    cohort, truth = simulate_cohort(noise, seed, quick)
    subjects = dict(zip(("train", "test"), split_subjects(cohort, select_last_quarter(cohort)), strict=True))
    fit, seconds = time_call(pmx.SAEM(pmx.LongitudinalModel(), seed=seed).fit, subjects["train"])
    row = {
        "noise": noise,
        "d": fit.model.latent_dim,
        "noise error": abs(fit.noise_std - noise),
        "seconds": seconds,
    }
    for name in scored_splits:
        images, effects = reconstruct_images(fit, subjects[name])
        row[f"{name}, noisy"] = compute_rmse(images, subjects[name].values)
        row[f"{name}, clean"] = compute_rmse(images, get_clean_images(cohort, truth, subjects[name]))
        row |= compute_correlations(effects, truth) if name == "test" else {}
    return fit, row


def tabulate_accuracy(runs: pd.DataFrame) -> pd.DataFrame:
    by_noise = runs.groupby("noise")
    columns = {
        "data sets": by_noise.size(),
        "test RMSE": by_noise["test, clean"].mean(),
        "worst RMSE": by_noise["test, clean"].max(),
        "published RMSE": pd.Series(PUBLISHED_RMSE),
        "worst noise SD error": by_noise["noise error"].max(),
        "pace correlation": by_noise["pace correlation"].mean(),
        "worst pace": by_noise["pace correlation"].min(),
        "time shift correlation": by_noise["time shift correlation"].mean(),
        "worst time shift": by_noise["time shift correlation"].min(),
    }
    return pd.DataFrame(columns).rename_axis("noise SD").reset_index()


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--sets", type=int, default=10, help="data sets for each noise level")
    parser.add_argument("--only", choices=["accuracy", "speed"], help="publish one of the two tables")
    arguments = parser.parse_args()
    quick = arguments.quick
    seeds = [
        (noise, 100 * (noise_index + 1) + k)
        for noise_index, noise in enumerate(NOISE_SDS)
        for k in range(arguments.sets)
    ]
    rows = []
    for noise, seed in seeds[:1] if quick else seeds:
        rows.append(fit_and_score(noise, seed, quick)[1])
        print(seed, {name: round(float(value), 4) for name, value in rows[-1].items()}, flush=True)
    runs = pd.DataFrame(rows)
    memory = get_peak_gigabytes()
    if arguments.only != "speed":
        publish_table("crosses", tabulate_accuracy(runs), quick)
    if arguments.only != "accuracy":
        cohort = simulate_cohort(NOISE_SDS[0], 0, quick)[0]
        model = pmx.LongitudinalModel(3, build_published_network(3), published=True)
        baseline = estimate_published_seconds(model, split_subjects(cohort, select_last_quarter(cohort))[0])
        speed = {
            "fits": len(runs),
            "seconds": runs["seconds"].mean(),
            "published seconds": baseline,
            "times faster": baseline / runs["seconds"].mean(),
            "peak GB": memory,
        }
        publish_table("crosses_speed", pd.DataFrame([speed]), quick)


if __name__ == "__main__":
    main()
