"""`pyromix compare`: one comparison, written as a table and a plot."""

from argparse import Namespace

import pyromix as pmx
from pyromix.cli import inputs, outputs
lazy from pyromix import evaluation
lazy from pyromix.data import Cohort


def run(options: Namespace) -> None:
    table_path = options.out / "comparison.csv"
    plot_path = options.out / "comparison.png"
    outputs.check_output_paths([table_path, plot_path], options)
    if (options.landmarks is None) != (options.horizon is None):
        raise ValueError("--landmarks and --horizon need each other.")
    covariate_names = [name.strip().casefold() for name in options.covariates or []]
    if options.groups and options.groups.strip().casefold() not in covariate_names:
        options.covariates = [*(options.covariates or []), options.groups]
    result = _run_comparison(options, inputs.read_training_data(options))
    pmx.data.write_table(result.table, table_path)
    print(repr(result))
    with pmx.data.atomic_path(plot_path) as temporary:
        result.plot().savefig(temporary, dpi=130)
    print(f"\nWrote {table_path} and {plot_path}")


def _run_comparison(options: Namespace, cohort: Cohort) -> evaluation.Comparison:
    if options.subtypes:
        options.n_subtypes = max(options.subtypes)
    method = inputs.build_method(options, cohort)
    fold_options = {"n_folds": options.folds, "n_jobs": options.jobs, "seed": options.seed}
    if options.dims:
        return evaluation.choose_latent_dim(method, cohort, options.dims, **fold_options)
    if options.subtypes:
        return evaluation.choose_n_subtypes(method, cohort, options.subtypes, **fold_options)
    if options.seeds:
        return evaluation.compare_seeds(method, cohort, options.seeds, n_jobs=options.jobs)
    if options.groups:
        return evaluation.compare_groups(method, cohort, options.groups, level=options.level)
    if options.landmarks:
        times = {"landmarks": options.landmarks, "horizon": options.horizon}
        return evaluation.cross_validate_events(method, cohort, **times, **fold_options)
    if options.cross_validate:
        return evaluation.cross_validate(method, cohort, level=options.level, **fold_options)
    methods = {name: inputs.build_method(options, cohort, name) for name in ("SAEM", "SVI")}
    return evaluation.compare_methods(methods, cohort, level=options.level, **fold_options)
