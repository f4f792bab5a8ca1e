"""The loop: check the current model, try the proposed remedies, keep the best, and repeat."""

import math
from typing import NamedTuple, Self

import numpy as np

from optreg._utils.formatting import format_count
from optreg.adaptive.evaluator import Candidate, CandidateEvaluator
from optreg.adaptive.problem import ModelConfiguration, Problem, TimeBudget
from optreg.adaptive.proposals import SEARCH, SHRINK, Proposal, ProposalGenerator
from optreg.diagnostics.base import Finding
from optreg.exceptions import DataError, Message

MAX_ROUNDS = 12
# With fewer residual degrees of freedom, the checks of the full model have too little power.
MIN_RESIDUAL_DF = 10
# Skip a proposal whose gain, at best, is this far below the gain that it requires.
PRUNE_THRESHOLD = 3.0
# A proposal that lost may recover all that other remedies have gained since. If no check calls for
# it, assume that it recovers only this fraction.
SPECULATIVE_RECOVERY = 0.25
# A speculative proposal rarely gains this much, so it is postponed if a prioritized one does.
DECISIVE_GAIN = 10.0
# Shrinkage forecasts more reliably, so it is kept unless least squares is clearly better.
MIN_SHRINKAGE_GAIN = -3.0
# The relative increase in held-out RMSE that a forecast accepts for downweighting rows.
MAX_RMSE_INCREASE = 0.03
# If a larger fraction of the rows are outliers, they are part of what a forecast must predict.
MAX_DOWNWEIGHTED_FRACTION = 0.15


class Step(NamedTuple):
    """A row of `AdaptiveRun.steps`: a remedy that was tried, and the finding that motivated it."""

    round: int
    check: str
    test: str
    p_value: float
    verdict: str
    finding: str
    remedy: str
    action: str
    # The change of the score, and the relative change of the held-out RMSE.
    gain: float = math.nan
    error_change: float = math.nan
    kept: bool = True
    outcome: str = "kept"

    @classmethod
    def from_finding(cls, round_number: int, finding: Finding, remedy: str, action: str) -> Self:
        test = finding.check, finding.test, finding.p_value, finding.verdict, finding.message
        return cls(round_number, *test, remedy, action)


class _Trial(NamedTuple):
    """An evaluated proposal."""

    proposal: Proposal
    # Why it cannot be kept, or None.
    rejection: str | None
    candidate: Candidate | None = None
    gain: float = math.nan
    error_change: float = math.nan
    # The gain beyond what the proposal requires.
    net_gain: float = -math.inf
    has_precedence: bool = False

    @property
    def rank(self) -> tuple[bool, bool, float]:
        return self.rejection is None, self.has_precedence, self.net_gain


