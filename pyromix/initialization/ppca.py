"""The initialization of `GeneralizedPPCA` and `PLDA`, from probabilistic PCA."""

from torch import Tensor

from pyromix.decoders import Decoder, Linear
from pyromix.design import Batch
from pyromix.initialization.pretraining import SourceLatents, pretrain_decoder
from pyromix.initialization.principal_components import compute_principal_components
from pyromix.initialization.result import Initialization
from pyromix.initialization.variance_parameters import fit_variance_parameters
from pyromix.likelihoods.session_residuals import SessionResiduals
from pyromix.models import GeneralizedPPCA
from pyromix.numerics.pca import fit_probabilistic_pca


def needs_pretraining(model: GeneralizedPPCA) -> bool:
    """The linear decoder starts at its optimum, and EM itself moves the sources of a table under `MLP`."""
    is_table_network = isinstance(model.decoder, Linear) and not model.design.is_image
    return not is_table_network and type(model.decoder) is not Linear


def initialize_sources(model: GeneralizedPPCA, batch: Batch) -> SourceLatents:
    """Start from the linear model, and return its standardized scores for pretraining."""
    scores = _initialize_linear(model, batch)
    return SourceLatents(batch, scores / scores.std(0).clamp(min=1e-6))


def _initialize_linear(model: GeneralizedPPCA, batch: Batch) -> Tensor:
    means = batch.mean_by_subject(batch.values, batch.observed)
    linear = fit_probabilistic_pca(means, batch.sum_by_subject(batch.observed) > 0, model.latent_dim)
    model.measurements.initialize(linear.noise)
    if isinstance(model.decoder, Decoder):
        model.decoder.initialize(linear.offset, linear.loadings)
    return linear.scores


def initialize_ppca(model: GeneralizedPPCA, batch: Batch, training_length: float) -> Initialization:
    if needs_pretraining(model):
        latents = initialize_sources(model, batch)
        errors = pretrain_decoder(model, latents, lambda progress: progress > training_length)
        result = Initialization({"sources": latents.sources.compute_means()}, True, errors)
        fit_variance_parameters(model, batch, result.latents)
    else:
        result = Initialization({"sources": _initialize_linear(model, batch)})
    if isinstance(sessions := model.measurements.residuals, SessionResiduals):
        within = batch.center_by_subject(batch.values, batch.observed) * batch.observed
        loadings = 0.7 * compute_principal_components(within, len(sessions.loadings))[1]
        model.measurements.initialize((within.square().mean(0) - loadings.square().sum(0)).sqrt())
        sessions.loadings.copy_(loadings / model.measurements.own_noise)
    return result
