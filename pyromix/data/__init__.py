"""Cohorts: their schema, file input and output, simulators and example data sets."""

from pyromix.data.cohort import Cohort, as_cohort
from pyromix.data.datasets import load_mnist, load_pbc
from pyromix.data.io.atomic import atomic_path
from pyromix.data.io.image_writer import write_images
from pyromix.data.io.table_writer import write_table
from pyromix.data.io.tables import read_table
from pyromix.data.reading import read_cohort
from pyromix.data.schema import Layout
from pyromix.data.simulation.brains import simulate_brains
from pyromix.data.simulation.images import simulate_crosses, simulate_lesions
from pyromix.data.simulation.scores import simulate_scores
from pyromix.data.simulation.subtypes import simulate_subtypes
from pyromix.data.simulation.truth import Truth
from pyromix.data.times import as_time

__all__ = [
    "Cohort",
    "Layout",
    "Truth",
    "as_cohort",
    "as_time",
    "atomic_path",
    "load_mnist",
    "load_pbc",
    "read_cohort",
    "read_table",
    "simulate_brains",
    "simulate_crosses",
    "simulate_lesions",
    "simulate_scores",
    "simulate_subtypes",
    "write_images",
    "write_table",
]
