"""Formulas and categorical predictors, against least squares on formulaic's and patsy's model matrices."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors
import statsmodels.formula.api as smf

import pyromix as pmx
from pyromix.decoders import Linear
from pyromix.design import Design


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "age": rng.normal(70, 6, 240),
            "bmi": rng.lognormal(3.2, 0.15, 240),
            "sex": rng.choice(["F", "M"], 240),
            "site": rng.choice([1, 2, 3], 240),
        }
    )
    signal = np.sin(table["bmi"] / 3) + (table["age"] - 70) * np.where(table["sex"] == "M", 0.15, 0.05)
    return table.assign(y=signal + 0.3 * table["site"] + 0.5 * rng.normal(size=240))


@pytest.mark.parametrize(
    "formula",
    [
        "sex * age * C(site)",
        "sex + sex:age",
        "C(site) / sex",
        "(age + log(bmi) + sex) ** 2 + I(age**2)",
        "sex * bs(bmi, knots=[22, 26]) + bs(age, knots=[70], degree=1)",
    ],
)
def test_coded_columns_span_the_model_matrix(table, formula):
    cohort = pmx.Cohort.from_frame(table, features="y", covariates=f"~ {formula}")
    coded = Design.from_cohort(cohort).covariates.encode(cohort.covariates)
    expected = smf.ols(f"y ~ {formula}".replace("log", "np.log"), table).fit()
    design = np.column_stack([np.ones(240), coded])
    assert coded.shape[1] == expected.df_model
    np.testing.assert_allclose(
        design @ np.linalg.lstsq(design, table["y"])[0], expected.fittedvalues, atol=1e-6
    )


@pytest.fixture(scope="module")
def saved_path(table, tmp_path_factory):
    cohort = pmx.Cohort.from_frame(table, features="y", covariates="~ sex * age + cr(bmi, df=5)")
    path = tmp_path_factory.mktemp("formula") / "model.pyromix"
    pmx.SAEM(pmx.Regression(decoder=Linear())).fit(cohort).save(path)
    return path


def test_saved_model_gives_interaction_and_spline(table, saved_path):
    fit = pmx.load(saved_path)
    exact = smf.ols("y ~ sex * age + cr(bmi, df=5, constraints='center')", table).fit()
    effects = fit.covariate_effects().xs("y", level="effect")
    interaction = effects.loc["sex[M]:age"]
    assert interaction["estimate"] == pytest.approx(exact.params["sex[T.M]:age"], abs=0.003)
    assert interaction["se"] == pytest.approx(exact.bse["sex[T.M]:age"], rel=0.1)
    at_mean_age = exact.params["sex[T.M]"] + table["age"].mean() * exact.params["sex[T.M]:age"]
    assert effects.loc["sex[M]", "estimate"] == pytest.approx(at_mean_age, abs=0.02)
    assert fit.contrast(None, {"sex": "M"}, {"sex": "F"})["estimate"].item() == pytest.approx(
        at_mean_age, abs=0.02
    )
    for bmi in (21, 24, 28):
        profile = {"sex": "M", "age": 80, "bmi": bmi}
        actual = fit.predict(covariates=profile)["estimate"].item()
        assert actual == pytest.approx(exact.predict(pd.DataFrame([profile])).item(), abs=0.1)
    held_out = fit.marginal_log_likelihood(table[:50]).to_numpy()
    np.testing.assert_allclose(held_out, fit.marginal_log_likelihood(table).to_numpy()[:50], atol=0.01)


def test_saved_knots_are_no_subjects_values(table, saved_path):
    with safetensors.safe_open(saved_path, "np") as file:
        columns = json.loads(file.metadata()["description"])["config"]["design"]["covariates"]["columns"]
    knots = np.array(next(column["transform"]["knots"] for column in columns if column["transform"]))
    assert len(knots) == 6 and table["bmi"].min() < knots[0] and knots[-1] < table["bmi"].max()
    assert not np.isin(knots, table["bmi"]).any()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("~ age + open('written', 'w')", "cannot hold"),
        ("~ bs(age, df=open('written', 'w'))", "cannot hold"),
        ("~ log(age + bmi)", "cannot hold"),
        ("~ age +* sex", "cannot be parsed"),
        ("~ 0 + age", "intercept"),
        ("~ bs(age)", "either df= or knots="),
        ("~ agee * sex", "Did you mean 'age'"),
        ("~ log(sex)", "'sex' is categorical"),
        ("~ cr(site, df=4)", "distinct knots"),
        ("~ age + poly(age, 2)", "determined by the others"),
    ],
)
def test_invalid_formula_is_named_and_never_run(table, tmp_path, monkeypatch, formula, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        Design.from_cohort(pmx.Cohort.from_frame(table, features="y", covariates=formula))
    assert not list(tmp_path.iterdir())


def test_categorical_predictor_matches_linear_mixed_model(tmp_path):
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"id": np.arange(300) // 5, "drug": rng.choice(["a", "b", "c"], 300)})
    table["dose level"] = rng.choice([1, 2], 300)
    shifts = table["drug"].map({"a": 0, "b": 1, "c": -1}) * table["dose level"]
    table["y"] = rng.normal(size=60)[table["id"]] + shifts + rng.normal(size=300)
    table.to_csv(tmp_path / "visits.csv", index=False)
    cohort = pmx.read_cohort(tmp_path / "visits.csv", subject="id", predictors="~ drug * C(`dose level`)")
    fit = pmx.SAEM(pmx.RandomSlopes(decoder=Linear(), random="intercept")).fit(cohort)
    exact = smf.mixedlm("y ~ drug * C(Q('dose level'))", table, groups="id").fit(reml=False)
    assert fit.marginal_log_likelihood().sum() == pytest.approx(exact.llf, abs=0.1)
    future = pd.DataFrame({"drug": ["c", "b"], "dose level": [2, 1]})
    np.testing.assert_allclose(
        fit.predict(predictors=future)["estimate"][:, 0], exact.predict(future), atol=0.06
    )
    with pytest.raises(ValueError, match="category 'd'"):
        fit.predict(predictors=future.assign(drug="d"))
