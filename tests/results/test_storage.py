"""The saved format."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import xarray as xr
from reference_models import Orange

import pyromix as pmx

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture(scope="module")
def private():
    frame = pmx.data.simulate_scores(40, 4, 2, pace_effect=0.2)[0].to_frame()
    frame = frame.set_axis(["ID", "age", "group", "a", "b"], axis=1).assign(
        ID=lambda t: "patient-" + t["ID"].astype(str)
    )
    cohort = pmx.Cohort.from_frame(frame, subject="ID", time="age", covariates=["group"])
    return cohort, pmx.SAEM(pmx.LongitudinalModel(), tolerance=0.01).fit(cohort)


@pytest.fixture
def saved(private, tmp_path):
    private[1].save(tmp_path / "model.pyromix")
    return tmp_path / "model.pyromix"


def test_a_reloaded_model_predicts_the_same(private, saved):
    (cohort, fit), loaded = private, pmx.load(saved)
    forecasts = [each.personalize(cohort, num_samples=20).predict(time=[75]) for each in (fit, loaded)]
    xr.testing.assert_identical(*forecasts)
    xr.testing.assert_identical(fit.predict([70, 75]), loaded.predict([70, 75]))
    assert repr(loaded.summary()) == repr(fit.summary())
    pd.testing.assert_frame_equal(loaded.history, fit.history)


def test_the_file_holds_no_subject(private, saved):
    content = saved.read_bytes()
    assert b"patient-" not in content
    assert not any(repr(float(time)).encode() in content for time in private[0].time)
    assert not any({40, 160} & set(tensor.shape) for tensor in safetensors.torch.load(content).values())
    with pytest.raises(ValueError, match="personalize"):
        _ = pmx.load(saved).posterior


def test_your_own_model_and_decoder_come_back_through_an_instance(private, tmp_path):
    def with_decoder():
        layers = torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
        return pmx.LongitudinalModel(2, torch.nn.Sequential(*layers))

    for make, args in ((Orange, Orange.data()), (with_decoder, private[:1])):
        fit = pmx.SAEM(make(), tolerance=1.0).fit(*args)
        fit.save(tmp_path / "own")
        with pytest.raises(ValueError, match="model=instance"):
            pmx.load(tmp_path / "own")
        frames = [
            each.personalize(*args, method="mode").to_frame()
            for each in (fit, pmx.load(tmp_path / "own", make()))
        ]
        pd.testing.assert_frame_equal(*frames)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[: len(content) // 2], "damaged or cut short"),
        (lambda content: content[:-3] + bytes([content[-3] ^ 1]) + content[-2:], "checksum"),
        (lambda content: b"ID,age\n1,70\n", "not a pyromix model"),
        (lambda content: b"", "not a pyromix model"),
        (lambda content: safetensors.torch.save({"w": torch.zeros(1)}), "not a pyromix model"),
        (
            lambda content: content.replace(b'"pyromix_format":"4"', b'"pyromix_format":"9"'),
            "upgrade pyromix",
        ),
    ],
)
def test_a_damaged_foreign_or_newer_file_is_named(saved, spoil, message):
    saved.write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        pmx.load(saved)


def test_a_failed_write_leaves_the_earlier_file_whole(private, saved, monkeypatch):
    def half_written(path, content):
        path.write_text("half")
        raise OSError(os.strerror(28))

    before = saved.read_bytes()
    monkeypatch.setattr(Path, "write_bytes", half_written)
    with pytest.raises(OSError):
        private[1].save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("name", ["1_table", "1_images", "2_table", "3_table"])
def test_files_of_every_released_format_open(name):
    """These files are never rewritten: a change that breaks them needs a new format and a migration."""
    fit, expected = pmx.load(FORMATS / f"{name}.pyromix"), json.loads((FORMATS / f"{name}.json").read_text())
    np.testing.assert_allclose(fit.summary()["estimate"], expected["summary"], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(
        fit.trajectory(expected["time"], 1), expected["trajectory"], rtol=1e-3, atol=1e-4
    )
    if "visits" in expected:
        visits = expected["visits"] | {"covariates": pd.DataFrame(expected["visits"]["covariates"])}
        posterior = fit.personalize(pmx.Cohort.from_arrays(**visits), method="mode")
        np.testing.assert_allclose(posterior.predict(time=[76])["estimate"], expected["forecast"], rtol=2e-3)
    else:
        assert np.isfinite(
            fit.personalize(
                fit.simulate(2, covariates={"group": 1} if fit.model.design.features else None), method="mode"
            ).predict(time=expected["time"][-1])["estimate"]
        ).all()


def test_random_slopes_of_format_2_forecast_as_they_did():
    fit, expected = (
        pmx.load(FORMATS / "2_slopes.pyromix"),
        json.loads((FORMATS / "2_slopes.json").read_text()),
    )
    np.testing.assert_allclose(fit.summary()[["estimate", "se"]], expected["summary"], rtol=1e-3, atol=1e-6)
    posterior = fit.personalize(pmx.Cohort.from_arrays(**expected["visits"]), method="mode")
    np.testing.assert_allclose(posterior.predict(time=[76])["estimate"], expected["forecast"], rtol=2e-3)


def test_a_model_without_second_derivatives_is_still_saved(private, tmp_path):
    class FirstOrderNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, offsets):
            ctx.save_for_backward(offsets)
            return offsets.abs()

        @staticmethod
        def backward(ctx, gradient):
            if torch.is_grad_enabled():
                raise RuntimeError("FirstOrderNorm has no second derivative.")
            return gradient * ctx.saved_tensors[0].sign()

    class Distances(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.poles = torch.nn.Parameter(torch.tensor([[-5.0], [5.0]]))

        def forward(self, z):
            return FirstOrderNorm.apply(z - self.poles.T) - 5

    fit = pmx.SAEM(pmx.LongitudinalModel(1, Distances()), tolerance=1.0).fit(private[0])
    with pytest.warns(UserWarning, match="no standard errors"):
        fit.save(tmp_path / "own")
    loaded = pmx.load(tmp_path / "own", pmx.LongitudinalModel(1, Distances()))
    pd.testing.assert_series_equal(loaded.summary()["estimate"], fit.summary()["estimate"])


def test_refitting_a_loaded_model_keeps_its_decoder_and_outcomes(private, tmp_path):
    cohort = private[0]
    model = pmx.LongitudinalModel(1, pmx.decoders.Linear(), {"a": pmx.Bounded(-100, 100)})
    fit = pmx.SAEM(model, tolerance=1.0).fit(cohort)
    fit.save(tmp_path / "model")
    refit = pmx.SAEM(pmx.load(tmp_path / "model").model, tolerance=1.0).fit(cohort)
    assert type(refit.model.decoder) is pmx.decoders.Linear
    assert refit.model.config.outcomes[0] == pmx.Bounded(-100, 100)
    assert refit.structure == fit.structure


def test_bfloat16_buffer_is_saved(tmp_path):
    def build_model(value):
        model = Orange()
        model.register_buffer("table", torch.full((3,), value, dtype=torch.bfloat16))
        return model

    pmx.SAEM(build_model(1.5), tolerance=1.0).fit(*Orange.data()).save(tmp_path / "model")
    assert pmx.load(tmp_path / "model", build_model(0.0)).model.table.tolist() == [1.5] * 3
