"""A cohort as the tensors that a model runs on."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyromix.numerics.scan import Scan
from pyromix.sampling.group_sites import GroupSites

_ROW_FIELDS = ("subject", "elapsed", "predictors", "values", "observed", "log_jacobian")


@dataclass(frozen=True, eq=False)
class Batch:
    """The encoded data of some subjects, with rows sorted by subject and then by time.

    Attributes:
        subject: (rows,) the index of each row's subject.
        values: (rows, outputs) the encoded measurements, with 0 where one is missing.
        observed: (rows, outputs) 1 where a value was measured, else 0.
        log_jacobian: (rows,) what turns a log density of `values` into one in the data's units.
        elapsed: (rows,) the time since the subject's first visit, in the model's unit.
        entry: (subjects,) the time of that visit, centered and in the same unit.
        covariates: (subjects, columns) the coded covariates.
        predictors: (rows, columns) the coded visit-level regressors.
        observations: The data of each further observation model, by its name.
        treatment: (subjects, columns) the coded arms, or None without a treatment.
        is_added: (rows,) the rows that `add_rows` added, or None if there are none.
        group_sites: What the other members say of each subject's group, or None if each group is new.
        has_flat_group_prior: Whether the group's effect is a free variable, as in estimating those sites.
        log_exposures: (rows, exposures) the coded exposures of counts, or None.
        censoring: (rows, outputs) the codes of `Cohort.censoring`, or None if all values are exact.
    """

    subject: Tensor
    values: Tensor
    observed: Tensor
    log_jacobian: Tensor
    elapsed: Tensor
    entry: Tensor
    covariates: Tensor
    predictors: Tensor
    observations: Mapping[str, Tensor] = field(default_factory=dict)
    treatment: Tensor | None = None
    is_added: Tensor | None = None
    group_sites: GroupSites | None = None
    has_flat_group_prior: bool = False
    log_exposures: Tensor | None = None
    censoring: Tensor | None = None
    cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_schedule(
        cls,
        subject: Tensor,
        elapsed: Tensor,
        entry: Tensor,
        covariates: Tensor,
        predictors: Tensor,
        width: int,
    ) -> Batch:
        """A batch in which all `width` outputs of every row are missing."""
        zeros = elapsed.new_zeros(()).expand(len(subject), width)
        return cls(subject, zeros, zeros, torch.zeros_like(elapsed), elapsed, entry, covariates, predictors)

    @property
    def n_subjects(self) -> int:
        return len(self.entry)

    @cached_property
    def visit_counts(self) -> Tensor:
        """(subjects,) the number of rows."""
        return self.subject.bincount(minlength=self.n_subjects)

    @cached_property
    def first_rows(self) -> Tensor:
        """(subjects,) the index of the first row."""
        return self.visit_counts.cumsum(0) - self.visit_counts

    @cached_property
    def rank(self) -> Tensor:
        """(rows,) each row's index among its subject's rows."""
        return torch.arange(len(self.subject), device=self.subject.device) - self.first_rows[self.subject]

    @cached_property
    def has_previous(self) -> Tensor:
        """(rows, 1) whether the previous row belongs to the same subject."""
        return (self.rank > 0)[:, None]

    @cached_property
    def scan(self) -> Scan:
        return Scan.from_visit_counts(self.visit_counts[self.subject])

    @cached_property
    def gap(self) -> Tensor:
        """(rows, 1) the time since the subject's previous row. It is 0 up to the first visit."""
        time = self.elapsed.clamp(min=0)[:, None]
        return (time - time.roll(1, 0)) * self.has_previous

    @cached_property
    def horizon(self) -> Tensor:
        """(rows,) the time since the subject's last row with a measurement, which is negative before it."""
        measured = self.elapsed * self.observed.amax(1)
        last = torch.zeros_like(self.entry).scatter_reduce(0, self.subject, measured, "amax")
        return self.elapsed - last[self.subject]

    @cached_property
    def compact_observed(self) -> Tensor:
        """`observed` as one column if every measured row has the same cells, as whole images do."""
        rows = self.observed.amax(1, keepdim=True)
        return rows if torch.equal(rows * self.observed.amax(0), self.observed) else self.observed

    @cached_property
    def treatment_by_row(self) -> Tensor:
        """(rows, columns) the coded arms, with no column without a treatment."""
        return self.predictors[:, :0] if self.treatment is None else self.treatment[self.subject]

    @cached_property
    def preceding_predictors(self) -> Tensor:
        """(rows, columns) the predictors in force just before each row: those of the previous row.

        A row that was added before the subject's last visit cannot change its history, so it is skipped.
        """
        index = torch.arange(len(self.subject), device=self.subject.device)
        if self.is_added is not None:
            visit_times = self.elapsed.masked_fill(self.is_added, 0)
            last = torch.zeros_like(self.entry).scatter_reduce(0, self.subject, visit_times, "amax")
            is_skipped = self.is_added & (self.elapsed < last[self.subject])
            index = index.masked_fill(is_skipped, 0).cummax(0).values
        return self.predictors[index.roll(1)].where(self.has_previous, self.predictors)

    def integrate_over_time(self, rates: Tensor) -> Tensor:
        """(..., rows) the integral from entry of `rates` (..., rows), each of which holds up to its row."""
        durations = self.gap[:, 0].where(self.has_previous[:, 0], self.elapsed.clamp(min=0))
        steps = (rates * durations).double()
        totals = steps.cumsum(-1)
        return (totals - (totals - steps)[..., self.first_rows[self.subject]]).to(rates.dtype)

    def get_cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """The result of `compute`, which is called once for each `key`."""
        if key not in self.cache:
            self.cache[key] = compute()
        return self.cache[key]

    def expand_to_rows(self, values: Tensor, dim: int = -1) -> Tensor:
        """Repeat each subject's entry along `dim` for each of its rows."""
        leading = values.shape[:dim]

        def compute_index() -> Tensor:  # a flat index is several times faster than one along an inner axis
            offsets = torch.arange(leading.numel(), device=self.subject.device)[:, None] * self.n_subjects
            return (offsets + self.subject).flatten()

        index = self.get_cached(("row index", leading.numel()), compute_index)
        return (
            values.flatten(0, len(leading)).index_select(0, index).unflatten(0, (*leading, len(self.subject)))
        )

    def sum_by_subject(self, rows: Tensor) -> Tensor:
        """Sum the first axis over each subject's rows."""
        return rows.new_zeros(self.n_subjects, *rows.shape[1:]).index_add_(0, self.subject, rows)

    def mean_by_subject(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """The weighted mean of the first axis over each subject's rows, or 0 where the weights sum to 0."""
        weights = torch.ones_like(rows) if weights is None else weights
        return self.sum_by_subject(rows * weights) / self.sum_by_subject(weights).clamp(min=1e-12)

    def center_by_subject(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """`rows` minus their subject's `mean_by_subject`."""
        return rows - self.mean_by_subject(rows, weights)[self.subject]

    def select_measured_rows(self) -> Batch:
        """The rows that have a measurement, without the data of further observation models."""
        is_measured = self.observed.amax(1) > 0
        if is_measured.all():
            return self
        names = (*_ROW_FIELDS, "is_added", "log_exposures", "censoring")
        rows: dict[str, Any] = {n: x[is_measured] for n in names if (x := getattr(self, n)) is not None}
        return replace(self, observations={}, **rows)

    def add_rows(
        self, subject: Tensor, elapsed: Tensor, predictors: Tensor, keep_visits: bool = True
    ) -> tuple[Batch, Tensor]:
        """A batch with unmeasured rows added, and the index of each of them in it.

        `predictors` may be followed by the coded exposures. Without them, exposures are typical.
        """
        predictors, exposures = predictors.tensor_split([self.predictors.shape[1]], 1)
        kept = len(self.subject) if keep_visits else 0
        added = Batch.from_schedule(
            subject, elapsed, self.entry, self.covariates, predictors, self.values.shape[1]
        )
        rows: dict[str, Any] = {
            name: torch.cat([getattr(self, name)[:kept], getattr(added, name)]) for name in _ROW_FIELDS
        }
        is_added = (
            torch.zeros_like(self.subject, dtype=torch.bool) if self.is_added is None else self.is_added
        )
        rows["is_added"] = torch.cat([is_added[:kept], is_added.new_ones(len(subject))])
        for name, given in (("log_exposures", exposures), ("censoring", exposures[:, :0])):
            if (known := getattr(self, name)) is not None:
                new = given if given.shape[1] else known.new_zeros(len(subject), known.shape[1])
                rows[name] = torch.cat([known[:kept], new])
        order = rows["elapsed"].argsort(stable=True)
        order = order[rows["subject"][order].argsort(stable=True)]
        rows = {name: value[order] for name, value in rows.items()}
        return replace(self, **rows), order.argsort()[kept:]
