"""The number of free parameters, for AIC and BIC."""

import torch
from torch import Tensor

from pyromix.decoders import Linear
from pyromix.individual import Dataset
from pyromix.models import PLDA, GeneralizedPPCA, MixedModel, RandomSlopes, Regression
from pyromix.numerics.autodiff import compute_flat_gradient
from pyromix.numerics.parameters import collect_roles

_SIMPLEX_TOLERANCE = 1e-5


@torch.enable_grad()
def count_parameters(dataset: Dataset, modes: Tensor) -> int:
    """The entries on which the density depends, less the dimensions that a built-in model leaves free."""
    model = dataset.model
    redundant_count = _count_redundant(model) if isinstance(model, MixedModel) else None
    parameters = [model.get_parameter(name) for name in collect_roles(model)]
    gradients = []
    for indices in dataset.split_minibatches():
        # Random weights and offsets keep a gradient from vanishing at the optimum.
        points = modes[indices] + 0.01 * torch.randn_like(modes[indices])
        log_density = dataset.build_density(indices)(points)
        gradients.append(compute_flat_gradient(log_density @ torch.rand_like(log_density), parameters))
    if redundant_count is None:
        parts = gradients[0].split([parameter.numel() for parameter in parameters])
        redundant_count = sum(
            _count_simplices(part.view_as(p)) for part, p in zip(parts, parameters, strict=True)
        )
    return int(torch.stack(gradients).any(0).sum()) - redundant_count


def _count_simplices(gradient: Tensor) -> int:
    """Adding a constant to the logits of a simplex changes nothing, so their gradient sums to 0."""
    return int((gradient.sum(-1).abs() < _SIMPLEX_TOLERANCE * gradient.abs().sum(-1)).sum())


def _count_redundant(model: MixedModel) -> int:
    """With subtypes, each of their parameters can shift by a constant too."""
    shared_count = 0 if model.subtypes is None else sum(p.numel() for p in model.subtypes.parameters())
    return _count_latent_symmetries(model) + shared_count // model.options.n_subtypes


def _count_latent_symmetries(model: MixedModel) -> int:
    size = model.latent_dim
    if type(model.decoder) is Linear and size <= model.design.n_outputs:
        match model:
            case RandomSlopes():  # an affine map of the latent space
                return size * (size + 1)
            case Regression():  # a linear one
                return size * size
            case GeneralizedPPCA():  # rotations
                session_dim = model.options.session_dim if isinstance(model, PLDA) else 0
                return (size * (size - 1) + session_dim * (session_dim - 1)) // 2
    raise TypeError(
        f"The parameters of a {type(model).__name__} with the decoder {type(model.decoder).__name__} and "
        f"latent_dim={size} cannot be counted, since priors or the model constrain them: use az.loo."
    )
