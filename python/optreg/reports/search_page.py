"""The chapter of a search."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import pandas as pd

from optreg._utils.formatting import FormattedNumber, format_count, format_value
from optreg.models.model import Model, format_criterion_label
from optreg.reports import model_pages
from optreg.reports.blocks import Aside, Chapter, ReportContext, Section, format_score
from optreg.reports.model_pages import Accuracy
from optreg.results import SummaryTable
from optreg.selection.criteria import CRITERIA
from optreg.selection.result import SearchResult

# On the scale of AIC, where one useless coefficient costs at most 2.
MAX_TIE_DELTA = 2.0
MAX_ALTERNATIVES, MAX_STABILITY_TERMS, MAX_NAME_LIST_LENGTH = 15, 60, 160


def build_search_chapter(result: SearchResult, context: ReportContext) -> Chapter:
    # A search for terms common to several responses has a best model for each.
    models = list(result.best.values()) if isinstance(result.best, Mapping) else [result.best]
    checks = {model: model_pages.run_checks(model, result._scope.times) for model in models}
    context.reported_models.update(models)
    responses = ", ".join(model.response for model in models)
    accuracy = _describe_accuracy(result, responses, context)
    deltas = _compute_aic_deltas(result)
    notes = [note for note in result.notes if note is not result.verdict]
    notes += _describe_ambiguity(result, deltas)
    origin = "The search", _describe_search(result)
    sections = [
        model_pages.build_answer_section(checks, accuracy, origin, notes),
        model_pages.build_accuracy_section(result.accuracy),
        _build_alternatives_section(result, deltas, models[0].spec.intercept, context),
        _build_stability_section(result, context),
        _build_path_section(result, context),
    ]
    for model in models:
        suffix = f" for {model.response}" if len(models) > 1 else ""
        for section in (
            model_pages.build_coefficient_section(model, context),
            model_pages.build_check_section(model, checks[model], context),
        ):
            sections.append(section._replace(title=section.title + suffix))
    sections.append(model_pages.build_exclusion_section(models[0], result._provenance))
    title = f"The best model {'' if result.proven else 'found '}for {responses}"
    abstract = f"{result.verdict} {model_pages.format_abstract(models[0], accuracy)}"
    return Chapter(title, model_pages.describe_model(models[0]), abstract, sections)


def _describe_accuracy(result: SearchResult, responses: str, context: ReportContext) -> Accuracy:
    if result.accuracy is not None:
        procedure = "rerunning the whole search without the rows to be forecast"
        return model_pages.describe_cross_validation(result.accuracy, responses, procedure)
    has_one_response = isinstance(result.best, Model)
    # A control sample that chose the model is no longer a test of it.
    is_testable = has_one_response and result.criterion != "control"
    if is_testable and (test_error := model_pages.describe_test_error(result.best, context)):
        return test_error
    advice = "search again" if has_one_response else "search for each response alone"
    return Accuracy(
        "Not measured. The winner's own score is no guide, since it won partly by luck. To "
        f"measure it, {advice} with validate=True (--validate on the command line).",
        is_measured=False,
    )


def _describe_search(result: SearchResult) -> str:
    scope = result._scope
    candidates = f"the {format_count(scope.candidate_count, 'candidate term')}"
    if scope.max_terms < scope.candidate_count:
        candidates = f"up to {scope.max_terms:,} of {candidates}"
    criterion = CRITERIA[result.criterion].description
    text = f"{result.verdict} It chose among {candidates} by {criterion}."
    if result.proven:
        text = f"Proven optimal: no other allowed model of {candidates} is better by {criterion}."
    reason = result.criterion_reason
    return f"{text} {reason}" if reason and reason not in result.notes else text


def _compute_aic_deltas(result: SearchResult) -> pd.Series | None:
    """Return each model's score less the best, on the scale of AIC: n ln(ratio of variances).

    Return None for a criterion that has no such scale.
    """
    table, criterion = result.table, result.criterion
    if criterion in ("aic", "aicc", "bic", "ebic", "cp", "rss"):
        scores = table["bic" if criterion == "rss" else criterion]
    elif criterion in ("press", "sigma", "adj_r2"):
        name, power = ("press", 1) if criterion == "press" else ("sigma", 2)
        scores = power * result.best.n * table[name].clip(lower=1e-300).map(math.log)
    else:
        return None
    return scores - float(scores[result.best_index])


def _describe_ambiguity(result: SearchResult, deltas: pd.Series | None) -> list[str]:
    texts = []
    if deltas is not None and (tie_count := int((deltas < MAX_TIE_DELTA).sum()) - 1) > 0:
        is_lower_bound = tie_count == len(deltas) - 1 or result._scope.per_size or not result.proven
        others = ("at least " if is_lower_bound else "") + format_count(tie_count, "other model")
        texts.append(f"The data can hardly tell this model from {others}.")
    if result.stability is not None:
        inclusion = result.stability["inclusion"]
        if unstable := [term for term in result.best.terms if inclusion[term] < 0.5]:
            texts.append(f"Chosen in under half of the reruns: {_join_names(unstable)}.")
    return texts


def _join_names(names: Sequence[str]) -> str:
    """Join as many names as fit in `MAX_NAME_LIST_LENGTH`, and count the rest."""
    ends = accumulate(len(name) + 2 for name in names)
    count = max(1, sum(end <= MAX_NAME_LIST_LENGTH for end in ends))
    remainder = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(names[:count]) + remainder


def _build_alternatives_section(
    result: SearchResult, deltas: pd.Series | None, has_intercept: bool, context: ReportContext
) -> Section:
    table, best = result.table, result.best_index
    best_terms = table["terms"][best]
    names = dict.fromkeys([result.criterion, "sigma", "r2", "bic", "wins"])
    columns = [name for name in names if name in table]
    nearest = sorted(table.index, key=lambda i: (i != best, i if deltas is None else deltas[i]))
    rows = []
    for index in sorted(nearest[:MAX_ALTERNATIVES]):
        status, terms = "best", table["terms"][index]
        if index != best:
            status = "near tie" if deltas is not None and deltas[index] < MAX_TIE_DELTA else ""
            added = [f"+ {term}" for term in terms if term not in best_terms]
            terms = added + [f"− {term}" for term in best_terms if term not in terms]
        scores = (format_score(table[name][index]) for name in columns)
        description = _join_names(terms) or "(no terms)"
        rows.append((index + 1, status, table["size"][index], description, *scores))
    legend = "The other models are given by what they add to the best one (+) and drop from it (−)."
    if deltas is not None:
        legend += f" A near tie is within {MAX_TIE_DELTA:g} of the best on the scale of AIC."
    if len(rows) < len(table):
        legend += f" These are the nearest {len(rows)} of {len(table):,}."
    legend += " The scores rank the models, and are not errors to expect."
    labels = [format_criterion_label(name, has_intercept) for name in columns]
    summary = SummaryTable(["model", "", "size", "terms", *labels], rows)
    plots = context.render_plots(result, "criterion", "terms")
    return Section("The nearest alternatives", [summary, Aside(legend), *plots])


def _build_stability_section(result: SearchResult, context: ReportContext) -> Section:
    if (stability := result.stability) is None:
        return Section("", [])
    chosen = stability[stability["inclusion"] > 0].head(MAX_STABILITY_TERMS)
    rows = [
        [term, FormattedNumber(f"{inclusion:.0%}"), *(format_value(p, 2) for p in p_values)]
        for term, inclusion, *p_values in chosen.itertuples()
    ]
    header = ["term", "chosen"]
    legend = "The share of reruns, each on a part of the rows, that chose the term."
    if "split_p_value" in stability:
        header.append("p-value")
        legend += " The p-value is from the other rows, so it allows for the selection."
    if len(rows) < len(stability):
        legend += f" These are the {len(rows)} most chosen of {len(stability):,} terms."
    plots = context.render_plots(result, "inclusion")
    return Section("How firm the choice is", [SummaryTable(header, rows), Aside(legend), *plots])


def _build_path_section(result: SearchResult, context: ReportContext) -> Section:
    if not result._scope.has_path:
        return Section("", [])
    steps = result.path[["move", "term", "size", result.criterion, "p_value"]]
    rows = [
        (*step, format_score(score), format_value(p_value, 2))
        for *step, score, p_value in steps.itertuples()
    ]
    table = SummaryTable(["step", "move", "term", "size", result.criterion, "p-value"], rows)
    return Section("The path of the search", [table, *context.render_plots(result, "path")])
