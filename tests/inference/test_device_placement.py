"""`device="cuda"` on a simulated device, which refuses to mix its tensors with those of the CPU."""

import numpy as np
import pytest
import torch
from reference_models import Orange
from simulated_cuda import simulate_cuda
from torch.utils._python_dispatch import TorchDispatchMode

import pyromix as pmx
from pyromix.initialization import pretraining

pytestmark = pytest.mark.filterwarnings("ignore::pyromix.ConvergenceWarning")
OPTIONS = {"method": "mode", "num_samples": 4, "fixed_population": True}


def test_simulation_notices_a_tensor_on_the_wrong_device():
    with simulate_cuda() as errors:
        pmx.decoders.Linear.forward(build_cuda_decoder(), torch.zeros(2, 1))
    assert any("linear.py" in error for error in errors)


def build_cuda_decoder():
    decoder = pmx.decoders.Linear()
    decoder.build(1, (3,))
    return decoder.to("cuda")


def build_table():
    cohort = pmx.data.simulate_scores(12, 3, 2)[0]
    return cohort.with_values(np.c_[cohort.values[:, 0], np.random.default_rng(0).poisson(1, 36)])


def build_images():
    cohort = pmx.data.simulate_lesions(8, 3, shape=(8, 8))[0]
    visits = {"subject": cohort.subject_index, "time": cohort.time}
    return pmx.Cohort.from_arrays(cohort.values, covariates={"arm": cohort.subject_index % 2}, **visits)


@pytest.mark.parametrize("build_cohort", [build_table, build_images])
def test_fit_and_forecast_stay_on_the_device(build_cohort):
    cohort = build_cohort()
    with simulate_cuda() as errors:
        fit = pmx.SAEM(pmx.LongitudinalModel(), device="cuda", max_iterations=10).fit(cohort)
        assert fit.model.device.type == "cuda"
        posterior = fit.personalize(cohort, **OPTIONS)
        assert np.isfinite(posterior.predict()["upper"]).all() and len(posterior.to_frame())
        assert fit.summary().size
    assert not errors


def test_own_model_takes_new_data_from_the_cpu():
    with simulate_cuda() as errors:
        fit = pmx.SAEM(Orange(), device="cuda", max_iterations=3).fit(*Orange.data())
        assert len(fit.personalize(*Orange.data(), **OPTIONS).to_frame()) == 5
    assert not errors


class SynchronizationCounter(TorchDispatchMode):
    """Counts the operations for which a GPU must return a result to the host."""

    NAMES = frozenset({"_local_scalar_dense", "_linalg_check_errors", "equal", "masked_select", "nonzero"})
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.overloadpacket.__name__ in self.NAMES
        return function(*args, **(kwargs or {}))


def test_pretraining_synchronizes_with_the_host_only_to_evaluate(monkeypatch):
    minimize_with_adam = pretraining.minimize_with_adam
    counter = SynchronizationCounter()
    step_counts = []

    def minimize_and_count(compute_loss, learning_rates, step_count, *options):
        step_counts.append(step_count)
        with counter:
            minimize_with_adam(compute_loss, learning_rates, step_count, *options)

    monkeypatch.setattr(pretraining, "minimize_with_adam", minimize_and_count)
    pmx.SAEM(pmx.LongitudinalModel(), max_iterations=1).fit(build_images())
    assert 0 < counter.count < sum(step_counts) / 4
