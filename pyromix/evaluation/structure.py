"""Tables on the decoder, the individual estimates and the missing values."""

import copy

import numpy as np
import pandas as pd
import torch
from pyro.ops.stats import split_gelman_rubin

from pyromix.data import Cohort
from pyromix.design.time_scale import get_row_offsets
from pyromix.individual.dataset import require_cohort
from pyromix.models.program import run_program
from pyromix.numerics.budget import clip_count, get_budget
from pyromix.numerics.rng import isolate_state
from pyromix.results import Posterior

_MIN_POSITIONS = 8
_MAX_POSITIONS = 64
_DIFFERENCE_STEP = 1e-4
RANK_TOLERANCE = 1e-5  # of the largest singular value


def compute_jacobian_spectrum(posterior: Posterior, rng: np.random.Generator) -> pd.DataFrame:
    """The singular values of the Jacobian of Ψ_w, in descending order, at the latent positions of visits."""
    dataset = require_cohort(posterior.draws.dataset)
    model = dataset.model
    jacobian_size = model.latent_dim * model.design.n_outputs
    with isolate_state(posterior.draws.seed), torch.no_grad():
        batch = model.design.build_schedule(dataset.cohort, model.device)
        positions = (
            run_program(model, batch, posterior.draws.thin(1).pool()).state.positions[0].cpu().double()
        )
        position_count = clip_count(
            get_budget().jacobian_values / jacobian_size, _MIN_POSITIONS, _MAX_POSITIONS
        )
        double_model = copy.deepcopy(model).cpu().double()
        steps = _DIFFERENCE_STEP * torch.eye(model.latent_dim).double()
        spectra = [
            torch.linalg.svdvals(double_model.decode(point + steps) - double_model.decode(point - steps))
            / (2 * _DIFFERENCE_STEP)
            for point in positions[rng.permutation(len(positions))[:position_count].tolist()]
        ]
    return pd.DataFrame(torch.stack(spectra).numpy()).rename(columns=lambda k: k + 1).rename_axis("position")


def compute_weight_ranks(decoder: torch.nn.Module) -> pd.DataFrame:
    """The rank of each of the decoder's matrices and kernels, and the maximum rank for its shape."""
    matrices = {
        name: weight.detach().flatten(1) for name, weight in decoder.named_parameters() if weight.dim() > 1
    }
    rows = [
        (name, int(torch.linalg.matrix_rank(matrix, rtol=RANK_TOLERANCE)), min(matrix.shape))
        for name, matrix in matrices.items()
    ]
    return pd.DataFrame(rows, columns=["weights", "rank", "full_rank"]).set_index("weights")


def tabulate_shrinkage(posterior: Posterior) -> pd.DataFrame:
    """By effect, its `shrinkage` and, for MCMC, the share of subjects whose chains agree (`mixed`).

    Shrinkage is 1 - SD(subjects' posterior means) / SD(all draws). Both are taken on normal scores of the
    draws' ranks, since time shifts have heavy tails.
    """
    rows = {}
    for name, draws in Posterior(posterior.draws).effects.items():  # given the fitted population
        ranks = torch.as_tensor(draws).flatten().argsort().argsort()
        scores = torch.special.ndtri((ranks + 0.5).double() / len(ranks)).reshape(draws.shape)
        rows[name] = {"shrinkage": float(1 - scores.mean((0, 1)).std(correction=0) / scores.std())}
        if posterior.method == "mcmc" and draws.shape[1] >= 50:
            rows[name]["mixed"] = float((split_gelman_rubin(scores) <= 1.1).double().mean())
    return pd.DataFrame(rows).T.rename_axis("effect")


def tabulate_dropout(cohort: Cohort) -> pd.DataFrame:
    """Dropout and missingness after a visit, by feature and tertile of its score at that visit.

    `last_visit` is the share of those visits that were the subject's last, whether by dropout or by the
    study's end. `missing_next` is the share of the others at whose next visit the feature is missing.
    """
    is_last_visit = np.isin(np.arange(cohort.n_visits), get_row_offsets(cohort) - 1)
    values = cohort.values.reshape(cohort.n_visits, -1)
    if not cohort.features:
        values = pd.DataFrame(values).mean(axis=1).to_numpy()[:, None]
    rows = []
    for name, column in zip(cohort.features or ["mean intensity"], values.T, strict=True):
        is_measured = ~np.isnan(column)
        is_next_missing = np.isnan(np.roll(column, -1))
        if not is_measured.any():
            continue
        tertiles = np.searchsorted(np.quantile(column[is_measured], [1 / 3, 2 / 3]), column)
        for tertile, label in enumerate(("low", "middle", "high")):
            if (in_tertile := is_measured & (tertiles == tertile)).any():
                missing = (
                    is_next_missing[in_tertile & ~is_last_visit].mean()
                    if (in_tertile & ~is_last_visit).any()
                    else np.nan
                )
                limits = column[in_tertile].min(), column[in_tertile].max()
                rows.append(
                    (name, label, *limits, in_tertile.sum(), is_last_visit[in_tertile].mean(), missing)
                )
    columns = ["feature", "score", "from", "to", "visits", "last_visit", "missing_next"]
    return pd.DataFrame(rows, columns=columns).set_index(["feature", "score"])
