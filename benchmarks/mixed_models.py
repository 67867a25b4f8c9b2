"""Linear peers: each is fitted to a cohort, and forecasts a mean and an SD from a subject's history."""

import numpy as np
import torch

import pyromix as pmx
from pyromix.design import get_entry_times


class LastValue:
    """The last value carried forward."""

    def __init__(self, train: pmx.Cohort) -> None:
        self.fallback = np.nanmean(train.values, 0)
        is_same_subject = np.diff(train.subject_index) == 0
        self.sd = np.nanstd(np.diff(train.values, axis=0)[is_same_subject], 0)

    def summarize(self, history):
        return history.last()

    def forecast(self, history: pmx.Cohort, future: pmx.Cohort) -> tuple[np.ndarray, np.ndarray]:
        visits = history.to_frame()[list(history.features)].groupby(history.subject_index)
        mean = self.summarize(visits).to_numpy()[history.locate(future.subjects)[future.subject_index]]
        return np.where(np.isnan(mean), self.fallback, mean), np.broadcast_to(self.sd, mean.shape)


class SubjectMean(LastValue):
    """The subject's mean so far."""

    def summarize(self, history):
        return history.mean()


class LinearMixedModel:
    """Fixed effects 1, t, t² and the time of entry; a random intercept and slope for each feature.

    With `joint`, all random effects share one full covariance; otherwise features are independent.
    Fitted by exact maximum likelihood.
    """

    def __init__(self, train: pmx.Cohort, joint: bool = True) -> None:
        self.center = np.nanmean(train.values, 0)
        self.unit = np.nanstd(train.values, 0)
        self.origin = train.time.mean()
        self.span = train.time.std()
        count = len(train.features)
        self.group_count, self.group_size = (1, count) if joint else (count, 1)
        self.beta = torch.zeros(4, count, dtype=torch.float64)
        self.log_noise = torch.full((count,), -1.0, dtype=torch.float64)
        self.scale_tril = 0.5 * torch.eye(2 * self.group_size, dtype=torch.float64).repeat(
            self.group_count, 1, 1
        )
        parameters = [
            parameter.requires_grad_() for parameter in (self.beta, self.log_noise, self.scale_tril)
        ]
        data = self._build_tensors(train, get_entry_times(train))
        optimizer = torch.optim.LBFGS(
            parameters, max_iter=500, tolerance_change=1e-8, line_search_fn="strong_wolfe"
        )

        def closure():
            optimizer.zero_grad()
            loss = self._compute_posterior(*data)[0] / train.n_visits
            loss.backward()
            return loss

        optimizer.step(closure)

    def _build_tensors(self, cohort, entry):
        time, first = ((t - self.origin) / self.span for t in (cohort.time, entry[cohort.subject_index]))
        fixed = torch.tensor(np.stack([time**0, time, time**2, first], 1))
        random = torch.tensor(np.stack([time**0, time - first], 1))
        values = torch.tensor((cohort.values - self.center) / self.unit)
        return fixed, random, values, torch.tensor(cohort.subject_index)

    def _compute_posterior(self, fixed, random, values, subject):
        """Minus the log likelihood, and the posterior of the whitened random effects."""
        is_observed = ~values.isnan()
        precision = is_observed * (-2 * self.log_noise).exp()
        residual = values.nan_to_num() - fixed @ self.beta

        def sum_by_subject(rows):
            summed = rows.new_zeros(int(subject.max()) + 1, *rows.shape[1:]).index_add(0, subject, rows)
            return summed.unflatten(1, (self.group_count, self.group_size))

        gram = sum_by_subject(precision[..., None, None] * (random[:, :, None] * random[:, None])[:, None])
        score = sum_by_subject((precision * residual)[..., None] * random[:, None])
        scale_tril = self.scale_tril.tril().unflatten(1, (self.group_size, 2))
        inner = scale_tril.flatten(1, 2).mT @ (gram @ scale_tril).flatten(2, 3) + torch.eye(
            2 * self.group_size
        )
        factor = torch.linalg.cholesky(inner)
        score = torch.einsum("gfak,ngfa->ngk", scale_tril, score)[..., None]
        mean = torch.cholesky_solve(score, factor)
        squares = (precision * residual**2).sum() - (score * mean).sum()
        log_determinant = (is_observed * self.log_noise).sum() + factor.diagonal(dim1=-2, dim2=-1).log().sum()
        return squares / 2 + log_determinant, mean, factor, scale_tril

    @torch.no_grad()
    def forecast(self, history: pmx.Cohort, future: pmx.Cohort) -> tuple[np.ndarray, np.ndarray]:
        entry = get_entry_times(history)
        subject_indices = history.locate(future.subjects)
        _, effects, factor, scale_tril = self._compute_posterior(*self._build_tensors(history, entry))
        fixed, random, _, subject = self._build_tensors(future, entry[subject_indices])
        loadings = torch.einsum("ra,gfak->rgfk", random, scale_tril)
        rows = subject_indices[subject]
        mean = fixed @ self.beta + (loadings @ effects[rows]).flatten(1)
        variance = (loadings @ torch.cholesky_inverse(factor)[rows] * loadings).sum(-1).flatten(1)
        sd = (variance + (2 * self.log_noise).exp()).sqrt()
        return self.center + self.unit * mean.numpy(), self.unit * sd.numpy()
