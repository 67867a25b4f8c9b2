"""scikit-learn's estimator checks.

The checks generate tables with any number of columns, whereas a space has a fixed dimension. Each estimator
is therefore checked through a subclass that chooses the space from the shape of the training data.
"""

import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import estimator_checks

from pyromix import geometry, stats

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class StereographicSphere(geometry.Sphere):
    """A sphere whose points are given by stereographic coordinates, so that any table is a valid sample."""

    def __init__(self, dim):
        super().__init__(dim)
        self.shape = (dim,)

    def encode(self, x):
        squared_radius = x.square().sum(-1, keepdim=True)
        return torch.cat([squared_radius - 1, 2 * x], -1) / (squared_radius + 1)

    def decode(self, p):
        return p[..., 1:] / (1 - p[..., :1])


class TrivialQuotient(stats.Quotient):
    """The quotient by the trivial group, which exists in every dimension."""

    def __repr__(self):  # test IDs must be the same in every worker
        return "TrivialQuotient()"

    def __init__(self, dim):
        self.space = geometry.Euclidean(dim)

    def register(self, points, template):
        return points


def count_columns(table):
    shape = table.shape if hasattr(table, "shape") else np.asarray(table).shape
    return max(shape[1], 1) if len(shape) > 1 else 1


def adapt_estimator(estimator_class, create_space=geometry.Euclidean, parameter="space", **parameters):
    """Instantiate a subclass whose `parameter` is `create_space(column_count)` from `fit` onward."""

    def get_space(self):
        return vars(self).get("_fitted_space", vars(self)[parameter])

    def set_space(self, space):
        vars(self)[parameter] = space

    def get_params(self, deep=True):
        return estimator_class.get_params(self, deep) | {parameter: vars(self)[parameter]}

    def fit(self, X, y=None, sample_weight=None):
        is_regressor = estimator_class is stats.GeodesicRegression
        self._fitted_space = create_space(count_columns(y if is_regressor else X))
        # The checks always pass integer labels, which the other estimators reject as misplaced weights.
        accepts_y = is_regressor or isinstance(self, TransformerMixin)
        return estimator_class.fit(self, X, y if accepts_y else None, sample_weight)

    members = {parameter: property(get_space, set_space), "get_params": get_params, "fit": fit}
    subclass = type(estimator_class.__name__, (estimator_class,), members | {"__module__": __name__})
    globals()[subclass.__name__] = subclass  # pickle looks a class up by its module and name
    return subclass(create_space(2), **parameters)


ESTIMATORS = [
    adapt_estimator(stats.FrechetMean),
    adapt_estimator(stats.GeometricMedian),
    adapt_estimator(stats.InductiveMean),
    adapt_estimator(stats.StochasticMean, n_steps=10),
    adapt_estimator(stats.SampleLimitedMean),
    adapt_estimator(stats.Covariance),
    adapt_estimator(stats.RiemannianNormal, isotropic=True),
    adapt_estimator(stats.TangentPCA, n_components=1),
    adapt_estimator(stats.PrincipalGeodesicAnalysis),
    adapt_estimator(stats.GeodesicPCA),
    adapt_estimator(stats.PrincipalNestedSpheres, StereographicSphere, n_components=1, max_iter=20),
    adapt_estimator(stats.BarycentricSubspaceAnalysis),
    adapt_estimator(stats.GeodesicRegression),
    adapt_estimator(stats.TemplateEstimator, TrivialQuotient, "quotient", noise=0.1, n_bootstrap=16),
]


TRANSFORMERS = [estimator for estimator in ESTIMATORS if isinstance(estimator, TransformerMixin)]

# For each class, the checks that do not apply to it or to its subclasses, with the reason.
INAPPLICABLE_CHECKS = {
    BaseEstimator: {
        "check_dtype_object": "Non-numeric entries raise ValueError, as in pyromix.geometry, not TypeError.",
        "check_estimators_empty_data_messages": "No space has zero features; the error names the shape.",
    },
    TransformerMixin: {"check_fit2d_predict1d": "A 1-D array is one point, which transform accepts."},
    stats.PrincipalGeodesicAnalysis: {"check_transformer_n_iter": "Each component has its own optimization."},
    stats.BarycentricSubspaceAnalysis: {"check_transformer_n_iter": "The fit runs several optimizations."},
    stats.PrincipalNestedSpheres: {
        "check_transformer_n_iter": "Each subsphere has its own optimization.",
        "check_fit2d_1feature": "The error is about the space, which must have dimension 2 or more.",
        "check_sample_weight_equivalence_on_dense_data": "15 points determine no subsphere in 30 dimensions.",
    },
    stats.GeodesicRegression: {
        "check_fit1d": "X of shape (n,) is one covariate.",
        "check_fit2d_predict1d": "X of shape (n,) is one covariate, or one row.",
        "check_sample_weight_equivalence_on_dense_data": "Its 30 covariates for 15 points are collinear.",
    },
}


def get_inapplicable_checks(estimator):
    return {
        name: reason
        for estimator_class, reasons in INAPPLICABLE_CHECKS.items()
        if isinstance(estimator, estimator_class)
        for name, reason in reasons.items()
    }


@estimator_checks.parametrize_with_checks(
    ESTIMATORS, expected_failed_checks=get_inapplicable_checks, xfail_strict=True
)
def test_estimator_check(estimator, check):
    check(estimator)


@estimator_checks.parametrize_with_checks([adapt_estimator(stats.ProbabilisticPGA)], legacy=False)
def test_probabilistic_pga_api_check(estimator, check):
    """Only the API checks: each fit runs SAEM, and `transform` returns Monte Carlo estimates."""
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def test_column_names_are_checked(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("estimator", TRANSFORMERS, ids=lambda estimator: type(estimator).__name__)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
    ],
)
def test_output_feature_check(estimator, check):
    check(type(estimator).__name__, estimator)
