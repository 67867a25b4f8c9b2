"""Optional dependencies."""

from importlib import import_module
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an ImportError that names the `extra` which installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{package} is required: pip install {package}, or install pyromix with its extra [{extra}]."
        ) from error
