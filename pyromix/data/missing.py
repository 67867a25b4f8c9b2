"""Default missing-value markers, and the codes declared with `missing=`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyromix.data.labels import as_list, as_text, find_names, normalize_name
from pyromix.data.options import CohortOptions

# "ND" and "None" are excluded: they may mean "not detected", which is a measurement.
DEFAULT_MARKERS = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "\\n"}
    | {"missing", ".", "..", "-", "--", "---", "–", "—", "?"}
)
_MAX_CODE_TO_TIME_RATIO = 4


@dataclass(frozen=True)
class MissingCodes:
    """Declared codes as text: those for every column, and those by column name."""

    shared: list[str]
    by_column: dict[str, list[str]]

    @classmethod
    def from_options(cls, options: CohortOptions) -> MissingCodes:
        """Parse `options.missing`: a code, a mapping from columns to codes, or a list of either."""
        if options.missing is None and options.like is not None:
            return cls(options.like.get("missing", []), options.like.get("missing_by_column", {}))
        codes = cls([], {})
        for entry in [options.missing] if isinstance(options.missing, Mapping) else as_list(options.missing):
            if isinstance(entry, Mapping):
                for name, values in entry.items():
                    codes.by_column.setdefault(as_text(name), []).extend(map(as_text, as_list(values)))
            else:
                codes.shared.extend(map(as_text, as_list(entry)))
        return codes

    def get_column_codes(self, names: Sequence[Any]) -> dict[Any, list[str]]:
        """Return, for each of `names`, the codes declared for that column alone."""
        codes: dict[Any, list[str]] = {name: [] for name in names}
        normalized_names = set(map(normalize_name, names))
        for key, values in self.by_column.items():
            if normalize_name(key) in normalized_names:
                codes[names[find_names(key, names)[0]]] += values
        return codes

    def get_all_codes(self, names: Sequence[Any]) -> dict[Any, list[str]]:
        """Return, for each of `names`, its own codes and the shared ones."""
        return {name: codes + self.shared for name, codes in self.get_column_codes(names).items()}


def parse_code(text: str) -> float:
    """Parse a code with either decimal mark as a number, or return NaN."""
    try:
        return float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return math.nan


def match_codes(numbers: np.ndarray, codes: Iterable[str], stored_dtype: Any = np.float64) -> np.ndarray:
    """Return a mask of the `numbers` that equal a code at the precision of `stored_dtype`."""
    exact = np.array([parse_code(code) for code in codes], dtype=float)
    exact = exact[np.isfinite(exact)]
    with np.errstate(over="ignore"):
        # Readers widen single precision to double, so a fractional code matches in either precision.
        candidates = [exact, exact.astype(stored_dtype), exact[exact % 1 != 0].astype(np.float32)]
    return np.isin(numbers, np.concatenate(candidates))


def select_time_codes(shared_codes: Iterable[str], times: np.ndarray) -> list[str]:
    """Return the shared codes that cannot be valid times, given a column's distinct `times`.

    These are text, a negative code among non-negative times, and a code several times larger than any time.
    An entry of `times` is NaN where the cell is a date or other text.
    """
    selected = []
    for code in shared_codes:
        number = parse_code(code)
        others = np.nan_to_num(times[times != number])
        is_out_of_range = others.any() and abs(number) > _MAX_CODE_TO_TIME_RATIO * np.abs(others).max()
        is_sign_outlier = others.size and number < 0 <= others.min()
        is_among_dates = others.size and np.isnan(times[times != number]).all()
        if math.isnan(number) or is_out_of_range or is_sign_outlier or is_among_dates:
            selected.append(code)
    return selected
