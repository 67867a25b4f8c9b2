"""The limits on memory and work from which batch sizes and default numbers of draws follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class ComputeBudget:
    """Limits for one device and one kind of data. Work is counted in observed values times draws."""

    # One run of the Pyro program
    pass_values: int = 1_000_000  # values times draws
    cache_values: int = 250_000  # the part of that which stays in the processor's cache
    render_values: int = 2**17  # pixels that an image decoder renders at once
    overhead_values: int = 60_000  # below this, a run costs about as much as an empty one

    # Minibatches
    minibatch_values: int = 100_000
    min_minibatch_subjects: int = 500
    max_minibatch_values: int = 1_000_000

    # Initialization, which holds its data at about 22 bytes a value
    initialization_values: int = 20_000_000
    max_initialization_values: int = 100_000_000

    # Subjects' posteriors
    mcmc_work: float = 1e9
    variational_work: float = 3e8
    pareto_work: float = 3e7
    marginal_work: float = 1e7
    chunk_values: int = 250_000  # in the subjects of one part of `Fit.personalize_in_chunks`
    stored_draws: float = 2e7  # draws times subjects

    # Population uncertainty
    preconditioner_work: float = 4e6
    information_work: float = 2.5e7  # values times draws times backward passes
    min_information_subjects: int = 400
    max_dense_parameters: int = 600
    axis_check_work: float = 4e5  # values times latent size times checked axes
    axis_check_values: int = 8_000  # in the subjects on which axes are checked
    pairing_work: float = 1.5e6  # values times latent size times parameter draws
    log_likelihood_work: float = 6e6  # likewise
    max_paired_subjects: int = 2_000  # with more training subjects, forecasts ignore the parameters' error

    # Prediction
    prediction_values: int = 4_000_000  # draws times rows times outputs, held at once
    max_prediction_draws: int = 1_000_000
    crossing_work: float = 3e7
    export_values: int = 2_000_000  # in one predictive group of the ArviZ export

    # Hard limits
    max_subjects: int = 5_000_000
    max_subject_values: int = 100_000_000
    max_forecast_values: int = 500_000_000

    # Checks of a fit
    check_values: int = 60_000  # above this, a random sample of subjects is checked
    min_check_subjects: int = 200
    check_draws: int | None = None  # posterior draws; None is the default of `Fit.personalize`
    max_check_pixels: int = 256
    jacobian_values: int = 4_000_000
    sequential_check_values: int = 12_000  # in the histories of all the forecast visits
    min_sequential_check_visits: int = 200
    sequential_check_draws: int = 160

    # Cross-validation and comparisons
    scoring_values: int = 20_000  # values whose predictive draws are held at once
    pooled_score_draws: int = 400  # replaces `check_draws` above `pooled_score_subjects`
    pooled_score_subjects: int = 500
    seed_comparison_values: int = 600_000
    pixel_scale_values: int = 10_000_000

    # Command line
    image_output_values: int = 20_000_000  # forecast pixels held at once


# Image posteriors are almost normal, so few draws describe them.
_IMAGE_LIMITS = {
    "minibatch_values": 1_000_000,
    "chunk_values": 20_000_000,
    "mcmc_work": 2e8 / 3,
    "min_information_subjects": 50,
    "max_prediction_draws": 32,
    "check_values": 1_000_000,
    "min_check_subjects": 10,
    "check_draws": 64,
    "sequential_check_values": 400_000,
    "min_sequential_check_visits": 20,
    "sequential_check_draws": 64,
    "scoring_values": 600_000,
    "pooled_score_draws": 64,
}
_CUDA_LIMITS = {
    "pass_values": 64_000_000,
    "cache_values": 64_000_000,
    "render_values": 2**26,
    "overhead_values": 4_000_000,
    "minibatch_values": 16_000_000,
    "max_minibatch_values": 16_000_000,
    "prediction_values": 64_000_000,
}
_overrides: dict[str, float] = {}


def get_budget(device: torch.device | None = None, is_image: bool = False) -> ComputeBudget:
    """The budget for tables or images on `device`, which defaults to the CPU."""
    is_cuda = device is not None and device.type == "cuda"
    limits = (_IMAGE_LIMITS if is_image else {}) | (_CUDA_LIMITS if is_cuda else {}) | _overrides
    return replace(ComputeBudget(), **limits)  # type: ignore[arg-type]


@contextmanager
def override_budget(**limits: float) -> Iterator[None]:
    """Replace fields of every `ComputeBudget` inside the context."""
    previous = dict(_overrides)
    _overrides.update(limits)
    try:
        yield
    finally:
        _overrides.clear()
        _overrides.update(previous)


def clip_count(count: float, minimum: int, maximum: int) -> int:
    """`count` rounded down, and clipped to the range from `minimum` to `maximum`."""
    return int(min(max(count, minimum), maximum))
