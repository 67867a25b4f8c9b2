import io
import warnings

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text

import pyromix as pmx

NAMES = [r"cost $\oops{$", "_hidden", "a$b$c"]


def fit_briefly(model, data):
    with warnings.catch_warnings(action="ignore", category=pmx.ConvergenceWarning):
        return pmx.SAEM(model, max_iterations=10).fit(data)


@pytest.fixture(scope="module")
def fit():
    scores = pmx.data.simulate_scores(20, 4, 3)[0]
    ids = [f"${i}^$" for i in scores.subject_index]
    cohort = pmx.Cohort.from_arrays(scores.values, subject=ids, time=scores.time, features=NAMES)
    return fit_briefly(pmx.LongitudinalModel(2), cohort)


@pytest.fixture(scope="module")
def posterior(fit):
    return fit.personalize(fit.training.dataset.cohort, method="mode", num_samples=50)


def get_lines(axis):
    return {line.get_label(): line.get_xydata() for line in axis.lines}


def test_curves_match_trajectory_and_parallels(fit):
    ages = [65, 70, 75]
    for column, axis in enumerate(pmx.plots.curves(fit, ages).axes):
        plotted = get_lines(axis)
        assert plotted["typical subject"][:, 1] == pytest.approx(fit.trajectory(ages).to_numpy()[:, column])
        assert plotted["source at -1 SD"][:, 1] == pytest.approx(
            fit.trajectory(ages, 1, -1).to_numpy()[:, column]
        )
        assert axis.get_ylabel() == NAMES[column]
    with pytest.raises(ValueError, match="has 1 sources"):
        pmx.plots.curves(fit, sources=2)


def test_loaded_fit_has_same_curves(fit, tmp_path):
    fit.save(tmp_path / "model.pyromix")
    first, second = (
        pmx.plots.curves(f, features="_hidden") for f in (fit, pmx.load(tmp_path / "model.pyromix"))
    )
    curve = get_lines(first.axes[0])["typical subject"]
    assert curve == pytest.approx(get_lines(second.axes[0])["typical subject"])
    assert 50 < curve[0, 0] < 70 < 74 < curve[-1, 0] < 95


def test_subject_plot_shows_measurements_and_forecast(fit, posterior):
    subject_cohort = fit.training.dataset.cohort.subset(subjects=["$3^$"])
    (axis,) = pmx.plots.subjects(posterior, ["$3^$"], horizon=2, features=["a$b$c"]).axes
    plotted = get_lines(axis)
    assert plotted["measured"] == pytest.approx(np.c_[subject_cohort.time, subject_cohort.values[:, 2]])
    assert plotted["forecast"][[0, -1], 0] == pytest.approx(subject_cohort.time[-1] + np.array([0, 2]))
    expected = posterior.predict("$3^$", subject_cohort.time[-1] + 2)["estimate"].to_numpy()[0, 2]
    assert plotted["forecast"][-1, 1] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="Unknown subject"):
        pmx.plots.subjects(posterior, ["nobody"])


def test_effects_and_convergence_plots_match_fit(fit, posterior):
    ranked = get_lines(pmx.plots.effects(posterior, "log_pace").axes[0])["estimate"][:, 1]
    assert ranked == pytest.approx(np.sort(posterior.to_frame()["log_pace"]))
    assert pmx.plots.convergence(fit).axes[0].lines[0].get_ydata() == pytest.approx(fit.history["objective"])


def test_labels_are_not_parsed_as_math_and_figures_bypass_pyplot(fit, posterior):
    for figure in (pmx.plots.curves(fit), pmx.plots.subjects(posterior, ["$3^$"])):
        assert isinstance(figure, Figure) and figure._repr_png_().startswith(b"\x89PNG")
        assert not any(text.get_parse_math() for text in figure.findobj(Text) if "$" in text.get_text())
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("options", "plotted"),
    [({"shape": (8, 10), "colour": True}, (8, 10, 3)), ({"shape": (6, 7, 5)}, (6, 7))],
    ids=["colour", "volume"],
)
def test_color_images_and_volumes_are_drawn(options, plotted):
    cohort = pmx.data.simulate_lesions(8, 3, **options)[0]
    fit = fit_briefly(pmx.GeneralizedPPCA(2, pmx.decoders.Linear()), cohort)
    coordinates = pmx.plots.curves(fit)
    assert [axis.images[0].get_array().shape for axis in coordinates.axes] == [plotted] * 10
    subjects_figure = pmx.plots.subjects(
        fit.personalize(cohort, method="mode", num_samples=4), cohort.subjects[:1]
    )
    assert [axis.images[0].get_array().shape for axis in subjects_figure.axes] == [plotted] * 6
    subjects_figure.savefig(io.BytesIO())
