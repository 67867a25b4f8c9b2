"""Subjects nested in groups: standard errors on the glaucoma data, and the coverage of intervals."""

import warnings

import numpy as np
import pandas as pd
from common import build_parser, publish_table, time_call

import pyromix as pmx

MODELS = {
    "Regression": lambda: pmx.Regression(decoder=pmx.decoders.Linear()),
    "RandomSlopes": pmx.RandomSlopes,
    "LongitudinalModel": pmx.LongitudinalModel,
}
DESIGNS = {"60 pairs": (60, 2), "8 centres of 15": (8, 15)}
REPLICATE_COUNT = 50
LOG_PACE_EFFECT = 0.3


def compare_glaucoma_errors(directory, quick: bool) -> pd.DataFrame:
    """The effect of sex on the mean sensitivity at entry, with eyes nested in patients and not."""
    visits = pd.read_csv(directory / "grape_visits.csv")
    points = visits.filter(like="vf_").drop(columns=["vf_21", "vf_32"])
    baseline = pd.read_csv(directory / "grape_baseline.csv")
    frame = visits.assign(sensitivity=points.mean(axis=1)).merge(baseline[["eye_id", "sex"]])
    roles = {"subject": "eye_id", "time": "years", "features": "sensitivity", "covariates": "sex"}
    rows = []
    for name, build_model in MODELS.items():
        for group in ("subject",) if quick else (None, "subject"):
            fit, seconds = time_call(
                pmx.SAEM(build_model()).fit, pmx.Cohort.from_frame(frame, group=group, **roles)
            )
            effect = fit.feature_effects().xs("level", level="effect").iloc[0]
            row = {"model": name, "unit": "eye" if group is None else "patient"}
            rows.append(row | {"estimate": effect["estimate"], "se": effect["se"], "seconds": seconds})
    return pd.DataFrame(rows)


def simulate_cohort(group_count: int, size: int, seed: int) -> pmx.Cohort:
    """Two scores, with paces and offsets that differ between groups, and a covariate of the group."""
    rng = np.random.default_rng(seed)
    subject_count = group_count * size
    subject = np.arange(4 * subject_count) // 4
    group = subject // size
    time = np.tile(np.arange(4.0), subject_count)
    log_pace = 0.3 * rng.normal(size=group_count)[group] + 0.25 * rng.normal(size=subject_count)[subject]
    stage = rng.normal(size=subject_count)[subject] + np.exp(log_pace + LOG_PACE_EFFECT * (group % 2)) * time
    offsets = 0.4 * rng.normal(size=(group_count, 2))[group]
    values = 20 + np.outer(stage, [1, -1]) + offsets + 0.3 * rng.normal(size=offsets.shape)
    return pmx.Cohort.from_arrays(
        values, subject=subject, time=time, group=group, covariates={"exposed": group % 2}
    )


def measure_coverage(replicate_count: int) -> pd.DataFrame:
    """The effect on log pace of a covariate that is constant within groups."""
    rows = []
    for name, (group_count, size) in DESIGNS.items():
        effects = pd.DataFrame(
            pmx.SAEM(pmx.LongitudinalModel(latent_dim=1), seed=seed)
            .fit(simulate_cohort(group_count, size, seed))
            .covariate_effects()
            .loc[("exposed", "log_pace")]
            for seed in range(replicate_count)
        )
        is_covered = (effects["lower"] < LOG_PACE_EFFECT) & (effects["upper"] > LOG_PACE_EFFECT)
        rows.append(
            {
                "design": name,
                "bias": effects["estimate"].mean() - LOG_PACE_EFFECT,
                "SD of estimates": effects["estimate"].std(),
                "mean se": effects["se"].mean(),
                "95% coverage": is_covered.mean(),
            }
        )
    return pd.DataFrame(rows)


def main() -> None:
    options = build_parser(__doc__).parse_args()
    warnings.simplefilter("ignore", pmx.ConvergenceWarning)
    publish_table("groups_glaucoma", compare_glaucoma_errors(options.data, options.quick), options.quick)
    publish_table("groups_coverage", measure_coverage(1 if options.quick else REPLICATE_COUNT), options.quick)


if __name__ == "__main__":
    main()
