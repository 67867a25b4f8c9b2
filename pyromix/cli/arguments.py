"""The argument parser, and the translation of keyword arguments in messages to command-line options."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from pyromix import __version__

MODELS = {
    "longitudinal": "LongitudinalModel",
    "ppca": "GeneralizedPPCA",
    "slopes": "RandomSlopes",
    "regression": "Regression",
    "plda": "PLDA",
}
DECODERS = {
    "linear": "Linear",
    "mlp": "MLP",
    "low-rank": "LowRank",
    "convolutional": "Convolutional",
    "warped-template": "WarpedTemplate",
}
OUTCOMES = {
    "gaussian": "Gaussian",
    "student": "StudentT",
    "lognormal": "LogNormal",
    "bounded": "Bounded",
    "rounded": "Rounded",
    "ordinal": "Ordinal",
    "binary": "Binary",
    "logit": "Binary",
    "poisson": "Poisson",
    "negative-binomial": "NegativeBinomial",
    "beta": "Beta",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _build_value_parser(
    convert: Callable[[str], Any], is_valid: Callable[[Any], bool], expected: str
) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if is_valid(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")

    return parse


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _parse_slice(text: str) -> Any:
    if text == "middle":
        return text
    numbers = tuple(map(int, text.split(":")))
    return numbers[0] if len(numbers) == 1 else numbers


def _parse_missing_code(text: str) -> str | dict[str, str]:
    """Parse CODE or COLUMN=CODE. The equals sign of a code such as <=0.5 separates nothing."""
    match = re.fullmatch(r"([^=]*[^=<>])=(.+)", text)
    return {match[1]: match[2]} if match else text


_parse_count = _build_value_parser(int, lambda n: n >= 1, "an integer of at least 1")
_COLUMN: dict[str, Any] = {"metavar": "COLUMN"}
_COLUMNS: dict[str, Any] = {"metavar": "COLUMN", "nargs": "+", "action": "extend"}
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_CAUSES: dict[str, Any] = {"metavar": "CAUSE", "nargs": "*", "action": "extend"}
# The keywords of `read_cohort`, each with its help and how it is parsed.
READER_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "subject": ("the subjects' IDs", _COLUMN),
    "time": ("the visit times: numbers or dates", _COLUMN),
    "features": ("the measurements (default: the columns with no other role)", _COLUMNS),
    "covariates": ("what is fixed for a subject, such as sex, or a formula such as '~ sex * age'", _COLUMNS),
    "categorical": ("covariates or predictors whose numbers are codes for categories", _COLUMNS),
    "predictors": ("what describes a visit, such as a dose or an exposure, or a formula", _COLUMNS),
    "event_time": ("each subject's time of event or censoring, on the scale of --time", _COLUMN),
    "event": ("each subject's status: 0 is censored, each other value a cause", _COLUMN),
    "censored": ("the statuses that mean censored (default: 0, alive, ...)", _COLUMNS | {"metavar": "VALUE"}),
    "nonterminal": ("the causes after which visits may continue; alone, every cause", _CAUSES),
    "interval_censored": ("the causes known only to lie between two visits; alone, every cause", _CAUSES),
    "treatment": ("the randomized arms", _COLUMN),
    "control": ("the reference arm (default: 0, placebo, ...)", {"metavar": "ARM"}),
    "group": ("the groups in which subjects are nested, such as patients or centres", _COLUMN),
    "wide": ("one row per subject, with columns such as MMSE_1, MMSE_2", _SWITCH),
    "image": ("the image file of each visit", _COLUMN),
    "folder": ("the base directory of relative image paths (default: the table's)", {"type": _parse_path}),
    "mask": ("an image that is non-zero at the pixels to use", {"type": _parse_path, "metavar": "FILE"}),
    "slice": (
        "one slice of each volume: middle, INDEX or AXIS:INDEX",
        {"type": _build_value_parser(_parse_slice, lambda _: True, "middle, INDEX or AXIS:INDEX")},
    ),
    "channels": ("the number of colour channels, or 0", {"type": int, "metavar": "N"}),
    "missing": (
        "missing-value codes: -99 for every measurement, or MMSE=99 for one column",
        _COLUMNS | {"metavar": "[COLUMN=]CODE", "type": _parse_missing_code},
    ),
    "exact_ids": ("accept IDs that differ only in formatting (007 and 7) or look rounded", _SWITCH),
    "decimal": ("the decimal mark, '.' or ','", {"choices": (".", ","), "metavar": "MARK"}),
    "dayfirst": ("whether 01/02/2024 is in February", _SWITCH),
    "sep": ("the column separator", {}),
    "encoding": ("the file's encoding, if not UTF-8", {}),
    "sheet": ("the name of a workbook's sheet", {}),
    "header_row": ("the row that holds the names, from 1", {"type": _parse_count, "metavar": "ROW"}),
    "pad_rows": ("a row with fewer cells than the header lacks only its last cells", _SWITCH),
}
_KEYWORDS = "|".join(
    [
        *READER_OPTIONS,
        "latent_dim",
        "n_subtypes",
        "membership",
        "slowing",
        "inclusion",
        "decoder",
        "device",
        "checkpoint",
        "overwrite",
    ]
)
_KEYWORD = re.compile(rf"(?<![\w'\"/\\(-])({_KEYWORDS})=(?:\[([^\]]*)\]|('[^']*'|\w+))?")
_COLUMN_CODE = re.compile(r"missing=\{'([^']*)': \[([^\]]*)\]\}")
_REPLACEMENTS = {
    "raise max_iterations": "raise --max-iterations",
    "GeneralizedPPCA fits": "--model ppca fits",
    "outcomes=": "--outcome ",
    "n_folds": "--folds",
    "pass hazard=False": "leave out --event and --event-time",
    "hazard= needs": "A hazard's options need",
    "landmarks=": "--landmarks",
    "baseline='spline'": "--baseline spline",
}


def format_cli_message(message: Any) -> str:
    """Format `message` on one line, with keywords such as `dayfirst=True` written as options."""

    def format_option(match: re.Match[str]) -> str:
        flag, value = match[1].replace("_", "-"), match[2] or match[3]
        return {"True": f"--{flag}", "False": f"--no-{flag}", None: f"--{flag}"}.get(
            value, f"--{flag} {value}"
        )

    text = _COLUMN_CODE.sub(r"--missing '\1=\2'", " ".join(str(message).split()))
    text = _KEYWORD.sub(format_option, text)
    for phrase, replacement in _REPLACEMENTS.items():
        text = text.replace(phrase, replacement)
    return text


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pyromix", description="Fit mixed-effect models to repeated scores or images.")
    parser.add_argument("--version", action="version", version=f"pyromix {__version__}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="{demo,fit,predict,compare,power}"
    )

    def add_command(
        name: str, help_text: str, default_output: str, output_help: str
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            name, help=help_text, description=f"{help_text[0].upper()}{help_text[1:]}."
        )
        subparser.add_argument(
            "--out",
            type=_parse_path,
            default=default_output,
            help=f"{output_help} (default: {default_output})",
        )
        subparser.add_argument("--overwrite", action="store_true", help="replace earlier results")
        seed = _build_value_parser(int, lambda n: 0 <= n < 2**32, "an integer from 0 to 2^32 - 1")
        subparser.add_argument("--seed", type=seed, default=0, help="the same seed gives the same result")
        level = _build_value_parser(float, lambda p: 0 < p < 1, "a probability between 0 and 1, such as 0.95")
        subparser.add_argument("--level", type=level, default=0.95, help="of the intervals (default: 0.95)")
        return subparser

    add_command("demo", "fit an example cohort and forecast it", "pyromix-demo", "the output directory")

    fit = add_command("fit", "fit a model, check it and write a report", "run", "the output directory")
    _add_data_arguments(fit, "reading the data")
    _add_model_arguments(fit)
    fit.add_argument(
        "--checkpoint", type=_parse_path, metavar="FILE", help="save progress here, and resume from it"
    )

    predict = add_command(
        "predict",
        "forecast subjects with a fitted model",
        "forecasts.csv",
        "a table, or a directory for images",
    )
    predict.set_defaults(out=None)
    predict.add_argument("model", type=_parse_path, help="a model.pyromix that fit wrote")
    _add_data_arguments(predict, "reading the data (default: as for the fit)")
    time_group = predict.add_mutually_exclusive_group()
    times: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "TIME"}
    horizon = _build_value_parser(float, lambda t: 0 <= t < math.inf, "a time of 0 or more")
    time_group.add_argument("--horizon", type=horizon, help="times after each subject's last visit", **times)
    time_group.add_argument("--at", help="times or dates, the same for all (default: the visits)", **times)
    predict.add_argument(
        "--individuals", type=_parse_path, metavar="FILE", help="also write the subjects' effects"
    )
    predict.add_argument(
        "--risks", type=_parse_path, metavar="FILE", help="also write the risk of each event within --horizon"
    )
    predict.add_argument(
        "--parts",
        action="store_true",
        help="write each table in numbered parts, in bounded memory; processes of torchrun share them",
    )
    predict.add_argument(
        "--interval",
        choices=("measurement", "trajectory"),
        default="measurement",
        help="for a new measurement (default), or without its noise",
    )

    compare = add_command(
        "compare", "compare methods, dimensions or seeds", "comparison", "the output directory"
    )
    _add_data_arguments(compare, "reading the data")
    _add_model_arguments(compare)
    comparison_group = compare.add_argument_group(
        "what to compare (default: SAEM with SVI)"
    ).add_mutually_exclusive_group()
    comparison_group.add_argument(
        "--dims", type=_parse_count, nargs="+", metavar="D", help="these latent dimensions"
    )
    comparison_group.add_argument(
        "--subtypes", type=_parse_count, nargs="+", metavar="K", help="these numbers of subtypes, and 1"
    )
    comparison_group.add_argument(
        "--seeds", type=int, nargs="+", metavar="SEED", help="fits from these seeds"
    )
    comparison_group.add_argument(
        "--groups", metavar="COLUMN", help="the groups that this column of the data defines"
    )
    comparison_group.add_argument("--cross-validate", action="store_true", help="the folds of one model")
    comparison_group.add_argument(
        "--landmarks", type=horizon, help="predictions of events from these times since entry", **times
    )
    compare.add_argument("--horizon", type=horizon, metavar="TIME", help="how far after each landmark")
    compare.add_argument("--folds", type=int, default=3, help="the number of folds (default: 3)")
    compare.add_argument("--jobs", type=int, help="fits to run at once; -1 for one per core (default: 1)")
    _add_power_arguments(add_command("power", "compute a planned trial's power", "power.csv", "a table"))
    return parser


def _add_power_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=_parse_path, help="a model.pyromix of untreated subjects")
    add("--n-subjects", type=_parse_count, nargs="+", required=True, metavar="N", help="over both arms")
    add("--slowing", type=float, required=True, metavar="FRACTION", help="of progression, such as 0.3")
    add("--visits", type=float, nargs="+", metavar="TIME", help="since entry, from 0 (default: five visits)")
    add("--dropout", type=float, default=0.0, metavar="FRACTION", help="before the last visit (default: 0)")
    add("--inclusion", metavar="RULE", help="a condition on the first visit, such as 'MMSE >= 20'")
    add("--feature", help="the score of the linear mixed model (default: the best)")
    add(
        "--fast-fraction",
        type=float,
        default=0.5,
        metavar="FRACTION",
        help="enrolled when enriching (default: 0.5)",
    )
    add("--data", type=_parse_path, metavar="FILE", help="a cohort from which to draw the model's covariates")


def _add_data_arguments(parser: argparse.ArgumentParser, title: str) -> None:
    parser.add_argument(
        "data",
        type=_parse_path,
        help="a text, Excel, Parquet, SAS, SPSS, Stata or .rds table, or a .npy array",
    )
    group = parser.add_argument_group(title)
    for name, (help_text, settings) in READER_OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", help=help_text, **settings)


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("--model", type=str.lower, choices=MODELS, default="longitudinal", help="default: longitudinal")
    add("--latent-dim", type=_parse_count, metavar="D", help="default: chosen from the data")
    add("--n-subtypes", type=_parse_count, metavar="K", help="latent classes of subjects (default: 1)")
    terms: dict[str, Any] = {**_COLUMNS, "metavar": "TERM"}
    add("--random", help="of intercept, time and the predictors, those that vary between subjects", **terms)
    add("--group-random", help="likewise, those that vary between groups", **terms)
    add("--membership", help="the covariates on which a subject's subtype depends", **_COLUMNS)
    add("--decoder", type=str.lower, choices=DECODERS, help="default: chosen from the data")
    add(
        "--outcome",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=KIND",
        help="how a feature was measured: gaussian, student[:DF], lognormal, bounded:LOW:HIGH, "
        "rounded[:LOW:HIGH], ordinal[:LEVEL:...], binary, logit, beta[:LOW:HIGH], poisson[:EXPOSURE] or "
        "negative-binomial[:EXPOSURE], where EXPOSURE is one of --predictors; without NAME=, every feature",
    )
    add(
        "--hazard-terms", help="what the hazard of --event depends on (default: all, with shrinkage)", **terms
    )
    add("--exclusive-covariates", help="those of --covariates that act on the hazard alone", **_COLUMNS)
    add("--baseline", type=str.lower, choices=("spline", "weibull"), help="of the hazard (default: spline)")
    add("--method", type=str.lower, choices=("saem", "svi"), default="saem", help="default: saem")
    add("--max-iterations", type=_parse_count, metavar="N", help="the iteration limit")
    add("--device", help="where to compute, such as cuda (default: cpu)")
