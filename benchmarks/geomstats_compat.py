"""Makes geomstats 2.8.0 importable on Python 3.15 with current NumPy and scikit-learn."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np
from sklearn.utils import extmath

_BACKEND_MODULE = "geomstats.backend"


class _BackendFinder:
    """Adapts the importer of geomstats, which has only the `load_module` method that Python removed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == _BACKEND_MODULE else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        importer_class = sys.modules["geomstats._backend"].BackendImporter
        return importer_class(spec.name).load_module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """`create_module` returns the module complete."""


def enable_geomstats_import() -> None:
    """Call this before the first import of geomstats."""
    # geomstats imports two names that NumPy and scikit-learn have removed.
    np.trapz = np.trapezoid
    extmath.stable_cumsum = np.cumsum
    sys.meta_path.insert(0, _BackendFinder())
