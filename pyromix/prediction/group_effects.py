"""The posterior of each group's effects."""

import numpy as np
import pandas as pd
from torch import Tensor

from pyromix.individual import SubjectDraws
from pyromix.individual.dataset import require_cohort
from pyromix.numerics.intervals import get_tail_probabilities


def tabulate_group_effects(draws: SubjectDraws, level: float) -> pd.DataFrame:
    """See `Posterior.group_effects`."""
    low, high = get_tail_probabilities(level)
    dataset = require_cohort(draws.dataset)
    model, cohort = dataset.model, dataset.cohort
    if (groups := model.groups) is None or cohort.group is None:
        raise ValueError("Group effects need a mixed model fitted with group=, and a cohort with group=.")
    batch = model.design.build_schedule(cohort, model.device)

    def evaluate(latents: dict[str, Tensor]) -> dict[str, Tensor]:
        effects = model.label_group_effects(groups.get_effects(model, batch, latents))
        return {f"{name}: {feature}" if feature else name: x for (name, feature), x in effects.items()}

    tables = {}
    for name, values in draws.map_draws(evaluate, use_conventions=True).items():
        samples = values.double().cpu().numpy()
        statistics = [samples.mean(0), samples.std(0), *np.quantile(samples, [low, high], axis=0)]
        by_subject = pd.DataFrame(
            np.transpose(statistics), cohort.subjects, ["estimate", "sd", "lower", "upper"]
        )
        # Every member has draws of the same effect, so averaging only reduces the Monte Carlo error.
        tables[name] = by_subject.groupby(cohort.group, sort=False).mean()
    return pd.concat(tables, names=["effect"])
