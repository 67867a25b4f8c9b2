"""The hidden files through which the same `pyromix fit` command completes an interrupted run."""

import hashlib
import math
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import joblib
import numpy as np

from pyromix.data import Cohort, atomic_path
from pyromix.numerics.budget import get_budget
from pyromix.version import __version__

_MARKER_NAME = ".incomplete"
_CHECKPOINT_PREFIX = ".checkpoint-"
_TEMPORARY_PATTERN = "." + "[0-9a-f]" * 8 + "-"  # the prefix of the files of `atomic_path`
_OPTIONS_WITHOUT_EFFECT = ("data", "out", "overwrite", "checkpoint")


@dataclass(frozen=True)
class RunState:
    """The recovery files of one run in its output `directory`.

    The marker holds the run's `fingerprint` from before its first output until after its last. It authorizes
    a run with the same fingerprint, and no other, to replace those outputs.
    """

    directory: Path
    fingerprint: str

    @classmethod
    def from_inputs(cls, options: Namespace, cohort: Cohort) -> RunState:
        settings = {
            name: value for name, value in vars(options).items() if name not in _OPTIONS_WITHOUT_EFFECT
        }
        digest = hashlib.sha256(repr((__version__, sorted(settings.items()))).encode())
        for part in _iterate_contents(cohort):
            digest.update(joblib.hash(part).encode())
        return cls(options.out, digest.hexdigest()[:32])

    @property
    def default_checkpoint(self) -> Path:
        return self.directory / f"{_CHECKPOINT_PREFIX}{self.fingerprint}"

    @property
    def is_resumed(self) -> bool:
        """Whether the outputs in the directory are those of an interrupted run with this fingerprint."""
        return (
            has_marker(self.directory)
            and (self.directory / _MARKER_NAME).read_bytes() == self.fingerprint.encode()
        )

    def write_marker(self) -> None:
        with atomic_path(self.directory / _MARKER_NAME) as temporary:
            temporary.write_bytes(self.fingerprint.encode())

    def delete_temporary_files(self, output_names: Iterable[str]) -> None:
        """Delete the partial files that a killed process left."""
        for name in (*output_names, _MARKER_NAME, f"{_CHECKPOINT_PREFIX}*"):
            for path in self.directory.glob(_TEMPORARY_PATTERN + name):
                path.unlink(missing_ok=True)

    def delete_recovery_files(self) -> None:
        """Delete the default checkpoints, those of abandoned runs included, and then the marker."""
        for path in self.directory.glob(f"{_CHECKPOINT_PREFIX}{'[0-9a-f]' * len(self.fingerprint)}*"):
            path.unlink(missing_ok=True)
        delete_marker(self.directory)


def has_marker(directory: Path) -> bool:
    return (directory / _MARKER_NAME).is_file()


def delete_marker(directory: Path) -> None:
    (directory / _MARKER_NAME).unlink(missing_ok=True)


def _iterate_contents(cohort: Cohort) -> Iterator[object]:
    """All the data of `cohort`, in parts that fit in memory."""
    yield repr((cohort.layout, cohort.subjects.tolist()))
    yield from cohort.iterate_tables()
    chunk_count = min(math.ceil(cohort.size / get_budget().max_minibatch_values), cohort.n_subjects)
    for indices in np.array_split(np.arange(cohort.n_subjects), max(chunk_count, 1)):
        yield np.ascontiguousarray(cohort.subset(positions=indices).values)
