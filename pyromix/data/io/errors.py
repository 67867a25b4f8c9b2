"""Translation of third-party parsing errors."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def translate_errors(problem: str, remedy: str) -> Iterator[None]:
    """Re-raise a library's error for a corrupt file as a ValueError: `problem`, its cause and `remedy`."""
    try:
        yield
    except MemoryError, PermissionError, ImportError:
        raise
    except Exception as error:  # Each library has its own exception types.
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{problem} ({cause}): {remedy}.") from error


def translate_table_errors(path: object) -> AbstractContextManager[None]:
    """Apply `translate_errors` with the message for the table file `path`."""
    return translate_errors(f"{path} is damaged or not in the format that its suffix names", "save it again")
