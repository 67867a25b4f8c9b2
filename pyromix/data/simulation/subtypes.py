"""Simulated scores whose order of change differs between known subtypes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pyromix.data.cohort import Cohort
from pyromix.data.simulation.truth import sigmoid

_FEATURES = ("memory", "language", "motor")
_ORDERS = np.array([(0, 1, 2), (2, 1, 0), (1, 0, 2), (1, 2, 0), (0, 2, 1), (2, 0, 1)])  # each score's rank
_RISE_TIME = 3.0  # the logistic curves' scale, in years
_VISIT_INTERVAL = 1.2


def simulate_subtypes(
    n_subjects: int = 200,
    n_visits: int = 5,
    shares: Sequence[float] = (0.6, 0.4),
    *,
    lag: float = 3.0,
    is_skewed: bool = False,
    noise: float = 0.05,
    seed: int = 0,
) -> tuple[Cohort, pd.Series]:
    """Three scores that rise from 0 to 1 one after the other, and each subject's subtype, from 1.

    Subjects also differ in onset (SD 3 years), log pace (0.3), stage at entry, and each score's delay (0.7).

    Args:
        n_subjects: The number of subjects.
        n_visits: The number of visits per subject, about 1.2 years apart.
        shares: The probability of each subtype: one to six. Subtype 2 reverses the order of subtype 1.
        lag: The years between one score's midpoint and the next one's.
        is_skewed: Makes the delays exponential with an SD of 2 years, and the log paces exponential too.
        noise: The noise's standard deviation.
        seed: The seed of the simulation's random generator.
    """
    if not 1 <= len(shares) <= len(_ORDERS) or min(shares) <= 0 or not np.isclose(sum(shares), 1):
        raise ValueError(f"shares must be one to six positive numbers that sum to 1, not {list(shares)}.")
    rng = np.random.default_rng(seed)
    subtype = rng.choice(len(shares), n_subjects, p=np.divide(shares, sum(shares)))
    shape = n_subjects, 1 + len(_FEATURES)
    scores = rng.exponential(size=shape) - 1 if is_skewed else rng.standard_normal(shape)
    midpoints = lag * (_ORDERS[subtype] - 1) + (2.0 if is_skewed else 0.7) * scores[:, 1:]
    onset = rng.normal(70, 3, (n_subjects, 1))
    elapsed = _VISIT_INTERVAL * np.arange(n_visits) + rng.uniform(0, 0.2, (n_subjects, n_visits))
    age = onset + rng.normal(-3, 3, (n_subjects, 1)) + elapsed
    stage = np.exp(0.3 * scores[:, :1]) * (age - onset)
    values = sigmoid((stage[..., None] - midpoints[:, None]) / _RISE_TIME).reshape(-1, len(_FEATURES))
    frame = pd.DataFrame(rng.normal(values, noise), columns=_FEATURES)
    frame = frame.assign(ID=np.arange(1, n_subjects + 1).repeat(n_visits), age=age.ravel())
    cohort = Cohort.from_frame(frame, subject="ID", time="age")
    return cohort, pd.Series(subtype + 1, cohort.subjects, name="subtype")
