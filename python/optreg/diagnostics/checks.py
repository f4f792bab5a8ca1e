"""`diagnose`, which runs every diagnostic test on a model, and its result."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from optreg._utils.arguments import validate_number
from optreg._utils.formatting import format_count, format_value
from optreg._utils.provenance import record_provenance
from optreg.data.adapters import align_rows, get_index
from optreg.data.table import ColumnLike, as_table
from optreg.diagnostics import autocorrelation, error_distribution, specification
from optreg.diagnostics.base import Finding, Residuals, assign_verdicts, skip_test
from optreg.estimators.gls import Clusters, Timeline, WhitenedTrainingData
from optreg.estimators.ols import LeastSquaresModel
from optreg.exceptions import DataError, Message, Option
from optreg.models.model import Model
from optreg.models.training import TrainingData
from optreg.results import Heading, PlottableResult, Summary, SummaryTable
from optreg.validation import encode_times

# The checks of the residuals that ignore their order. Masked outliers can make any of them fail.
_UNORDERED_CHECKS = ("form", "variance", "outliers", "influence", "normality")
# A model with more columns is not refitted robustly to find masked outliers.
MAX_ROBUST_REFIT_COLUMNS = 50


@record_provenance("diagnose")
def diagnose(
    model: Model, *, order: bool | ColumnLike | None = None, level: float = 0.05
) -> Checks:
    """Test the assumptions of a fitted model.

    Parameters
    ----------
    model : Model
        A model that has its training rows, so not one loaded from a file.
    order : bool or array-like, optional
        True if the rows are in time order, or each row's time. Times are numbers or dates, one per
        row of the table; a Series is aligned by its index. Without `order`, independence and
        stability are tested in the order of the rows, and their verdicts are only advisory.
    level : float, default 0.05
        The probability that data meeting every assumption shows any violation.

    Returns
    -------
    Checks

    Raises
    ------
    DataError
        If the model has no training rows, or `order` does not match them.

    Examples
    --------
    >>> import optreg
    >>> model = optreg.fit(optreg.load_example("reactor"), formula="yield ~ temp + feed")
    >>> checks = optreg.diagnose(model, order=True)
    >>> checks.table[["check", "test", "verdict"]].head(1)
      check   test verdict
    0  form  RESET ...
    """
    if not isinstance(model, Model):
        raise DataError(
            "not_a_model",
            t"diagnose takes a fitted model, not {type(model).__name__}. Pass the result of "
            t"optreg.fit, a search's `best` or an adaptive run's `model`.",
        )
    alpha = validate_number("level", level, 0, 1)
    residuals = Residuals.from_model(model)
    declared_timeline = _build_timeline(residuals.training, order)
    if residuals.skip_reason:
        return _skip_residual_checks(residuals, alpha)
    timeline = _restrict_timeline(declared_timeline, residuals)
    serial_findings = [
        autocorrelation.check_breusch_godfrey(residuals, timeline),
        autocorrelation.check_cusum(residuals, timeline),
    ]
    if declared_timeline is None:
        serial_findings = [_make_advisory(finding, alpha) for finding in serial_findings]
    findings = [
        specification.check_reset(residuals),
        specification.check_added_terms(residuals, specification.rank_added_terms(residuals)),
        error_distribution.check_breusch_pagan(residuals),
        error_distribution.check_glejser(residuals),
        error_distribution.check_outliers(residuals, alpha),
        error_distribution.check_influence(residuals),
        error_distribution.check_normality(residuals),
        *serial_findings,
        specification.check_collinearity(residuals),
        specification.check_redundancy(residuals, alpha),
    ]
    findings = assign_verdicts(findings, alpha)
    if _should_refit_robustly(model, findings):
        index = [finding.check for finding in findings].index("influence")
        masked = error_distribution.check_masked_outliers(residuals)
        findings[index:index] = assign_verdicts([masked], alpha)
    return Checks(residuals, findings, declared_timeline, has_supplementary_tests=True)


def run_calibrated_checks(
    residuals: Residuals,
    added_terms: list[specification.AddedTerm],
    main_effect_indices: list[int],
    timeline: Timeline | None,
    alpha: float,
) -> Checks:
    """Run the tests that keep their size when another assumption fails, which `adapt` uses.

    A power or a product is collinear with its factors by construction, so collinearity is checked
    only among `main_effect_indices`.
    """
    if residuals.skip_reason:
        return _skip_residual_checks(residuals, alpha, main_effect_indices)
    findings = [
        specification.check_added_terms(residuals, added_terms),
        error_distribution.check_glejser(residuals),
        error_distribution.check_outliers(residuals, alpha),
        error_distribution.check_influence(residuals),
        error_distribution.check_normality(residuals, adjust_for_leverage=True),
    ]
    match None if timeline is None else _restrict_timeline(timeline, residuals):
        case Clusters() as clusters:
            findings.append(autocorrelation.check_group_effects(residuals, clusters))
            timeline = None
        case Timeline() as order:
            findings.append(autocorrelation.check_breusch_godfrey(residuals, order))
            findings.append(autocorrelation.check_cusum(residuals, order))
            findings.append(autocorrelation.check_drift(residuals, order))
    findings.append(specification.check_collinearity(residuals, main_effect_indices))
    findings.append(specification.check_redundancy(residuals, alpha))
    return Checks(residuals, assign_verdicts(findings, alpha), timeline)


@dataclass(eq=False, repr=False)
class Checks(PlottableResult):
    """The result of `diagnose`.

    A verdict is "ok", "violated", "trivial" (significant, but too small to matter), "advisory"
    (worth knowing, but no violated assumption) or "untested".

    Attributes
    ----------
    model : Model
        The model that was tested.
    violations : tuple of str
        The names of the checks whose verdict is "violated".
    table : pandas.DataFrame
        A row per test: its statistic, p-value, effect size, verdict and `finding` in words.
    tests : pandas.DataFrame
        Every statistic by the name of its test, including three that affect no verdict.
    observations : pandas.DataFrame
        The model's `observations`, with studentized residuals and Cook's distances.
    vif : pandas.Series
        Each term's variance inflation factor.

    Examples
    --------
    >>> import optreg
    >>> model = optreg.fit(optreg.load_example("reactor"), formula="yield ~ temp + feed")
    >>> optreg.diagnose(model).vif.index.tolist()
    ['temp', 'feed']
    """

    residuals: Residuals
    findings: list[Finding]
    timeline: Timeline | None = None
    has_supplementary_tests: bool = False

    @property
    def model(self) -> Model:
        return self.residuals.model

    @property
    def violations(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(f.check for f in self.findings if f.verdict == "violated"))

    def get_worst_finding(self, check: str) -> Finding:
        """Return the finding of `check` with the smallest p-value, violations first."""
        return min(
            (finding for finding in self.findings if finding.check == check),
            key=lambda f: (f.verdict != "violated", math.isnan(f.p_value), f.p_value),
            default=skip_test(check, "none", "no order was given"),
        )

    @cached_property
    def table(self) -> pd.DataFrame:
        return tabulate_findings(self.findings)

    @cached_property
    def tests(self) -> pd.DataFrame:
        findings = list(self.findings)
        if self.has_supplementary_tests:
            timeline = _restrict_timeline(self.timeline, self.residuals)
            findings += [
                error_distribution.check_breusch_pagan(self.residuals, studentize=False),
                autocorrelation.check_durbin_watson(self.residuals, timeline),
                autocorrelation.check_breusch_godfrey(self.residuals, timeline, lags=4),
            ]
        table = tabulate_findings(findings).set_index("test")
        return table[["check", "statistic", "df", "p_value"]]

    @cached_property
    def observations(self) -> pd.DataFrame:
        residuals, frame = self.residuals, self.model.observations.copy()
        values, mask = np.full((3, len(frame)), np.nan), residuals.is_informative
        if not residuals.skip_reason:
            columns = [residuals.standardized, residuals.studentized, residuals.cooks_distances]
            values[:, residuals.rows[mask]] = np.array(columns)[:, mask]
        frame[["standardized", "studentized", "cooks_distance"]] = values.T
        return frame

    @cached_property
    def vif(self) -> pd.Series:
        vifs = specification.compute_vifs(self.residuals.training.design)
        return pd.Series(vifs, pd.Index(self.model.terms, name="term"), name="vif")

    def _build_summary(self) -> Summary:
        name, size = self.model.spec.response.fitted_name, format_count(self.model.n, "row")
        outcome = f"violated: {', '.join(self.violations)}" if self.violations else "no violation"
        rows, remarks = [], []
        for finding in self.findings:
            check, verdict, message = finding.check, finding.verdict, finding.message
            numbers = format_value(finding.p_value, 2), format_value(float(finding.effect), 3)
            rows.append((check, finding.test, *numbers, finding.effect_name, verdict))
            if verdict != "ok":
                remarks.append(Message(message.code, t"{check}: {message}"))
        return [
            Heading(f"Checks of the model for {name}, {size}: {outcome}"),
            SummaryTable(["check", "test", "p_value", "effect", "measured as", "verdict"], rows),
            *dict.fromkeys(remarks),
        ]


def tabulate_findings(findings: list[Finding]) -> pd.DataFrame:
    names = ["check", "test", "statistic", "df", "p_value", "effect", "effect_name", "verdict"]
    rows = [[*(getattr(f, name) for name in names), str(f.message)] for f in findings]
    return pd.DataFrame(rows, columns=[*names, "finding"])


def _should_refit_robustly(model: Model, findings: list[Finding]) -> bool:
    """Refit only after a test has failed, since a robust fit costs more than all the tests."""
    return (
        any(f.verdict in ("violated", "advisory") for f in findings if f.check in _UNORDERED_CHECKS)
        and type(model) is LeastSquaresModel
        and len(model.estimate.slopes) <= MAX_ROBUST_REFIT_COLUMNS
    )


def _skip_residual_checks(
    residuals: Residuals, alpha: float, term_indices: list[int] | None = None
) -> Checks:
    checks = (*_UNORDERED_CHECKS, "independence", "stability")
    findings = [skip_test(check, "none", residuals.skip_reason) for check in checks]
    findings.append(specification.check_collinearity(residuals, term_indices))
    findings.append(skip_test("redundancy", "none", residuals.skip_reason))
    return Checks(residuals, assign_verdicts(findings, alpha))


def _make_advisory(finding: Finding, alpha: float) -> Finding:
    """Downgrade a test of the row order, since the table may be sorted by any column."""
    if math.isnan(finding.p_value):
        return finding
    message = Message(
        "undeclared_order",
        t"{finding.violation_message.removesuffix('.')}, which matters if the rows are in time "
        t"order (see {Option('order')}).",
    )
    is_material = finding.is_material and finding.p_value < alpha / 2
    return finding._replace(is_advisory=True, is_material=is_material, violation_message=message)


def _restrict_timeline(timeline: Timeline | None, residuals: Residuals) -> Timeline:
    """Return the timeline of the tested rows; without one, the order of the rows."""
    if timeline is None:
        return Timeline.from_times(np.arange(residuals.n))
    return timeline.take(residuals.rows) if len(residuals.excluded_rows) else timeline


def _build_timeline(training: TrainingData, order: bool | ColumnLike | None) -> Timeline | None:
    design = training.design
    if order is None or order is False:
        timeline = training.timeline if isinstance(training, WhitenedTrainingData) else None
        return None if isinstance(timeline, Clusters) else timeline
    if order is True:
        return Timeline.from_times(np.arange(design.n))
    if np.ndim(order) != 1:
        raise DataError(
            "invalid_order",
            t"A model does not keep its table, so {Option('order')} takes True or each row's time, "
            t"such as data['date'], not {order!r}.",
        )
    rows, labels, index = design.rows, design.labels, get_index(order)
    if labels is not None and index is not None and not index.equals(labels):
        order = align_rows("order", order, labels[rows], "the model's rows")
    table = as_table({"order": order})
    if table.rows == design.n:
        rows = np.arange(design.n)
    elif table.rows <= rows.max() or (labels is not None and table.rows != len(labels)):
        raise DataError(
            "length_mismatch",
            t"{Option('order')} has {format_count(table.rows, 'value')}. Pass one per row of the "
            t"table.",
        )
    return Timeline.from_times(encode_times(table, "order", rows))
