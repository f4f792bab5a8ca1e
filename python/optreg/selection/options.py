"""The search methods, and the options of `search`."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Literal, NamedTuple

from numpy.typing import ArrayLike

from optreg._utils.arguments import (
    Names,
    RandomState,
    declare_option,
    normalize_names,
    validate_bool,
    validate_choice,
    validate_integer,
    validate_number,
    validate_timeout,
)
from optreg._utils.formatting import format_list
from optreg.data.table import ColumnLike, TableLike
from optreg.design.planning import DesignOptions, declare_on_missing
from optreg.exceptions import DataError, Option
from optreg.selection.criteria import CRITERIA, HELD_OUT_CRITERIA, MODEL_CRITERIA

AUTO_TIME_LIMIT = 60.0
MAX_TOP, MAX_SPLITS = 10_000, 1000

type TimeLimit = float | Literal["auto"] | None
# A share of the rows, their labels or a mask, a second table, or a pair (x, y).
type ControlLike = float | ArrayLike | TableLike


class Method(NamedTuple):
    name: str
    # "enumeration" visits subsets in a tree; "deletion" removes terms from the full model.
    kind: Literal["enumeration", "deletion", "stepwise", "random"]
    is_exact: bool = False
    # Whether it screens models by one response's RSS, which says nothing of other rows.
    screens_by_rss: bool = False
    # The options that only some methods take.
    options: tuple[str, ...] = ()


METHODS = {
    method.name: method
    for method in (
        Method("branch_and_bound", "enumeration", is_exact=True),
        Method("complete", "enumeration", is_exact=True),
        Method("normal_systems", "enumeration", is_exact=True, screens_by_rss=True),
        Method("lamotte_hocking", "deletion", True, screens_by_rss=True, options=("depth",)),
        Method("lamotte_hocking_modified", "deletion", screens_by_rss=True, options=("depth",)),
        Method("stepwise", "stepwise", options=("start", "p_enter", "p_remove", "secondary")),
        Method("forward", "stepwise", options=("p_enter", "secondary")),
        Method("backward", "stepwise", options=("p_remove", "secondary")),
        Method("swap", "random"),
        Method("random_adaptation", "random"),
        Method("random_return", "random"),
    )
}
EXACT_METHODS = tuple(name for name, method in METHODS.items() if method.is_exact)
HEURISTIC_METHODS = tuple(name for name in METHODS if name not in EXACT_METHODS)
METHOD_OPTIONS = tuple(dict.fromkeys(name for each in METHODS.values() for name in each.options))


def _validate_secondary(_: str, secondary: Names) -> list[str]:
    choices = [name for name in MODEL_CRITERIA if name != "rss"]
    names = normalize_names(secondary)
    names = ["press" if name in ("True", "sigma_loo") else name for name in names]
    return [validate_choice("secondary criterion", name, choices) for name in names]


def _validate_time_limit(_: str, time_limit: TimeLimit) -> TimeLimit:
    is_auto = isinstance(time_limit, str) and time_limit == "auto"
    return "auto" if is_auto else validate_timeout(time_limit)  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class SearchOptions(DesignOptions):
    """Options that apply only to some methods or criteria are None until they are given."""

    on_missing: str = declare_on_missing("auto")
    criterion: str | None = declare_option(
        None,
        f"What ranks the models: {format_list(CRITERIA, len(CRITERIA))}. By default it is chosen "
        "from the design, and `criterion_reason` says why.",
        validate_choice,
        choices=CRITERIA,
    )
    method: str = declare_option(
        "branch_and_bound",
        f"How to search: exactly, by {format_list(EXACT_METHODS)}, or heuristically, by "
        f"{format_list(HEURISTIC_METHODS)}.",
        validate_choice,
        choices=METHODS,
    )
    top: int = declare_option(
        5, "How many models to keep.", validate_integer, minimum=1, maximum=MAX_TOP
    )
    per_size: bool = declare_option(
        False, 'Keep the top models of each size, as the criterion "rss" does.', validate_bool
    )
    min_terms: int | None = declare_option(
        None, "The minimum number of terms, counting forced ones.", validate_integer, minimum=0
    )
    max_terms: int | None = declare_option(
        None, "The maximum number of terms; only wide data has one.", validate_integer, minimum=0
    )
    include: Names = declare_option(None, "Terms in every model.")
    exclude: Names = declare_option(None, "Terms or columns in no model.")
    hierarchy: bool = declare_option(
        True, "Whether an interaction or a power needs its parents in the model.", validate_bool
    )
    at_most_one: Iterable[Names] | None = declare_option(
        None, 'Sets of mutually exclusive terms. An example is [["sensor_a", "sensor_b"]].'
    )
    common: bool = declare_option(
        False,
        "With several responses, find one set of terms for all. Otherwise each has its own "
        "search, with an equal share of `time_limit`.",
        validate_bool,
    )
    variance: float | None = declare_option(
        None, 'The error variance in "cp" and "lenth", if it is known.', validate_number, low=0
    )
    control: ControlLike | None = declare_option(
        None, "The control sample: a share of the rows (0.25), their labels, or a second table."
    )
    repeats: int | None = declare_option(
        None, "The number of control samples (20).", validate_integer, minimum=2, maximum=MAX_SPLITS
    )
    folds: int | None = declare_option(
        None, "The number of folds (5).", validate_integer, minimum=2, maximum=MAX_SPLITS
    )
    groups: ColumnLike | None = declare_option(
        None, "A column, or values, whose groups of rows are held out together."
    )
    order: ColumnLike | bool | None = declare_option(
        None, "A column, or values, by which later rows are held out. True is the rows' own order."
    )
    start: str | None = declare_option(
        None,
        'The model that "stepwise" starts from: "empty" (the default) or "full".',
        validate_choice,
        choices=("empty", "full"),
    )
    p_enter: float | None = declare_option(
        None, "The F test's level for adding a term (0.05).", validate_number, low=0, high=1
    )
    p_remove: float | None = declare_option(
        None, "The F test's level for removing a term (0.1).", validate_number, low=0, high=1
    )
    secondary: Names = declare_option(
        None, "Criteria that no move by a stepwise F test may worsen.", _validate_secondary
    )
    depth: int | None = declare_option(
        None,
        "How many deletions define a group in LaMotte and Hocking's search (3).",
        validate_integer,
        minimum=1,
        maximum=100,
    )
    validate: bool = declare_option(
        False,
        "Rerun the whole search on parts of the rows, for its accuracy and stability. That may "
        "take `time_limit` again. It does not change the chosen model.",
        validate_bool,
    )
    resamples: int | None = declare_option(
        None,
        "How many random halves of the rows the stability is estimated from (50).",
        validate_integer,
        minimum=2,
        maximum=10_000,
    )
    time_limit: TimeLimit = declare_option(
        "auto",
        "Seconds after which the best models so far are returned, unproven. None is no limit. "
        '"auto" is 60; if no criterion is given either, a search whose proof would take far longer '
        "returns within seconds.",
        _validate_time_limit,
    )
    n_jobs: int | None = declare_option(
        None,
        "The number of threads; by default all cores. A finished search does not depend on it.",
    )
    executor: Executor | None = declare_option(
        None, "Where to run the branch and bound, in shards, and the reruns of `validate`."
    )
    shards: int | None = declare_option(
        None,
        "How many shards the executor is kept busy with (64).",
        validate_integer,
        minimum=1,
        maximum=100_000,
    )
    random_state: RandomState = declare_option(0, "The seed of everything random.")
    progress: bool | None = declare_option(
        None, "Whether to draw a progress bar on standard error; by default only on a terminal."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resamples is not None and not self.validate:
            raise DataError(
                "option_not_applicable",
                t"{Option('resamples')} requires {Option('validate', True)}.",
            )
        for name in METHOD_OPTIONS:
            if getattr(self, name) is not None and name not in METHODS[self.method].options:
                methods = format_list(
                    each.name for each in METHODS.values() if name in each.options
                )
                raise DataError(
                    "option_not_applicable",
                    t"{Option(name)} does not apply to {Option('method', self.method)}. Omit it, "
                    t"or choose from the methods {methods}.",
                )
        if self.uses_f_tests and self.criterion not in (None, "f"):
            raise DataError(
                "option_not_applicable",
                t"{Option('p_enter')}, {Option('p_remove')} and {Option('secondary')} require "
                t"{Option('criterion', 'f')}; got {self.criterion!r}. To keep the F tests and "
                t"guard that criterion too, pass it as {Option('secondary')}.",
            )

    @property
    def uses_f_tests(self) -> bool:
        if self.p_enter or self.p_remove or self.secondary is not None:
            return True
        return self.criterion == "f" and METHODS[self.method].kind == "stepwise"

    @property
    def requested_criterion(self) -> str | None:
        """The criterion that is named or implied. None leaves the choice to the design."""
        if self.criterion or self.uses_f_tests:
            return self.criterion or "f"
        for name in HELD_OUT_CRITERIA:
            if getattr(self, CRITERIA[name].split_options[0]) is not None:
                return name
        return None

    @property
    def timeout(self) -> float | None:
        return AUTO_TIME_LIMIT if self.time_limit == "auto" else self.time_limit

    @property
    def may_stop_early(self) -> bool:
        """Whether to stop before the timeout if a proof would take far longer."""
        return self.time_limit == "auto" and self.criterion is None
