"""The family of a user's `Outcome`, which states only a torch distribution."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyromix.likelihoods.families import OutcomeFamily, RowLogProb

_SIMULATION_COUNT = 200  # draws that estimate a mean or a distribution function without a closed form


class CustomFamily(OutcomeFamily):
    """Encoded values are in the data's units. What the distribution does not implement is simulated."""

    placeholder: Tensor  # a value in the support, which stands in for missing ones

    def __init__(
        self,
        column_count: int,
        get_distribution: Callable[[Tensor, Tensor], Distribution],
        link: Callable[[Tensor], Tensor],
        is_location_scale: bool,
    ) -> None:
        super().__init__(column_count)
        self._get_distribution = get_distribution
        self._link = link
        self.is_location_scale = is_location_scale
        self.register_buffer("placeholder", torch.zeros(column_count))
        with torch.enable_grad(), torch.random.fork_rng([]):
            probe = get_distribution(torch.ones(1).double(), torch.ones(1).double().requires_grad_())
            self.has_scale = probe.log_prob(probe.sample()).requires_grad

    def link(self, values: Tensor) -> Tensor:
        return self._link(values)

    def calibrate(self, values: np.ndarray) -> None:
        super().calibrate(values)
        self.placeholder.copy_(self.sample(torch.zeros_like(self.unit), torch.full_like(self.unit, 0.1)))

    def encode(self, values: Tensor) -> Tensor:
        return values.float()

    def compute_log_jacobian(self, values: Tensor, encoded: Tensor) -> Tensor:
        return torch.zeros_like(encoded)

    def decode(self, encoded: Tensor) -> Tensor:
        return encoded.double()

    def linearize(self, encoded: Tensor) -> Tensor:
        return self.standardize(encoded).nan_to_num(0.0, 0.0, 0.0)

    def bind_log_prob(self, encoded: Tensor, observed: Tensor, scale: Tensor) -> RowLogProb:
        values = encoded.where(observed > 0, self.placeholder).double()
        return lambda location: (self._build(location, scale).log_prob(values).float() * observed).sum(-1)

    def sample(self, location: Tensor, scale: Tensor) -> Tensor:
        return self._build(location, scale).sample().float()

    def compute_quantile(self, location: Tensor, scale: Tensor, probability: Tensor) -> Tensor:
        with suppress(NotImplementedError):
            return self._build(location, scale).icdf(probability.double()[:, None, None]).float()
        return self.sample(location, scale)

    def compute_cdf(self, encoded: Tensor, location: Tensor, scale: Tensor) -> Tensor:
        distribution = self._build(location, scale)
        with suppress(NotImplementedError):
            if not distribution.support.is_discrete:  # type: ignore[union-attr]
                return torch.stack([distribution.cdf(encoded.double())] * 2)
        # The rank among simulated values is uniform under the model, however few they are.
        ranks = torch.zeros(2, *distribution.batch_shape, dtype=torch.float64, device=location.device)
        ranks[1] = 1
        for _ in range(_SIMULATION_COUNT):
            draw = distribution.sample().float()
            ranks += torch.stack([draw < encoded, draw <= encoded])
        return ranks / (_SIMULATION_COUNT + 1)

    def compute_mean(self, location: Tensor, scale: Tensor) -> Tensor:
        distribution = self._build(location, scale)
        with suppress(NotImplementedError):
            return distribution.mean.double()
        draw = distribution.rsample if distribution.has_rsample else distribution.sample
        with torch.random.fork_rng([]):  # the same noise in every call keeps differences smooth
            return sum((draw().double() for _ in range(_SIMULATION_COUNT)), self.unit * 0) / _SIMULATION_COUNT

    def get_support(self) -> Tensor:
        support = self._build(torch.zeros_like(self.unit), torch.ones_like(self.unit)).support
        ends = (getattr(support, "lower_bound", -torch.inf), getattr(support, "upper_bound", torch.inf))
        return torch.stack([torch.as_tensor(end).to(self.unit).expand_as(self.unit) for end in ends])

    def _build(self, location: Tensor, scale: Tensor) -> Distribution:
        return self._get_distribution(
            self.center + self.unit * location, (self.unit * scale).expand_as(location)
        )
