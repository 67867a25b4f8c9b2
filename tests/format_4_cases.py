"""The models behind the files of format 4. Run as a script, it writes those that do not exist."""

import json
from pathlib import Path

import numpy as np

import pyromix as pmx

FORMATS = Path(__file__).parent / "results" / "formats"
SUBJECT_COUNT = 30
RECORDED_ROWS = 8  # the visits of the first two subjects


def build_cases():
    """By name, a model and the arguments of `Cohort.from_arrays`."""
    rng = np.random.default_rng(0)
    table = pmx.data.simulate_scores(SUBJECT_COUNT, 4, 2)[0]
    index = table.subject_index
    visits = {"subject": index, "time": table.time}
    scores = {"values": table.values, **visits}
    sex = {"covariates": {"sex": index % 2}}
    events = {"event_time": table.time[3::4].repeat(4) + 0.5, "event": index % 3}
    counts = np.c_[table.values[:, 0].round().clip(0, 28), rng.poisson(2, len(index))]
    outcomes = {"feature_1": pmx.Rounded(0, 28), "feature_2": pmx.NegativeBinomial()}
    lesions = pmx.data.simulate_lesions(SUBJECT_COUNT, 4, shape=(8, 8))[0]
    images = {"values": lesions.values, "subject": index, "time": lesions.time}
    space = pmx.geometry.Sphere(2)
    offsets = space.from_coordinates(space.origin, (table.values - table.values.mean(0)) / 50)
    return {
        "trial": (pmx.LongitudinalModel(), scores | sex | events | {"treatment": index // 2 % 2}),
        "groups": (
            pmx.LongitudinalModel(outcomes=outcomes),
            visits | {"values": counts, "group": index // 3},
        ),
        "subtypes": (pmx.RandomSlopes(2, pmx.decoders.Linear(), n_subtypes=2), scores),
        "linear": (pmx.RandomSlopes(2, pmx.decoders.Linear()), scores | sex),
        "scans": (pmx.LongitudinalModel(2), images | sex | {"scores": table.values}),
        "sphere": (pmx.LongitudinalModel(space=space), visits | {"values": space.exp(space.origin, offsets)}),
    }


def compute_results(fit, visits):
    """What a saved model must keep giving."""
    cohort = pmx.Cohort.from_arrays(**visits)
    posterior = fit.personalize(cohort, method="mode", fixed_population=True)
    forecast = posterior.predict(time=max(visits["time"]))
    summary = fit.summary()
    return {
        "estimates": summary["estimate"].to_dict(),
        "errors": summary["se"].to_dict(),
        **{name: forecast[name].to_numpy().ravel().tolist() for name in ("estimate", "lower", "upper")},
    }


def select_rows(value):
    if isinstance(value, dict):
        return {name: select_rows(entry) for name, entry in value.items()}
    return np.asarray(value)[:RECORDED_ROWS].tolist()


if __name__ == "__main__":
    for name, (model, arrays) in build_cases().items():
        if not (path := FORMATS / f"4_{name}.pyromix").exists():
            fit = pmx.SAEM(model, max_iterations=100).fit(pmx.Cohort.from_arrays(**arrays))
            fit.save(path)
            recorded = select_rows(arrays)
            if "treatment" in recorded:  # a cohort needs its control arm
                recorded["treatment"] = [0] * 4 + [1] * 4
            record = {"visits": recorded, **compute_results(pmx.load(path), recorded)}
            path.with_suffix(".json").write_text(json.dumps(record) + "\n")
