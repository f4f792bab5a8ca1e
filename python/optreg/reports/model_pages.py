"""The chapters of a model, of its checks and of an adaptive run, and the sections they share."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pandas as pd

import optreg
from optreg._utils.arrays import Indices
from optreg._utils.formatting import FormattedNumber, format_count, format_list, format_value
from optreg._utils.provenance import DataPlaceholder, Provenance
from optreg.design.design import Design
from optreg.diagnostics.checks import Checks, diagnose
from optreg.models.model import Model, format_criterion_label, format_model_size
from optreg.models.training import get_row_numbers
from optreg.reports.blocks import (
    Aside,
    Block,
    BulletList,
    Chapter,
    DefinitionList,
    Equation,
    ReportContext,
    Section,
    format_score,
)
from optreg.results import Heading, SummaryTable
from optreg.selection.criteria import CRITERIA

# Rows times columns. Larger models are checked only on request, since the checks copy the design.
MAX_CELLS_CHECKED = 12_000_000
MIN_ROWS_PER_COEFFICIENT = 5
# A longer equation would push the rest of the answer off the first screens of a phone.
MAX_EQUATION_LENGTH = 400
RESIDUAL_PLOTS = "forecast", "fitted", "residuals", "normal", "influence", "order", "predictors"
FIT_STATISTICS = "sigma", "r2", "adj_r2", "f", "aic", "bic", "gcv"
_LABELS = {name: each.label for name, each in CRITERIA.items()} | {"r2": "R²", "gcv": "GCV"}
_PURPOSE_VERBS = {
    "forecast": "forecast",
    "description": "describe",
    "both": "describe and forecast",
}


class Accuracy(NamedTuple):
    """A statement of the error to expect on new rows, or else of how to measure it."""

    text: str
    is_measured: bool = True


def build_model_chapter(
    model: Model, context: ReportContext, checks: Checks | None = None
) -> Chapter:
    checks = checks or run_checks(model)
    context.reported_models.add(model)
    accuracy = describe_test_error(model, context) or _describe_loo_error(model)
    origin = "Chosen on these same rows." if model.selected else "As given: there was no search."
    sections = [
        build_answer_section({model: checks}, accuracy, ("Terms", origin), model.notes),
        build_coefficient_section(model, context),
        build_check_section(model, checks, context),
        build_exclusion_section(model, model._provenance),
    ]
    title = f"A model of {model.response}"
    return Chapter(title, describe_model(model), format_abstract(model, accuracy), sections)


def build_checks_chapter(checks: Checks, context: ReportContext) -> Chapter:
    model = checks.model
    if model in context.reported_models:
        # Only the order of the rows can differ from the plots of the earlier chapter.
        sections = [build_check_section(model, checks, context, ["order"])]
    else:
        answer, coefficients, findings, *rest = build_model_chapter(model, context, checks).sections
        sections = [answer, findings, coefficients, *rest]
    title = f"Checks of the model of {model.response}"
    return Chapter(title, describe_model(model), _summarize_checks(checks), sections)


def build_adaptive_chapter(run: optreg.AdaptiveRun, context: ReportContext) -> Chapter:
    model = run.model
    context.reported_models.add(model)
    if run.accuracy is None:
        advice = "Not measured. To measure it, adapt again with validate=True and enough time."
        accuracy = describe_test_error(model, context) or Accuracy(advice, is_measured=False)
    else:
        procedure = f"rerunning the whole adaptation on {run.validation}"
        accuracy = describe_cross_validation(run.accuracy, model.response, procedure)
    kept = "; ".join(step.action for step in run.trials if step.kept)
    origin = f"Remedies kept: {kept}." if kept else "No remedy was needed, or none helped."
    origin += " They were chosen one at a time, so the model is not proven to be the best."
    sections = [
        build_answer_section({model: run.checks}, accuracy, ("Adaptation", origin), run.notes),
        build_accuracy_section(run.accuracy),
        build_coefficient_section(model, context),
        build_check_section(model, run.checks, context),
        Section("The steps of adaptation", _describe_steps(run)),
        build_exclusion_section(model, run._provenance),
    ]
    title = f"A model to {_PURPOSE_VERBS[run.purpose]} {model.response}"
    return Chapter(title, describe_model(model), format_abstract(model, accuracy), sections)


def _describe_steps(run: optreg.AdaptiveRun) -> list[Block]:
    if not run.trials:
        return ["No check asked for a remedy."]
    header = ["remedy", "outcome", "check", "gain", "change of error"]
    blocks: list[Block] = []
    for number in dict.fromkeys(step.round for step in run.trials):
        steps = [step for step in run.trials if step.round == number]
        rows = [
            (s.action, s.outcome, s.check, format_value(s.gain, 3), _format_change(s.error_change))
            for s in steps
        ]
        findings = {s.check: s.finding for s in steps if s.kept and s.verdict != "ok"}
        blocks += [Heading(f"Round {number}"), *findings.values(), SummaryTable(header, rows)]
    return [*blocks, Aside("The gain is in log likelihood, and the error is on rows held out.")]


def _format_change(change: float) -> str:
    return format_value(change) if math.isnan(change) else FormattedNumber(f"{change:+.1%}")


def describe_model(model: Model) -> str:
    return f"{model.title}, {format_model_size(model)}"


def format_abstract(model: Model, accuracy: Accuracy) -> str:
    """Describe a model for the table of contents, which omits advice."""
    terms = format_list(model.terms, 5) or "no terms"
    statement = accuracy.text if accuracy.is_measured else "Its accuracy is not measured."
    return f"{model.title} on {terms}. {statement}"


def run_checks(model: Model, order: Indices | None = None) -> Checks | None:
    """Return None if the model holds no rows, or exceeds `MAX_CELLS_CHECKED`."""
    if model.training is None or model.n * (len(model.estimates) + 4) > MAX_CELLS_CHECKED:
        return None
    return diagnose(model, order=order)


def build_answer_section(
    checks_by_model: Mapping[Model, Checks | None],
    accuracy: Accuracy,
    origin: tuple[str, str],
    notes: Sequence[str],
) -> Section:
    """Build the opening section. `origin` is a label, and how the terms were chosen."""
    violations, caveats = [], []
    for model, checks in checks_by_model.items():
        prefix = f"{model.response}: " if len(checks_by_model) > 1 else ""
        violations += [prefix + text for text in _list_violations(model, checks)]
        caveats += [prefix + text for text in _list_caveats(model)]
    caveats.append("Trust the equation only within the range of the data.")
    entries: list[tuple[str, Block]] = [
        *(("Equation", _truncate_equation(model.equation())) for model in checks_by_model),
        ("Accuracy to expect", accuracy.text),
        origin,
        ("Be careful", BulletList([*violations, *notes, *caveats])),
    ]
    return Section("The answer", [DefinitionList(entries)], is_highlighted=True)


def _truncate_equation(equation: str) -> Equation:
    if len(equation) <= MAX_EQUATION_LENGTH:
        return Equation(equation)
    summands = Equation(equation).split_summands()
    count = sum(end <= MAX_EQUATION_LENGTH // 2 for end in accumulate(map(len, summands)))
    start = " ".join(summands[: max(count, 1)])[:MAX_EQUATION_LENGTH]
    return Equation(f"{start} … (in full under Coefficients)")


def _list_violations(model: Model, checks: Checks | None) -> list[str]:
    """Return the failed checks, the most severe first, and any shortage of rows."""
    texts = ["The assumptions were not checked for this page."]
    if checks is not None:
        failed = dict.fromkeys(
            finding.check
            for verdict in ("violated", "advisory")
            for finding in checks.findings
            if finding.verdict == verdict
        )
        texts = [checks.get_worst_finding(check).message for check in failed]
    if model.has_tests and model.n < MIN_ROWS_PER_COEFFICIENT * len(model.estimates):
        coefficients = format_count(len(model.estimates), "coefficient")
        texts.append(f"There are only {format_count(model.n, 'row')} for {coefficients}.")
    if math.isinf(model.press):
        texts.append("Some row is fitted by itself alone (leverage 1), so no other vouches for it.")
    return texts


def _list_caveats(model: Model) -> list[str]:
    texts = []
    if model.selected:
        texts.append("The terms were chosen on these rows, so p-values and intervals flatter them.")
    if model.prediction_kind != "mean":
        texts.append(f"The equation gives the median of {model.response}, not its mean.")
    return texts


def describe_cross_validation(table: pd.DataFrame, response: str, procedure: str) -> Accuracy:
    """Describe an `accuracy` table, whose first row is the procedure's own."""
    rmse = table["rmse"]
    text = (
        f"Forecasts of {response} on new rows miss by about {_format_error(rmse.iloc[0])} (root "
        f"mean square), measured by {procedure}. "
        f"Guessing the mean misses by {_format_error(rmse['mean'])}"
    )
    if "least squares" in rmse:
        text += f", and least squares on all terms by {_format_error(rmse['least squares'])}"
    if rmse.iloc[0] >= rmse["mean"]:
        text += ". The model does no better than the mean"
    return Accuracy(f"{text}.")


