"""Reruns of a search on parts of its rows, which estimate its accuracy and its stability."""

import math
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

from optreg._utils.arrays import Vector
from optreg._utils.execution import map_in_order
from optreg.design.design import Design
from optreg.estimators.ols import fit_estimable, fit_least_squares
from optreg.exceptions import DataError, Message, Option, SearchInterrupted
from optreg.models.model import Model
from optreg.selection.job import SearchJob
from optreg.selection.options import SearchOptions
from optreg.selection.result import SearchResult
from optreg.validation import Split, cross_validate, split_control

DEFAULT_RESAMPLE_COUNT = 50
# So many reruns of each kind are made even after the deadline.
MIN_RERUNS = 5
# The timeout of all reruns of a search that stopped early.
EARLY_STOP_RERUN_SECONDS = 10.0

# The names of the terms of a rerun's best model.
type Selection = list[str]


class RerunScheduler:
    """Runs reruns against one deadline. Each may use a tenth of the timeout."""

    def __init__(self, job: SearchJob, executor: Executor | None) -> None:
        self.job = replace(
            job,
            request=replace(job.request, top=1),
            timeout=job.timeout and job.timeout / (2 * MIN_RERUNS),
            threads=1 if executor else job.threads,
        )
        self._executor, self._deadline = executor, time.monotonic() + (job.timeout or math.inf)
        self._unfinished_count = self._skipped_count = 0

    def run_jobs(
        self, jobs: Iterable[SearchJob], job_count: int, min_count: int = MIN_RERUNS
    ) -> list[Selection]:
        selections = []
        for selection, finished in map_in_order(_select_terms, jobs, self._executor):
            selections.append(selection)
            self._unfinished_count += not finished
            if len(selections) >= min_count and time.monotonic() > self._deadline:
                break
        self._skipped_count += job_count - len(selections)
        return selections

    def describe_timeouts(self) -> Iterator[Message]:
        if count := self._unfinished_count:
            yield Message(
                "reruns_unfinished",
                t"{count} of the reruns used the best model found in their share of the time.",
            )
        if count := self._skipped_count:
            yield Message(
                "reruns_skipped", t"{count} of the reruns were left out for the time limit."
            )


def assess_by_reruns(
    result: SearchResult, job: SearchJob, options: SearchOptions, rng: np.random.Generator
) -> None:
    """Set the result's `stability`, its `wins` of control samples, and if asked its `accuracy`."""
    design, holdout, names = job.designs[0], job.holdout, job.designs[0].term_names
    scheduler = RerunScheduler(_configure_reruns(job, result), options.executor)
    resample_count = (options.resamples or DEFAULT_RESAMPLE_COUNT) if options.validate else 0
    folds = holdout.create_folds(rng) if options.validate else []
    controls = job.splits if job.request.criterion == "repeated_control" else []

    def split_in_half(seed: np.integer) -> Split:
        return split_control(holdout.units, 0.5, np.random.default_rng(seed))

    try:
        jobs = (scheduler.job.take_rows(split.train, rng) for split in folds)
        fold_selections = scheduler.run_jobs(jobs, len(folds), min_count=len(folds))
        jobs = (replace(scheduler.job, splits=[split], builder=None) for split in controls)
        control_selections = scheduler.run_jobs(jobs, len(controls))
        # Each half has its own seed, so that its rows need not be kept.
        seeds = rng.integers(2**63, size=resample_count)
        jobs = (scheduler.job.take_rows(split_in_half(seed).train, rng) for seed in seeds)
        half_selections = scheduler.run_jobs(jobs, resample_count)
    except KeyboardInterrupt:
        raise SearchInterrupted(result) from None
    result.notes += scheduler.describe_timeouts()

    inclusion = np.mean([np.isin(names, s) for s in half_selections or control_selections], axis=0)
    stability = pd.DataFrame({"inclusion": inclusion}, index=pd.Index(names, name="term"))
    if controls:
        result.wins = [
            control_selections.count([names[term] for term in subset]) / len(control_selections)
            for subset in result._outcome["subsets"]
        ]
    if options.validate:
        p_values = [
            _test_selection(design.take(split_in_half(seed).test), selection)
            for seed, selection in zip(seeds, half_selections, strict=False)
        ]
        # Twice the median of valid p-values is valid (Meinshausen, Meier and Bühlmann, 2009).
        stability["split_p_value"] = np.minimum(1, 2 * np.median(p_values, axis=0))
        result.accuracy = _estimate_accuracy(job, folds, fold_selections)
    result.stability = stability.sort_values("inclusion", ascending=False, kind="stable")


