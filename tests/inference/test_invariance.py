"""Reproducibility, equivariance, and the absence of side effects."""

import random

import numpy as np
import pandas as pd
import pyro
import pytest
import torch

import pyromix as pmx

FRAME = pmx.data.simulate_scores(80, 5, 3, seed=5)[0].to_frame().set_axis(["ID", "age", *"abc"], axis=1)
TIMES = np.array([70.0, 76.0])


def fit_frame(frame, seed=0):
    return pmx.SAEM(pmx.LongitudinalModel(), seed=seed).fit(
        pmx.Cohort.from_frame(frame, subject="ID", time="age")
    )


@pytest.fixture(scope="module")
def fit():
    return fit_frame(FRAME)


def test_same_seed_reproduces_fit_without_changing_global_state(fit):
    def get_rng_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    parameters = {name: value.clone() for name, value in fit.model.state_dict().items()}
    with pyro.get_param_store().scope():
        pyro.param("decoder.loadings", torch.zeros(1))
        before = get_rng_states()
        repeated = fit_frame(FRAME.sample(frac=1, random_state=0))
        pd.testing.assert_frame_equal(repeated.posterior.to_frame(), fit.posterior.to_frame())
        repeated.posterior.predict(1, TIMES), repeated.predict(TIMES), repeated.simulate(3)
        assert get_rng_states() == before
        assert list(pyro.get_param_store().keys()) == ["decoder.loadings"]
    torch.testing.assert_close(repeated.model.state_dict(), parameters, atol=0, rtol=0)
    torch.testing.assert_close(fit.model.state_dict(), parameters, atol=0, rtol=0)


def test_input_model_is_unchanged(fit):
    assert not list(fit.training.method.model.parameters())


def test_fit_is_equivariant_to_units_signs_and_time_origin(fit):
    rescaled_fit = fit_frame(
        FRAME.assign(a=5 - 1000 * FRAME["a"], b=FRAME["b"] / 50, age=12 * FRAME["age"] + 24_000)
    )
    other_seeds = [fit_frame(FRAME, seed) for seed in (1, 2, 3)]

    def collect_results(fit, times=TIMES, units=(1, 1, 1), origin=(0, 0, 0), time_unit=1):
        posterior = fit.personalize(num_samples=60)
        effects = posterior.to_frame()[["time_shift", "log_pace", "source_1"]] / [time_unit, 1, 1]
        forecasts = (posterior.predict(time=times)["estimate"].to_numpy() - origin) / units
        return np.hstack([effects, forecasts.reshape(80, -1)])

    original = collect_results(fit)
    monte_carlo_error = np.sqrt(
        np.mean([(collect_results(other) - original) ** 2 for other in other_seeds], (0, 1))
    )
    converted = collect_results(rescaled_fit, 12 * TIMES + 24_000, (-1000, 1 / 50, 1), (5, 0, 0), 12)
    np.testing.assert_array_less(np.sqrt(np.mean((converted - original) ** 2, 0)), 2 * monte_carlo_error)
    np.testing.assert_allclose(rescaled_fit.noise_std / [1000, 1 / 50, 1], fit.noise_std, rtol=0.01)
