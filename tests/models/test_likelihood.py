"""The filtered likelihood against the dense normal distribution that it stands for."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import pyromix as pmx
from pyromix.initialization import initialize_model
from pyromix.numerics import student
from pyromix.numerics.rng import isolate_state


def build_measurements(n_features, seed, missing=0.0, n_visits=11):
    cohort, _ = pmx.data.simulate_scores(12, n_visits, n_features, missing=missing, dropout=0.1, seed=seed)
    model = pmx.LongitudinalModel(1, outcomes=pmx.Gaussian())
    with isolate_state(seed), torch.no_grad():
        initialize_model(model, cohort)
        model.measurements.initialize(*(0.3 + 0.4 * torch.rand(3, n_features)))
        model.measurements.residuals.process.reversion_logit.normal_()
    return model.requires_grad_(False).measurements, model.build_batch(cohort)


def integrate_covariance(process, elapsed, column):
    """From the solution of the stochastic differential equation, by numerical integration."""
    initial_sd = float(process.intercept_sd[column])
    drift_sd = float(process.drift_sd[column])
    rate = float(process.reversion_logit[column].sigmoid())

    def compute_entry(s, t):
        diffusion = integrate.quad(lambda u: np.exp(-rate * (s - u)) * np.exp(-rate * (t - u)), 0, min(s, t))[
            0
        ]
        return initial_sd**2 * np.exp(-rate * s) * np.exp(-rate * t) + drift_sd**2 * diffusion

    return np.array([[compute_entry(s, t) for t in elapsed] for s in elapsed])


def compute_subject_log_probs(measurements, mean, batch):
    log_prob = measurements.get_distribution(mean, batch).log_prob(batch.values)
    return batch.sum_by_subject(log_prob - batch.log_jacobian)


@pytest.mark.parametrize("seed", range(3))
def test_filter_and_smoother_equal_dense_distribution(seed):
    measurements, batch = build_measurements(2, seed, missing=0.3)
    mean = batch.values + 0.5 * torch.randn(batch.values.shape, generator=torch.Generator().manual_seed(seed))
    log_probs = compute_subject_log_probs(measurements, mean, batch)
    smoothed, sd = measurements.get_distribution(mean, batch).smooth()
    for subject in range(batch.n_subjects):
        rows = (batch.subject == subject).numpy()
        expected = 0.0
        for feature in range(2):
            signal = integrate_covariance(
                measurements.residuals.process, batch.elapsed[rows].tolist(), feature
            )
            seen = batch.observed[rows, feature].numpy() > 0
            total = signal[seen][:, seen] + float(measurements.noise_scale[feature]) ** 2 * np.eye(seen.sum())
            residual = (batch.values - mean)[rows, feature].numpy()[seen]
            expected += stats.multivariate_normal(cov=total).logpdf(residual) if seen.any() else 0.0
            gain = signal[:, seen] @ np.linalg.inv(total)
            np.testing.assert_allclose((smoothed - mean)[rows, feature], gain @ residual, atol=1e-4)
            np.testing.assert_allclose(
                sd[rows, feature] ** 2, np.diag(signal - gain @ signal[seen]), atol=1e-4
            )
        assert float(log_probs[subject]) == pytest.approx(expected, abs=1e-3)


def test_simulated_values_have_dense_covariance():
    measurements, batch = build_measurements(1, 0)
    with isolate_state(0):
        draws = measurements.get_distribution(torch.zeros_like(batch.values), batch).sample((20_000,))
    rows = (batch.subject == batch.subject.mode().values).numpy()
    expected = integrate_covariance(measurements.residuals.process, batch.elapsed[rows].tolist(), 0)
    expected += float(measurements.noise_scale) ** 2 * np.eye(rows.sum())
    tolerance = 5 * expected.max() * np.sqrt(2 / 20_000)
    np.testing.assert_allclose(np.cov(draws[:, rows, 0].T), expected, atol=tolerance)


def test_visit_factors_equal_dense_distribution_under_equal_noise():
    measurements, batch = build_measurements(20, 0, n_visits=3)
    factors = measurements.residuals.factors
    factors.unit.fill_(2.0)
    measurements.initialize(torch.full((20,), 0.5), 0.3, 0.2)
    measurements.residuals.process.reversion_logit.fill_(-2.0)
    mean = batch.values + 0.5 * torch.randn(batch.values.shape, generator=torch.Generator().manual_seed(0))
    subject = batch.subject.mode().values
    rows = (batch.subject == subject).numpy()
    elapsed = batch.elapsed[rows].tolist()
    identity = np.eye(rows.sum())
    basis = factors.basis.double().numpy()
    own = integrate_covariance(measurements.residuals.process, elapsed, 0) + 0.25 * identity
    covariance = np.kron(own, np.eye(20) - basis.T @ basis)
    for k, loading in enumerate(2 * basis):
        scores = integrate_covariance(factors.process, elapsed, k) + float(factors.noise[k]) ** 2 * identity
        covariance += np.kron(scores, np.outer(loading, loading))
    expected = stats.multivariate_normal(cov=covariance).logpdf((batch.values - mean)[rows].flatten())
    assert float(compute_subject_log_probs(measurements, mean, batch)[subject]) == pytest.approx(
        expected, abs=0.1
    )


@pytest.mark.parametrize("df", [2.5, 4.0, 30.0, 200.0])
def test_student_functions_match_scipy(df):
    values = torch.tensor([-40.0, -6, -1, 0, 0.3, 2, 9], dtype=torch.float64)[:, None]
    degrees = torch.tensor([df], dtype=torch.float64)
    np.testing.assert_allclose(
        student.compute_log_cdf(values, degrees), stats.t.logcdf(values, df), 0.02, 1e-3
    )
    expected = [stats.t(df).expect(lambda t, s=s: s + t, lb=-s) for s in values[1:, 0].tolist()]
    np.testing.assert_allclose(
        student.compute_positive_part_mean(values[1:], degrees)[:, 0], expected, atol=1e-3
    )
