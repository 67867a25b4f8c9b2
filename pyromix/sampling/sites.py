"""The structure of a Pyro model: which sites are latent, and to which subject each term belongs."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributions import Transform

from pyromix.numerics.autodiff import flatten_tensors
from pyromix.numerics.rng import preserve_rng_state
from pyromix.sampling.messages import (
    PLATE,
    Site,
    compute_log_prob,
    find_invalid_values,
    get_subject_plate,
    get_value_mask,
    is_deterministic,
    is_factor,
)
from pyromix.sampling.supports import get_checked_transform, get_tensor_bounds, is_identity
from pyromix.sampling.tracing import IMPUTED_SUFFIX, OBSERVED_SUFFIX, Program, SiteRecorder

_IMPUTATION_PROBE_COUNT = 8  # a discrete imputation can repeat its value by chance


@dataclass(frozen=True)
class Latent:
    """A latent site.

    Attributes:
        shape: The shape of its unconstrained value in the model.
        axis: The axis of that shape that runs over subjects.
        batch_dims: The number of its batch dimensions.
        transform: The bijection onto its support in the first run of the model.
        dtype: The type of its value.
        device: The device of its value.
        constrained_shape: The shape of its value in the model.
        is_unconstrained: Whether its support is the whole real space.
        has_constant_support: Whether `transform` holds for all values of parameters and other sites.
    """

    shape: torch.Size
    axis: int
    batch_dims: int
    transform: Transform
    dtype: torch.dtype
    device: torch.device
    constrained_shape: torch.Size
    is_unconstrained: bool
    has_constant_support: bool

    @property
    def subject_shape(self) -> tuple[int, ...]:
        """The unconstrained shape for one subject."""
        return (*self.shape[: self.axis], *self.shape[self.axis + 1 :])

    @property
    def size(self) -> int:
        """The number of unconstrained entries for one subject."""
        return torch.Size(self.subject_shape).numel()


@dataclass(frozen=True)
class Term:
    """A site's log probability.

    Attributes:
        name: The name in the `pyro.sample` statement.
        shape: The shape of the log probability.
        axis: The axis of that shape that runs over subjects, or over their rows.
        subject: Each row's subject (rows,), or None if the site lies in the plate.
        is_factor: Whether the term is not the probability of any value, as in `pyro.factor`.
        fill_masked: Whether masked entries hold values at which the gradient is undefined, such as NaN.
    """

    name: str
    shape: torch.Size
    axis: int
    subject: Tensor | None
    is_factor: bool
    fill_masked: bool

    def sum_by_subject(self, log_prob: Tensor, n_subjects: int) -> Tensor:
        """Sum `log_prob` (..., *shape) to the shape (draws, subjects)."""
        rows = log_prob.reshape(-1, *self.shape)
        if len(self.shape) > 1:
            rows = rows.movedim(self.axis + 1, 1).flatten(2).sum(2)
        if self.subject is None:
            return rows
        return rows.new_zeros(len(rows), n_subjects).index_add_(1, self.subject, rows)


@dataclass
class ModelStructure:
    """A model's sites, each under the name that effect handlers see.

    Attributes:
        n_subjects: The size of the plate.
        latents: The latent sites.
        terms: Every site that adds to the log density.
        observations: The value and the mask of each observed site and factor.
        deterministic_axes: For each deterministic or reparameterised site, its axis over subjects or None.
        unused_imputations: For each imputed site of `obs_mask=` that no term reads, a value of its shape.
    """

    n_subjects: int = 0
    latents: dict[str, Latent] = field(default_factory=dict)
    terms: dict[str, Term] = field(default_factory=dict)
    observations: dict[str, tuple[Tensor, Tensor | None]] = field(default_factory=dict)
    deterministic_axes: dict[str, int | None] = field(default_factory=dict)
    unused_imputations: dict[str, Tensor] = field(default_factory=dict)


@torch.no_grad()
def read_structure(program: Program) -> ModelStructure:
    """Run `program` and classify its sites. Raises ValueError, naming the site, for what is unsupported."""
    recorder = SiteRecorder()
    recorder.run(program)
    _check_plates(recorder)
    structure = ModelStructure()
    for statement in recorder.obs_mask_names:
        name = statement + IMPUTED_SUFFIX
        if not _is_read_by_other_terms(program, recorder, name):
            structure.unused_imputations[name] = recorder.sites[name]["value"]
    statements = {statement + OBSERVED_SUFFIX: statement for statement in recorder.obs_mask_names}
    for name, site in recorder.sites.items():
        if name in structure.unused_imputations or name in recorder.obs_mask_names:
            continue
        if is_deterministic(site):
            structure.deterministic_axes[name] = _find_subject_axis(site)
            if not is_factor(site):
                continue
        plate = get_subject_plate(site)
        if plate is not None:
            structure.n_subjects = plate.size
        if site["is_observed"]:
            structure.terms[name] = _read_term(statements.get(name, name), site)
            structure.observations[name] = (site["value"], get_value_mask(site))
        else:
            transform = get_checked_transform(name, site["fn"])
            _check_latent_in_plate(site, name.removesuffix(IMPUTED_SUFFIX) in recorder.obs_mask_names)
            structure.terms[name] = _read_term(name, site)
            structure.latents[name] = _read_latent(site, structure.terms[name], transform)
    if not structure.latents:
        raise ValueError(f"The model has no latent site in a plate named {PLATE!r}.")
    return structure


def _check_plates(recorder: SiteRecorder) -> None:
    for name, site in recorder.sites.items():
        plate = get_subject_plate(site)
        if plate is not None and not plate.vectorized:
            raise ValueError(
                f"The site {name!r} lies in a sequential plate {PLATE!r}: replace `for i in pyro.plate(...)` "
                "by `with pyro.plate(...)`, and sample all subjects in one statement."
            )
    if recorder.subsampled_plates:
        raise ValueError(
            f"The plate {recorder.subsampled_plates[0]!r} must not subsample: "
            "remove its subsample_size or subsample."
        )


def _check_latent_in_plate(site: Site, is_imputation: bool) -> None:
    if get_subject_plate(site) is not None:
        return
    if is_imputation:
        raise ValueError(
            f"The model reads the values that obs_mask= imputes at {site['name']!r}, so they are latent: "
            f"move that statement inside the plate {PLATE!r}."
        )
    raise ValueError(
        f"The latent site {site['name']!r} lies outside the plate {PLATE!r}: "
        "move it inside, or make it a PyroParam if it belongs to the population."
    )


def _is_read_by_other_terms(program: Program, recorder: SiteRecorder, name: str) -> bool:
    """Whether drawing the site `name` again changes the log probability of any other site."""
    values = {
        other: site["value"]
        for other, site in recorder.sites.items()
        if other != name and not site["is_observed"]
    }

    def compute_log_probs(sites: dict[str, Site]) -> Tensor:
        return flatten_tensors(
            compute_log_prob(site, fill_masked=site["is_observed"] and not is_factor(site))
            for other, site in sites.items()
            if other != name and (is_factor(site) or not is_deterministic(site))
        )

    expected = compute_log_probs(recorder.sites)
    with preserve_rng_state():
        for _ in range(_IMPUTATION_PROBE_COUNT):
            probe = SiteRecorder(values)
            probe.run(program)
            if not torch.allclose(compute_log_probs(probe.sites), expected, equal_nan=True):
                return True
    return False


def _read_term(name: str, site: Site) -> Term:
    factor = is_factor(site)
    mask = get_value_mask(site) if site["is_observed"] and not factor else None
    fill_masked = mask is not None and bool((find_invalid_values(site) & ~mask).any())
    shape = compute_log_prob(site, fill_masked).shape
    plate = get_subject_plate(site)
    if plate is not None:
        assert plate.dim is not None
        return Term(name, shape, len(shape) + plate.dim, None, factor, fill_masked)
    subject = site["infer"].get("subject")
    if subject is None and factor:
        raise ValueError(
            f"The factor {name!r} lies outside the plate {PLATE!r}: move it inside, with one value for each "
            "subject, or return its negative from the model's penalty() if it involves no subject."
        )
    index = None if subject is None else torch.as_tensor(subject, device=site["value"].device).long()
    if index is None or len(index) not in shape:
        raise ValueError(
            f"The observed site {name!r} must lie in the plate {PLATE!r}, "
            "or give each row's subject with infer={'subject': index}."
        )
    return Term(name, shape, shape.index(len(index)), index, factor, fill_masked)


def _read_latent(site: Site, term: Term, transform: Transform) -> Latent:
    value = site["value"]
    support = site["fn"].support
    assert support is not None
    return Latent(
        shape=torch.Size(transform.inverse_shape(value.shape)),
        axis=term.axis,
        batch_dims=len(term.shape),
        transform=transform,
        dtype=value.dtype,
        device=value.device,
        constrained_shape=value.shape,
        is_unconstrained=is_identity(transform),
        has_constant_support=not get_tensor_bounds(support),
    )


def _find_subject_axis(site: Site) -> int | None:
    """The axis of a deterministic value that runs over subjects, if the site lies in the plate."""
    plate = get_subject_plate(site)
    shape = site["value"].shape
    if plate is None or plate.dim is None or plate.size not in shape:
        return None
    axis = len(shape) - len(site["fn"].event_shape) + plate.dim
    if axis >= 0 and shape[axis] == plate.size:
        return axis
    return shape.index(plate.size)  # by default, `pyro.deterministic` declares every axis an event axis
