"""One self-contained page on a fit: the verdict, the curves, the individuals and the checks."""

from pyromix.report.page import write_report

__all__ = ["write_report"]
