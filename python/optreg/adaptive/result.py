"""The result of `adapt`, and the construction of its final model from the last candidate."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from optreg._utils.formatting import format_count, format_value
from optreg._utils.provenance import Provenance
from optreg.adaptive.evaluator import Candidate
from optreg.adaptive.extrapolation import bound_term
from optreg.adaptive.loop import RemedyLoop, Step
from optreg.adaptive.problem import ModelConfiguration
from optreg.diagnostics.base import Finding
from optreg.diagnostics.checks import Checks, tabulate_findings
from optreg.estimators.bayesian_ridge import RobustBayesianRidgeModel
from optreg.estimators.covariance import apply_standard_errors
from optreg.estimators.ridge import RidgeModel
from optreg.estimators.robust import BisquareModel
from optreg.estimators.tls import fit_total_least_squares
from optreg.exceptions import DataError, Message
from optreg.models.error_model import ErrorModel
from optreg.models.model import Model
from optreg.results import Heading, PlottableResult, ResultMapping, Summary, SummaryTable

# With fewer held-out errors, the normal distribution estimates their quantiles better than they do.
MIN_QUANTILES, MAX_QUANTILES = 20, 999
# The optimism from an irrelevant term that a search could select, in coefficients: the mean of t²
# over the region where t² exceeds the criterion's threshold of about 3.4.
OPTIMISM_PER_CANDIDATE = 0.33
# The best of M irrelevant subsets has about M^(−1/df) times a typical one's sigma. Most selected
# terms are relevant, so only this fraction of the exponent applies.
SELECTION_BIAS_EXPONENT = 0.7
_SANDWICHES = {"hc3": ("variance", "HC3"), "newey_west": ("independence", "Newey-West")}
_VERBS = {"forecast": "forecast", "description": "describe", "both": "describe and forecast"}


@dataclass(eq=False, repr=False)
class AdaptiveRun(PlottableResult):
    """The model that `adapt` built, the reasons for it, and the accuracy to expect of it.

    Attributes
    ----------
    model : Model
        The final model, which predicts, plots and saves like any other.
    purpose : str
        The purpose that it was built for.
    remedies : tuple of str
        The names of the remedies that it uses.
    checks : Checks
        The checks of its assumptions.
    notes : list of str
        Which rows and columns were not used, and whether the run ended early.
    accuracy : pandas.DataFrame or None
        The cross-validated error of the whole procedure, of least squares and of the mean, on the
        same folds. None if the run was not validated.
    validation : str
        A description of those folds.
    finished : bool
        False if `time_limit` or Ctrl-C stopped the run or its validation.

    Examples
    --------
    >>> import optreg
    >>> run = optreg.adapt(optreg.load_example("reactor"), "yield", folds=2)
    >>> run.accuracy.index.tolist()
    ['adapt', 'least squares', 'mean']
    >>> run.steps.query("kept")["action"].iloc[0]
    "logarithm of 'feed'"
    """

    model: Model
    purpose: str
    remedies: tuple[str, ...]
    checks: Checks
    trials: list[Step]
    notes: list[str]
    accuracy: pd.DataFrame | None = None
    validation: str = ""
    finished: bool = True

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row for each remedy tried, with its reason, gain and outcome; best first in a round."""
        return pd.DataFrame(self.trials, columns=list(Step._fields)).astype({"kept": bool})

    @cached_property
    def unresolved(self) -> pd.DataFrame:
        """The rows of `checks.table` that still show a violation or give advice."""
        return tabulate_findings(self._list_unresolved())

    def _list_unresolved(self) -> list[Finding]:
        return [f for f in self.checks.findings if f.verdict in ("violated", "advisory")]

    def _set_provenance(self, provenance: Provenance) -> None:
        super()._set_provenance(provenance)
        self.model._set_provenance(provenance.select(".model"))
        self.checks._set_provenance(provenance.select(".checks"))

    def _build_summary(self) -> Summary:
        model, verb = self.model, _VERBS[self.purpose]
        rows = [
            (
                s.round,
                s.check,
                format_value(s.p_value, 2),
                s.verdict,
                s.action,
                format_value(s.gain, 3),
            )
            for s in self.trials
            if s.kept
        ]
        summary: Summary = [
            Heading(f"Adapted to {verb} {model.response}, from {format_count(model.n, 'row')}"),
            f"Kept {len(rows)} of the {len(self.trials)} remedies tried."
            if self.trials
            else "No check asked for a remedy.",
        ]
        if rows:
            header = ["round", "check", "p_value", "verdict", "remedy", "gain"]
            summary.append(SummaryTable(header, rows))
        if unresolved := self._list_unresolved():
            summary.append(Heading("Unresolved"))
            summary += [Message(f.message.code, t"{f.check}: {f.message}") for f in unresolved]
        if self.accuracy is not None:
            summary.append(Heading(f"Error to expect, by rerunning adapt on {self.validation}"))
            summary.append(SummaryTable.from_frame(self.accuracy))
        summary += [block for block in model._build_summary() if block not in model.notes]
        return [*summary, *self.notes]


