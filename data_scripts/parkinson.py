"""Write leaspy_parkinson_simulated.csv: ten scores of 200 simulated patients with Parkinson's disease.

Credit: the example data of Leaspy 2.1.0, Clear BSD licence.
Read it with subject="ID", time="TIME".
"""

import argparse
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
from sources import OutputFiles, build_parser, run_script


def prepare_files(arguments: argparse.Namespace) -> OutputFiles:
    """Read the table from `arguments.source` or from an installed Leaspy."""
    source = arguments.source
    if source is None:
        leaspy = find_spec("leaspy")
        if leaspy is None or leaspy.origin is None:
            raise ImportError("Pass --source, or get the data with: pip install --no-deps leaspy==2.1.0")
        source = Path(leaspy.origin).parent / "datasets" / "data" / "parkinson.csv"
    return {"leaspy_parkinson_simulated.csv": pd.read_csv(source, dtype=str)}


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--source", type=Path, help="Leaspy's parkinson.csv (default: the installed one)")
    run_script(parser, prepare_files)
