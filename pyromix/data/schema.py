"""The typed schema of a cohort. Saved models hold it as plain JSON."""

from typing import Any, NotRequired, TypedDict, cast


class PackedMask(TypedDict):
    """A boolean mask, bit-packed, zlib-compressed and base64-encoded."""

    shape: list[int]
    bits: str


class NiftiMetadata(TypedDict):
    """The NIfTI header fields that output files inherit. `qform` is None where `qform_code` is 0."""

    qform: list[list[float]] | None
    qform_code: int
    sform_code: int
    xyzt_units: int


class Layout(TypedDict):
    """The columns, shape and parsing options of a cohort, with no subject's data.

    `subject`, `time` and `image` are column names, or None for a cohort built from arrays. `slice` is
    [axis, index]. The optional keys are absent for arrays, and in files saved before the key existed.
    `event_time`, `event`, `treatment` and `group` are column names, present if the cohort has that role.
    `causes` and `censored` hold the labels of the event column, and `nonterminal` and `interval_censored`
    some of the `causes`. The first of the `arms` is the control. `scores` are measured beside images.
    """

    subject: str | None
    time: str | None
    image: str | None
    slice: list[int] | None
    time_scale: str | None
    has_subject: bool
    features: list[str] | None
    covariates: list[str]
    categorical: list[str]
    predictors: list[str]
    shape: list[int]
    channels: int
    pixel_type: str | None
    affine: list[list[float]] | None
    mask: PackedMask | None
    missing: NotRequired[list[str]]
    missing_by_column: NotRequired[dict[str, list[str]]]
    decimal: NotRequired[str | None]
    dayfirst: NotRequired[bool | None]
    wide: NotRequired[bool]
    exact_ids: NotRequired[bool]
    encoding: NotRequired[str | None]
    nifti: NotRequired[NiftiMetadata]
    formulas: NotRequired[dict[str, str]]
    event_time: NotRequired[str]
    event: NotRequired[str]
    causes: NotRequired[list[str]]
    censored: NotRequired[list[str]]
    nonterminal: NotRequired[list[str]]
    interval_censored: NotRequired[list[str]]
    treatment: NotRequired[str]
    arms: NotRequired[list[str]]
    group: NotRequired[str]
    chart: NotRequired[ChartLayout]
    scores: NotRequired[list[str]]


class ChartLayout(TypedDict):
    """For a table of normal coordinates: their `base` point and `axes`, and the layout of the `points`."""

    base: list[Any]
    axes: list[list[float]]
    points: Layout


def get_layout(like: Any) -> Layout | None:
    """Return the layout of `like`, which is a cohort, a layout or None."""
    layout = getattr(like, "layout", like)
    if layout is not None and not isinstance(layout, dict):
        raise TypeError(f"like= must be a Cohort or its layout, not a {type(like).__name__}.")
    return cast(Layout, layout) if layout else None
