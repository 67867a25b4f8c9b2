"""Effect handlers that run a program at given values of its latent sites."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pyromix.sampling.messages import Site, compute_log_prob, hide_masked_values
from pyromix.sampling.sites import ModelStructure
from pyromix.sampling.supports import get_transform
from pyromix.sampling.tracing import SiteHandler, StopProgram

type SiteValues = dict[str, Tensor]


class LatentSubstitution(SiteHandler):
    """Gives each latent site the image of `values[name]` under this run's bijection onto its support.

    Subclasses collect their results in `outputs`.
    """

    def __init__(self, structure: ModelStructure, values: Mapping[str, Tensor]) -> None:
        self.structure = structure
        self.values = values
        self.outputs: SiteValues = {}

    def prepare_site(self, site: Site) -> None:
        name = site["name"]
        if name in self.values:
            site["value"] = self.constrain_value(site, self.values[name])
        elif name in self.structure.unused_imputations:
            site["value"] = self.structure.unused_imputations[name]

    def constrain_value(self, site: Site, value: Tensor) -> Tensor:
        if self.structure.latents[site["name"]].is_unconstrained:
            return value
        return get_transform(site["fn"])(value)


class LogDensityHandler(LatentSubstitution):
    """Outputs each term's log density (draws, subjects), with the Jacobians of the bijections."""

    def __init__(self, structure: ModelStructure, values: Mapping[str, Tensor]) -> None:
        super().__init__(structure, values)
        self.log_jacobians: SiteValues = {}

    def constrain_value(self, site: Site, value: Tensor) -> Tensor:
        if self.structure.latents[site["name"]].is_unconstrained:
            return value
        transform = get_transform(site["fn"])
        constrained = transform(value)
        log_jacobian = transform.log_abs_det_jacobian(value, constrained)
        extra_dims = len(site["fn"].event_shape) - transform.codomain.event_dim
        self.log_jacobians[site["name"]] = (
            log_jacobian.flatten(-extra_dims).sum(-1) if extra_dims else log_jacobian
        )
        return constrained

    def record_site(self, site: Site) -> None:
        name = site["name"]
        term = self.structure.terms.get(name)
        if term is not None:
            log_prob = compute_log_prob(site, term.fill_masked)
            if name in self.log_jacobians:
                log_prob = log_prob + self.log_jacobians[name]
            self.outputs[name] = term.sum_by_subject(log_prob, self.structure.n_subjects)


class ConstrainHandler(LatentSubstitution):
    """Outputs the constrained value of each latent site, and stops after the last one."""

    def record_site(self, site: Site) -> None:
        if site["name"] in self.structure.latents:
            self.outputs[site["name"]] = self.get_output(site)
            if len(self.outputs) == len(self.structure.latents):
                raise StopProgram

    def get_output(self, site: Site) -> Tensor:
        return site["value"]


class UnconstrainHandler(ConstrainHandler):
    """Takes constrained `values`, and outputs unconstrained ones. Other latent sites follow their priors."""

    def constrain_value(self, site: Site, value: Tensor) -> Tensor:
        return value

    def get_output(self, site: Site) -> Tensor:
        return get_transform(site["fn"]).inv(site["value"])


class DeterministicHandler(LatentSubstitution):
    """Outputs the value of each deterministic or reparameterised site."""

    def record_site(self, site: Site) -> None:
        if site["name"] in self.structure.deterministic_axes:
            self.outputs[site["name"]] = site["value"]


class SimulationHandler(LatentSubstitution):
    """Draws each observed site anew, and outputs it with NaN at masked entries."""

    def prepare_site(self, site: Site) -> None:
        name = site["name"]
        if name not in self.structure.observations:
            if name not in self.structure.unused_imputations:
                super().prepare_site(site)
            return
        term = self.structure.terms[name]
        if term.is_factor:
            return
        distribution = site["fn"]
        shape = torch.broadcast_shapes(distribution.batch_shape, term.shape)
        draw_shape = self._get_draw_shape()
        if shape.numel() != draw_shape.numel() * term.shape.numel():  # it depends on no latent site
            shape = draw_shape + shape
        if shape != distribution.batch_shape:
            distribution = distribution.expand(shape)
        site["value"] = distribution.sample()
        self.outputs[term.name] = hide_masked_values(site)

    def _get_draw_shape(self) -> torch.Size:
        """(draws,) if `values` hold a batch of draws, and () otherwise."""
        name, latent = next(iter(self.structure.latents.items()))
        return self.values[name].shape[: min(1, self.values[name].dim() - len(latent.shape))]
