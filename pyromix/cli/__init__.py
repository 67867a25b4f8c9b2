"""The `pyromix` command. Nothing heavy is imported until a command needs it."""

import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from typing import Any, TextIO

from pyromix.cli.arguments import build_parser, format_cli_message

_EXPECTED_ERRORS = (ValueError, TypeError, OSError, ImportError, ArithmeticError, MemoryError)


class _PipeSafeStream:
    """A text stream that discards its output once the reader has closed the pipe.

    The command then finishes and writes its files, as `pyromix demo | head` should.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()  # so that nothing is left to fail when the interpreter exits
        except BrokenPipeError:
            with open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())
        return len(text)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. An error is one line on standard error."""
    stdout: Any = sys.stdout and _PipeSafeStream(sys.stdout)
    stderr: Any = sys.stderr and _PipeSafeStream(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr), warnings.catch_warnings():
        options = build_parser().parse_args(argv)
        warnings.showwarning = _show_warning
        try:
            import_module(f"pyromix.cli.{options.command}").run(options)
        except KeyboardInterrupt:
            print("pyromix: interrupted", file=sys.stderr)
            return 130
        except Exception as error:
            prefix = "" if isinstance(error, _EXPECTED_ERRORS) and str(error) else f"{type(error).__name__}: "
            print(f"pyromix: error: {prefix}{format_cli_message(error)}", file=sys.stderr)
            return 1
    return 0


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"pyromix: warning: {format_cli_message(message)}", file=sys.stderr)
