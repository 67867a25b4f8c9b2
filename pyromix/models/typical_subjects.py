"""Each subtype's typical subject: it has the mean time of entry, and each latent variable's median."""

import numpy as np
import torch
from torch import Tensor

from pyromix.design import Batch, Design
from pyromix.models.subtypes import SUBTYPE_SITE
from pyromix.sampling.messages import Site, get_base_distribution
from pyromix.sampling.tracing import SiteHandler

_STEP = 0.05  # of finite differences, in the coded unit of a term


class TypicalSubjects(SiteHandler):
    """Sets the latent sites of `batch`, which has a subject for each subtype and each visit.

    Args:
        design: The model's design.
        count: The number of subtypes.
        device: The model's device.
        time: (visits,) in the data's unit.
        profile: One row of coded covariates.
        predictors: (visits, columns) the coded predictors.
    """

    batch: Batch

    def __init__(
        self,
        design: Design,
        count: int,
        device: torch.device,
        time: np.ndarray,
        profile: np.ndarray,
        predictors: np.ndarray,
    ) -> None:
        entry = np.full(count * len(time), design.time_scale.entry_mean)
        self.codes = torch.eye(count, device=device).repeat_interleave(len(time), 0)
        self.batch = design.build_batch(
            np.arange(len(entry)),
            (np.tile(time, count) - entry) * design.has_time,
            entry,
            np.tile(profile, (len(entry), 1)),
            np.tile(predictors, (count, 1)),
            device,
        )

    def prepare_site(self, site: Site) -> None:
        if site["name"] == SUBTYPE_SITE:
            site["value"] = self.codes
        elif (median := getattr(get_base_distribution(site), "loc", None)) is not None:
            site["value"] = median.expand(site["fn"].batch_shape + site["fn"].event_shape)


def build_difference_rows(design: Design) -> tuple[np.ndarray, np.ndarray]:
    """Times and coded predictors: their means, then a step up in each in turn, then a step down."""
    steps = _STEP * np.eye(1 + len(design.predictors))
    rows = np.concatenate([0 * steps[:1], steps, -steps])
    return design.time_scale.mean + design.time_scale.unit * rows[:, 0], rows[:, 1:]


def compute_term_slopes(design: Design, values: Tensor) -> dict[str, Tensor]:
    """By term, the change (subtypes, outputs) per unit, from `values` at `build_difference_rows`."""
    terms = [("time", design.time_scale.unit)]
    terms += [(column.label, column.unit) for column in design.predictors.columns]
    ahead, behind = values[:, 1:].chunk(2, 1)
    pairs = list(zip(terms, (ahead - behind).unbind(1), strict=True))
    return {name: change / (2 * _STEP * unit) for (name, unit), change in pairs[not design.has_time :]}