@dataclass(eq=False, repr=False)
class AdaptiveRuns(ResultMapping[AdaptiveRun]):
    """A mapping from each response to its `AdaptiveRun`.

    After Ctrl-C, it holds only the responses that have a model.

    Examples
    --------
    >>> import optreg
    >>> runs = optreg.adapt(optreg.load_example("reactor"), ["yield", "temp"], validate=False)
    >>> runs["temp"].model.response
    'temp'
    """

    runs: dict[str, AdaptiveRun]
    interrupted: bool = False

    def _get_members(self) -> dict[str, AdaptiveRun]:
        return self.runs

    @property
    def finished(self) -> bool:
        """Whether every response has a finished run."""
        return not self.interrupted and all(run.finished for run in self.values())

    @property
    def accuracy(self) -> pd.DataFrame | None:
        """The `accuracy` of each validated run, indexed by response. None if there is none."""
        frames = {name: run.accuracy for name, run in self.items() if run.accuracy is not None}
        return pd.concat(frames, names=["response"]) if frames else None

    @property
    def steps(self) -> pd.DataFrame:
        """The `steps` of each run, indexed by response."""
        return pd.concat({name: run.steps for name, run in self.items()}, names=["response"])

    @property
    def unresolved(self) -> pd.DataFrame:
        """The `unresolved` checks of each run, indexed by response."""
        return pd.concat({name: run.unresolved for name, run in self.items()}, names=["response"])

    def _build_summary(self) -> Summary:
        return [block for run in self.values() for block in run._build_summary()]


def build_point_model(loop: RemedyLoop) -> tuple[Candidate, Model]:
    """Return the final coefficients and extrapolation limits, which are all that a fold needs."""
    problem, candidate = loop.problem, loop.evaluator.refine_candidate(loop.current)
    model = candidate.fit.model
    if (noise := problem.options.noise) is not None:
        design = model.require_training("adapt").design
        inputs = [name for term in design.spec.terms for name in term.iterate_numeric_inputs()]
        levels = {name: noise.get(name, 0.0) for name in [*inputs, design.spec.response.name]}
        model = fit_total_least_squares(design, levels, n_jobs=problem.options.thread_count)
    factory, snr = loop.evaluator.factory, candidate.signal_to_noise_ratio
    terms = [bound_term(f, candidate.config, factory, snr) for f in candidate.features]
    spec = replace(problem.build_spec(terms), response=candidate.response)
    return candidate, replace(model, spec=spec)


