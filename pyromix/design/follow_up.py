"""Times between and after a batch's visits, at which hazards are evaluated."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pyromix.design.batch import Batch

SLOPE_STEP = 0.05  # of the finite difference that gives a feature's slope, in the model's unit of time


@dataclass(frozen=True, eq=False)
class FollowUpGrid:
    """The times `elapsed` (subjects, nodes) since entry, which do not decrease along the nodes.

    Attributes:
        has_outputs: Whether `rows` has a column for each output. Without, a grid for images stays small.
        samples_levels: Whether the residual process is drawn along the nodes, instead of averaged at each.
    """

    batch: Batch
    elapsed: Tensor
    has_outputs: bool = True
    samples_levels: bool = False

    @cached_property
    def subject(self) -> Tensor:
        """(subjects * nodes,) the index of each node's subject."""
        indices = torch.arange(self.batch.n_subjects, device=self.elapsed.device)
        return indices.repeat_interleave(self.elapsed.shape[1])

    @cached_property
    def previous_rows(self) -> Tensor:
        """(subjects * nodes,) the batch's last row strictly before each node, or else the subject's first."""
        batch = self.batch
        stride = 1 + 2 * torch.cat([batch.elapsed, self.elapsed.flatten()]).abs().max().double()
        visit_keys = batch.subject * stride + batch.elapsed.double()
        node_keys = self.subject * stride + self.elapsed.flatten().double()
        return (torch.searchsorted(visit_keys, node_keys) - 1).maximum(batch.first_rows[self.subject])

    @cached_property
    def gap(self) -> Tensor:
        """(subjects * nodes, 1) the time since `previous_rows`."""
        return (self.elapsed.flatten() - self.batch.elapsed[self.previous_rows]).clamp(min=0)[:, None]

    @property
    def rows(self) -> Batch:
        """A batch with an unmeasured row for each node. `select_nodes` extracts them from its results."""
        return self._placement[0]

    @cached_property
    def later(self) -> FollowUpGrid:
        """The grid `SLOPE_STEP` later."""
        return replace(self, elapsed=self.elapsed + SLOPE_STEP)

    def select_nodes(self, values: Tensor) -> Tensor:
        """(..., subjects * nodes, columns) the nodes' part of `values` (..., rows, columns)."""
        rows, indices = self._placement
        return values if len(rows.subject) == len(indices) else values.index_select(-2, indices)

    @cached_property
    def _placement(self) -> tuple[Batch, Tensor]:
        """A node has the previous visit's predictors. Their effects accumulate, so visits are then kept."""
        batch = self.batch
        if not self.has_outputs:
            batch = replace(batch, values=batch.values[:, :0], observed=batch.observed[:, :0])
        predictors = batch.predictors[self.previous_rows]
        return batch.add_rows(self.subject, self.elapsed.flatten(), predictors, bool(predictors.shape[1]))
