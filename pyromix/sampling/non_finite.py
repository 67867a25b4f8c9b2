"""Finding the site at which a subject's log density or its gradient is not finite."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pyromix.sampling.density import SubjectDensity
from pyromix.sampling.handlers import LogDensityHandler
from pyromix.sampling.messages import Site, find_invalid_values, get_base_distribution, get_value_mask
from pyromix.sampling.sites import ModelStructure


class _RecordingDensityHandler(LogDensityHandler):
    def __init__(self, structure: ModelStructure, values: Mapping[str, Tensor]) -> None:
        super().__init__(structure, values)
        self.sites: dict[str, Site] = {}

    def record_site(self, site: Site) -> None:
        super().record_site(site)
        self.sites[site["name"]] = site


@torch.enable_grad()
def describe_non_finite_density(density: SubjectDensity, point: Tensor, subject: int) -> str:
    """An error message that names the first site that fails for `subject` at `point` (subjects, size)."""
    point = point.detach().requires_grad_()
    values = {name: value[0] for name, value in density.unpack(point[None]).items()}
    handler = _RecordingDensityHandler(density.structure, values)
    handler.run(density.program)
    for name, log_density in handler.outputs.items():
        site = handler.sites[name]
        location = f"the site {density.structure.terms[name].name!r} for the subject at index {subject}"
        value = log_density[0, subject]
        if not value.isfinite():
            return f"The log density of {location} is not finite at any start: {_describe_cause(site)}."
        if value.requires_grad:
            (gradient,) = torch.autograd.grad(value, point, retain_graph=True, materialize_grads=True)
            if not gradient[subject].isfinite().all():
                return f"The gradient of {location} is not finite at any start: {_describe_cause(site)}."
    return f"The log density of the subject at index {subject} is not finite at any start."


def _describe_cause(site: Site) -> str:
    mask = get_value_mask(site)
    is_counted = torch.tensor(True) if mask is None else mask
    if (site["value"].isnan() & is_counted).any():
        return "its data contain NaN; remove those entries, or exclude them with poutine.mask"
    distribution = get_base_distribution(site)
    advice = "" if mask is None else ", which must hold at masked entries too"
    for name, constraint in distribution.arg_constraints.items():
        parameter = getattr(distribution, name, None)
        if not isinstance(parameter, Tensor) or torch.distributions.constraints.is_dependent(constraint):
            continue
        description = f"the parameter {name!r} of its {type(distribution).__name__} distribution"
        if parameter.isnan().any():
            return f"{description} contains NaN; every input must be finite{advice}"
        is_valid = constraint.check(parameter)
        if not is_valid.all():
            example = f" has the value {parameter[~is_valid][0]:g} and" if constraint.event_dim == 0 else ""
            return f"{description}{example} must satisfy {constraint}{advice}"
    if (find_invalid_values(site) & is_counted).any():
        return f"its data lie outside the support of its {type(distribution).__name__} distribution"
    return "check its inputs for NaN, overflow, and functions with no derivative such as sqrt at 0"
