"""Isolating computations from the caller's generators, handlers and parameter store."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch
from pyro import poutine


@contextmanager
def isolate_state(seed: int) -> Iterator[None]:
    """Run with torch's generators seeded, an empty parameter store and no validation, then restore all."""
    with (
        preserve_rng_state(),
        pyro.get_param_store().scope(),
        pyro.validation_enabled(False),
        poutine.block(),
    ):
        seed_generators(seed)
        yield


def seed_generators(*keys: int) -> None:
    """Seed torch's generators from several integers. For use inside `isolate_state`."""
    seed = keys[0] if len(keys) == 1 else hash(keys) % 2**32
    torch.random.default_generator.manual_seed(seed)
    for device in _get_cuda_devices():
        torch.cuda.default_generators[device].manual_seed(seed)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the state of torch's generators on exit."""
    with torch.random.fork_rng(_get_cuda_devices()):
        yield


def _get_cuda_devices() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
