"""Creating a model's parameters, and scaling them to a cohort."""

from dataclasses import replace

import torch

from pyromix.data import Cohort
from pyromix.decoders import Decoder
from pyromix.design import Batch
from pyromix.models import GeneralizedPPCA, LongitudinalModel, MixedModel
from pyromix.models.config import ModelConfig


def set_up_model(model: MixedModel, config: ModelConfig, cohort: Cohort) -> Batch:
    """Build and calibrate `model` on the default device. Returns the cohort on the scale of the locations."""
    model.build(config)
    model.to(torch.get_default_device())
    _calibrate_outcomes(model, cohort)
    if isinstance(model, LongitudinalModel) and model.scores is not None and cohort.scores is not None:
        _calibrate_outcomes(model.build_score_model(), cohort.scores)
    batch = linearize_values(model, model.build_batch(cohort))
    if isinstance(model.decoder, Decoder):
        model.decoder.adapt(batch.values, batch.observed)
    output_count = model.decoder(torch.zeros(2, model.latent_dim)).numel() // 2
    if output_count != config.design.n_outputs:
        raise ValueError(
            f"The decoder gives {output_count} values for each visit, "
            f"and the data have {config.design.n_outputs}."
        )
    return batch


def linearize_values(model: MixedModel, batch: Batch) -> Batch:
    """`batch` on the scale of the locations, with each censored value at its limit."""
    if (linearized := model.measurements.outcomes.linearize(batch.values)) is not batch.values:
        batch = replace(batch, values=linearized * batch.observed)
    if (offset := model.measurements.compute_exposure_offset(batch)) is not None:
        batch = replace(batch, values=(batch.values - offset) * batch.observed)
    return replace(batch, censoring=None)


def _calibrate_outcomes(model: MixedModel, cohort: Cohort) -> None:
    outcomes = model.measurements.outcomes
    values = cohort.values.reshape(cohort.n_visits, -1)
    outcomes.check_support(values, model.design.features)
    outcomes.calibrate(values, model.config.has_shared_noise and isinstance(model, GeneralizedPPCA))
