"""The standard errors of a treatment's slowing and symptomatic effects."""

import torch
from torch import Tensor, nn

from pyromix.models import LongitudinalModel
from pyromix.models.uniform_slowing import TREND_PARAMETER, UNIFORM_PARAMETERS
from pyromix.uncertainty.covariance import ParameterCovariance


def compute_uniform_errors(model: LongitudinalModel, covariance: ParameterCovariance, rows: Tensor) -> Tensor:
    """(count,) the errors of `rows` (count, size) times the estimate of `model.uniform_slowing`.

    Slowing also shrinks the differences between subjects, so its variance depends on their tails. It is at
    least the model-based and the sandwich variance with the other parameters held.
    """
    statistics = model.uniform_slowing
    assert statistics is not None

    def compute_variances(matrix: Tensor) -> Tensor:
        return (rows @ matrix.double().cpu() * rows).sum(1)

    variances = compute_variances(statistics.covariance).maximum(compute_variances(statistics.sandwich))
    if {*UNIFORM_PARAMETERS, TREND_PARAMETER} <= set(covariance.names):
        variances = variances.maximum(compute_variances(_condition_on_trends(model, covariance)))
    return variances.sqrt()


def _condition_on_trends(model: LongitudinalModel, covariance: ParameterCovariance) -> Tensor:
    """(size, size) the covariance of the `UNIFORM_PARAMETERS`, given the trends."""
    sizes = [model.get_parameter(name).numel() for name in covariance.names]
    entries = dict(zip(covariance.names, torch.arange(sum(sizes)).split(sizes), strict=True))
    selected = torch.cat([entries[name] for name in (*UNIFORM_PARAMETERS, TREND_PARAMETER)])
    joint = covariance.multiply(nn.functional.one_hot(selected, sum(sizes)).double())[:, selected]
    size = len(selected) - len(entries[TREND_PARAMETER])
    cross = joint[:size, size:]
    return joint[:size, :size] - cross @ torch.linalg.pinv(joint[size:, size:], hermitian=True) @ cross.T
