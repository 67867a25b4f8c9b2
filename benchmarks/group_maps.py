"""Simulated brains in which one group has a darker patch: its estimate, and false findings elsewhere."""

import numpy as np
import pandas as pd
from common import build_parser, publish_table

import pyromix as pmx

SHAPE = (32, 32)
PATCH = np.s_[9:12, 11:14]
EFFECT = -0.08


def measure_map(seed: int) -> dict[str, float]:
    cohort = pmx.data.simulate_brains(80, 4, shape=SHAPE, seed=seed)[0]
    is_patch = np.zeros(SHAPE, bool)
    is_patch[PATCH] = True
    is_case = cohort.subject_index % 2
    cohort = pmx.Cohort.from_arrays(
        cohort.values + EFFECT * is_case[:, None, None] * is_patch,
        subject=cohort.subject_index,
        time=cohort.time,
        covariates={"case": is_case},
    )
    fit = pmx.SAEM(pmx.LongitudinalModel(), seed=seed).fit(cohort)
    contrast = fit.contrast(75, {"case": 1}, {"case": 0}, simultaneous=True).isel(row=0)
    is_flagged = (contrast["lower"] * contrast["upper"] > 0).to_numpy()
    return {
        "estimate": contrast["estimate"].to_numpy()[is_patch].mean(),
        "found": is_flagged[is_patch].mean(),
        "false": is_flagged[~is_patch].any(),
    }


def main() -> None:
    quick = build_parser(__doc__).parse_args().quick
    runs = pd.DataFrame(measure_map(seed) for seed in range(20, 21 if quick else 30))
    row = {
        "simulations": len(runs),
        "mean estimate": runs["estimate"].mean(),
        "largest relative error": (runs["estimate"] / EFFECT - 1).abs().max(),
        "patch pixels flagged": runs["found"].mean(),
        "simulations with another pixel flagged": runs["false"].sum(),
    }
    publish_table("group_maps", pd.DataFrame([row]), quick)


if __name__ == "__main__":
    main()
