"""scikit-learn conventions for arguments, feature names, tags and pipelines."""

import numpy as np
import pandas as pd
import pytest
import sklearn
import sklearn.exceptions
from numpy.testing import assert_allclose
from sklearn.base import clone, is_regressor
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils import get_tags

from pyromix import ConvergenceWarning, geometry, stats

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LINE = geometry.Euclidean(1)
SPHERE = geometry.Sphere(2)
POINTS = SPHERE.random_points(20, [0.4, 0.1])
WEIGHTS = np.arange(1, 21)
NON_TRANSFORMERS = [
    stats.FrechetMean(SPHERE),
    stats.GeometricMedian(SPHERE),
    stats.InductiveMean(SPHERE),
    stats.StochasticMean(SPHERE, n_steps=100),
    stats.SampleLimitedMean(SPHERE),
    stats.Covariance(SPHERE),
    stats.RiemannianNormal(SPHERE),
    stats.TemplateEstimator(stats.AxialRotations(SPHERE), noise=0.05, n_bootstrap=64),
]
TRANSFORMERS = [
    stats.TangentPCA(SPHERE, 1),
    stats.PrincipalGeodesicAnalysis(SPHERE),
    stats.GeodesicPCA(SPHERE),
    stats.PrincipalNestedSpheres(SPHERE, 1),
    stats.BarycentricSubspaceAnalysis(SPHERE),
]


def test_positional_weights_never_give_the_unweighted_mean():
    with pytest.raises(ValueError, match=r"fit\(X, sample_weight=\.\.\.\)"):
        stats.FrechetMean(LINE).fit([[0], [10]], [9, 1])
    assert_allclose(stats.FrechetMean(LINE).fit([[0], [10]], sample_weight=[9, 1]).estimate_, [1])
    assert_allclose(stats.FrechetMean(LINE).fit([[0], [10]], [0, 1], [9, 1]).estimate_, [1])
    assert_allclose(stats.FrechetMean(LINE).fit([[0], [10]], ["case", "control"]).estimate_, [5])


@pytest.mark.parametrize("estimator", NON_TRANSFORMERS, ids=repr)
def test_positional_weights_raise(estimator):
    with pytest.raises(ValueError, match="does not use its second argument"):
        clone(estimator).fit(POINTS, WEIGHTS)


@pytest.mark.parametrize("estimator", TRANSFORMERS, ids=repr)
def test_transformer_warns_about_positional_weights_but_not_in_pipeline(estimator):
    with pytest.warns(UserWarning, match="does not use its second argument") as caught:
        expected = clone(estimator).fit(POINTS, WEIGHTS).transform(POINTS)
    assert caught[0].filename == __file__
    pipeline = make_pipeline(clone(estimator), LogisticRegression()).fit(POINTS, WEIGHTS % 2)
    assert_allclose(pipeline[0].transform(POINTS), expected)


def test_pipeline_routes_sample_weight():
    expected = stats.TangentPCA(SPHERE, 1).fit(POINTS, sample_weight=WEIGHTS).mean_
    pipeline = make_pipeline(stats.TangentPCA(SPHERE, 1), LogisticRegression())
    pipeline.fit(POINTS, WEIGHTS % 2, tangentpca__sample_weight=WEIGHTS)
    assert_allclose(pipeline[0].mean_, expected)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(
            stats.TangentPCA(SPHERE, 1).set_fit_request(sample_weight=True),
            LogisticRegression().set_fit_request(sample_weight=False),
        )
        pipeline.fit(POINTS, WEIGHTS % 2, sample_weight=WEIGHTS)
    assert_allclose(pipeline[0].mean_, expected)


def test_regression_rejects_swapped_columns():
    covariates = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["age", "dose"])
    covariates -= covariates.mean()
    points = SPHERE.exp(SPHERE.origin, SPHERE.from_coordinates(SPHERE.origin, covariates * [0.3, 0.05]))
    fit = stats.GeodesicRegression(SPHERE).fit(covariates, points)
    assert fit.feature_names_in_.tolist() == ["age", "dose"]
    assert_allclose(fit.score(covariates, points), 1)
    assert SPHERE.dist(fit.intercept_, SPHERE.origin) < 1e-6
    with pytest.raises(ValueError, match="same order"):
        fit.predict(covariates[["dose", "age"]])
    with pytest.raises(ValueError, match="same order"):
        fit.score(covariates[["dose", "age"]], points)


@pytest.mark.parametrize(
    ("estimator_class", "method"),
    [(stats.Covariance, "mahalanobis"), (stats.Covariance, "test"), (stats.TangentPCA, "project")],
)
def test_point_methods_reject_swapped_columns(estimator_class, method):
    table = pd.DataFrame(POINTS, columns=["x", "y", "z"])
    with pytest.raises(ValueError, match="same order"):
        getattr(estimator_class(SPHERE).fit(table), method)(table[["y", "x", "z"]])


def test_tags_describe_the_inputs():
    assert is_regressor(stats.GeodesicRegression(SPHERE))
    vector_tags = get_tags(stats.TangentPCA(SPHERE)).input_tags
    matrix_tags = get_tags(stats.TangentPCA(geometry.SPD(2))).input_tags
    assert (vector_tags.two_d_array, vector_tags.three_d_array) == (True, False)
    assert (matrix_tags.two_d_array, matrix_tags.three_d_array) == (False, True)


def test_matrix_points_give_named_output_columns():
    space = geometry.SPD(2)
    scores = stats.TangentPCA(space, 2).set_output(transform="pandas").fit_transform(space.random_points(9))
    assert scores.columns.tolist() == ["tangentpca0", "tangentpca1"]


def test_estimator_is_unfitted_before_fit_and_after_failed_fit():
    for attribute in ("intercept_", "coef_"):
        with pytest.raises(sklearn.exceptions.NotFittedError):
            getattr(stats.GeodesicRegression(SPHERE), attribute)
    estimator = stats.TangentPCA(SPHERE, 2).fit(POINTS)
    with pytest.raises(ValueError, match="n_components"):
        estimator.fit(POINTS[:2])
    with pytest.raises(sklearn.exceptions.NotFittedError):
        estimator.transform(POINTS)


@pytest.mark.parametrize("category", [ConvergenceWarning, sklearn.exceptions.ConvergenceWarning])
def test_convergence_warning_matches_both_classes(category):
    with pytest.warns(category) as caught:
        stats.FrechetMean(SPHERE, init=[0, 0, 1], max_iter=1).fit(POINTS)
    assert caught[0].filename == __file__
