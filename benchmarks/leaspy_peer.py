"""Leaspy's logistic and joint models behind the interface of the other peers."""

import contextlib
import io
import warnings

import numpy as np
import pandas as pd
lazy from leaspy.io.data import Data
lazy from leaspy.models import JointModel, LogisticModel

import pyromix as pmx


class Leaspy:
    """Features are made increasing and scaled to [0, 1], as Leaspy requires."""

    def __init__(self, train: pmx.Cohort, cohort: pmx.Cohort, sources: int, iterations: int) -> None:
        frame = pd.DataFrame(cohort.values).assign(time=cohort.time)
        within = frame - frame.groupby(cohort.subject_index).transform("mean")
        is_increasing = within.cov()["time"].to_numpy()[:-1] > 0
        low = np.nanmin(cohort.values, 0)
        high = np.nanmax(cohort.values, 0)
        self.origin = np.where(is_increasing, low, high)
        self.span = np.where(is_increasing, high - low, low - high)
        self.model = self._build_model(
            name="peer", dimension=len(low), source_dimension=sources, obs_models="gaussian-diagonal"
        )
        with _suppress_output():
            self.model.fit(
                self._convert_cohort(train), "mcmc_saem", seed=0, n_iter=iterations, progress_bar=False
            )

    def _build_model(self, **options):
        return LogisticModel(**options)

    def _convert_cohort(self, cohort: pmx.Cohort) -> Data:
        return Data.from_dataframe(self._build_frame(cohort).set_index(["ID", "TIME"]))

    def _build_frame(self, cohort: pmx.Cohort) -> pd.DataFrame:
        frame = pd.DataFrame((cohort.values - self.origin) / self.span, columns=list(cohort.features))
        frame = frame.assign(ID=cohort.subjects[cohort.subject_index].astype(str), TIME=cohort.time)
        return frame.drop_duplicates(["ID", "TIME"])

    def personalize(self, history: pmx.Cohort):
        with _suppress_output():
            return self.model.personalize(
                self._convert_cohort(history), "scipy_minimize", seed=0, progress_bar=False
            )

    def predict(self, individuals, future: pmx.Cohort) -> np.ndarray:
        times = {str(name): future.time[future.subject_index == i] for i, name in enumerate(future.subjects)}
        curves = self.model.estimate({name: list(t) for name, t in times.items()}, individuals)
        return self.origin + self.span * np.concatenate([curves[name] for name in times])


class LeaspyJoint(Leaspy):
    """One cause, with a Weibull hazard on each subject's own time. Leaspy takes no covariates."""

    def __init__(self, *args) -> None:
        super().__init__(*args)
        # Leaspy 2.1.0 would start new subjects from the training subjects' effects, and fail on their number.
        with self.model.state.auto_fork(None):
            self.model.state.put_individual_latent_variables(None)

    def _build_model(self, **options):
        return JointModel(nb_events=1, **options)

    def _convert_cohort(self, cohort: pmx.Cohort) -> Data:
        events = cohort.events.set_axis(cohort.subjects.astype(str))
        frame = self._build_frame(cohort)
        frame["EVENT_TIME"] = frame["ID"].map(events["time"])
        frame["EVENT_BOOL"] = frame["ID"].map(events["cause"])
        return Data.from_dataframe(frame.set_index(["ID", "TIME"]), "joint", factory_kws={"nb_events": 1})

    def predict_at_landmarks(self, cohort: pmx.Cohort, landmarks: np.ndarray, horizon: float) -> pd.DataFrame:
        """The table of pyromix's `predict_at_landmarks`, for a cohort whose times count from entry."""
        tables = {}
        for landmark in landmarks:
            events = cohort.events[cohort.events["time"] > landmark]
            individuals = self.personalize(cohort.subset(subjects=events.index, until=landmark))
            names = events.index.astype(str)
            # The last column is the survival from the first of the times.
            curves = self.model.estimate(
                {name: [landmark, landmark + horizon] for name in names}, individuals
            )
            risks = [1 - curves[name][-1, -1] for name in names]
            tables["1", landmark] = pd.DataFrame(
                {"risk": risks, "time": events["time"] - landmark, "status": events["cause"]}
            )
        return pd.concat(tables, names=["cause", "landmark", "subject"])


@contextlib.contextmanager
def _suppress_output():
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
