"""The linear mixed model with normal noise, whose likelihood follows from each subject's cross-products."""

import math
from collections.abc import Callable

import numpy as np
import torch
lazy from scipy.optimize import minimize

from pyromix.decoders import Linear
from pyromix.design import Batch
from pyromix.inference.state import FitState
from pyromix.likelihoods import Gaussian
from pyromix.models import RandomSlopes
from pyromix.numerics.autodiff import assign_flat_values, flatten_tensors
from pyromix.sampling import SubjectGaussian
from pyromix.uncertainty import ParameterCovariance
from pyromix.uncertainty.low_rank_covariance import MIN_INFORMATION

# With as many dimensions as features, the decoder's parameters repeat these.
_NAMES = ["origin", "coefficients", "covariate_slopes", "log_cholesky", "observations.measurements.log_noise"]
_MAX_EFFECT_VALUES = 20_000_000  # subjects times the squared number of random effects
_DIFFERENCE_STEP = 1e-5
_MAX_GRADIENT = 1e-2  # for each subject, at convergence
_LOG_SD_LIMIT = 15.0


def is_linear_normal(state: FitState) -> bool:
    model, cohort = state.dataset.model, state.dataset.cohort
    if type(model) is not RandomSlopes or type(model.decoder) is not Linear or cohort is None:
        return False
    return (
        model.latent_dim == len(model.design.features)
        and all(type(outcome) is Gaussian for outcome in model.config.outcomes)
        and len(model.observations) == 1
        and model.subtypes is model.groups is cohort.censoring is None
        and cohort.n_subjects * model.log_cholesky.numel() <= _MAX_EFFECT_VALUES
    )


class LinearNormalLikelihood:
    """The marginal log likelihood, as a function of the flattened parameters `_NAMES`.

    Indices: subject i, feature f, random terms a and b, regressors p and q, latent dimensions d and e.
    """

    def __init__(self, model: RandomSlopes, batches: list[Batch]) -> None:
        assert isinstance(model.decoder, Linear)
        self.loadings = model.decoder.loadings.double().numpy(force=True)
        self.random = model.random_indices
        self.floor_variance = model.measurements.noise_floor.double().numpy(force=True) ** 2
        self.log_jacobian = sum(float(batch.log_jacobian.double().sum()) for batch in batches)
        self.counts = sum(batch.observed.sum(0).double().numpy(force=True) for batch in batches)
        totals, by_subject = [], []
        for batch in batches:
            terms = model.build_term_matrix(batch)
            covariates = batch.covariates[batch.subject]
            trends = covariates * terms[:, 1:2] if len(model.covariate_slopes) else terms[:, :0]
            regressors = torch.cat([terms, covariates, trends], 1)[:, None].expand(-1, model.latent_dim, -1)
            columns = torch.cat([regressors, (batch.values - model.decoder.offset)[..., None]], -1).double()
            columns = columns * batch.observed[..., None]
            totals.append(torch.einsum("rfp,rfq->fpq", columns, columns))
            by_subject.append(batch.sum_by_subject(columns[..., self.random, None] * columns[..., None, :]))
        self.total = torch.stack(totals).sum(0).numpy(force=True)  # (f, p + 1, p + 1), the values last
        self.cross = torch.cat(by_subject).numpy(force=True)  # (i, f, a, p + 1)
        self.size = len(self.random) * model.latent_dim
        outer = np.einsum("ifab,df,ef->fiadbe", self.cross[..., self.random], self.loadings, self.loadings)
        self.grams = outer.reshape(model.latent_dim, -1)  # (f, i size size)

    def evaluate(self, values: np.ndarray) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
        """The log likelihood, its gradient, and the means and covariances of the subjects' deviations."""
        size, feature_count = self.size, len(self.loadings)
        fixed, log_cholesky, log_noise = np.split(values, [-feature_count - size**2, -feature_count])
        log_cholesky = log_cholesky.reshape(size, size)
        scales = np.exp(log_cholesky.diagonal().clip(-_LOG_SD_LIMIT, _LOG_SD_LIMIT))
        factor = np.tril(log_cholesky, -1) + np.diag(scales)
        own_variance = np.exp(2 * log_noise.clip(-_LOG_SD_LIMIT, _LOG_SD_LIMIT))
        weights = 1 / (own_variance + self.floor_variance)
        contrast = np.vstack([-fixed.reshape(-1, feature_count) @ self.loadings, np.ones(feature_count)])

        products = np.einsum("fpq,qf->pf", self.total, contrast)  # of each column with the residuals
        projections = np.einsum("ifap,pf->iaf", self.cross, contrast)
        gram = (weights @ self.grams).reshape(-1, size, size)
        scores = (projections @ (self.loadings * weights).T).reshape(-1, size, 1)
        precision = np.eye(size) + factor.T @ gram @ factor
        inverse = np.linalg.inv(precision)
        whitened = inverse @ (factor.T @ scores)
        means, covariances = factor @ whitened, factor @ inverse @ factor.T
        squares = (products * contrast).sum(0)
        deviance = weights @ squares - (scores * means).sum() + np.linalg.slogdet(precision)[1].sum()
        log_likelihood = self.log_jacobian - (deviance + self.counts @ np.log(2 * math.pi / weights)) / 2

        # By Fisher's identity, the gradient is the posterior mean of that with the effects known.
        by_feature = means.reshape(len(means), -1, feature_count) @ self.loadings
        explained = np.einsum("ifap,iaf->pf", self.cross, by_feature)
        in_fixed = ((products - explained)[:-1] * weights) @ self.loadings.T
        in_factor = ((scores - gram @ means) @ whitened.mT - gram @ factor @ inverse).sum(0)
        in_factor = np.tril(in_factor, -1) + np.diag(in_factor.diagonal() * scales)
        second_moments = self.grams @ (covariances + means @ means.mT).ravel()
        expected_squares = squares - 2 * (explained * contrast).sum(0) + second_moments
        in_noise = (weights * expected_squares - self.counts) * own_variance * weights
        gradient = np.concatenate([in_fixed.ravel(), in_factor.ravel(), in_noise])
        return log_likelihood, gradient, means[..., 0], covariances

    def invert_information(self, values: np.ndarray) -> np.ndarray:
        """A factor of the inverse observed information, from differences of the gradient."""
        gradient = self.evaluate(values)[1]
        size, feature_count = self.size, len(self.loadings)
        is_used = np.ones(len(values), bool)
        is_used[-feature_count - size**2 : -feature_count] = np.tri(size, dtype=bool).ravel()
        steps = _DIFFERENCE_STEP * np.eye(len(values))[is_used]
        rows = np.stack([gradient - self.evaluate(values + step)[1] for step in steps])[:, is_used]
        eigenvalues, vectors = np.linalg.eigh((rows + rows.T) / (2 * _DIFFERENCE_STEP))
        factor = np.zeros((len(values), len(steps)))
        factor[is_used] = vectors / np.sqrt(eigenvalues.clip(min=0) + MIN_INFORMATION)
        return factor


