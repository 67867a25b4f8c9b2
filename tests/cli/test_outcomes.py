"""Counts with exposures, censored values, formulas and categorical predictors, from the command line."""

import shlex

import numpy as np
import pandas as pd
import pytest

from pyromix.cli import inputs, main
from pyromix.cli.arguments import build_parser


def test_random_terms_need_the_slopes_model():
    options = build_parser().parse_args(shlex.split("fit visits.csv --model slopes --random intercept"))
    assert inputs.build_model(options, None).options.random == ("intercept",)
    options.model = "ppca"
    with pytest.raises(ValueError, match="need --model slopes"):
        inputs.build_model(options, None)


def test_fit_and_predict_with_every_kind_of_column(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    subject, years = np.divmod(np.arange(160), 4)
    stage = rng.normal(size=40)[subject] + 0.5 * years
    marker = (3 + stage + 0.4 * rng.normal(size=160)).round(2)
    table = pd.DataFrame({"id": subject, "years": years, "sex": np.where(subject % 2, "F", "M")}).assign(
        age=rng.normal(70, 5, 40)[subject],
        drug=rng.choice(["off", "on"], 160),
        Weeks=(weeks := rng.choice([2, 50], 160)),
        falls=rng.poisson(weeks * np.exp(-1.5 + 0.3 * stage)),
        marker=np.where(marker < 3, "<3", marker.astype(str)),
    )
    table.to_csv("visits.csv", index=False)
    command = (
        "fit visits.csv --subject id --time years --covariates '~ sex * age' --predictors drug Weeks "
        "--outcome falls=poisson:Weeks --latent-dim 1 --max-iterations 60 --out run"
    )
    assert main(shlex.split(command)) == 0
    assert "sex[M]:age" in set(pd.read_csv("run/covariate_effects.csv")["covariate"])
    assert "drug[on] effect on value: marker" in (tmp_path / "run/report.html").read_text("utf-8")
    assert main(["predict", "run/model.pyromix", "visits.csv"]) == 0
    fitted = pd.read_csv("forecasts.csv").pivot(index=["id", "years"], columns="feature", values="estimate")
    assert np.corrcoef(fitted["falls"], table["falls"])[0, 1] > 0.85
    assert fitted["marker"].to_numpy()[marker < 3].mean() < 2.8
