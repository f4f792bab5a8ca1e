"""The chapters of a table, of a comparison, and of any other result from its summary."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Protocol, runtime_checkable

import pandas as pd

import optreg
from optreg._utils.formatting import format_count, format_list, format_value
from optreg._utils.provenance import Provenance
from optreg.models.multi_response import MultiResponse
from optreg.reports.blocks import (
    MAX_TABLE_ROWS,
    Aside,
    Block,
    BulletList,
    Chapter,
    Code,
    DefinitionList,
    Equation,
    ReportContext,
    Section,
    format_score,
)
from optreg.reports.comparison import ModelComparison
from optreg.reports.exports import build_summary_table
from optreg.results import Heading, Result, SummaryTable
from optreg.selection.searching import MethodComparison

MAX_MODELS_IN_DETAIL, MAX_CHANGES_DESCRIBED = 8, 5


@runtime_checkable
class HasNotes(Protocol):
    @property
    def notes(self) -> Sequence[str]: ...


def build_table_chapter(table: pd.DataFrame | pd.Series) -> Chapter:
    blocks: list[Block] = [build_summary_table(table.head(MAX_TABLE_ROWS))]
    if len(table) > MAX_TABLE_ROWS:
        blocks.append(Aside(f"The first {MAX_TABLE_ROWS} of {len(table):,} rows."))
    abstract = f"A table of {format_count(len(table), 'row')}."
    return Chapter("", "", abstract, [Section("Table", blocks)])


def build_comparison_chapter(comparison: ModelComparison, context: ReportContext) -> Chapter:
    ranking = _describe_ranking(comparison)
    answer: list[tuple[str, Block]] = [("Ranking", ranking)]
    if comparison.notes:
        answer.append(("Be careful", BulletList(comparison.notes)))
    table = build_summary_table(comparison.table.drop(columns="terms"))
    rows = [[format_score(c) if isinstance(c, float) else c for c in row] for row in table.rows]
    plotted = sorted(comparison.comparable, key=lambda name: name != comparison.sort_by)[:2]
    plots = context.render_plots(comparison, *plotted)

    models = dict(list(comparison.models.items())[:MAX_MODELS_IN_DETAIL])
    suffix = f" of the first {len(models)}" if len(models) < len(comparison.models) else ""
    estimates = comparison.coefficients[list(models)].dropna(how="all")
    equations = [(name, Equation(model.equation())) for name, model in models.items()]
    calls = [(name, Code(model._provenance)) for name, model in models.items() if model._provenance]
    sections = [
        Section("The answer", [DefinitionList(answer)], is_highlighted=True),
        Section("Criteria", [SummaryTable(table.header, rows), *plots]),
        Section(f"Coefficients{suffix}", [SummaryTable.from_frame(estimates)]),
        Section(f"Equations{suffix}", [DefinitionList(equations)]),
        Section(f"The making{suffix or ' of each'}", [DefinitionList(calls)] if calls else []),
    ]
    title = f"{format_count(len(comparison.models), 'model')} compared"
    return Chapter(title, "", ranking, sections)


def _describe_ranking(comparison: ModelComparison) -> str:
    table, criterion = comparison.table, comparison.sort_by
    if criterion is None:
        return "The models stand in the order given, since no criterion was named in sort_by."
    best_names = format_list(table.index[table["rank"].eq(1).fillna(False).to_numpy(dtype=bool)])
    if "group" not in table:
        best_score = format_score(float(table[criterion].iloc[0]))
        return f"First by {criterion}: {best_names}, at {best_score}."
    text = f"The models cannot all be ranked by {criterion}, so there is no one winner."
    return f"{text} First within a group: {best_names}." if best_names else text


def build_summary_chapter(result: Result, context: ReportContext) -> Chapter:
    """Lay out any result's summary: its headings start sections, and its notes join the answer."""
    notes = list(result.notes) if isinstance(result, HasNotes) else []
    blocks = [block for block in result._build_summary() if block not in notes]
    title = blocks.pop(0) if blocks and isinstance(blocks[0], Heading) else type(result).__name__
    sentences = _describe_result(result) or list(map(str, takewhile(_is_paragraph, blocks)))
    # The details do not repeat the answer, such as the equation of a relation.
    blocks = [block for block in blocks if block not in sentences]
    cautions = [DefinitionList([("Be careful", BulletList(notes))])] if notes else []
    body: list[Block] = []
    sections = [
        Section("The answer", [*sentences, *cautions], is_highlighted=True),
        Section("Plots", context.render_plots(result, size=(6.0, 4.0))),
        Section("In detail", body),
    ]
    for block in blocks:
        if isinstance(block, Heading):
            body = []
            sections.append(Section(block, body))
        else:
            body.append(block)
    if isinstance(call := result._provenance, Provenance) and call.notes:
        sections.append(Section("What was set aside", [BulletList(call.notes)]))
    return Chapter(str(title), "", " ".join(sentences[:1]), sections)


