"""Shared code of the data scripts: argument parsing, downloading, and reading R data files."""

import argparse
import tempfile
import urllib.request
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
lazy import rdata

from pyromix.data import atomic_path, write_table
from pyromix.data.io.statistical import build_r_constructors

type OutputFiles = dict[str, pd.DataFrame | dict[str, np.ndarray]]


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Build a parser with the options that every script has."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--out", type=Path, default=Path("data"), help="directory to write to (default: data)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")
    return parser


def run_script(
    parser: argparse.ArgumentParser, prepare_files: Callable[[argparse.Namespace], OutputFiles]
) -> None:
    """Write the files that `prepare_files` returns, or exit with one line that names the cause."""
    arguments = parser.parse_args()
    try:
        files = {arguments.out / name: content for name, content in prepare_files(arguments).items()}
        if not arguments.overwrite and (existing := [path for path in files if path.exists()]):
            raise FileExistsError(f"{existing[0]} exists: pass --overwrite or another --out.")
        for path, content in files.items():
            if isinstance(content, pd.DataFrame):
                write_table(content, path)
            else:
                with atomic_path(path) as temporary:
                    np.savez_compressed(temporary, **content)
            print(f"Wrote {path}")
    except (ValueError, OSError, ImportError) as error:
        raise SystemExit(f"error: {error}") from None


def run_download_script(
    description: str | None, url: str, prepare_files: Callable[[Path], OutputFiles]
) -> None:
    """Run a script that starts from one public file, downloaded unless the user has it already."""
    parser = build_parser(description)
    parser.add_argument(
        "--source", type=Path, help=f"a local copy of the source file (default: download {url})"
    )

    def prepare_from_source(arguments: argparse.Namespace) -> OutputFiles:
        if arguments.source:
            return prepare_files(arguments.source)
        with tempfile.TemporaryDirectory() as directory:
            download_path = Path(directory, PurePosixPath(url).name)
            try:
                with urllib.request.urlopen(url, timeout=60) as response:
                    download_path.write_bytes(response.read())
            except OSError as error:
                raise OSError(f"Cannot download {url} ({error}): fetch it and pass --source.") from None
            return prepare_files(download_path)

    run_script(parser, prepare_from_source)


def read_r_object(path: Path, name: str) -> Any:
    """Read the object `name` of an R data file. A data frame's matrix column becomes name_1, name_2, ..."""
    objects = rdata.read_rda(path, constructor_dict=build_r_constructors(), default_encoding="ascii")
    if name not in objects:
        raise ValueError(f"{path} has no object named {name}: check that it is the right file.")
    value = objects[name]
    return value.reset_index(drop=True) if isinstance(value, pd.DataFrame) else value
