"""Assignment of a table's columns to their roles."""

from dataclasses import dataclass

import pandas as pd

from pyromix.data import redcap
from pyromix.data.labels import as_list, as_text, find_names, format_list
from pyromix.data.options import ROLES, SINGLE_COLUMN_ROLES, SUBJECT_ROLES, CohortOptions


@dataclass(frozen=True)
class ColumnRoles:
    """The names of the columns in each role, as the caller spelled them."""

    subject: str | None
    time: str | None
    image: str | None
    features: list[str]
    covariates: list[str]
    predictors: list[str]
    by_subject: dict[str, str]


def assign_roles(frame: pd.DataFrame, options: CohortOptions) -> tuple[dict[str, int], ColumnRoles]:
    """Return the index in `frame` of each column in use, by name, and the columns' roles."""
    names = {role: [as_text(name) for name in as_list(getattr(options, role))] for role in ROLES}
    for role in SINGLE_COLUMN_ROLES:
        if len(names[role]) > 1:
            raise ValueError(f"{role}= takes one column: join {format_list(names[role])} into one.")
    role_by_index: dict[int, str] = {}
    index_by_name: dict[str, int] = {}
    for role in ROLES:
        for name, index in zip(names[role], find_names(names[role], list(frame.columns)), strict=True):
            if index in role_by_index and (role_by_index[index], role) != ("time", "predictors"):
                raise ValueError(
                    f"Column {name!r} is named in {role_by_index[index]}= and in {role}=: keep one."
                )
            role_by_index[index] = role
            index_by_name[name] = index
    if options.features is None and not names["image"]:
        for name, index in _list_default_features(frame, set(role_by_index)):
            if index_by_name.setdefault(name, index) != index:
                raise ValueError(f"Two columns are named {name!r}: rename one.")
            names["features"].append(name)
    if not names["features"] and not names["image"]:
        raise ValueError("No column is left for the measurements: name them in features= or image=.")
    subject, time, image = (next(iter(names[role]), None) for role in ("subject", "time", "image"))
    by_subject = {role: names[role][0] for role in SUBJECT_ROLES if names[role]}
    roles = ColumnRoles(
        subject, time, image, names["features"], names["covariates"], names["predictors"], by_subject
    )
    return index_by_name, roles


def _list_default_features(frame: pd.DataFrame, used_indices: set[int]) -> list[tuple[str, int]]:
    is_redcap = redcap.is_redcap_export(frame.columns)
    features = []
    for index, name in enumerate(map(as_text, frame.columns)):
        if index in used_indices or (is_redcap and redcap.is_administrative_column(name)):
            continue
        if name and not name.startswith("Unnamed: "):
            features.append((name, index))
        elif frame.iloc[:, index].notna().any():
            raise ValueError(f"Column {index + 1} has no name: give it one, or pass features=.")
    return features
