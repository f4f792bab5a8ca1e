"""`report`: any results as one HTML file that needs neither a network nor a script."""

import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path

import jinja2
import pandas as pd
from markupsafe import Markup

import optreg
from optreg._utils.arguments import validate_bool
from optreg._utils.files import FilePath, write_atomically
from optreg._utils.formatting import escape_control_characters, format_count, format_list
from optreg._utils.provenance import Provenance, __version__
from optreg.diagnostics.checks import Checks
from optreg.exceptions import DataError, Option
from optreg.models.model import Model
from optreg.models.multi_response import MultiResponse
from optreg.reports import blocks, model_pages, search_page, summary_pages
from optreg.reports.blocks import Aside, Block, Chapter, Code, ReportContext, Section
from optreg.reports.comparison import ModelComparison
from optreg.results import Heading, Result, ResultMapping, SummaryTable
from optreg.selection.result import SearchResult

MAX_CHAPTERS = 1000
# More plots would make the page slow to write and too large to send.
MAX_CHAPTERS_WITH_PLOTS = 20

# What has one chapter, and what `report` accepts.
type Subject = Result | pd.DataFrame | pd.Series
type Reportable = Subject | Sequence[Reportable] | Mapping[str, Reportable]


def report(
    result: Reportable,
    path: FilePath,
    *,
    title: str | None = None,
    settings: Mapping[str, object] | None = None,
    plots: bool = True,
) -> None:
    """Write results as one self-contained HTML page.

    Parameters
    ----------
    result : Result, pandas.DataFrame, or a list or mapping of them
        Any result of optreg, or a table. Each member of a list or a mapping gets a chapter.
    path : str or path-like
        The file to write, which is replaced only by a complete page.
    title : str, optional
        The title of the page. By default it says what was analysed.
    settings : mapping, optional
        Further entries for "Settings and versions". Text of several lines, such as a scenario,
        keeps its layout.
    plots : bool, default True
        Whether to draw the plots, which take most of the time.

    Raises
    ------
    DataError
        If `result` holds anything else, or more than 1,000 results, or `path` cannot be written.

    Examples
    --------
    >>> import optreg
    >>> result = optreg.search(optreg.load_example("reactor"), "yield")
    >>> optreg.report(result, "yield.html", plots=False)
    """
    if settings is not None and not isinstance(settings, Mapping):
        raise DataError(
            "invalid_settings",
            t"{Option('settings')} must map names to values, not be a {type(settings).__name__}.",
        )
    subjects = list(_iterate_subjects("", result))
    chapters = _build_chapters(subjects, validate_bool("plots", plots))
    entries = [_format_setting(name, value) for name, value in (settings or {}).items()]
    closing: list[Block] = [blocks.DefinitionList([*entries, ("Versions", _format_versions())])]
    subtitles = [f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"]
    if len(chapters) == 1:
        subtitles[:0] = [chapters[0].title if title else "", chapters[0].subtitle]
        closing[:0] = _describe_call(subjects[0][1])
    else:
        for chapter, (_, subject) in zip(chapters, subjects, strict=True):
            chapter.sections.append(Section("How to rerun it", _describe_call(subject)))
    page = _load_template().render(
        title=title or _choose_title(result, chapters),
        subtitle=" · ".join(filter(None, subtitles)),
        chapters=chapters,
        closing=[Section("Settings and versions", closing)],
    )
    write_atomically(path, page)


def _iterate_subjects(name: str, result: Reportable) -> Iterator[tuple[str, Subject]]:
    """Flatten lists and mappings. The name of a subject joins the keys that lead to it."""
    match result:
        case Mapping():
            # A joint fit has a chapter of its own, before that of each response.
            if isinstance(result, MultiResponse):
                yield name, result
            for key, member in result.items():
                yield from _iterate_subjects(f"{name}: {key}" if name else str(key), member)
        case Result() | pd.DataFrame() | pd.Series():
            yield name, result
        case Sequence() if not isinstance(result, str | bytes):
            for member in result:
                yield from _iterate_subjects(name, member)
        case _:
            raise DataError(
                "not_reportable",
                t"Cannot report {f'{name!r}, ' if name else ''}a {type(result).__name__}. Pass a "
                t"result of optreg or a data frame, or a list or a mapping of them.",
            )


def _build_chapters(subjects: list[tuple[str, Subject]], include_plots: bool) -> list[Chapter]:
    if not 0 < (count := len(subjects)) <= MAX_CHAPTERS:
        raise DataError(
            "invalid_result_count",
            t"A report takes from 1 to {MAX_CHAPTERS:,} results, not {count:,}.",
        )
    test_errors = {
        subject.models[str(name)]: error
        for _, subject in subjects
        if isinstance(subject, ModelComparison) and "test_rmse" in subject.table
        for name, error in subject.table["test_rmse"].items()
    }
    context, chapters = ReportContext(include_plots, test_errors), []
    for index, (name, subject) in enumerate(subjects):
        plot_limit: list[Block] = []
        if include_plots and index == MAX_CHAPTERS_WITH_PLOTS:
            context = replace(context, include_plots=False)
            plot_limit.append(Aside(f"Only the first {index} results of a report have plots."))
        title, subtitle, abstract, sections = _build_chapter(subject, context)
        if name:
            title, subtitle = name, " · ".join(filter(None, [title, subtitle]))
        sections = [*map(_truncate_tables, sections), Section("Plots", plot_limit)]
        chapters.append(Chapter(title or "Table", subtitle, abstract, sections))
    return chapters


def _build_chapter(subject: Subject, context: ReportContext) -> Chapter:
    """Dispatch on the type. Any other result, such as a scenario's, is shown by its summary."""
    match subject:
        case pd.DataFrame() | pd.Series():
            return summary_pages.build_table_chapter(subject)
        case Model():
            return model_pages.build_model_chapter(subject, context)
        case Checks():
            return model_pages.build_checks_chapter(subject, context)
        case SearchResult():
            return search_page.build_search_chapter(subject, context)
        case ModelComparison():
            return summary_pages.build_comparison_chapter(subject, context)
        case optreg.AdaptiveRun():
            return model_pages.build_adaptive_chapter(subject, context)
        case _:
            return summary_pages.build_summary_chapter(subject, context)


def _truncate_tables(section: Section) -> Section:
    parts = [part for block in section.blocks for part in blocks.truncate_table(block)]
    return section._replace(blocks=parts)


def _describe_call(subject: Subject) -> list[Block]:
    """Return the code that reproduces a result, and the defaults that the code relies on."""
    if not isinstance(subject, Result) or (call := subject._provenance) is None:
        return []
    described: list[Block] = [Code(call)]
    if isinstance(call, Provenance):
        # `diagnose` takes a model, whose own call comes first.
        model_call = subject.model._provenance if isinstance(subject, Checks) else None
        if isinstance(model_call, Provenance) and not call.accessor:
            described.insert(0, Code(model_call.format_code(target="model")))
        if defaults := call.get_unchanged_settings():
            listed = ", ".join(f"{name}={value!r}" for name, value in defaults.items())
            described.append(Aside(f"By default: {listed}."))
    return described


def _choose_title(result: Reportable, chapters: list[Chapter]) -> str:
    if len(chapters) == 1:
        return chapters[0].title
    if isinstance(result, ResultMapping):
        return f"Models of {format_list(result, 4)}"
    return f"A report of {format_count(len(chapters), 'result')}"


def _format_setting(name: object, value: object) -> tuple[str, Block]:
    if isinstance(value, Code) or "\n" in str(value):
        return str(name), Code("\n".join(str(value).expandtabs(4).splitlines()))
    return str(name), str(value)


def _format_versions() -> str:
    """List only the imported libraries, since no other can have affected the results."""
    names = [name for name in ("numpy", "scipy", "pandas", "matplotlib") if name in sys.modules]
    libraries = [f"{name} {sys.modules[name].__version__}" for name in names]
    machine = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return ", ".join([f"optreg {__version__}", *libraries, machine])


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        auto_reload=False,
        finalize=lambda value: (
            value if isinstance(value, Markup) else escape_control_characters(str(value))
        ),
    )
    environment.tests["instance"] = isinstance
    names = {"blocks": blocks, "Heading": Heading, "SummaryTable": SummaryTable}
    return environment.get_template("page.html", globals=names | {"newline": Markup("\n")})
