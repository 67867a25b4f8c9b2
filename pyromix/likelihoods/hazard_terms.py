"""The regression of the log hazards on covariates and on a subject's current state."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from pyromix.design import Design
from pyromix.design.follow_up import SLOPE_STEP, FollowUpGrid
from pyromix.likelihoods.hazard_config import HazardConfig
from pyromix.likelihoods.observation import LatentState
from pyromix.numerics.distributions import Hyperbolic, build_normal
from pyromix.numerics.parameters import DeclaresParameters, Prior
from pyromix.numerics.saturation import saturate

SLOPE_PREFIX = "slope: "
LOG_PACE_UNIT = 0.5
_MAX_STAGE = 6.0
_SHRINKAGE_RATE = 0.7  # times the square root of the number of terms, so that their sum has a fixed prior SD
_SHRINKAGE_CURVATURE = 10.0  # of the log prior at 0
_COVARIATE_PRIOR = build_normal(0.0, 1.0)
_NAMED_TERM_PRIOR = build_normal(0.0, 5.0)


class HazardTerms(nn.Module, DeclaresParameters):
    """`coefficients` (terms, causes) of standardized terms.

    Attributes:
        sizes: The number of terms of each kind in use, in the order of the coefficients.
        labels: The name of each term.
        subtype_coefficients: (subtypes, causes), which `add_subtypes` creates.
        slope_moments: (2, slopes) the center and the unit of the standardized features' slopes.
    """

    slope_moments: Tensor

    def __init__(self, config: HazardConfig, design: Design, source_count: int) -> None:
        super().__init__()
        self.config = config
        self.entry_unit = max(design.time_scale.entry_sd / design.time_scale.unit, 1.0)
        sources = [f"source_{number}" for number in range(1, source_count + 1)]
        labels = {
            "covariates": [design.subject_columns[index].label for index in config.covariates],
            **{name: sources if name == "sources" else [name] for name in config.effects},
            "values": [design.features[index] for index in config.values],
            "slopes": [SLOPE_PREFIX + design.features[index] for index in config.slopes],
        }
        self.sizes = {kind: len(names) for kind, names in labels.items() if names}
        self.labels = [name for names in labels.values() for name in names]
        self.coefficients = nn.Parameter(torch.zeros(len(self.labels), len(config.causes)))
        self.subtype_coefficients: nn.Parameter | None = None
        self.register_buffer("slope_moments", torch.tensor([[0.0], [1.0]]).repeat(1, len(config.slopes)))

    def add_subtypes(self, count: int) -> None:
        """If they are a term, give each subtype a coefficient. The labels are those against subtype 1."""
        if self.config.has_subtype_term:
            self.subtype_coefficients = nn.Parameter(
                self.coefficients.new_zeros(count, len(self.config.causes))
            )
            self.labels += [f"subtype {number}" for number in range(2, count + 1)]

    @property
    def has_features(self) -> bool:
        return bool(self.config.values or self.config.slopes)

    def split_coefficients(self) -> dict[str, Tensor]:
        """The coefficients by kind of term."""
        parts = self.coefficients.split(list(self.sizes.values())) if self.sizes else ()
        return dict(zip(self.sizes, parts, strict=True))

    def get_priors(self) -> Iterator[Prior]:
        if self.subtype_coefficients is not None:
            prior = _COVARIATE_PRIOR if self.config.is_shrunk else _NAMED_TERM_PRIOR
            yield Prior("hazard_subtype", prior, self.subtype_coefficients)
        if not self.config.is_shrunk:
            yield Prior("hazard_term", _NAMED_TERM_PRIOR, self.coefficients)
            return
        of_covariates, others = self.coefficients.tensor_split([self.sizes.get("covariates", 0)])
        yield Prior("hazard_covariate", _COVARIATE_PRIOR, of_covariates)
        rate = _SHRINKAGE_RATE * max(len(others), 1) ** 0.5
        yield Prior("hazard_term", Hyperbolic(rate, rate / _SHRINKAGE_CURVATURE, 1), others[..., None])

    def forward(self, state: LatentState, grid: FollowUpGrid, coded: Tensor) -> Tensor:
        """(..., subjects, nodes, causes) the log hazard ratios. `coded` has the design's subject columns."""
        trajectory = state.trajectory
        assert trajectory is not None
        config = self.config
        batch = grid.batch
        coefficients = self.split_coefficients()
        by_subject = self.coefficients.new_zeros(batch.n_subjects, len(config.causes))
        by_row = self.coefficients.new_zeros(len(grid.subject), len(config.causes))
        if config.covariates:
            by_subject = by_subject + coded[:, list(config.covariates)] @ coefficients["covariates"]
        if "entry_time" in coefficients:
            by_subject = by_subject + batch.entry[:, None] / self.entry_unit * coefficients["entry_time"]
        if "log_pace" in coefficients:
            log_pace = state.latents["log_pace"][..., None]
            by_subject = by_subject + log_pace * (coefficients["log_pace"] / LOG_PACE_UNIT)
        if "sources" in coefficients:
            by_subject = by_subject + state.latents["sources"] @ coefficients["sources"]
        if self.subtype_coefficients is not None:
            by_subject = by_subject + state.latents["subtype"] @ self.subtype_coefficients
        positions = trajectory.compute_positions(grid.rows)
        if "stage" in coefficients:
            stage = saturate(grid.select_nodes(positions)[..., :1], _MAX_STAGE)
            by_row = by_row + stage * coefficients["stage"]
        if self.has_features:
            by_row = by_row + self._compute_feature_terms(state, grid, positions, coefficients)
        return by_row.unflatten(-2, grid.elapsed.shape) + by_subject[..., None, :]

    def _compute_feature_terms(
        self, state: LatentState, grid: FollowUpGrid, positions: Tensor, coefficients: dict[str, Tensor]
    ) -> Tensor:
        """A feature's own level is known only from earlier visits, so the hazard is averaged over it.

        Slopes leave out the fixed effects. Theirs jump at knots, where a fit would exploit quadrature errors.
        """
        trajectory = state.trajectory
        assert trajectory is not None
        mean = grid.select_nodes(trajectory.compute_mean(grid.rows, positions))
        total = mean.new_zeros(())
        if self.config.values:
            weights = _scatter_rows(coefficients["values"], list(self.config.values), mean.shape[-1])
            total = mean @ weights
            if (offset := trajectory.compute_offset(grid.rows)) is not None:
                total = total + grid.select_nodes(offset) @ weights
            if (level := trajectory.forecast_levels(grid)) is not None:
                total = total + level[0] @ weights + level[1] @ weights.square() / 2
        if self.config.slopes:
            rows = grid.later.rows
            later = grid.later.select_nodes(trajectory.compute_mean(rows, trajectory.compute_positions(rows)))
            center, unit = self.slope_moments
            per_slope = coefficients["slopes"] / unit[:, None]
            weights = _scatter_rows(per_slope / SLOPE_STEP, list(self.config.slopes), mean.shape[-1])
            total = total + (later - mean) @ weights - center @ per_slope
        return total


def _scatter_rows(rows: Tensor, indices: list[int], row_count: int) -> Tensor:
    """A matrix of `row_count` rows that is 0 but for `rows` at the sorted `indices`."""
    if len(indices) == row_count:
        return rows
    return rows.new_zeros(row_count, rows.shape[1]).index_copy(0, rows.new_tensor(indices).long(), rows)
