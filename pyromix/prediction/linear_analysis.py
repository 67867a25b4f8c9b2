"""The conventional analysis of a trial: a linear mixed model of one score, fitted by maximum likelihood.

Its fixed effects are an intercept, time, and arm by time. Each subject has a random intercept and slope.
"""

from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import minimize


@dataclass(frozen=True)
class LinearAnalysis:
    """The estimate of arm by time, and two standard errors of it, each times the root of the subject count.

    Attributes:
        nominal_sd: From the model's own standard error, which its test uses.
        robust_sd: From the sandwich, which gives the estimate's actual variation.
    """

    effect: float
    nominal_sd: float
    robust_sd: float


class LinearTrialData:
    """The sufficient statistics of `values` (subjects, visits), which are NaN where missing."""

    def __init__(self, values: np.ndarray, times: np.ndarray, is_treated: np.ndarray) -> None:
        observed = ~np.isnan(values)
        values = np.nan_to_num(values - np.nanmean(values))
        line = np.stack([np.ones_like(times), times / times.max()], 1)
        self.duration = times.max()
        self.value_count = observed.sum()
        self.sum_of_squares = np.square(values).sum()
        self.gram = np.einsum("sv,vi,vj->sij", observed, line, line, optimize=True)
        self.products = (values @ line)[..., None]
        self.design = np.tile(np.eye(2, 3), (len(values), 1, 1))
        self.design[:, 1, 2] = is_treated

    def fit_covariance(self) -> np.ndarray:
        """(2, 2) that of the random effects, over the noise variance."""

        def build_covariance(entries: np.ndarray) -> np.ndarray:
            factor = np.array([[entries[0], 0], entries[1:]])
            return factor @ factor.T

        result = minimize(
            lambda x: self._solve(build_covariance(x))[0], np.array([1.5, 0, 1]), method="L-BFGS-B"
        )
        return build_covariance(result.x)

    def analyze(self, covariance: np.ndarray) -> LinearAnalysis:
        """Generalized least squares, with a `covariance` from `fit_covariance`."""
        return self._solve(covariance)[1]

    def _solve(self, covariance: np.ndarray) -> tuple[float, LinearAnalysis]:
        """The profiled deviance for each value, and the analysis."""
        factor = np.eye(2) + self.gram @ covariance
        inverse = np.linalg.inv(factor)
        whitened = inverse @ self.products
        information = self.design.mT @ inverse @ self.gram @ self.design
        moments = self.design.mT @ whitened
        fixed_covariance = np.linalg.inv(information.sum(0))
        effects = fixed_covariance @ moments.sum(0)
        explained = (self.products * (covariance @ whitened)).sum() + (effects * moments.sum(0)).sum()
        variance = max(self.sum_of_squares - explained, 1e-300) / self.value_count
        deviance = np.log(variance) + np.log(np.linalg.det(factor)).sum() / self.value_count
        influences = (moments - information @ effects)[..., 0] @ fixed_covariance[2]
        sds = np.sqrt(len(factor) * np.array([variance * fixed_covariance[2, 2], influences @ influences]))
        return deviance, LinearAnalysis(effects[2, 0] / self.duration, *sds / self.duration)
