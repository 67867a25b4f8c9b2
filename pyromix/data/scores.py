"""Conversion between a cohort of images with scores, and the table of those scores."""

from dataclasses import replace
from typing import cast

import numpy as np

from pyromix.data.fields import CohortFields
from pyromix.data.labels import find_names
from pyromix.data.schema import Layout

_IMAGE_KEYS = ("image", "slice", "pixel_type", "affine", "mask")


def select_scores[Fields: CohortFields](fields: Fields) -> Fields:
    """The table of scores, with the same subjects and visits."""
    assert fields._scores is not None
    names = fields.layout["scores"]
    kept = {key: value for key, value in fields.layout.items() if key not in ("scores", "nifti")}
    layout = kept | dict.fromkeys(_IMAGE_KEYS) | {"features": names, "shape": [len(names)], "channels": 0}
    return replace(
        fields,
        _source=fields._scores,
        _scores=None,
        features=tuple(names),
        channels=0,
        affine=None,
        mask=None,
        layout=cast(Layout, layout),
    )


def match_scores[Fields: CohortFields](fields: Fields, fitted: Layout) -> Fields:
    """Images, scores or both, with the `fitted` scores in their order. What is absent becomes missing."""
    names = fitted.get("scores")
    visit_count = len(fields.subject_index)
    if names is None:
        return fields if fields._scores is None else replace(fields, _scores=None)
    if fields.features is not None:
        if fields.censoring is not None:
            raise ValueError("Scores beside images cannot be censored, as <0.5 is: give numbers.")
        inherited = {key: fitted.get(key) for key in (*_IMAGE_KEYS, "features", "shape", "channels")}
        fields = replace(
            fields,
            _source=np.broadcast_to(np.float32(np.nan), (visit_count, *fitted["shape"])),
            _scores=np.asarray(fields._source),
            features=None,
            channels=fitted["channels"],
            layout=cast(Layout, {**fields.layout, **inherited, "scores": list(fields.features)}),
        )
    if fields._scores is None:
        scores = np.full((visit_count, len(names)), np.nan)
    else:
        scores = fields._scores[:, find_names(names, fields.layout["scores"], "score")]
    return replace(fields, _scores=scores, layout={**fields.layout, "scores": names})
