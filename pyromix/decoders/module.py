"""The base class of the package's PyroModules."""

from typing import Any

import pyro
from pyro.nn import PyroModule
from torch import nn


class LocalModule(PyroModule):
    """A PyroModule that owns its weights, so that fits share nothing through Pyro's global parameter store.

    Called from a user's PyroModule, it registers them in that store, as Pyro's SVI requires.
    """

    __getattr__ = nn.Module.__getattr__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._pyro_context.active:
            pyro.module(self._pyro_name, self)
        return nn.Module.__call__(self, *args, **kwargs)
