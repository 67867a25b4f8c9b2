"""Models whose visits are points of a manifold."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

import pyromix as pmx
from pyromix.design.charts import Chart
from pyromix.geometry import (
    SE3,
    SO3,
    SPD,
    Hyperboloid,
    KendallShapes,
    KendallShapes3D,
    Power,
    Product,
    Sphere,
)
from pyromix.serialization.spaces import describe_space, rebuild_space

SPACES = [
    SPD(3),
    Sphere(2),
    SO3(),
    SE3(2.0),
    Hyperboloid(2),
    KendallShapes(5),
    KendallShapes3D(5),
    Product(Sphere(2), SPD(2)),
    Power(Sphere(2), 2),
]
NOISE_SD = 0.05


def simulate_matrices(subject_count, seed):
    """Geodesics of SPD(2) with isotropic noise: the cohort and the log paces."""
    rng = np.random.default_rng(seed)
    space = SPD(2)
    subject, years = np.divmod(np.arange(5 * subject_count), 5)
    log_pace = rng.normal(0, 0.4, subject_count)
    stage = rng.normal(size=subject_count)[subject] + np.exp(log_pace)[subject] * years
    clean = space.exp(space.origin, space.from_coordinates(space.origin, np.outer(stage, [0.2, -0.3, 0.1])))
    points = space.random_points(1, NOISE_SD, around=clean, seed=seed)[0]
    return pmx.Cohort.from_arrays(points, subject=subject, time=years), log_pace


@pytest.fixture(scope="module")
def matrix_fit():
    return pmx.SAEM(pmx.LongitudinalModel(space=SPD(2))).fit(simulate_matrices(70, 0)[0])


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_a_chart_returns_each_point_and_keeps_its_distance_to_the_base(space):
    points = space.random_points(40, 0.2, around=space.random_points(1, 0.3, seed=1)[0])
    cohort = pmx.Cohort.from_arrays(points, channels=0)
    chart = Chart.from_cohort(rebuild_space(describe_space(space)), cohort)
    table = chart.convert_to_coordinates(cohort)
    assert table.shape == (space.dim,) and repr(chart.space) == repr(space)
    distances = space.dist(np.array(chart.layout["base"]), cohort.values.astype(float))
    np.testing.assert_allclose(np.linalg.norm(table.values, axis=1), distances, atol=1e-5)
    assert space.dist(chart.convert_to_points(table).values, cohort.values).max() < 1e-4


def test_coordinates_of_shapes_ignore_position_size_and_orientation():
    space = KendallShapes3D(4)
    rng = np.random.default_rng(0)
    shapes = space.random_points(60, np.linspace(0.02, 0.2, space.dim))
    moved = rng.uniform(1, 9, (60, 1, 1)) * shapes @ Rotation.random(60, rng).as_matrix() + 5
    first, second = (
        pmx.GeneralizedPPCA(space=space).read_training_cohort(points).values for points in (shapes, moved)
    )
    np.testing.assert_allclose(np.abs(first), np.abs(second), atol=1e-4)


def test_forecasts_are_positive_definite_and_their_balls_cover(matrix_fit):
    space = SPD(2)
    cohort, log_pace = simulate_matrices(80, 1)
    posterior = matrix_fit.personalize(cohort.subset(until=3), num_samples=50)
    assert np.corrcoef(posterior.to_frame()["log_pace"], log_pace)[0, 1] > 0.9
    forecast = posterior.predict(time=4, level=0.9)
    errors = space.dist(forecast["estimate"].to_numpy(), cohort.values[cohort.time == 4])
    assert errors.mean() < 2.5 * NOISE_SD  # noise alone gives 1.6 SDs, and the last visit about 8
    assert 0.8 < (errors < forecast["radius"]).mean() < 0.98
    assert (forecast["lower"] < forecast["upper"]).all()
    with pytest.warns(pmx.ExtrapolationWarning):
        distant = posterior.predict([0, 1], time=40)["estimate"].to_numpy()
    draws = posterior.sample_values([0, 1], time=5)
    simulated = matrix_fit.simulate(5).values
    for points in (
        distant,
        draws,
        simulated,
        matrix_fit.trajectory([0, 4]),
        matrix_fit.predict(2)["estimate"],
    ):
        assert points.shape[-2:] == (2, 2) and np.linalg.eigvalsh(points).min() > 0


def test_a_saved_model_keeps_its_space_and_fills_a_missing_visit(matrix_fit, tmp_path):
    cohort = simulate_matrices(3, 2)[0]
    values = cohort.values.copy()
    values[2] = np.nan
    matrix_fit.save(tmp_path / "matrices.pyromix")
    first, second = (
        fit.personalize(cohort.with_values(values), method="mode", fixed_population=True).impute()
        for fit in (matrix_fit, pmx.load(tmp_path / "matrices.pyromix"))
    )
    np.testing.assert_allclose(first, second)
    assert SPD(2).dist(first, cohort.values).max() < 4 * NOISE_SD


def test_the_report_and_the_export_are_in_coordinates(matrix_fit, tmp_path):
    pmx.write_report(matrix_fit, tmp_path / "report.html")
    assert "axis 1" in (tmp_path / "report.html").read_text("utf-8")
    assert matrix_fit.to_arviz(log_likelihood=False)["observed_data"]["measurement"].shape == (350, 3)


def test_ppca_of_a_table_of_directions_finds_the_noise():
    space = Sphere(3)
    points = space.random_points(300, [0.4, NOISE_SD, NOISE_SD], around=np.full(4, 0.5))
    fit = pmx.SAEM(pmx.GeneralizedPPCA(1, space=space)).fit(pd.DataFrame(points, columns=list("wxyz")))
    np.testing.assert_allclose(fit.noise_std, NOISE_SD, rtol=0.15)
    reordered = pd.DataFrame(points[:5], columns=list("wxyz"))[list("zyxw")]
    estimate = fit.personalize(reordered, method="mode", fixed_population=True).predict()["estimate"]
    assert space.dist(estimate.to_numpy(), points[:5]).max() < 4 * NOISE_SD


@pytest.mark.parametrize("space", [KendallShapes(8), SPD(3), SPD(6)], ids=repr)
def test_points_without_a_space_are_refused(space):
    subject, years = np.divmod(np.arange(40), 4)
    cohort = pmx.Cohort.from_arrays(space.random_points(40, 0.1), subject=subject, time=years)
    with pytest.raises(ValueError, match="pass space="):
        pmx.SAEM(pmx.LongitudinalModel()).fit(cohort)


def test_invalid_points_are_named():
    points = SPD(2).random_points(20)
    with pytest.raises(ValueError, match=r"SPD\(3\) has the shape \(3, 3\)"):
        pmx.SAEM(pmx.GeneralizedPPCA(space=SPD(3))).fit(points)
    method = pmx.SAEM(pmx.GeneralizedPPCA(space=SPD(2)))
    points[7] *= -1
    with pytest.raises(ValueError, match=r"values\[7\] is not on SPD\(2\)"):
        method.fit(pmx.Cohort.from_arrays(points, subject=np.arange(20)[::-1]))
    points[7, 0, 1] = np.nan
    with pytest.raises(ValueError, match="lacks some of its entries"):
        method.fit(points)
    with pytest.raises(TypeError, match="space= takes a manifold"):
        pmx.LongitudinalModel(space="SPD")
