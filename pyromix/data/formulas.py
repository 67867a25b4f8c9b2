"""Formulas of covariates and predictors. They are parsed into a closed set of terms, and never evaluated."""

import ast
import re
from dataclasses import dataclass, field
from typing import Any

lazy import formulaic
lazy from formulaic.errors import FormulaicError

from pyromix.data.labels import as_list, as_text

type Term = tuple[Factor, ...]

# The keywords of each function. A second positional argument is the first of them.
_KEYWORDS = {
    "C": (),
    "log": (),
    "log2": (),
    "log10": (),
    "sqrt": (),
    "poly": ("degree",),
    "bs": ("df", "knots", "degree"),
    "cr": ("df", "knots"),
}
_QUOTED_NAME = re.compile(r"`([^`]*)`")
_MAX_DEGREE = 30


@dataclass(frozen=True)
class Factor:
    """The column `name`, or a `function` of it with literal `arguments`. `text` is as it was written."""

    name: str
    text: str
    function: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)


def is_formula(entry: Any) -> bool:
    return isinstance(entry, str) and entry.lstrip().startswith("~")


def join_formula(entries: Any) -> str | None:
    """Return one formula for a list of names and formulas, or None if it holds no formula."""
    entries = as_list(entries)
    if not any(map(is_formula, entries)):
        return None
    parts = (f"({entry.lstrip()[1:]})" if is_formula(entry) else f"`{as_text(entry)}`" for entry in entries)
    for entry in filter(is_formula, entries):
        parse_formula(entry)
    return entries[0].strip() if len(entries) == 1 else "~ " + " + ".join(parts)


def parse_formula(formula: str) -> list[Term]:
    """Return the terms of `formula` other than the intercept, in order of degree."""
    try:
        parsed = formulaic.Formula(formula)
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"The formula {formula!r} cannot be parsed: {reason}") from None
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise ValueError(f"The formula {formula!r} must have one part, such as '~ sex * age'.")
    terms = [term for term in parsed if str(term) != "1"]
    if len(terms) == len(parsed) or not terms:
        raise ValueError(f"The formula {formula!r} must keep the intercept, and have another term.")
    return [
        tuple(
            Factor(factor.expr, factor.expr)
            if factor.eval_method.value == "lookup"
            else _parse_call(factor.expr)
            for factor in term.factors
        )
        for term in terms
    ]


def list_formula_names(formula: str, function: str | None = None) -> list[str]:
    """Return the columns that `formula` uses, or those that it passes to `function`."""
    factors = (factor for term in parse_formula(formula) for factor in term)
    return list(dict.fromkeys(f.name for f in factors if function in (None, f.function)))


def _parse_call(text: str) -> Factor:
    quoted_names = _QUOTED_NAME.findall(text)
    try:
        tree = ast.parse(_QUOTED_NAME.sub("quoted", text), mode="eval").body
        function, variable, arguments = _match_call(tree)
        name = ast.unparse(variable)
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError
    except SyntaxError, ValueError, TypeError:
        raise ValueError(
            f"A formula cannot hold {text!r}. It takes columns, and C(x), log(x), log2(x), log10(x), "
            "sqrt(x), I(x**2), poly(x, 2), bs(x, df=4) and cr(x, df=3): make anything else a column."
        ) from None
    _validate_arguments(text, function, arguments)
    return Factor(quoted_names[0] if quoted_names else name, text, function, arguments)


def _match_call(tree: ast.expr) -> tuple[str, ast.expr, dict[str, Any]]:
    match tree:
        case ast.Call(ast.Name("I"), [inner], []):
            return _match_call(inner)
        case ast.BinOp(variable, ast.Pow(), exponent):
            return "power", variable, {"exponent": float(ast.literal_eval(exponent))}
        case ast.Call(ast.Name(function), [variable, *others], keywords) if function in _KEYWORDS:
            allowed = _KEYWORDS[function]
            nodes = dict(zip(allowed[:1], others, strict=False)) | {str(k.arg): k.value for k in keywords}
            if len(nodes) == len(others) + len(keywords) and set(nodes) <= set(allowed):
                return function, variable, {key: ast.literal_eval(node) for key, node in nodes.items()}
    raise ValueError


def _validate_arguments(text: str, function: str, arguments: dict[str, Any]) -> None:
    for key in arguments.keys() & {"df", "degree"}:
        if type(arguments[key]) is not int or not 1 <= arguments[key] <= _MAX_DEGREE:
            raise ValueError(f"In {text!r}, {key} must be a whole number from 1 to {_MAX_DEGREE}.")
    knots = arguments.get("knots", [])
    if not isinstance(knots, list | tuple) or not all(isinstance(knot, int | float) for knot in knots):
        raise ValueError(f"In {text!r}, knots must be a list of numbers.")
    if function in ("bs", "cr") and ("df" in arguments) == ("knots" in arguments):
        raise ValueError(f"{text!r} needs either df= or knots=.")
    if function == "bs" and arguments.get("df", _MAX_DEGREE) < arguments.get("degree", 3):
        raise ValueError(f"In {text!r}, df must be at least the degree, which is 3 by default.")
