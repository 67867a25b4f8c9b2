"""Recursions along each subject's visits, in log2(visits) vectorised passes over the flat table."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

_GATHER_COST = 2  # the cost of gathering rows and scattering them back, in passes


@dataclass(frozen=True)
class Scan:
    """Each pass composes every row's map with the one `shift` rows away, and the shift then doubles.

    Where a few subjects have many more visits than the rest, the last passes run on their rows alone.
    """

    shifts: list[int]
    longer: tuple[Tensor, Scan] | None = None

    @classmethod
    def from_visit_counts(cls, visits: Tensor, first_pass: int = 0) -> Scan:
        """The passes from `first_pass` on, given the row count of each row's subject, `visits` (rows,)."""
        shifts: list[int] = []
        pass_count = math.ceil(math.log2(visits.max()))
        for power in range(first_pass, pass_count):
            rows = (visits > 2**power).nonzero()[:, 0]
            if (len(visits) - len(rows)) * (pass_count - power) > _GATHER_COST * len(visits):
                return cls(shifts, (rows, cls.from_visit_counts(visits[rows], power)))
            shifts.append(2**power)
        return cls(shifts)

    def __call__(self, compose: Callable[..., tuple[Tensor, ...]], *parts: Tensor) -> Tensor:
        """Apply `compose(shift, *parts)` to parts (..., rows, features), and return the first part."""
        for shift in self.shifts:
            parts = compose(shift, *parts)
        if self.longer is None:
            return parts[0]
        rows, remaining_scan = self.longer
        return parts[0].index_copy(
            -2, rows, remaining_scan(compose, *(part.index_select(-2, rows) for part in parts))
        )
