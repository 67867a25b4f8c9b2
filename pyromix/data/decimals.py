"""Number formats: decimal marks and thousands separators."""

import re
from collections.abc import Iterable

# A number such as 1,234, whose mark is either a decimal mark or a thousands separator.
AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
MONTH_DOT_YEAR = re.compile(r"(0?[1-9]|1[0-2])\.((?:19|20)\d\d)")
_SMALL_INTEGER = re.compile(r"[+-]?[1-9]\d{0,2}")
_CONVENTIONAL_DECIMAL = {",": ".", ";": ","}  # by column separator
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}\s'’]\d{{3}})+)(?:[{decimal}]\d*)?|[{decimal}]\d+)"
        r"(?:[eE][+-]?\d+)?"
    )
    for decimal, grouping in (".,", ",.")
}


def list_decimal_marks(text: str) -> list[str]:
    """Return the decimal marks under which `text` is a valid number."""
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(text)]


def parse_number(text: str, decimal: str) -> float:
    """Parse `text`, a valid number under the mark `decimal`."""
    return float(re.sub(rf"[^\deE+{decimal}-]", "", text).replace(",", "."))


def collect_decimal_marks(texts: Iterable[str]) -> set[str]:
    """Return the decimal marks implied by the `texts` that are valid under only one."""
    return {marks[0] for marks in map(list_decimal_marks, texts) if len(marks) == 1}


def infer_decimal_mark(
    mark: str, texts: list[str], table_marks: set[str], separator: str | None, previous: str | None
) -> str | None:
    """Infer the decimal mark of a column with ambiguous numbers, or return None if it is undetermined.

    Args:
        mark: The mark in the ambiguous numbers.
        texts: The column's distinct cells.
        table_marks: The decimal marks that the table's unambiguous numbers imply.
        separator: The column separator of a text file, or None.
        previous: The decimal mark of the table given as `like=`, or None.
    """
    other = "," if mark == "." else "."
    if other in collect_decimal_marks(text for text in texts if mark in text):
        return other
    implied = collect_decimal_marks(texts) or table_marks
    is_conventional = _CONVENTIONAL_DECIMAL.get(separator or "") == mark
    if previous and not implied:
        return None if mark != previous and is_conventional else previous
    if implied == {previous}:
        return previous
    if any(other in text and list_decimal_marks(text) for text in texts):
        return None
    if implied:
        return mark if implied == {mark} else None
    if separator == ",":
        return mark if is_conventional else None
    # Grouping leaves numbers below 1000 unmarked, so 1.250 beside 980 may be 1250.
    if any(map(_SMALL_INTEGER.fullmatch, texts)):
        return None
    return mark if mark == _CONVENTIONAL_DECIMAL.get(separator or "", ".") else None
