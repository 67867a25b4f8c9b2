"""The Kalman filter and smoother of a scalar state for each column, as scans over the flat visit table.

A subject's first row has decay 0, which keeps subjects apart.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyromix.design import Batch
from pyromix.numerics.scan import Scan

_MIN_IN_PLACE_VALUES = 30_000


@dataclass(frozen=True)
class KalmanFilter:
    """The part of the filter that does not depend on the values. Each tensor is (rows, columns)."""

    decay: Tensor
    predicted_variance: Tensor  # of the state, given the earlier rows
    filtered_variance: Tensor  # given this row too
    gain: Tensor
    scan: Scan

    @classmethod
    def from_transitions(
        cls, decay: Tensor, innovation: Tensor, precision: Tensor, scan: Scan
    ) -> KalmanFilter:
        """At each row the state is scaled by `decay`, gains the variance `innovation`, and is measured."""
        shrinkage = 1 / (1 + precision * innovation)
        a = (decay * shrinkage) ** 2
        c = precision * decay**2 * shrinkage
        filtered = scan(_compose_variance_maps, innovation * shrinkage, a, c)
        return cls(decay, decay**2 * filtered.roll(1, 0) + innovation, filtered, filtered * precision, scan)

    @classmethod
    def for_ornstein_uhlenbeck(
        cls, batch: Batch, initial_sd: Tensor, drift_sd: Tensor, reversion_rate: Tensor, precision: Tensor
    ) -> KalmanFilter:
        """The filter of dx = -reversion_rate x dt + drift_sd dW, with `initial_sd` at the first visit."""
        exponent = -reversion_rate * batch.gap
        transition = (2 * exponent).expm1() * (-(drift_sd**2) / (2 * reversion_rate))
        innovation = transition.where(batch.has_previous, initial_sd**2)
        return cls.from_transitions(batch.has_previous * exponent.exp(), innovation, precision, batch.scan)

    def predict(self, values: Tensor) -> Tensor:
        """The state's mean at each row, given the subject's earlier `values` (..., rows, columns)."""
        return self.decay * self._filter(values).roll(1, -2)

    def generate(self, innovations: Tensor) -> Tensor:
        """The values that differ from their predictions by `innovations`."""
        filtered = _solve_recurrence(self.decay, self.gain * innovations, self.scan)
        return self.decay * filtered.roll(1, -2) + innovations

    def smooth(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The state's mean and variance at each row, given all the subject's rows."""
        decay = self.decay.roll(-1, 0)
        predicted = self.predicted_variance.roll(-1, 0)
        gain = self.filtered_variance * decay / predicted.clamp(min=1e-20)
        mean = _solve_recurrence(gain, (1 - gain * decay) * self._filter(values), self.scan, -1)
        variance = _solve_recurrence(gain**2, self.filtered_variance - gain**2 * predicted, self.scan, -1)
        return mean, variance.clamp(min=0)

    def _filter(self, values: Tensor) -> Tensor:
        return _solve_recurrence((1 - self.gain) * self.decay, self.gain * values, self.scan)


def get_adjacent_values(cells: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each cell's value at the subject's previous and next measurement of it, or 0 if there is none."""
    adjacent = []
    for direction, is_linked in ((1, batch.has_previous), (-1, batch.has_previous.roll(-1, 0))):
        filled = _solve_recurrence(
            (1 - batch.observed) * is_linked, cells * batch.observed, batch.scan, direction
        )
        adjacent.append(filled.roll(direction, 0) * is_linked)
    return adjacent[0], adjacent[1]


def _solve_recurrence(factor: Tensor, term: Tensor, scan: Scan, direction: int = 1) -> Tensor:
    """Solve x[j] = factor[j] x[j - direction] + term[j] along the rows."""

    def compose(shift: int, term: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
        return _add_shifted(term, factor, direction * shift), factor * factor.roll(direction * shift, -2)

    return scan(compose, term, factor)


def _add_shifted(term: Tensor, factor: Tensor, shift: int) -> Tensor:
    """term[j] + factor[j] term[j - shift]. Without gradients, large inputs avoid the rolled copy."""
    if torch.is_grad_enabled() or term.numel() < _MIN_IN_PLACE_VALUES:
        return torch.addcmul(term, factor, term.roll(shift, -2))
    first = max(shift, 0)
    count = term.shape[-2] - abs(shift)
    total = torch.empty_like(term)
    current, weight, out = (rows.narrow(-2, first, count) for rows in (term, factor, total))
    torch.addcmul(current, weight, term.narrow(-2, first - shift, count), out=out)
    ends = slice(None, shift) if shift > 0 else slice(shift, None)
    total[..., ends, :] = term[..., ends, :]
    return total


def _compose_variance_maps(shift: int, b: Tensor, a: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A row's filtered variance is b + a v / (1 + c v) of an earlier row's v; such maps compose."""
    earlier_a, earlier_b, earlier_c = (part.roll(shift, 0) for part in (a, b, c))
    shrinkage = (c * earlier_b + 1).reciprocal()
    a = a * shrinkage
    earlier_a = earlier_a * shrinkage
    return torch.addcmul(b, a, earlier_b), a * earlier_a, torch.addcmul(earlier_c, c, earlier_a)
