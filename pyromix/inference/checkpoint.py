"""Saving a fit in progress, and resuming it."""

import hashlib
import pickle
import pkgutil
import time
import warnings
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn
lazy import joblib

from pyromix.data import atomic_path
from pyromix.design.groups import get_group_sites, set_group_sites
from pyromix.individual.dataset import CohortDataset, require_cohort
from pyromix.inference.state import FitState
from pyromix.version import __version__

_INTERVAL_SECONDS = 20.0
_TRUSTED_MODULES = ("pyromix.inference.", "pyromix.sampling.", "pyromix.numerics.", "torch.nn.modules.")
_SAVED_FIELDS = ("history", "average", "damping", "encoder", "ascent")
_BOOKKEEPING_ATTRIBUTES = frozenset(vars(PyroModule()))


def compute_fingerprint(state: FitState, model: nn.Module, settings: tuple[object, ...]) -> str:
    """A digest of the data, of the unfitted `model` but for its trainable values, and of the `settings`."""
    digest = hashlib.sha256()
    for part in chain([__version__, settings, model], state.dataset.iterate_contents()):
        digest.update(joblib.hash(_to_plain_data(part)).encode())
    return digest.hexdigest()


def _to_plain_data(value: Any) -> Any:
    """`value` in a form whose hash is the same in every process."""
    if isinstance(value, nn.Parameter) and value.requires_grad:  # a checkpoint restores its entries
        return tuple(value.shape)
    if isinstance(value, Tensor):
        return str(value.dtype), value.detach().cpu().double().numpy()
    if isinstance(value, nn.Module):
        attributes = {name: item for name, item in vars(value).items() if name not in _BOOKKEEPING_ATTRIBUTES}
        members = (value._parameters, value._buffers, value._modules)
        return type(value).__qualname__, _to_plain_data((attributes, *members))
    if isinstance(value, Mapping):
        return [(repr(key), _to_plain_data(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_to_plain_data(item) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return type(value).__qualname__, _to_plain_data(
            {f.name: getattr(value, f.name) for f in fields(value)}
        )
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, np.ndarray):
        return np.ascontiguousarray(value)
    if isinstance(value, torch.distributions.Distribution):
        return type(value).__qualname__, _to_plain_data(vars(value))
    return value


class Checkpoint:
    """A private file, one for each process: it holds every subject's state, though no ID or visit."""

    # The files of fits that this process has returned to their caller. Another fit may replace them.
    returned_paths: ClassVar[set[Path]] = set()

    def __init__(self, path: str | Path, state: FitState, fingerprint: str) -> None:
        self.path = Path(path if state.processes.size == 1 else f"{path}.{state.processes.rank}").absolute()
        self.state = state
        self.fingerprint = fingerprint
        self.last_write_time = -_INTERVAL_SECONDS

    def write_if_due(self) -> None:
        state = self.state
        is_due = time.monotonic() - self.last_write_time >= _INTERVAL_SECONDS or state.schedule.is_finished
        if not state.processes.gather(is_due)[0]:
            return
        contents = {name: getattr(state, name) for name in _SAVED_FIELDS} | {
            "fingerprint": self.fingerprint,
            "parameters": state.parameters.take_snapshot(),
            "schedule": state.schedule,
            "alignments": state.dataset.alignments.tensors,
            "group_sites": get_group_sites(state.dataset.cohort),
            "minibatches": [
                (m.laplace, m.chains, m.guide, m.center_gradient, m.round_count) for m in state.minibatches
            ],
        }
        try:
            with atomic_path(self.path) as temporary, temporary.open("wb") as file:
                temporary.chmod(0o600)
                torch.save(contents, file)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
            if not state.schedule.is_finished:
                raise OSError(f"The checkpoint could not be written to {self.path}: {error}") from error
            warnings.warn(f"The last checkpoint could not be written to {self.path}: {error}", stacklevel=2)
        self.last_write_time = time.monotonic()

    def resume(self) -> None:
        """Restore the file's state, if there is a file."""
        state = self.state
        if self.path.exists() and (saved := self._read()) is not None:
            state.parameters.restore(saved["parameters"])
            state.schedule = replace(saved["schedule"], max_iterations=state.schedule.max_iterations)
            if (sites := saved.get("group_sites")) is not None:
                dataset = require_cohort(state.dataset)
                state.dataset = CohortDataset(dataset.model, set_group_sites(dataset.cohort, sites))
            vars(state).update({name: saved[name] for name in _SAVED_FIELDS})
            state.dataset.alignments.tensors = saved["alignments"]
            for minibatch, parts in zip(state.minibatches, saved["minibatches"], strict=True):
                minibatch.laplace, minibatch.chains, minibatch.guide = parts[:3]
                minibatch.center_gradient, minibatch.round_count = parts[3:]
        Checkpoint.returned_paths.discard(self.path)
        if len(set(state.processes.gather(state.schedule.round))) > 1:
            raise ValueError(
                f"The processes' checkpoints, such as {self.path}, are out of step: delete them."
            )

    def _read(self) -> dict[str, Any] | None:
        try:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(self.path)
            trusted = [pkgutil.resolve_name(name) for name in names if name.startswith(_TRUSTED_MODULES)]
            with torch.serialization.safe_globals([kind for kind in trusted if isinstance(kind, type)]):
                saved = torch.load(self.path, self.state.parameters.tensors[0].device, weights_only=True)
        except RuntimeError, ValueError, OSError, ImportError, AttributeError, pickle.UnpicklingError:
            raise ValueError(f"{self.path} is not a checkpoint, or is damaged: give another path.") from None
        if isinstance(saved, dict) and saved.get("fingerprint") == self.fingerprint:
            return saved
        if self.path in Checkpoint.returned_paths:
            return None
        raise ValueError(
            f"{self.path} is the checkpoint of other data, settings or pyromix version: "
            "delete it, or give another path."
        )
