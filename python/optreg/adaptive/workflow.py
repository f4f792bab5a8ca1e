"""`adapt`: set up the problem, run the loop, and cross-validate the whole procedure."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, overload

import numpy as np
import pandas as pd
from threadpoolctl import ThreadpoolController

from optreg._utils.arguments import (
    Names,
    RandomState,
    build_unknown_name_error,
    create_generator,
    document_options,
    normalize_names,
    validate_number,
)
from optreg._utils.arrays import Vector
from optreg._utils.execution import show_progress
from optreg._utils.formatting import format_count
from optreg._utils.provenance import record_provenance
from optreg.adaptive.loop import RemedyLoop
from optreg.adaptive.problem import AdaptOptions, Problem, Purpose, TimeBudget
from optreg.adaptive.result import AdaptiveRun, AdaptiveRuns, build_point_model, build_run
from optreg.data.table import ColumnLike, Table, TableLike, as_table
from optreg.design.model_spec import ModelSpec
from optreg.design.planning import plan_design
from optreg.estimators.fitting import find_multiple_responses
from optreg.exceptions import DataError, Message, Option, SearchInterrupted, suppress_warnings, warn
from optreg.selection.request import build_term_constraints
from optreg.validation import (
    Forecaster,
    Split,
    cross_validate,
    encode_groups,
    encode_times,
    split_forward_in_time,
    split_k_fold,
)

# The fraction of `time_limit` for the main run, if validation follows.
MAIN_RUN_FRACTION = 0.3
MIN_TRAINING_ROWS = 3

# The controller finds only loaded libraries. The imports above have loaded both BLAS builds.
_THREAD_POOLS, _BLAS_LOCK, _BLAS_LIMIT = ThreadpoolController(), threading.Lock(), ExitStack()
_active_run_count = 0


@overload
def adapt(data: TableLike, response: str | int | None = None, **options: Any) -> AdaptiveRun: ...
@overload
def adapt(data: TableLike, response: ColumnLike, **options: Any) -> AdaptiveRun | AdaptiveRuns: ...
@record_provenance("adapt")  # type: ignore[misc]
@document_options(AdaptOptions)
def adapt(
    data: TableLike,
    response: ColumnLike | Sequence[str] | None = None,
    *,
    purpose: Purpose = AdaptOptions.purpose,
    formula: str | None = AdaptOptions.formula,
    predictors: Names = AdaptOptions.predictors,
    degree: int = AdaptOptions.degree,
    factors: Names = AdaptOptions.factors,
    weights: ColumnLike | None = AdaptOptions.weights,
    intercept: bool = AdaptOptions.intercept,
    on_missing: str = AdaptOptions.on_missing,
    include: Names = AdaptOptions.include,
    exclude: Names = AdaptOptions.exclude,
    forbid: Names = AdaptOptions.forbid,
    order: ColumnLike | bool | None = AdaptOptions.order,
    groups: ColumnLike | None = AdaptOptions.groups,
    noise: Mapping[str, float] | None = AdaptOptions.noise,
    level: float = AdaptOptions.level,
    validate: bool = AdaptOptions.validate,
    folds: int = AdaptOptions.folds,
    time_limit: float | None = AdaptOptions.time_limit,
    random_state: RandomState = AdaptOptions.random_state,
    n_jobs: int | None = AdaptOptions.n_jobs,
    progress: bool | None = AdaptOptions.progress,
) -> AdaptiveRun | AdaptiveRuns:
    """Fit, check the assumptions, apply the remedy that gains most, and check again.

    The data and its terms are given as for `optreg.search`. Outliers may be downweighted, but they
    are never deleted.

    Parameters
    ----------
    data : table
        A pandas, polars or pyarrow table, a dict of columns, or an array of rows.
    response : str, array-like or list of str, optional
        The column to model, or its values. Several responses are adapted separately: they share
        `time_limit`, and none is a predictor of another.
    {options}

    Returns
    -------
    AdaptiveRun or AdaptiveRuns
        The model, the remedies that were tried, and the cross-validated accuracy. For several
        responses, a mapping from each response to its run.

    Raises
    ------
    DataError
        The data or an option cannot be used.
    SearchInterrupted
        On Ctrl-C. Its `result` is the run so far, without its accuracy.

    Examples
    --------
    >>> import optreg
    >>> data = optreg.load_example("reactor")
    >>> run = optreg.adapt(data, "yield", purpose="description", validate=False)
    >>> "search" in run.remedies
    True
    >>> run.model.predict(data.head(3)).shape
    (3,)
    """
    options = AdaptOptions.from_arguments(locals())
    table, responses = find_multiple_responses(data, response) or (as_table(data), [])
    if len(responses) > 1:
        return _adapt_responses(table, responses, options)
    response = responses[0] if responses else response
    return _adapt_response(table, response, options, options.time_limit)


def _adapt_responses(table: Table, responses: list[str], options: AdaptOptions) -> AdaptiveRuns:
    """Give each response an equal part of the remaining time, or of `time_limit` if more."""
    for name in responses:
        table.get_numbers(name)
        if name in normalize_names(options.predictors):
            raise DataError(
                "response_among_predictors",
                t"The response {name!r} is among the {Option('predictors')}. Remove it from them.",
            )
    runs: dict[str, AdaptiveRun] = {}
    start, time_limit = time.monotonic(), options.time_limit
    for index, name in enumerate(responses):
        timeout = None
        if time_limit is not None:
            remaining = time_limit - (time.monotonic() - start)
            timeout = max(remaining / (len(responses) - index), time_limit / len(responses))
        others = [other for other in responses if other != name]
        try:
            runs[name] = _adapt_response(table, name, options, timeout, others)
        except KeyboardInterrupt as interruption:
            if isinstance(interruption, SearchInterrupted):
                runs[name] = interruption.result
            if not runs:
                raise
            raise SearchInterrupted(AdaptiveRuns(runs, interrupted=True)) from None
    return AdaptiveRuns(runs)


def _adapt_response(
    table: Table,
    response: ColumnLike | None,
    options: AdaptOptions,
    timeout: float | None,
    other_responses: Sequence[str] = (),
) -> AdaptiveRun:
    with show_progress(options.progress, "", timeout) as report:
        budget, rng = TimeBudget(timeout, report), create_generator(options.random_state)
        seed = int(rng.integers(2**63))
        problem = _build_problem(table, response, options, other_responses, seed)
        splits, description = _split_rows(problem, rng) if options.validate else ([], "")
        # The warnings of trial models are irrelevant, and the final model has its own notes.
        with suppress_warnings(), _limit_blas_threads():
            run = _fit_and_validate(problem, budget, splits)
    run.validation = "" if run.accuracy is None else description
    if budget.timed_out:
        text = t"The time ran out before every remedy was tried. Raise {Option('time_limit')}."
        run.finished = False
        run.notes.append(Message("time_limit_reached", text))
        warn(run.notes[-1])
    return run


def _fit_and_validate(problem: Problem, budget: TimeBudget, splits: list[Split]) -> AdaptiveRun:
    budget.allocate_fraction(MAIN_RUN_FRACTION if splits else 1)
    try:
        loop = RemedyLoop(problem, budget)
    except SearchInterrupted:
        # There is no model yet, and the result of the initial search is not an AdaptiveRun.
        raise KeyboardInterrupt from None
    run = None
    try:
        loop.run_rounds()
        run = build_run(loop)
        try:
            run.accuracy = _cross_validate_loop(problem, budget, splits) if splits else None
        except DataError as error:
            run.notes.append(Message("not_validated", t"The accuracy was not measured. {error}"))
            budget.timed_out |= budget.remaining_seconds <= 0
    except KeyboardInterrupt:
        run = run or build_run(loop)
        text = t"Interrupted: this is the best model so far, and its accuracy is unknown."
        run.finished = False
        run.notes.append(Message("interrupted", text))
        raise SearchInterrupted(run) from None
    return run


def _build_problem(
    table: Table,
    response: ColumnLike | None,
    options: AdaptOptions,
    other_responses: Sequence[str],
    seed: int,
) -> Problem:
    order, groups = None if options.order is False else options.order, options.groups
    builder = plan_design(
        table,
        response,
        options,
        include=options.include,
        exclude=options.exclude,
        labels=[*table.find_columns(groups=groups, order=order), *other_responses],
        searching=True,
        threads=options.thread_count,
    )
    design = builder.build()
    if design.offsets is not None and design.spec.response.transformed:
        raise DataError(
            "transformed_offset",
            t"adapt takes offset() only with an untransformed response. Subtract the offset in the "
            t"response, as in log(y/area) ~ x, or use optreg.search or optreg.fit.",
        )
    times = None if order is None else encode_times(table, order, design.rows)
    group_codes = None if groups is None else encode_groups(table, groups, design.rows)
    # Times can serve as a trend if they name a numeric column, or are a numeric copy of one.
    is_eligible = isinstance(order, str) or np.asarray(order).dtype.kind in "fiu"
    names = table.find_columns(order=order) if is_eligible else []
    time_column = next((name for name in names if table.raw[name].dtype.kind in "fiu"), None)
    constraints = build_term_constraints(design, options.include, options.exclude, True, None)
    pairs = zip(design.term_names, constraints, strict=True)
    forced = frozenset(name for name, constraint in pairs if constraint.forced)
    if options.noise is not None:
        _validate_noise(options.noise, design.spec, other_responses)
    return Problem(options, builder, design, times, group_codes, time_column, forced, seed)


def _validate_noise(noise: object, spec: ModelSpec, other_responses: Sequence[str]) -> None:
    response = spec.response.name
    if not isinstance(noise, Mapping) or response not in noise or spec.response.transformed:
        raise DataError(
            "invalid_noise",
            t"{Option('noise')} must map the untransformed response, {response!r}, and each noisy "
            t"predictor to the standard deviation of its errors.",
        )
    for name in (name for name in noise if name not in other_responses):
        if name not in (known := [*spec.ranges, response]):
            raise build_unknown_name_error("numeric column", name, known, "noise")
        if noise[name] != 0:
            validate_number(f"The noise of {name!r}, unless 0,", noise[name], 0)


def _split_rows(problem: Problem, rng: np.random.Generator) -> tuple[list[Split], str]:
    """Return the splits that validate the loop, and their description."""
    if problem.times is not None:
        splits = split_forward_in_time(problem.times, problem.options.folds)
        periods = format_count(len(splits), "later period")
        return splits, f"{periods}, each forecast from all before it"
    units = np.arange(problem.n) if problem.groups is None else problem.groups
    splits = split_k_fold(units, problem.options.folds, rng)
    suffix = "" if problem.groups is None else " of whole groups"
    return splits, format_count(len(splits), "fold") + suffix


def _cross_validate_loop(problem: Problem, budget: TimeBudget, splits: list[Split]) -> pd.DataFrame:
    """Rerun the loop on the training rows of each split. Raises DataError if one cannot be run."""
    if min(len(split.train) for split in splits) < MIN_TRAINING_ROWS:
        raise DataError("too_few_rows", t"A fold would leave too few rows to fit.")
    remaining_counts = iter(range(len(splits), 0, -1))

    def predict_adaptively(split: Split) -> Vector:
        if budget.remaining_seconds <= 0:
            raise DataError(
                "time_limit_reached", t"The time ran out. Raise {Option('time_limit')}."
            )
        budget.allocate_fraction(1 / next(remaining_counts))
        loop = RemedyLoop(problem.take_rows(split.train), budget)
        loop.run_rounds()
        _, model = build_point_model(loop)
        columns = problem.builder.compute_columns(model.spec, problem.design.rows[split.test])
        return model.spec.response.restore(model.estimate.compute_linear_predictor(columns))

    baseline: Forecaster = partial(_predict_baseline, problem)
    procedures = {"adapt": predict_adaptively, "least squares": baseline}
    accuracy = cross_validate(problem.observed, splits, procedures)
    return accuracy.assign(relative_rmse=accuracy["rmse"] / accuracy["rmse"]["least squares"])


def _predict_baseline(problem: Problem, split: Split) -> Vector:
    """Use least squares on all terms, with the minimum-norm solution if it is not unique."""
    design = problem.builder.build_fold(problem.design, split.train)
    (train, response, _, intercept), weights = design.arrays, problem.weights[split.train]
    test = problem.builder.compute_columns(design.spec, problem.design.rows[split.test])
    centres = intercept * np.average(train, axis=1, weights=weights)[:, None]
    mean = intercept * np.average(response, weights=weights)
    norms = np.linalg.norm(train - centres, axis=1, keepdims=True)
    is_varying = norms > 1e-13 * np.linalg.norm(train, axis=1, keepdims=True)
    scales, root_weights = np.where(is_varying, norms, np.inf), np.sqrt(weights)
    scaled = (train - centres) / scales * root_weights
    slopes = np.linalg.lstsq(scaled.T, (response - mean) * root_weights, rcond=1e-12)[0]
    return design.spec.response.restore(mean + slopes @ ((test - centres) / scales))


@contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Use one BLAS thread, until the last of any overlapping runs in this process ends.

    NumPy and SciPy each have a thread pool. On small matrices the pools compete for the cores,
    which makes a run up to ten times slower.
    """
    global _active_run_count
    with _BLAS_LOCK:
        if not _active_run_count:
            _BLAS_LIMIT.enter_context(_THREAD_POOLS.limit(limits=1, user_api="blas"))
        _active_run_count += 1
    try:
        yield
    finally:
        with _BLAS_LOCK:
            _active_run_count -= 1
            if not _active_run_count:
                _BLAS_LIMIT.close()