def _is_paragraph(block: Block) -> bool:
    return isinstance(block, str) and not isinstance(block, Heading)


def _describe_result(result: Result) -> list[str]:
    """Return the answer in words, or nothing if the opening of the summary already gives it."""
    match result:
        case MethodComparison():
            return _describe_methods(result.table)
        case MultiResponse():
            terms = format_count(len(result.terms), "term")
            return [f"The same {terms} were fitted to {format_list(result)}."]
        case optreg.implicit.Relation():
            shape = f" Its shape: {result.conic().kind}." if result.is_conic else ""
            return [
                f"The {result.n:,} points lie about {format_value(result.rms_distance, 3)} (root "
                f"mean square) from this relation, which was fitted to them.{shape}",
                Equation(result.equation()),
            ]
        case optreg.implicit.Selection(alpha=alpha, best=best):
            terms = format_count(len(best.terms), "term")
            return [f"At level {alpha:g}, the choice has {terms}.", *_describe_result(best)]
        case optreg.implicit.Rotations():
            return [
                f"The relations differ by up to {result.index:.3g}°, depending on which term is "
                "taken for the response. The smaller that is, the less the choice matters.",
                *(Equation(relation.equation()) for _, relation in result.relations),
            ]
        case optreg.implicit.Constancy():
            return [
                f"{result.term} averages {format_value(result.mean, 5)}, with a coefficient of "
                f"variation of {format_value(result.cv, 3)}."
            ]
        case optreg.normalized.ChangePoints():
            return _describe_changes(result)
        case optreg.normalized.Identification():
            return _describe_identification(result)
        case optreg.normalized.Forecast():
            first = result.table.iloc[0]
            return [
                f"The next value of {result.series.name} is forecast at {result.point[0]:.4g}, "
                f"with a {100 * result.level:g}% interval from {first['lower']:.4g} to "
                f"{first['upper']:.4g}, provided that the process does not change."
            ]
        case optreg.normalized.Monitor():
            count = len(result.table)
            return [
                f"Of {format_count(count, 'window')}, {len(result.alarms):,} raised an alarm. "
                f"Chance alone would raise about {result.level * count:.2g}. "
                "A shift of the mean raises none."
            ]
    return []


def _describe_methods(table: pd.DataFrame) -> list[str]:
    sentences = []
    for criterion, rows in table.groupby("criterion", sort=False):
        methods, optimal = rows["method"], rows[rows["distance"] == 0]
        text = f"By {criterion}, {len(optimal)} of {format_count(len(rows), 'method')} reached the "
        text += "best score known."
        if len(optimal):
            text += f" The quickest of them was {optimal.nsmallest(1, 'seconds')['method'].item()}."
        if proving := ", ".join(methods[rows["proven"]]):
            text += f" A proof came from {proving}."
        if suboptimal := ", ".join(methods[rows["distance"] > 0]):
            text += f" Short of it: {suboptimal}."
        sentences.append(text)
    return [*sentences, "The scores rank the models, and are not errors to expect."]


def _describe_changes(result: optreg.normalized.ChangePoints) -> list[str]:
    from optreg.normalized.series import format_label

    series, table = result.series, result.table
    if table.empty:
        return [f"No change was found in {series.name} (p = {format_value(result.p_value, 2)})."]
    prefix = "position " if series.labels is None else ""
    sentences = [
        f"The {change.kind} of {series.name} changed at {prefix}{format_label(change.label)} "
        f"(p = {format_value(change.p_value, 2)}): the mean went from {change.mean_before:.4g} to "
        f"{change.mean_after:.4g}, and the standard deviation from "
        f"{format_value(change.sd_before, 3)} to {format_value(change.sd_after, 3)}."
        for change in table.head(MAX_CHANGES_DESCRIBED).itertuples()
    ]
    if remaining := len(table) - len(sentences):
        sentences.append(f"After these there are {format_count(remaining, 'more change')}.")
    return sentences


def _describe_identification(result: optreg.normalized.Identification) -> list[str]:
    match len(result.plausible):
        case 0:
            caveat = "But the sample rejects it, and every other."
        case 1:
            caveat = "No other suits the sample."
        case count:
            caveat = f"The sample cannot tell it from {format_count(count - 1, 'other')}."
    low, high = result.quantile(0.05), result.quantile(0.95)
    return [
        f"The density nearest to {result.series.name} is {result.best!r}. {caveat}",
        f"By that density, nine values in ten lie between {low:.4g} and {high:.4g}.",
    ]