def describe_test_error(model: Model, context: ReportContext) -> Accuracy | None:
    """Return None unless a comparison in the same report has scored the model."""
    if model not in context.test_errors:
        return None
    return Accuracy(
        f"On rows that the fit did not see, forecasts of {model.response} missed by "
        f"{_format_error(context.test_errors[model])} (root mean square)."
    )


def _describe_loo_error(model: Model) -> Accuracy:
    advice = "To measure it, score it on new rows with optreg.compare_models([model], test=rows)"
    if model.is_tuned:
        return Accuracy(
            "Not measured here. The model was tuned to these rows, so its errors on them, even "
            f"left out in turn, are too small. {advice}, or report a search with validate=True or "
            "a run of optreg.adapt.",
            is_measured=False,
        )
    if (rmse := model.fingerprint.loo_rmse) is None:
        text = f"Not measured: this fit has no leave-one-out errors. {advice}."
        return Accuracy(text, is_measured=False)
    # The leave-one-out residual of the mean is its residual times n/(n − 1).
    baseline = model.fingerprint.observed.sd * model.n / max(model.n - 1, 1)
    text = (
        f"Forecasts of {model.response} on new rows like these miss by about "
        f"{_format_error(rmse)} (root mean square), measured by leaving out each row in turn. "
        f"Guessing the mean misses by {_format_error(baseline)}."
    )
    if rmse >= baseline * (1 - 1e-9):
        text += " The model does no better than the mean."
    return Accuracy(text)


