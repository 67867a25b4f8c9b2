"""The saved format and its migrations."""

from pyromix.serialization.fit_record import FitRecord, read_fit, write_fit

__all__ = ["FitRecord", "read_fit", "write_fit"]
