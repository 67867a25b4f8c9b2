"""`python -m pyromix` is the `pyromix` command."""

import gc
import sys

from pyromix.cli import main


def run() -> None:
    """Run the command and exit. Garbage collection is deferred: scanning torch's objects is slow."""
    gc.set_threshold(50_000)
    status = main()
    gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    run()
