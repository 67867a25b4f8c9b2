"""How far along the common trajectory each subject is."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyromix.data import Cohort
from pyromix.data.labels import format_list
from pyromix.design.time_scale import get_entry_times, get_last_times, parse_times
from pyromix.individual import SubjectDraws
from pyromix.individual.dataset import require_cohort
from pyromix.models import LongitudinalModel
from pyromix.numerics.intervals import get_tail_probabilities
from pyromix.prediction.extrapolation import (
    build_query_batch,
    flag_extrapolated_times,
    flag_out_of_distribution,
)


def parse_subject_times(cohort: Cohort, time: Any) -> np.ndarray:
    """One time for each subject: by default that of its last visit."""
    if cohort.time is None:
        raise ValueError("This needs a model that was fitted with visit times.")
    if time is None:
        return get_last_times(cohort)
    if isinstance(time, pd.Series | dict):
        by_id = pd.Series(time)
        times = np.full(cohort.n_subjects, np.nan)
        times[cohort.locate(list(by_id.index))] = parse_times(by_id)
        if np.isnan(times).any():
            raise ValueError(
                f"There is no time for the subject {format_list(cohort.subjects[np.isnan(times)])}."
            )
        return times
    times = parse_times(time)
    if len(times) not in (1, cohort.n_subjects):
        raise ValueError(
            f"Pass one time, or one for each of the {cohort.n_subjects} subjects, not {len(times)}."
        )
    return np.broadcast_to(times, cohort.n_subjects)


def compute_stages(draws: SubjectDraws, time: Any, level: float) -> pd.DataFrame:
    """See `Posterior.stage`."""
    dataset = require_cohort(draws.dataset)
    model = dataset.model
    cohort = dataset.cohort
    if not isinstance(model, LongitudinalModel):
        raise TypeError(f"Only a LongitudinalModel has stages, and this is a {type(model).__name__}.")
    probabilities = [0.5, *get_tail_probabilities(level)]
    times = parse_subject_times(cohort, time)
    elapsed = times - get_entry_times(cohort)
    if time is not None:
        flag_extrapolated_times(model.design, times, elapsed)
    flag_out_of_distribution(model, cohort, np.arange(cohort.n_subjects))

    batch, rows = build_query_batch(model, cohort, np.arange(cohort.n_subjects), times)

    def convert_latents(latents: dict[str, Tensor]) -> dict[str, Tensor]:
        advance = (
            model.progression.compute_rate(latents["log_pace"]) * model.compute_progression_time(batch)[rows]
        )
        return {"stage": model.convert_stage_to_time(latents["stage"] + advance)}

    stages = draws.add_decoder_error().map_draws(convert_latents)["stage"].cpu().numpy()
    table = np.column_stack([times, *np.quantile(stages, probabilities, axis=0)])
    if not model.config.has_progression:
        table[:, 2:] = -np.inf, np.inf
    return pd.DataFrame(table, cohort.subjects, ["time", "estimate", "lower", "upper"])