def _configure_reruns(job: SearchJob, result: SearchResult) -> SearchJob:
    """Return the job to rerun, and note in `result` how the reruns differ from the search."""
    if job.request.lenth:
        text = (
            t"Part of an orthogonal design is not orthogonal, so the reruns keep the error "
            t"variance of all rows. They have few rows for each effect, and are only a rough guide."
        )
        result.notes.append(Message("reruns_keep_variance", text))
    if not result.stopped_early:
        return job
    text = t"The reruns use the swap heuristic, since a proof is out of reach."
    result.notes.append(Message("reruns_use_swap", text))
    timeout = min(job.timeout or 0, EARLY_STOP_RERUN_SECONDS)
    return replace(job, request=job.request.use_swap(), timeout=timeout)


def _select_terms(job: SearchJob) -> tuple[Selection, bool]:
    """Return the terms of the best model, and whether the search finished."""
    try:
        outcome = job.run()
    except DataError as error:
        raise DataError("rerun_failed", t"On part of the rows, the search fails: {error}") from None
    if interruption := outcome.get("interruption"):
        raise interruption
    if not outcome["subsets"]:
        raise DataError(
            "rerun_failed",
            t"On {job.designs[0].n} of the rows, no model meets the options. Relax "
            t"{Option('include')} or {Option('min_terms')}, or search without reruns.",
        )
    names, best = job.designs[0].term_names, outcome["subsets"][outcome["best_index"] or 0]
    return [names[term] for term in best], outcome["finished"]


def _fit_terms(design: Design, names: Collection[str]) -> Model:
    terms = [index for index, name in enumerate(design.term_names) if name in names]
    return fit_estimable(partial(fit_least_squares, n_jobs=1), design.select_terms(terms), 1)


def _test_selection(design: Design, selection: Selection) -> Vector:
    """Return Bonferroni-corrected F tests of the selected terms on new rows. Other terms get 1."""
    p_values = np.ones(len(design.spec.terms))
    try:
        model = _fit_terms(design, selection)
    except DataError:
        return p_values
    estimate, starts = model.estimate, model.spec.starts
    for name, start, end in (
        zip(model.terms, starts, starts[1:], strict=False) if estimate.df else ()
    ):
        # With W' = QR, the covariance W W' is R'R.
        factor = np.linalg.qr(estimate.covariance_root[1:][start:end].T).R
        sum_of_squares = np.sum(np.linalg.solve(factor.T, estimate.slopes[start:end]) ** 2)
        f = sum_of_squares / (end - start) / max(estimate.sigma**2, 1e-300)
        p_value = special.fdtrc(end - start, estimate.df, f)
        p_values[design.term_names.index(name)] = min(1, len(selection) * p_value)
    return p_values


def _estimate_accuracy(
    job: SearchJob, folds: list[Split], selections: list[Selection]
) -> pd.DataFrame:
    design, builder = job.designs[0], job.builder
    assert builder is not None
    selections_by_fold = dict(zip(map(id, folds), selections, strict=True))

    def predict_fold(selection: Selection, fold: Split) -> Vector:
        model = _fit_terms(builder.build_fold(design, fold.train), set(selection))
        columns = builder.compute_columns(model.spec, design.rows[fold.test])
        fitted = design.take(fold.test).add_offset(model.estimate.compute_linear_predictor(columns))
        return model.spec.response.restore(fitted)

    procedures = {"search": lambda fold: predict_fold(selections_by_fold[id(fold)], fold)}
    full_model = {"least squares": partial(predict_fold, design.term_names)}
    observed = design.spec.response.restore(design.add_offset(design.arrays.response))
    try:
        return cross_validate(observed, folds, {**procedures, **full_model})
    except DataError:
        # The model with all terms is singular in some fold.
        return cross_validate(observed, folds, procedures)
