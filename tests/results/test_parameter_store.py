"""A fit of a user's model neither reads nor writes Pyro's global parameter store."""

import pyro
import pytest
from reference_models import Orange

import pyromix as pmx

CALLS = {
    "mode": lambda fit, data: fit.personalize(*data, method="mode", num_samples=4).predict(*data),
    "variational": lambda fit, data: fit.personalize(*data, method="variational", num_samples=50).to_frame(),
    "likelihood": lambda fit, data: fit.marginal_log_likelihood(*data),
    "simulation": lambda fit, data: fit.simulate(*data),
}


@pytest.mark.filterwarnings("ignore::pyromix.ConvergenceWarning")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_new_data_leave_the_fitted_and_the_stored_parameters_unchanged(call):
    data = Orange.data()
    fit = pmx.SAEM(Orange(), max_iterations=3).fit(*data)
    estimate = fit.model.asymptote.item()
    with pyro.get_param_store().scope():
        call(fit, data)
        assert not pyro.get_param_store().keys()
        Orange(asymptote=-1.0)(*data)
        call(fit, data)
        assert fit.model.asymptote.item() == estimate
        assert pyro.param("asymptote").item() == -1.0