class RemedyLoop:
    """A greedy search over configurations. `current` is the best candidate so far."""

    def __init__(self, problem: Problem, budget: TimeBudget) -> None:
        self.problem, self._options, self._budget = problem, problem.options, budget
        self.evaluator = CandidateEvaluator(problem, budget)
        self._generator = ProposalGenerator(problem, self.evaluator.factory)
        self.steps: list[Step] = []
        self._round, self._total_gain = 0, 0.0
        # By proposal key: its gain when it was last tried, and `_total_gain` at that time.
        self._history: dict[object, tuple[float, float]] = {}
        self.current = self._fit_initial_model()
        self._visited = {self.current.config}

    def run_rounds(self) -> None:
        """Apply one remedy per round, until none improves the score or a limit is reached."""
        if not self.current.residuals.is_exact_fit:
            self._try_initial_remedies()
        while self._round < MAX_ROUNDS and not self._budget.check_timeout():
            is_exact = self.current.residuals.is_exact_fit
            proposals = [] if is_exact else self._generator.generate_proposals(self.current)
            # The search comes last, because a term can look redundant until the form is right.
            if not (self._run_round(proposals) or self._try_search()):
                return
        self._try_search()

    def _fit_initial_model(self) -> Candidate:
        """Fit least squares on all terms. If the rows cannot determine it, shrink or search."""
        design, allowed = self.problem.design, self._options.allowed_remedies
        can_shrink = "shrinkage" in allowed and np.ptp(design.arrays.response) > 0
        if can_shrink and (self._options.purpose == "forecast" or "search" not in allowed):
            remedy, action, config = "shrinkage", SHRINK, ModelConfiguration(shrunk=True)
        elif "search" in allowed:
            remedy, action, config = "search", SEARCH, ModelConfiguration(searched=True)
        else:
            return self.evaluator.evaluate_configuration(ModelConfiguration())

        column_count = len(design.arrays.columns)
        if design.residual_df < min(MIN_RESIDUAL_DF, 2 * column_count):
            rows, columns = format_count(design.n, "row"), format_count(column_count, "column")
            check = "redundancy"
            reason = Message("too_few_rows", t"{rows} are too few for {columns}.")
        else:
            try:
                return self.evaluator.evaluate_configuration(ModelConfiguration())
            except DataError as error:
                check, reason = "collinearity", _describe_failure(error)
        finding = Finding(check, "rank", violation_message=reason, verdict="violated")
        self.steps.append(Step.from_finding(0, finding, remedy, action))
        return self.evaluator.evaluate_configuration(config)

    def _try_initial_remedies(self) -> None:
        allowed = self._options.allowed_remedies
        # The other checks assume independent rows, so group effects come first.
        if self.problem.clusters and "group_effects" in allowed:
            action = Message("group_effects", t"errors correlated within groups")
            config = self.current.config._replace(correlated=True)
            self._run_round([Proposal("group_effects", action, config, "independence", 0.0)])
        if self._options.purpose == "forecast" and "shrinkage" in allowed:
            check = self._find_advisory_check() or "redundancy"
            config = self.current.config._replace(shrunk=True)
            self._run_round([Proposal("shrinkage", SHRINK, config, check, MIN_SHRINKAGE_GAIN)])

    def _try_search(self) -> bool:
        """Remove redundant terms, if there are any. Return whether the model changed."""
        current, config = self.current, self.current.config
        if config.searched or config.shrunk or "search" not in self._options.allowed_remedies:
            return False
        is_exact = current.residuals.is_exact_fit and bool(current.features)
        check = self._find_advisory_check() or ("redundancy" if is_exact else None)
        # A forecast has already tried the search as an ordinary proposal.
        if check is None or (self._options.purpose == "forecast" and not is_exact):
            return False
        searched = config._replace(searched=True)
        return self._run_round([Proposal("search", SEARCH, searched, check, -math.inf)])

    def _find_advisory_check(self) -> str | None:
        findings = map(self.current.checks.get_worst_finding, ("collinearity", "redundancy"))
        return next((finding.check for finding in findings if finding.verdict == "advisory"), None)

    def _run_round(self, proposals: list[Proposal]) -> bool:
        """Rank the proposals, and keep the best if it gains enough. Return whether it was kept."""
        if not (trials := self._rank_proposals(proposals)):
            return False
        self._round += 1
        for index, trial in enumerate(trials):
            proposal, is_kept = trial.proposal, index == 0 and trial.rejection is None
            finding = self.current.checks.get_worst_finding(proposal.check)
            step = Step.from_finding(self._round, finding, proposal.remedy, proposal.action)
            step = step._replace(gain=trial.gain, error_change=trial.error_change)
            if not is_kept:
                step = step._replace(kept=False, outcome=trial.rejection or "another gained more")
            self.steps.append(step)
        best = trials[0]
        if best.rejection or best.candidate is None:
            return False
        self.current = best.candidate
        self._visited.add(self.current.config)
        # The gain over an exact fit is undefined.
        self._total_gain += 0 if math.isnan(best.gain) else abs(best.gain)
        return True

    def _rank_proposals(self, proposals: list[Proposal]) -> list[_Trial]:
        """Evaluate the proposals that could win, and return their trials, the best first."""
        trials: list[_Trial] = []
        for proposal in sorted(proposals, key=self._is_prioritized, reverse=True):
            best = trials[0] if trials and trials[0].rejection is None else None
            if self._should_skip(proposal, best):
                continue
            trials.append(self._evaluate_proposal(proposal, best))
            self._history[proposal.key] = trials[-1].gain, self._total_gain
            trials.sort(key=lambda trial: trial.rank, reverse=True)
            # Keep only the best fit in memory.
            trials[1:] = [trial._replace(candidate=None) for trial in trials[1:]]
        return trials

    def _is_prioritized(self, proposal: Proposal) -> bool:
        """A failed check calls for it, or it may find outliers that mask each other."""
        may_unmask = proposal.remedy == "robust" and not self._options.is_predictive
        return may_unmask or proposal.check in self.current.checks.violations

    def _should_skip(self, proposal: Proposal, best: _Trial | None) -> bool:
        if proposal.config in self._visited:
            return True
        # The final search runs even after the deadline.
        if proposal.is_mandatory:
            return False
        is_speculative = not self._is_prioritized(proposal)
        is_decided = best and best.gain > DECISIVE_GAIN and self._is_prioritized(best.proposal)
        if is_speculative and is_decided:
            return True

        def estimate_max_gain(key: object) -> float:
            gain, total_gain = self._history.get(key, (math.inf, 0))
            recovery = SPECULATIVE_RECOVERY if is_speculative else 1
            return gain + recovery * (self._total_gain - total_gain)

        if estimate_max_gain(proposal.milder_key) < -PRUNE_THRESHOLD:
            self._history[proposal.key] = self._history[proposal.milder_key]
        is_pruned = estimate_max_gain(proposal.key) < proposal.min_gain - PRUNE_THRESHOLD
        return is_pruned or self._budget.check_timeout()

    def _evaluate_proposal(self, proposal: Proposal, best: _Trial | None) -> _Trial:
        current, is_predictive = self.current, self._options.is_predictive
        min_score = current.score + proposal.min_gain + (best.net_gain if best else 0)
        try:
            candidate = self.evaluator.evaluate_configuration(proposal.config, current, min_score)
        except DataError as error:
            reason = _describe_failure(error)
            return _Trial(proposal, Message("impossible", t"impossible: {reason}"))
        gain = change = math.nan
        if not current.residuals.is_exact_fit and current.rmse > 0:
            gain, change = float(candidate.score - current.score), candidate.rmse / current.rmse - 1

        added = candidate.config.error_components - current.config.error_components
        finds_gross_outliers = "robust" in added and candidate.has_gross_outliers
        # Downweighting rows can raise the likelihood and yet increase the forecast error.
        downweights_rows = (
            "weighted" in added
            or ("robust" in added and not finds_gross_outliers)
            or candidate.is_outlier.mean() > MAX_DOWNWEIGHTED_FRACTION
        )
        rejection = None
        if not (gain > proposal.min_gain or proposal.is_mandatory):
            rejection = "too little gain"
        elif is_predictive and downweights_rows and change > MAX_RMSE_INCREASE:
            rejection = "forecasts worse"
        # A curve or a variance function can absorb gross outliers, so a description handles those
        # first, whatever the other proposals gain.
        has_precedence = finds_gross_outliers and not is_predictive
        net_gain = gain - max(proposal.min_gain, 0)
        return _Trial(proposal, rejection, candidate, gain, change, net_gain, has_precedence)


def _describe_failure(error: DataError) -> Message:
    """Restate the error of a fit without its advice, which is for a caller who chose the terms."""
    match error.code:
        case "dependent_terms":
            relation = error.fields["relation"]
            return Message(error.code, t"The terms are exactly dependent: {relation}.")
        case "too_few_rows":
            return Message(error.code, t"There are too few rows for the coefficients.")
    return error.message
