"""`pyromix fit`: a model, each subject's effects, and a report."""

from argparse import Namespace
from pathlib import Path

import pyromix as pmx
from pyromix.cli import inputs, outputs
lazy from pyromix.cli import recovery
lazy from pyromix.models import MixedModel
lazy from pyromix.results import Fit

FILE_NAMES = ("model.pyromix", "individuals.csv", "summary.csv", "covariate_effects.csv", "report.html")
OUTPUT_NAMES = (*FILE_NAMES, "treatment_effects.csv", "hazard_ratios.csv")


def run(options: Namespace) -> None:
    paths = [options.out / name for name in OUTPUT_NAMES]
    outputs.check_output_paths(paths, options, allow_existing=recovery.has_marker(options.out))
    if options.checkpoint and options.checkpoint.resolve() in [path.resolve() for path in paths]:
        raise ValueError(f"The results would replace {options.checkpoint}: give --checkpoint another name.")
    cohort = inputs.read_training_data(options)
    state = recovery.RunState.from_inputs(options, cohort)
    if not (options.overwrite or state.is_resumed) and any(path.exists() for path in paths):
        raise FileExistsError(
            f"{options.out} holds the results of an interrupted run with other data or settings: "
            "repeat that command to complete it, choose another --out, or pass --overwrite."
        )
    print(cohort, flush=True)
    state.delete_temporary_files(OUTPUT_NAMES)
    method = inputs.build_method(options, cohort)
    method.checkpoint = options.checkpoint or state.default_checkpoint
    fit = method.fit(cohort)

    if options.overwrite:
        # The same command needs no marker, and a marker would expose a finished run's outputs to others.
        recovery.delete_marker(options.out)
    else:
        state.write_marker()
    write_results(fit, options.out, options.level)
    if fit.converged:  # otherwise a larger --max-iterations resumes from --checkpoint
        fit.training.delete_checkpoint()
    state.delete_recovery_files()


def write_results[Model: MixedModel](fit: Fit[Model], output_directory: Path, level: float) -> None:
    """Write the model, and then the files that describe it. The fit's checkpoint is kept."""
    model_path, *derived_paths = (output_directory / name for name in OUTPUT_NAMES)
    individuals_path, summary_path, effects_path, report_path, treatment_path, hazard_path = derived_paths
    fit.save(model_path, keep_checkpoint=True)
    try:
        for path in derived_paths:  # they describe the model just replaced
            path.unlink(missing_ok=True)
        if fit.posterior.effects:
            pmx.data.write_table(fit.posterior.to_frame(level), individuals_path)
        summary = fit.summary(level)
        pmx.data.write_table(summary.rename_axis("quantity"), summary_path)
        print(f"\n{summary!r}", flush=True)
        if fit.model.design.covariates:
            effects = fit.covariate_effects(level=level)
            pmx.data.write_table(effects, effects_path)
            print(f"\n{effects.to_string(float_format='{:.3g}'.format)}")
        if fit.model.design.treatment:
            effects = fit.treatment_effects(level=level)
            pmx.data.write_table(effects.assign(horizon=effects.attrs["horizon"]), treatment_path)
            print("\nAgainst {control}, by time {horizon:.3g} after entry:".format(**effects.attrs))
            print(effects.to_string(float_format="{:.3g}".format, na_rep=""))
        if fit.model.events is not None:
            ratios = fit.compute_hazard_ratios(level)
            pmx.data.write_table(ratios, hazard_path)
            print(f"\nHazard ratios\n{ratios.to_string(float_format='{:.3g}'.format)}")
        verdict = pmx.write_report(fit, report_path, level=level)
    except Exception as error:
        raise OSError(f"The model is saved in {model_path}, but a later step failed: {error}") from error
    print(f"\n{verdict.brief()}")
    written_names = [name for name in OUTPUT_NAMES if (output_directory / name).exists()]
    print(f"\nWrote {', '.join(written_names)} in {output_directory}")
