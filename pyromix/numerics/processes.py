"""Sharing work between the processes of `torchrun`."""

import atexit
import os
from dataclasses import dataclass

import torch
import torch.distributed as distributed
from torch import Tensor


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank among those that share a fit. In a group of one, every method is the identity."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device | None) -> ProcessGroup:
        """The default process group, initialized here if `torchrun` launched this process."""
        if not distributed.is_available():
            return cls()
        if distributed.is_torchelastic_launched():
            if device is not None and device.type == "cuda":
                local_index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
                torch.cuda.set_device(local_index if device.index is None else device.index)
            if not distributed.is_initialized():
                # Gloo reduces CPU and CUDA tensors alike, and lets processes share a GPU.
                distributed.init_process_group("gloo")
                atexit.register(_destroy_process_group)
        return (
            cls(distributed.get_rank(), distributed.get_world_size())
            if distributed.is_initialized()
            else cls()
        )

    def compute_mean(self, values: Tensor) -> Tensor:
        if self.size > 1:
            values = values / self.size
            distributed.all_reduce(values)
        return values

    def gather[T](self, item: T) -> list[T]:
        """Every process's `item`, in order of rank."""
        items = [item] * self.size
        if self.size > 1:
            distributed.all_gather_object(items, item)
        return items


def _destroy_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
