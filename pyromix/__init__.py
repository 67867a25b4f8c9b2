"""Mixed-effect models with a learned geometry, and geometric statistics, on Pyro."""

import warnings

from pyromix.exceptions import ConvergenceWarning, ExtrapolationWarning
from pyromix.version import __version__

# Names load on first use, so that `pyromix --help` answers without importing torch.
lazy from pyromix import data, decoders, evaluation, geometry, models, plots, sampling, stats
lazy from pyromix.data import Cohort, read_cohort
lazy from pyromix.inference import SAEM, SVI, PublishedSAEM
lazy from pyromix.likelihoods import (
    Beta,
    Binary,
    Bounded,
    Gaussian,
    Hazard,
    LogNormal,
    NegativeBinomial,
    Ordinal,
    Outcome,
    Poisson,
    Rounded,
    StudentT,
)
lazy from pyromix.models import PLDA, GeneralizedPPCA, LongitudinalModel, RandomSlopes, Regression
lazy from pyromix.report import write_report
lazy from pyromix.results import Fit, Posterior, load, same_identity
lazy from pyromix.sampling import SubjectMetropolis

# In a notebook, importing Pyro asks for widgets that pyromix does not use.
warnings.filterwarnings("ignore", "IProgress not found")

__all__ = [
    "PLDA",
    "SAEM",
    "SVI",
    "Beta",
    "Binary",
    "Bounded",
    "Cohort",
    "ConvergenceWarning",
    "ExtrapolationWarning",
    "Fit",
    "Gaussian",
    "GeneralizedPPCA",
    "Hazard",
    "LogNormal",
    "LongitudinalModel",
    "NegativeBinomial",
    "Ordinal",
    "Outcome",
    "Poisson",
    "Posterior",
    "PublishedSAEM",
    "RandomSlopes",
    "Regression",
    "Rounded",
    "StudentT",
    "SubjectMetropolis",
    "__version__",
    "data",
    "decoders",
    "evaluation",
    "geometry",
    "load",
    "models",
    "plots",
    "read_cohort",
    "same_identity",
    "sampling",
    "stats",
    "write_report",
]