def build_run(loop: RemedyLoop) -> AdaptiveRun:
    """Complete the model with standard errors and intervals that allow for remaining violations."""
    candidate, model = build_point_model(loop)
    problem, config, checks = loop.problem, candidate.config, candidate.checks
    final_remedies: list[tuple[Finding, str, str]] = []
    if problem.options.noise is not None:
        reason = Message("declared_noise", t"The predictors are declared to be noisy.")
        finding = Finding("noise", "declared", violation_message=reason, verdict="violated")
        final_remedies.append((finding, "total_least_squares", "total least squares"))
    if not config.correlated and (sandwich := _apply_sandwich_errors(candidate, model)) is not None:
        model, (check, name) = sandwich, _SANDWICHES[sandwich.standard_errors]
        finding = checks.get_worst_finding(check)
        final_remedies.append((finding, "standard_errors", f"{name} standard errors"))
    error_model = _build_error_model(candidate) if problem.options.noise is None else ErrorModel()
    if error_model.quantiles is not None and (violation := _find_nonnormality(checks)):
        finding = checks.get_worst_finding(violation)
        final_remedies.append((finding, "intervals", "intervals from the held-out errors"))
    final_round = 1 + max((step.round for step in loop.steps), default=0)
    final_steps = [Step.from_finding(final_round, *remedy) for remedy in final_remedies]

    model = replace(
        model,
        statistics=model.statistics | {"mean_inverse_weight": float(np.mean(1 / problem.weights))},
        selected=config.searched or bool(config.products or config.time_terms or config.logged),
        notes=list(dict.fromkeys([*problem.design.notes, *model.notes])),
        adapted=True,
        remarks=_list_remarks(candidate, model, error_model),
        error_model=error_model,
    )
    return AdaptiveRun(
        model=model,
        purpose=problem.options.purpose,
        remedies=(*_list_remedies(candidate), *(step.remedy for step in final_steps)),
        checks=replace(checks, residuals=replace(checks.residuals, model=model)),
        trials=[*loop.steps, *final_steps],
        notes=list(model.notes),
    )


def _list_remedies(candidate: Candidate) -> list[str]:
    config, features = candidate.config, candidate.features
    clusters = candidate.fit.problem.clusters
    source_counts = {len(set(f.sources)) for f in features if f.kind != "original"}
    usage = {
        "search": config.searched,
        "curvature": 1 in source_counts,
        "interactions": 2 in source_counts,
        "transform_response": config.power != 1,
        "transform_predictors": any(f.sources[0] in config.logged for f in features if f.sources),
        "weights": config.weighted,
        "robust": config.robust,
        "autocorrelation": config.correlated and clusters is None,
        "group_effects": config.correlated and clusters is not None,
        "trend": 0 in source_counts,
        "shrinkage": config.shrunk,
    }
    return [name for name, is_used in usage.items() if is_used]


def _list_remarks(candidate: Candidate, model: Model, error_model: ErrorModel) -> list[str]:
    config, problem, rho = candidate.config, candidate.fit.problem, candidate.fit.errors.rho
    remarks: list[str] = []
    if config != ModelConfiguration():
        text = t"These rows chose the model, so its statistics understate the error on new ones."
        remarks.append(Message("adaptation_ignored", text))
    if isinstance(model, BisquareModel | RobustBayesianRidgeModel):
        remarks.append(candidate.checks.get_worst_finding("outliers").message)
    remarks += [*model.remarks, *error_model.list_remarks()]
    if config.correlated and problem.clusters:
        text = t"The errors of a group have a correlation of {rho:.3g}."
        remarks.append(Message("group_correlation", text))
    if problem.options.is_predictive and any(x.startswith("bounded(") for x in model.terms):
        text = t"bounded() clips each predictor near its training range and centres it"
        if config.flexible:
            text += t"; bend(x, k) and step(x, k) rise around k, gently and sharply"
        remarks.append(Message("bounded_terms", text + t". The equation shows them in full."))
    return remarks


