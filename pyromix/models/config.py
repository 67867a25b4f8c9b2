"""What the user chose for a model, and what its training data then determined."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from pyromix.data.labels import as_list, as_text
from pyromix.design import Design
from pyromix.likelihoods.hazard_config import Hazard, HazardConfig
from pyromix.likelihoods.outcomes import Outcome, Outcomes
lazy from pyromix import geometry

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import
    from pyromix.geometry import Manifold

MAX_LATENT_DIM = 64
MAX_SUBTYPES = 12
PIXEL_EFFECTS = "pixels"

type HazardOption = Hazard | Literal[False] | None


@dataclass(frozen=True)
class ModelOptions:
    """The constructor's arguments, apart from the decoder. None leaves a choice to the data."""

    latent_dim: int | None = None
    outcomes: Outcomes = None
    hazard: HazardOption = field(default=None, kw_only=True)
    n_subtypes: int = field(default=1, kw_only=True)
    membership: Sequence[str] = field(default=(), kw_only=True)
    space: Manifold | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.space is not None and not isinstance(self.space, geometry.Manifold):
            raise TypeError(f"space= takes a manifold, such as pmx.geometry.SPD(3), not {self.space!r}.")
        if not (isinstance(self.hazard, Hazard | None) or self.hazard is False):
            raise TypeError(f"hazard= takes a pmx.Hazard, or False to ignore events, not {self.hazard!r}.")
        if self.latent_dim is not None:
            if not (isinstance(self.latent_dim, int | np.integer) and self.latent_dim >= 1):
                raise ValueError(f"latent_dim must be a whole number of at least 1, not {self.latent_dim!r}.")
            object.__setattr__(self, "latent_dim", int(self.latent_dim))
        if not (isinstance(self.n_subtypes, int | np.integer) and 1 <= self.n_subtypes <= MAX_SUBTYPES):
            raise ValueError(
                f"n_subtypes must be a whole number from 1 to {MAX_SUBTYPES}, not {self.n_subtypes!r}."
            )
        object.__setattr__(self, "n_subtypes", int(self.n_subtypes))
        object.__setattr__(self, "membership", tuple(map(as_text, as_list(self.membership))))
        if self.membership and self.n_subtypes == 1:
            raise ValueError(f"membership={list(self.membership)} needs n_subtypes of at least 2.")


@dataclass(frozen=True)
class ModelConfig:
    """All that is needed to create a model's parameters, for a fit or for a saved file.

    Attributes:
        outcomes: One for each feature of a table, or one for all the pixels of an image.
        factor_count: The number of visit factors.
        fixed_effects: The direct effects of covariates on the features: "shifts" and "trends", or "pixels".
        time_knots: The elapsed times of the time effect's knots, or none.
        onset_knots: Those of a treatment's symptomatic effect.
        slope_factor_count: The number of latent factors of the signed random slopes.
        has_independent_stage: Whether the stage at entry is independent of the pace.
        has_progression: False if the training subjects showed no common change.
        has_covariate_slopes: Whether covariates act on the slope of `RandomSlopes`.
        bound_tolerances: By feature, how far below and above its bounds a value is read as on them.
        has_subtypes: Whether the subtypes are in place. A fit adds them after a pilot fit without them.
        has_stacking: Whether forecasts also use a linear mixed model.
        hazard: The hazards of the events, if they are modelled.
        group_count: The number of groups in which the training subjects are nested, or 0.
        has_blended_forecasts: Whether they average its moments, as formats 2 and 3 do, instead of mixing.
        has_decoder_error: Whether intervals allow for the error of a decoder of images.
        scores: The configuration of the table of scores beside the images, if there is one.
    """

    design: Design
    latent_dim: int
    outcomes: tuple[Outcome, ...]
    has_serial_residuals: bool = False
    has_shared_noise: bool = False
    factor_count: int = 0
    fixed_effects: tuple[str, ...] = ()
    time_knots: Sequence[float] = ()
    onset_knots: Sequence[float] = ()
    slope_factor_count: int = 0
    has_independent_stage: bool = False
    has_progression: bool = True
    has_covariate_slopes: bool = False
    bound_tolerances: Sequence[Sequence[float]] = ()
    has_subtypes: bool = False
    has_stacking: bool = False
    hazard: HazardConfig | None = None
    group_count: int = 0
    has_blended_forecasts: bool = False
    has_decoder_error: bool = False
    scores: ModelConfig | None = None