def _format_error(value: float) -> str:
    """Use three digits, but no exponent below 1e9."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else format_value(value, 3)


def build_accuracy_section(accuracy: pd.DataFrame | None) -> Section:
    if accuracy is None:
        return Section("Accuracy", [])
    table = SummaryTable.from_frame(accuracy)
    rows = [[name, *(format_value(value, 4) for value in values)] for name, *values in table.rows]
    legend = (
        "Errors on rows that took no part in choosing or fitting the model: their root mean square "
        "(rmse), their mean size (mae), and the share of the mean's squared error removed (r2)."
    )
    return Section("Accuracy", [SummaryTable(table.header, rows), Aside(legend)])


def build_coefficient_section(model: Model, context: ReportContext) -> Section:
    # The label and the digits of each column.
    formats = {"estimate": ("estimate", 6), "std_error": ("std. error", 3)}
    if model.has_tests:
        formats |= {"p_value": ("p-value", 2), "lower": ("95% from", 4), "upper": ("to", 4)}
    terms, columns = model.compute_coefficient_columns()
    cells = {
        label: [format_value(value, digits) for value in columns[name].tolist()]
        for name, (label, digits) in formats.items()
    }
    rows = list(zip(terms, *cells.values(), strict=True))
    blocks: list[Block] = [SummaryTable(["term", *cells], rows)]
    statistics = ", ".join(
        f"{format_criterion_label(name, model.spec.intercept, _LABELS[name])} {format_score(value)}"
        for name in FIT_STATISTICS
        if not math.isnan(value := model.get_statistic(name))
    )
    if statistics:
        response = model.spec.response.fitted_name
        blocks.append(f"The fit of {response} on its own rows: {statistics}.")
    blocks += [*model._list_remarks(), *context.render_plots(model, "coefficients", "ridge")]
    if len(equation := model.equation()) > MAX_EQUATION_LENGTH:
        blocks += [Heading("The equation in full"), Equation(equation)]
    if ranges := [(name, *limits) for name, limits in model.spec.ranges.items()]:
        table = SummaryTable(["column", "least", "greatest"], ranges)
        blocks += [Heading("The range of the data"), table]
    if levels := [(name, format_list(names, 30)) for name, names in model.levels.items()]:
        blocks += [Heading("The levels of the factors"), SummaryTable(["column", "levels"], levels)]
    return Section("Coefficients", blocks)


def build_check_section(
    model: Model,
    checks: Checks | None,
    context: ReportContext,
    plot_kinds: Sequence[str] = RESIDUAL_PLOTS,
) -> Section:
    blocks: list[Block]
    if checks is not None:
        rows = [
            (f.check, f.verdict, f.message, f.test, format_value(f.p_value, 2))
            for f in checks.findings
        ]
        table = SummaryTable(["check", "verdict", "finding", "test", "p-value"], rows)
        blocks = [_summarize_checks(checks), table]
    elif model.training is None:
        blocks = [
            "A saved or streamed model holds no rows. To check it, fit it to the table again."
        ]
    else:
        blocks = ["A model of this size is checked only on request: report optreg.diagnose(model)."]
    return Section("Checks", blocks + context.render_plots(checks or model, *plot_kinds))


def _summarize_checks(checks: Checks) -> str:
    violations = ", ".join(checks.violations)
    text = f"Violated: {violations}." if violations else "No check found a violation."
    tested = {f.check for f in checks.findings if f.verdict != "untested"}
    untested = ", ".join(dict.fromkeys(f.check for f in checks.findings if f.check not in tested))
    return f"{text} Not tested: {untested}." if untested else text


def build_exclusion_section(model: Model, call: Provenance | str | None) -> Section:
    """List the rows and columns that the file reader and the design left out."""
    notes = list(call.notes) if isinstance(call, Provenance) else []
    if model.training is not None:
        design = model.training.design
        notes += design.notes
        if unused := _find_unused_rows(design, call):
            notes.append(f"Rows not used, counting from 1: {format_list(unused, 60)}.")
    elif model.notes:
        notes.append('The model holds no rows. Its notes under "Be careful" name what it left out.')
    return Section("What was set aside", [BulletList(notes) if notes else "No row and no column."])


def _find_unused_rows(design: Design, call: Provenance | str | None) -> list[int]:
    """Return the unused row numbers. Those after the last used row follow from the data's shape."""
    data = next(iter(call.positional.values()), None) if isinstance(call, Provenance) else None
    shape = data.shape if isinstance(data, DataPlaceholder) else ()
    is_unused = np.ones(max([int(design.rows.max()) + 1, *shape[:1]]), bool)
    is_unused[design.rows] = False
    return list(map(int, get_row_numbers(design, np.flatnonzero(is_unused))))
