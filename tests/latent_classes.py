"""A latent class linear mixed model in closed form: simulated data, and the exact answers for them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize

import pyromix as pmx

MEANS = np.array([[10.0, 0.0], [9.0, -3.0]])  # each class's intercept and slope
LOG_ODDS = np.array([-1.0, 1.2])  # of the second class: the intercept, and the effect of being a carrier


def simulate_classes(n_subjects=240, seed=0, hazard_ratio=None):
    """A cohort and its classes. A third has only the first visit, and so a bimodal posterior of the slope."""
    rng = np.random.default_rng(seed)
    carrier = rng.integers(2, size=n_subjects)
    classes = (rng.logistic(size=n_subjects) < LOG_ODDS[0] + LOG_ODDS[1] * carrier).astype(int)
    effects = MEANS[classes] + rng.normal(0, [1.0, 0.4], (n_subjects, 2))
    subject, time = np.divmod(np.arange(4 * n_subjects), 4)
    score = rng.normal(effects[subject, 0] + effects[subject, 1] * time, 0.7)
    frame = pd.DataFrame({"ID": subject, "time": time * 1.0, "score": score, "carrier": carrier[subject]})
    frame = frame[(subject % 3 > 0) | (time == 0)]
    roles = {"subject": "ID", "time": "time", "features": ["score"], "covariates": ["carrier"]}
    if hazard_ratio is not None:
        event_time = rng.exponential(10 / hazard_ratio**classes)[frame["ID"]]
        frame = frame.assign(end=event_time.clip(max=8), status=(event_time < 8) * 1).query("time < end")
        roles |= {"event_time": "end", "event": "status"}
    return pmx.Cohort.from_frame(frame, **roles), classes


@dataclass
class ExactMixture:
    """Maximum likelihood for two classes, with carriers differing in intercept, slope and membership.

    The parameters are the class means (4), the carriers' shifts (2), `LOG_ODDS` (2), the Cholesky factor of
    the random effects (3), and the log of the noise's SD.
    """

    cohort: pmx.Cohort

    def compute_log_joint(self, parameters):
        """(subjects, classes)."""
        cohort = self.cohort
        means, shifts, log_odds, factor, log_noise = parameters.split([4, 2, 2, 3, 1])
        factor = torch.stack([factor[0], 0 * factor[0], factor[1], factor[2]]).view(2, 2)
        carrier = torch.tensor(cohort.covariates["carrier"].to_numpy(float))
        log_joint = (torch.arange(2) * (log_odds[0] + log_odds[1] * carrier[:, None])).log_softmax(1)
        counts = np.bincount(cohort.subject_index)
        for count in np.unique(counts):
            subjects = torch.tensor(np.flatnonzero(counts == count))
            values = torch.tensor(cohort.values[counts[cohort.subject_index] == count]).view(-1, 1, count)
            design = torch.stack([torch.ones(count), torch.arange(count)], 1).double()
            covariance = design @ factor @ factor.T @ design.T + (2 * log_noise).exp() * torch.eye(count)
            mean = (means.view(2, 2) + carrier[subjects, None, None] * shifts) @ design.T
            log_density = torch.distributions.MultivariateNormal(mean, covariance).log_prob(values.double())
            log_joint = log_joint.index_add(0, subjects, log_density)
        return log_joint

    def compute_loss(self, parameters):
        return -self.compute_log_joint(parameters).logsumexp(1).sum()

    @cached_property
    def estimate(self):
        def evaluate(values):
            loss, gradient = torch.autograd.functional.vjp(self.compute_loss, torch.tensor(values))
            return loss.item(), gradient.numpy()

        start = [*MEANS.ravel(), 0, 0, *LOG_ODDS, 1, 0, 0.4, -0.3]
        return torch.tensor(minimize(evaluate, start, jac=True).x)

    @property
    def log_likelihood(self):
        return -self.compute_loss(self.estimate).item()

    @property
    def standard_errors(self):
        return torch.autograd.functional.hessian(self.compute_loss, self.estimate).inverse().diagonal().sqrt()

    @property
    def probabilities(self):
        return self.compute_log_joint(self.estimate).softmax(1).numpy()
