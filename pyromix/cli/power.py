"""`pyromix power`: the power of a planned trial, from a fitted natural-history model."""

from argparse import Namespace

import pyromix as pmx
from pyromix.cli import outputs

_LABELS = {
    "power": "the test of slowing",
    "linear_power": "a linear mixed model of {feature}",
    "enriched_power": "the test of slowing, enrolling only subjects with {enrichment_rule}",
}


def run(options: Namespace) -> None:
    outputs.check_table_paths([options.out], options)
    fit = pmx.load(options.model)
    design = fit.model.design
    if options.data is None and (design.covariates or design.hazard_covariates):
        raise ValueError("The model has covariates: pass --data, a cohort from which to draw them.")
    table = fit.compute_power(
        options.n_subjects,
        options.slowing,
        options.visits,
        dropout=options.dropout,
        inclusion=options.inclusion,
        covariates=options.data and pmx.read_cohort(options.data, like=design.layout).covariates,
        feature=options.feature,
        fast_fraction=options.fast_fraction,
        level=options.level,
        seed=options.seed,
    )
    pmx.data.write_table(table, options.out)
    print(f"{table.to_string(float_format='{:.3f}'.format)}\n\nSubjects for 80% power:")
    for name, count in table.attrs["required_subjects"].items():
        print(f"{count:>8,} with {_LABELS[name].format(**table.attrs)}")
    print(f"\nWrote {options.out}")
