"""The administrative columns of REDCap exports, with raw or labelled headers."""

import re
from collections.abc import Iterable
from typing import Any

from pyromix.data.labels import normalize_name

_STRUCTURE_COLUMN = re.compile(
    r"redcap_(event_name|repeat_instrument|repeat_instance|data_access_group|survey_identifier)"
    r"|event name|repeat instrument|repeat instance|data access group|survey identifier"
)
_FORM_STATUS_COLUMN = re.compile(r".+_(complete|timestamp)|complete\?|survey timestamp")


def is_redcap_export(column_names: Iterable[Any]) -> bool:
    """Return whether any column is one that REDCap adds to a longitudinal export."""
    return any(_STRUCTURE_COLUMN.fullmatch(normalize_name(name)) for name in column_names)


def is_administrative_column(name: Any) -> bool:
    """Return whether the column `name` of a REDCap export holds no measurement."""
    normalized = normalize_name(name)
    return bool(_STRUCTURE_COLUMN.fullmatch(normalized) or _FORM_STATUS_COLUMN.fullmatch(normalized))
