"""Contrasts between groups of images, against a planted patch."""

import numpy as np
import pytest

import pyromix as pmx

PATCH = np.zeros((24, 24), bool)
PATCH[6:9, 8:11] = True


def simulate_groups(seed, shift=0.0, trend=0.0):
    cohort = pmx.data.simulate_brains(60, 3, shape=(24, 24), seed=seed)[0]
    is_case = cohort.subject_index % 2
    effect = is_case * (shift + trend * (cohort.time - np.repeat(cohort.time[::3], 3)))
    return pmx.Cohort.from_arrays(
        cohort.values + effect[:, None, None] * PATCH,
        subject=cohort.subject_index,
        time=cohort.time,
        covariates={"group": np.array(["control", "case"])[is_case]},
    )


def compute_map(fit, time=75, **options):
    return fit.contrast(time, {"group": "case"}, {"group": "control"}, **options).isel(row=0)


def find_significant(contrast):
    return ((contrast["lower"] > 0) | (contrast["upper"] < 0)).to_numpy()


@pytest.mark.parametrize("latent_dim", [None, 9])
def test_planted_patch_is_found_and_nothing_else(latent_dim, tmp_path):
    pmx.SAEM(pmx.LongitudinalModel(latent_dim)).fit(simulate_groups(0, shift=-0.08)).save(tmp_path / "model")
    contrast = compute_map(pmx.load(tmp_path / "model"), simultaneous=True)
    assert contrast["estimate"].to_numpy()[PATCH].mean() == pytest.approx(-0.08, rel=0.2)
    assert find_significant(contrast)[PATCH].mean() > 0.6
    assert not find_significant(contrast)[~PATCH].any()


def test_growing_patch_is_found_late_and_pointwise_intervals_keep_their_level():
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(simulate_groups(1, trend=-0.02))
    early, late = compute_map(fit, 72), compute_map(fit, 79)
    assert late["estimate"].to_numpy()[PATCH].mean() < early["estimate"].to_numpy()[PATCH].mean() - 0.05
    assert 0.01 < find_significant(late)[~PATCH].mean() < 0.12


def simulate_sites(sites, edit=lambda values, site: values):
    cohort = pmx.data.simulate_lesions(len(sites), 3, shape=(12, 12), seed=2)[0]
    anatomy = np.random.default_rng(0).normal(0, 0.05, (len(sites), 12, 12))
    site = np.array(sites).repeat(3)
    values = edit(cohort.values + anatomy.repeat(3, 0), site)
    visits = {"subject": cohort.subject_index, "time": cohort.time, "covariates": {"site": site}}
    return pmx.SAEM(pmx.LongitudinalModel()).fit(pmx.Cohort.from_arrays(values, **visits)), anatomy


def test_category_of_one_subject_discloses_nothing_and_has_a_wide_interval():
    fit, anatomy = simulate_sites([*"AB" * 15, "C"])
    rare, common = (fit.contrast(60, {"site": site}, {"site": "A"}) for site in "CB")
    assert abs(np.corrcoef(rare["estimate"].to_numpy().ravel(), anatomy[-1].ravel())[0, 1]) < 0.4
    assert rare["se"].median() > 10 * common["se"].median()


def test_intervals_cover_in_pixels_that_most_of_one_group_lack():
    def edit(values, site):
        values[site == "B", :2] += 0.3
        values[np.flatnonzero(site == "B")[:42], :2] = np.nan
        return values

    fit, _ = simulate_sites([*"AB" * 20], edit)
    contrast = fit.contrast(60, {"site": "B"}, {"site": "A"}).isel(row=0)
    assert ((contrast["lower"] < 0.3) & (contrast["upper"] > 0.3))[:2].mean() > 0.9
    assert contrast["se"][2:].median() < 0.03


def test_contrast_includes_the_difference_stored_in_training_positions():
    cohort = pmx.data.simulate_brains(80, 4, shape=(32, 32), seed=21)[0]
    is_case = cohort.subject_index % 2 == 1
    values = cohort.values.copy()
    values[is_case, 9:12, 11:14] -= 0.08
    visits = {"subject": cohort.subject_index, "time": cohort.time}
    cohort = pmx.Cohort.from_arrays(
        values, **visits, covariates={"group": np.where(is_case, "case", "control")}
    )
    estimate = compute_map(pmx.SAEM(pmx.LongitudinalModel(), seed=21).fit(cohort))["estimate"].to_numpy()
    sample_difference = values[is_case].mean(0) - values[~is_case].mean(0)
    assert estimate[9:12, 11:14].mean() == pytest.approx(sample_difference[9:12, 11:14].mean(), rel=0.1)
