"""Predictive checks of a user's own model, through its Pyro program."""

import numpy as np
import pandas as pd
import torch

from pyromix.evaluation import findings
from pyromix.evaluation.findings import Finding
from pyromix.evaluation.forecasts import compute_pooled_mean, pit
from pyromix.evaluation.sequential import CALIBRATION_LEVELS
from pyromix.individual import SubjectDraws
from pyromix.numerics.budget import clip_count
from pyromix.numerics.rng import isolate_state
from pyromix.sampling import SubjectDensity

_DRAW_LIMITS = (100, 400)
_REMEDY = "Change the distribution of the observed sites or of the subjects' latent sites."


def check_user_model(draws: SubjectDraws, seed: int) -> tuple[dict[str, Finding], dict[str, pd.DataFrame]]:
    """Findings and tables of how often the data lie in the intervals of simulated data.

    "calibration" simulates new subjects. "noise" simulates at one posterior draw of the subjects, at which
    the data of a correct model are a draw like any other.
    """
    dataset = draws.dataset
    count = clip_count(dataset.budget.export_values / dataset.n_values, *_DRAW_LIMITS)
    with isolate_state(seed), torch.no_grad():
        density = dataset.build_density(np.arange(dataset.n_subjects))
        if not any(value.numel() for value in density.observed.values()):
            return {}, {}
        own = density.unconstrain(draws.pool(1)).expand(count, -1, -1)
        tables = {
            "calibration": _tabulate_coverage(density, density.sample_prior(count), seed),
            "noise": _tabulate_coverage(density, own, seed),
        }
    contexts = {"calibration": "Simulating new subjects", "noise": "Given the subjects' latent variables"}
    results = {name: findings.assess_calibration(tables[name], contexts[name], _REMEDY) for name in tables}
    return results, tables


def _tabulate_coverage(density: SubjectDensity, points: torch.Tensor, seed: int) -> pd.DataFrame:
    """By level, the share of the data inside the interval of simulations at `points`, with its error."""
    levels = np.array([1.0, *CALIBRATION_LEVELS])  # the first counts the observed values
    totals = torch.zeros(len(levels), density.n_subjects)
    for name, simulated in density.simulate(points).items():
        observed = density.observed[name].double().cpu().numpy()
        distance = np.abs(pit(simulated.double().cpu().numpy(), observed, seed) - 0.5)
        is_inside = np.stack([(distance <= level / 2) & ~np.isnan(observed) for level in levels])
        term = density.terms[name]
        counts = torch.tensor(is_inside, device=density.device).reshape(len(levels), *term.shape, -1).sum(-1)
        totals += term.sum_by_subject(counts.float(), density.n_subjects).cpu()
    counts_by_subject, *inside = (pd.Series(row) for row in totals.numpy())
    rows = [compute_pooled_mean(row, counts_by_subject) for row in inside]
    return pd.DataFrame(rows, pd.Index(CALIBRATION_LEVELS, name="level"), ["coverage", "se"])
