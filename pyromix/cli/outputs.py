"""Validation of output paths, before any computation starts."""

import os
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


def check_output_paths(paths: Iterable[Path], options: Namespace, allow_existing: bool = False) -> None:
    """Raise an OSError unless each path is writable, is no input, and is new or may be replaced."""
    input_paths = [vars(options).get(name) for name in ("data", "model", "mask")]
    for path in paths:
        if path.is_dir():
            raise IsADirectoryError(
                f"{path} is a directory, where a file is to be written: choose another --out."
            )
        if path.exists():
            if any(
                isinstance(input_path, Path) and input_path.exists() and path.samefile(input_path)
                for input_path in input_paths
            ):
                raise FileExistsError(f"{path} is an input of this command: write to another path.")
            if not (options.overwrite or allow_existing):
                raise FileExistsError(f"{path} already exists: choose another --out, or pass --overwrite.")
        directory = next(parent for parent in path.absolute().parents if parent.exists())
        if not directory.is_dir():
            raise NotADirectoryError(
                f"{directory} is a file, where a directory is needed: choose another --out."
            )
        if not os.access(directory, os.W_OK | os.X_OK):
            raise PermissionError(f"{directory} cannot be written to: choose another --out.")


def check_table_paths(paths: list[Path], options: Namespace) -> None:
    for path in paths:
        if path.suffix.lower() not in TABLE_SUFFIXES:
            raise ValueError(
                f"{path} is to hold a table, so it must end in one of {', '.join(TABLE_SUFFIXES)}."
            )
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"Two results would both be written to {paths[0]}: give each its own name.")
    check_output_paths(paths, options)
