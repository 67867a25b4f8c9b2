"""The coded columns of a formula: its categories, transforms and interactions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, product

import pandas as pd

from pyromix.data.formulas import Factor, Term, parse_formula
from pyromix.data.labels import find_names
from pyromix.design.covariates import CodedColumn, Coding, code_covariate
from pyromix.design.transforms import fit_transforms


def build_coding(table: pd.DataFrame | None, formula: str | None, offsets: Sequence[str] = ()) -> Coding:
    """The coding of `table`. A column that `formula` omits is a main effect, unless it is among `offsets`."""
    if table is None:
        return Coding()
    if formula is None:
        return Coding.from_table(table.drop(columns=list(offsets)))
    terms = [tuple(_resolve_factor(factor, table) for factor in term) for term in parse_formula(formula)]
    used_names = {factor.name for term in terms for factor in term}
    terms += [(Factor(name, name),) for name in table if name not in used_names]
    terms = [term for term in terms if term not in [(Factor(name, name),) for name in offsets]]
    keys = {frozenset(factor.text for factor in term) for term in [(), *terms]}
    return Coding.from_columns([c for term in terms for c in _code_term(term, keys, table)], table)


def _resolve_factor(factor: Factor, table: pd.DataFrame) -> Factor:
    name = str(table.columns[find_names([factor.name], list(table.columns), "covariate")[0]])
    return Factor(name, name) if factor.function in (None, "C") else replace(factor, name=name)


def _code_term(term: Term, keys: set[frozenset[str]], table: pd.DataFrame) -> list[CodedColumn]:
    """`keys` holds the factors of each term. As in R, a category has no reference if its margin is absent."""
    key = frozenset(factor.text for factor in term)
    groups = [_code_factor(factor, table[factor.name], key - {factor.text} in keys) for factor in term]
    if len(term) == 1:
        return groups[0]
    # With all its margins, a product of centered factors spans the same space, and is better conditioned.
    is_centered = all(frozenset(part) in keys for size in range(len(key)) for part in combinations(key, size))
    columns = []
    for factors in product(*groups):
        center = 0.0 if is_centered else math.prod(f.center for f in factors)
        unit = math.prod(f.unit if is_centered else math.hypot(f.unit, f.center) for f in factors)
        label = ":".join(f.label for f in factors)
        columns.append(CodedColumn(label, center, unit, factors=factors, has_centered_factors=is_centered))
    return columns


def _code_factor(factor: Factor, values: pd.Series, has_reference: bool) -> list[CodedColumn]:
    columns = code_covariate(values)
    levels = columns[0].levels
    if factor.function is None:
        if levels is None or has_reference:
            return columns
        return [replace(columns[0], level=levels[0], center=1 - sum(c.center for c in columns)), *columns]
    if levels is not None:
        raise ValueError(f"{factor.text} needs a number, and {factor.name!r} is categorical.")
    numbers = values.to_numpy(float)
    return [
        replace(code_covariate(pd.Series(t.apply(numbers), name=t.label))[0], name=factor.name, transform=t)
        for t in fit_transforms(factor, numbers)
    ]
