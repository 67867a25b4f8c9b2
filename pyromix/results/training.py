"""What a fit keeps of its training, and never saves."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor, nn

from pyromix.individual import Dataset


class FittingMethod(Protocol):
    """A SAEM or SVI object, with its unfitted model."""

    @property
    def model(self) -> nn.Module: ...


@dataclass(frozen=True)
class Training:
    """`modes` (subjects, size) are unconstrained points near each subject's mode.

    Attributes:
        pretraining_errors: The RMSE of an image decoder's pretraining, by step.
        checkpoint: The file that holds the fit until it is saved.
    """

    dataset: Dataset
    modes: Tensor
    method: FittingMethod
    pretraining_errors: Mapping[int, float]
    checkpoint: Path | None

    def delete_checkpoint(self) -> None:
        if self.checkpoint is not None:
            self.checkpoint.unlink(missing_ok=True)
