"""The manual's figures of the Mayo Clinic PBC trial."""

from figure_tools import build_parser, save_figure

import pyromix as pmx

HELD_OUT = [11, 21, 31]


def main() -> None:
    arguments = build_parser(__doc__).parse_args()
    cohort = pmx.data.load_pbc()
    training_ids = cohort.subjects.difference(HELD_OUT)[: 40 if arguments.quick else None]
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(cohort.subset(subjects=training_ids))
    posterior = fit.personalize(cohort.subset(subjects=HELD_OUT))
    save_figure(pmx.plots.curves(fit), arguments.out, "pbc_curves")
    save_figure(pmx.plots.subjects(posterior, HELD_OUT, horizon=3), arguments.out, "pbc_subjects")
    save_figure(pmx.evaluation.check(fit).plot("vpc"), arguments.out, "pbc_vpc")


if __name__ == "__main__":
    main()
