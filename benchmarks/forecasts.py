"""Forecasts of held-out subjects against linear peers, or an ablation of the default model."""

import cohorts
import numpy as np
import pandas as pd
from common import build_parser, publish_table
from mixed_models import LastValue, LinearMixedModel, SubjectMean

import pyromix as pmx
from pyromix.evaluation import feature_scale, forecast, subject_scores

LEVEL = 0.9
UNSTACKED_ABLATIONS = {
    "no serial residuals": {"serial": False},
    "normal noise": {"outcomes": pmx.Gaussian()},
    "constant noise scale": {"outcomes": pmx.StudentT(varying=False)},
    "linear decoder": {"decoder": pmx.decoders.Linear()},
    "the paper's model": {"published": True},
}
ABLATIONS = {
    "default": {},
    "the linear mixed model alone": {"linear_share": 1},
    "no stacking": {"linear_share": 0},
    **{
        f"no stacking, {name}": {"linear_share": 0, **options}
        for name, options in UNSTACKED_ABLATIONS.items()
    },
}


def build_pyromix_forecaster(**options):
    return lambda train, history, future: forecast(
        pmx.SAEM(pmx.LongitudinalModel(**options)).fit(train), history, future
    )


def build_peer_forecaster(kind, **options):
    def method(train, history, future):
        mean, sd = kind(train, **options).forecast(history, future)
        return mean, mean + sd * np.random.default_rng(0).standard_normal((400, *mean.shape))

    return method


def score_folds(cohort, method, seed=0) -> pd.DataFrame:
    """Totals by fold and subject."""
    folds = [
        subject_scores(future, *method(train, history, future), scale=feature_scale(cohort), level=LEVEL)
        for train, history, future in cohorts.iterate_folds(cohort, seed)
    ]
    return pd.concat(dict(enumerate(folds)))


def summarize_scores(totals: pd.DataFrame, weights=1.0) -> pd.Series:
    by_fold = totals.mul(weights, axis=0).groupby(level=0).sum()
    means = by_fold.div(by_fold["n"], axis=0)
    return pd.Series(
        {
            "RMSE": np.sqrt(means["squared_error"]).mean(),
            "CRPS": means["crps"].mean(),
            "covered": means["covered"].mean(),
        }
    )


def compare_with_peers(name: str, cohort: pmx.Cohort) -> dict:
    peers = {
        "last value": build_peer_forecaster(LastValue),
        "subject's mean": build_peer_forecaster(SubjectMean),
        "LMM by feature": build_peer_forecaster(LinearMixedModel, joint=False),
    }
    if 1 < len(cohort.features) <= 10:
        peers["multivariate LMM"] = build_peer_forecaster(LinearMixedModel)
    peer_totals = {label: score_folds(cohort, method) for label, method in peers.items()}
    best = min(peer_totals, key=lambda label: summarize_scores(peer_totals[label])["RMSE"])
    pyromix_totals = score_folds(cohort, build_pyromix_forecaster())
    resamples = np.random.default_rng(0).multinomial(
        len(pyromix_totals), np.full(len(pyromix_totals), 1 / len(pyromix_totals)), 300
    )
    resampled, peer_resampled = (
        pd.DataFrame([summarize_scores(totals, weights) for weights in resamples])
        for totals in (pyromix_totals, peer_totals[best])
    )
    ratios = resampled / peer_resampled
    pyromix_scores = summarize_scores(pyromix_totals)
    peer_scores = summarize_scores(peer_totals[best])
    return {
        "cohort": name,
        "RMSE": round(pyromix_scores["RMSE"], 3),
        "best peer": best,
        "its RMSE": round(peer_scores["RMSE"], 3),
        "RMSE ratio": round(pyromix_scores["RMSE"] / peer_scores["RMSE"], 3),
        "± SE": round(ratios["RMSE"].std(), 3),
        "CRPS": round(pyromix_scores["CRPS"], 3),
        "CRPS ratio": round(pyromix_scores["CRPS"] / peer_scores["CRPS"], 3),
        "± its SE": round(ratios["CRPS"].std(), 3),
        "90% coverage": f"{pyromix_scores['covered']:.1%} ± {resampled['covered'].std():.1%}",
    }


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--ablation", action="store_true", help="on another split than the protocol's")
    arguments = parser.parse_args()
    if arguments.ablation:
        table = pd.DataFrame({"model": list(ABLATIONS)})
        for name in cohorts.DESIGN_COHORTS[: 1 if arguments.quick else 3]:
            cohort = cohorts.load_cohort(name, arguments.data)
            table[name] = [
                round(
                    summarize_scores(score_folds(cohort, build_pyromix_forecaster(**options), seed=1))[
                        "RMSE"
                    ],
                    3,
                )
                for options in ABLATIONS.values()
            ]
        publish_table("ablation", table, arguments.quick)
        return
    groups = {
        "forecasts": cohorts.DESIGN_COHORTS,
        "forecasts_panels": list(cohorts.DESIGN_PANELS),
        "forecasts_unseen": list(cohorts.UNSEEN_PANELS),
    }
    for title, names in groups.items():
        rows = [
            compare_with_peers(name, cohorts.load_cohort(name, arguments.data))
            for name in names[: 1 if arguments.quick else None]
        ]
        means = np.exp(np.log(pd.DataFrame(rows)[["RMSE ratio", "CRPS ratio"]]).mean()).round(3)
        table = pd.DataFrame([*rows, {"cohort": "geometric mean", **means}])
        publish_table(title, table.astype(object).where(table.notna(), ""), arguments.quick)


if __name__ == "__main__":
    main()
