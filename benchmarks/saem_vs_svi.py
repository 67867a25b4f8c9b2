"""SAEM against SVI, each with its defaults, on held-out subjects of PBC, PAQUID, crosses and MNIST.

The cohorts use the forecast protocol's three folds. Crosses hold out 50 of 200 subjects. MNIST holds out
500 of 1,500 digits, at d = 10, and half of each one's pixels are predicted from the others.
"""

from argparse import Namespace

import cohorts
import numpy as np
import pandas as pd
from common import build_parser, publish_table
from mnist import Digits

import pyromix as pmx

DATA_SETS = ("PBC", "PAQUID", "crosses", "MNIST")
COLUMNS = {
    "seconds": "seconds to fit",
    "log_likelihood": "log likelihood",
    "gap": "minus SAEM's",
    "gap_se": "its SE",
    "rmse": "RMSE",
    "crps": "CRPS",
    "coverage": "95% coverage",
    "converged": "converged",
}
POSTERIOR_COLUMNS = {
    "time_shift_sd": "time shift SD",
    "log_pace_sd": "log pace SD",
    "sources_sd": "source SD",
    "time_shift_agreement": "time shift agreement",
    "log_pace_agreement": "pace agreement",
}


def compare_on_data_set(name: str, options: Namespace) -> pd.DataFrame:
    model = pmx.LongitudinalModel()
    quick = options.quick
    test_count = 0
    if name == "crosses":
        cohort = pmx.data.simulate_crosses(*((12, 4) if quick else (200, 7)), size=16 if quick else 64)[0]
        test_count = cohort.n_subjects // 4
    elif name == "MNIST":
        digits = Digits.sample(quick)
        model = pmx.GeneralizedPPCA(latent_dim=2 if quick else 10)
        cohort = pmx.Cohort.from_arrays(np.concatenate([digits.train, digits.test]))
        test_count = len(digits.test)
    else:
        cohort = cohorts.load_cohort(name, options.data)
        if quick:
            cohort = cohort.subset(positions=range(45))
            test_count = 15
    methods = {kind.name: kind(model, max_iterations=30 if quick else None) for kind in (pmx.SAEM, pmx.SVI)}
    held_out = cohort.subjects[-test_count:] if test_count else None
    table = pmx.evaluation.compare_methods(methods, cohort, held_out=held_out).table
    print(f"{name}\n{table.T}", flush=True)
    return table


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=DATA_SETS, default=DATA_SETS, help="run these data sets alone"
    )
    options = parser.parse_args()
    results = pd.concat({name: compare_on_data_set(name, options) for name in options.only}, names=["data"])
    is_partial = options.quick or set(options.only) != set(DATA_SETS)
    for name, columns in (("saem_vs_svi", COLUMNS), ("saem_vs_svi_posteriors", POSTERIOR_COLUMNS)):
        table = results.filter(list(columns)).rename(columns=columns).reset_index()
        publish_table(name, table.astype(object).where(table.notna(), None), is_partial)


if __name__ == "__main__":
    main()
