"""The container: a safetensors file whose header holds a JSON description, a format number and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pyromix.data import atomic_path
from pyromix.version import __version__

FORMAT = 4

type Json = dict[str, Any]


@dataclass
class Contents:
    """A file's contents. Migrations change them in place."""

    format: int
    description: Json
    tensors: dict[str, Tensor]


def write_container(path: str | Path, description: Json, tensors: Mapping[str, Tensor]) -> None:
    copies = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    text = json.dumps(description, default=lambda number: number.item())
    header = {
        "pyromix_format": str(FORMAT),
        "pyromix_version": __version__,
        "description": text,
        "sha256": _compute_digest(text, copies),
    }
    try:
        with atomic_path(path) as temporary:
            temporary.write_bytes(safetensors.torch.save(copies, header))
    except OSError as error:
        raise type(error)(f"The model could not be written to {path}: {error}") from error


def read_container(path: Path) -> Contents:
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError:
        raise ValueError(f"{path} is not a pyromix model, or is damaged or cut short.") from None
    if not header.get("pyromix_format", "").isdigit():
        raise ValueError(f"{path} is not a pyromix model: it has no pyromix format number.")
    if (number := int(header["pyromix_format"])) > FORMAT:
        raise ValueError(
            f"{path} has format {number}, from a newer pyromix; "
            f"this version reads up to format {FORMAT}: upgrade pyromix."
        )
    if header.get("sha256") != _compute_digest(header.get("description", ""), tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    return Contents(number, json.loads(header["description"]), tensors)


def _compute_digest(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        if tensors[name].numel():
            digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