def maximize_linear_normal(state: FitState, record: Callable[[float], None]) -> ParameterCovariance:
    """Run L-BFGS and finish the schedule. `record` gets the log likelihood at the start and at the end."""
    dataset, schedule = state.dataset, state.schedule
    model, cohort = dataset.model, dataset.cohort
    assert isinstance(model, RandomSlopes) and cohort is not None
    parts = np.array_split(np.arange(cohort.n_subjects), len(state.minibatches))
    batches = [model.build_batch(cohort.subset(positions=indices)) for indices in parts]
    likelihood = LinearNormalLikelihood(model, batches)
    parameters = [model.get_parameter(name) for name in _NAMES]
    start = flatten_tensors(parameters).double().numpy(force=True)
    record(likelihood.evaluate(start)[0])

    def compute_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        log_likelihood, gradient, *_ = likelihood.evaluate(values)
        return -log_likelihood / cohort.n_subjects, -gradient / cohort.n_subjects

    options = {"maxiter": schedule.max_iterations, "maxcor": 40, "ftol": 1e-12, "gtol": 1e-6}
    result = minimize(compute_loss, start, method="L-BFGS-B", jac=True, options=options)
    assign_flat_values(parameters, model.to_tensor(result.x))
    log_likelihood, _, deviations, covariances = likelihood.evaluate(result.x)
    schedule.iteration = result.nit
    schedule.converged = bool(np.abs(result.jac).max() < _MAX_GRADIENT)
    record(log_likelihood)
    means = model.to_tensor(deviations) + torch.cat([model.compute_random_means(b, {}) for b in batches])
    for minibatch in state.minibatches:
        covariance = covariances[minibatch.indices] + 1e-12 * np.eye(likelihood.size)
        minibatch.laplace = SubjectGaussian.from_covariance(
            means[minibatch.indices.tolist()], torch.tensor(covariance, device=model.device)
        )
    names = [name for name, parameter in zip(_NAMES, parameters, strict=True) if parameter.numel()]
    return ParameterCovariance(names, torch.tensor(likelihood.invert_information(result.x)).float(), [])