def _apply_sandwich_errors(candidate: Candidate, model: Model) -> Model | None:
    """Return None if no violation needs them, or if the estimator does not support them."""
    violations, timeline = candidate.checks.violations, candidate.fit.problem.timeline
    with suppress(DataError):
        if "independence" in violations and timeline is not None:
            # Newey-West needs the rows of each series in time order.
            rows = model.require_training("adapt")
            order = np.lexsort((timeline.times, timeline.groups))
            sorted_rows = replace(
                rows,
                design=rows.design.take(order),
                residuals=rows.residuals[order],
                compute_leverages=lambda: rows.leverages[order],
            )
            model = apply_standard_errors(replace(model, training=sorted_rows), "newey_west")
            return replace(model, training=rows)
        if "variance" in violations:
            return apply_standard_errors(model, "hc3")
    return None


def _find_nonnormality(checks: Checks) -> str | None:
    return next((check for check in checks.violations if check in ("normality", "outliers")), None)


def _build_error_model(candidate: Candidate) -> ErrorModel:
    """Collect what prediction intervals need beyond sigma."""
    fit, problem = candidate.fit, candidate.fit.problem
    rho, last_error = fit.errors.rho if problem.timeline else 0.0, None
    if rho and problem.timeline is not None and problem.groups is None:
        last_error = float(fit.residuals[problem.timeline.sequence[-1]])
    variance = None if fit.errors.variance is None else fit.errors.variance.build_function(problem)
    error_model = ErrorModel(variance, None, _estimate_optimism(candidate), rho, last_error)
    sigma, one_minus_leverage = fit.model.estimate.sigma, 1 - fit.whitened_rows.leverages
    usable = np.isfinite(candidate.held_out_errors) & (one_minus_leverage > 1e-6)
    if not sigma > 0 or candidate.residuals.is_exact_fit or not usable.any():
        return error_model

    # The covariance of ridge regression omits its bias, so the held-out errors must include it.
    is_ridge = isinstance(fit.model, RidgeModel)
    precisions = fit.weights * (1 if is_ridge or problem.clusters else one_minus_leverage.clip(0))
    errors = (candidate.held_out_errors * (np.sqrt(precisions) / sigma))[usable]
    is_nonnormal = candidate.config.robust or _find_nonnormality(candidate.checks)
    if is_nonnormal and len(errors) >= MIN_QUANTILES:
        count = min(len(errors), MAX_QUANTILES)
        probabilities = np.arange(1, count + 1) / (count + 1)
        return replace(error_model, quantiles=np.quantile(errors, probabilities, method="weibull"))
    if is_ridge or problem.groups is not None:
        excess = max(1.0, math.sqrt(float((errors**2).mean())))
        return replace(error_model, inflation=error_model.inflation * excess)
    return error_model


def _estimate_optimism(candidate: Candidate) -> float:
    """Return the factor by which new errors exceed the held-out ones, which guided every choice.

    Each choice counts like a coefficient in Akaike's final prediction error. If a search leaves
    very few residual degrees of freedom, its selection bias is larger than that.
    """
    config, fit, problem = candidate.config, candidate.fit, candidate.fit.problem
    term_count, rho, df = len(problem.terms), fit.errors.rho, fit.whitened_model.estimate.df
    choice_df = fit.hyperparameter_df + config.searched * OPTIMISM_PER_CANDIDATE * term_count
    added_count = len(config.products) + len(config.time_terms)
    choice_df += (config.power != 1) / 2 + config.weighted + added_count
    if problem.timeline is not None and rho > 0:
        # A short series underestimates its autocorrelation, and so the variance of its errors.
        choice_df += (1 + rho) / (1 - rho)
    fraction = min(choice_df / problem.n, 1 / 6)
    subset_count = math.comb(term_count, sum(f.kind == "original" for f in candidate.features))
    log_bias = config.searched * SELECTION_BIAS_EXPONENT * math.log(subset_count) / max(df, 1)
    return max(math.sqrt((1 + fraction) / (1 - fraction)), math.exp(min(log_bias, 3)))
