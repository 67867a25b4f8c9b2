"""Reading of text files, plain or compressed."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
lazy import bz2
lazy import gzip
lazy import lzma
lazy import zipfile
lazy from compression import zstd

from pyromix.data.io.errors import translate_table_errors

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
MAX_TEXT_BYTES = 2**31  # after decompression


def read_text(path: Path, encoding: str) -> str:
    """Decompress and decode `path`, with universal newlines."""
    with translate_table_errors(path), _open_binary(path) as stream:
        stream.seek(MAX_TEXT_BYTES)  # decompresses without storing
        is_too_large = bool(stream.read(1))
        stream.seek(0)
        content = b"" if is_too_large else stream.read()
    if is_too_large:
        raise ValueError(
            f"{path} holds more than the limit of {MAX_TEXT_BYTES / 1e9:.2g} GB of text: save it as .parquet."
        )
    return io.TextIOWrapper(io.BytesIO(content), encoding).read()


@contextmanager
def _open_binary(path: Path) -> Iterator[Any]:
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/")]
            names = [name for name in names if not name.startswith("__MACOSX/")]
            if len(names) != 1:
                raise ValueError(f"it must hold one table, and holds {len(names)} files")
            with archive.open(names[0]) as stream:
                yield stream
    else:
        module: Any = {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(suffix, io)
        with (zstd if suffix == ".zst" else module).open(path, "rb") as stream:
            yield stream
