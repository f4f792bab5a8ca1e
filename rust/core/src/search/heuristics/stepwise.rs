//! Forward, backward and stepwise selection, driven by a criterion or by partial F tests.

use std::cmp::Reverse;

use statrs::function::beta::checked_beta_reg;

use super::local_search::{CurrentModel, Move};
use crate::criteria::{Criterion, ModelShape};
use crate::execution::ExecutionContext;
use crate::search::loss_component::Losses;
use crate::search::outcome::PathStep;
use crate::search::problem::Problem;
use crate::search::request::{Direction, FTests, StepwiseOptions};

struct StepwiseSearch<'a> {
    problem: &'a Problem,
    execution: &'a ExecutionContext,
    model: CurrentModel<'a>,
    path: Vec<PathStep>,
    may_add: bool,
    may_remove: bool,
}

/// Returns the path, from the first model to the last.
pub(crate) fn run_stepwise(
    options: &StepwiseOptions,
    problem: &Problem,
    execution: &ExecutionContext,
) -> Vec<PathStep> {
    let Some(mut model) = CurrentModel::from_forced_terms(problem, execution) else {
        return Vec::new();
    };
    if options.starts_from_full_model {
        // Add the best terms first, so that the better of two exclusive or dependent terms is
        // kept.
        let evaluated_count = execution.progress().evaluated;
        while !execution.should_stop() && model.add_best_term_replacing().is_some() {}
        execution.set_evaluated(evaluated_count);
    }
    let (may_add, may_remove) =
        (options.direction != Direction::Backward, options.direction != Direction::Forward);
    let mut search =
        StepwiseSearch { problem, execution, model, path: Vec::new(), may_add, may_remove };
    execution.add_evaluated(1);
    search.record_model(f64::NAN);
    let (min_size, max_size) = problem.sizes.clone().into_inner();
    if options.f_tests.is_none() && (problem.per_size || min_size == max_size) {
        search.run_floating_selection(!options.starts_from_full_model);
        return search.path;
    }
    while !execution.should_stop() && search.take_step(options.f_tests.as_ref()).is_some() {}
    search.path
}

/// The path of [`crate::search::Method::ForwardOrder`], with each model's RSS and criterion. It is
/// empty if the forced terms do not have full rank.
pub(crate) fn run_forward_order(
    problem: &Problem,
    execution: &ExecutionContext,
) -> Vec<(PathStep, f64, f64)> {
    let (mut path, mut dependent_terms) = (Vec::new(), Vec::new());
    let has_full_rank =
        |model: &CurrentModel| model.shape() == problem.terms.compute_shape(&model.terms);
    let Some(mut model) = CurrentModel::from_forced_terms(problem, execution).filter(has_full_rank)
    else {
        return path;
    };
    loop {
        let rss = model.compute_losses().rss.max(problem.loss_floor);
        let step = PathStep { terms: model.terms.clone(), p_value: f64::NAN };
        path.push((step, rss * problem.loss_scale, problem.compute_criterion(rss, model.shape())));
        loop {
            let best = model.find_first_best_addition(&dependent_terms);
            let Some((term, shape)) = best.filter(|_| !execution.should_stop()) else {
                return path;
            };
            if shape.rank == model.shape().rank + problem.terms.width(term) && model.add(term) {
                break;
            }
            dependent_terms.push(term);
        }
    }
}

impl StepwiseSearch<'_> {
    /// Appends the current model to the path. Returns `None` if it was visited before.
    fn record_model(&mut self, p_value: f64) -> Option<()> {
        let terms = self.model.terms.clone();
        let is_new = self.path.iter().all(|step| step.terms != terms);
        let previous = self.path.last().map_or_else(|| terms.clone(), |step| step.terms.clone());
        // A move may leave terms redundant. Their removals follow as steps without a test.
        let mut current = [&previous[..], &terms].concat();
        current.sort_unstable();
        current.dedup();
        let mut p_value = p_value;
        if self.path.is_empty() || current != previous {
            self.path.push(PathStep { terms: current.clone(), p_value });
            p_value = f64::NAN;
        }
        let mut removed: Vec<usize> = previous.into_iter().filter(|t| !terms.contains(t)).collect();
        removed.sort_by_key(|&term| Reverse(self.problem.terms.ancestors[term].len()));
        for term in removed {
            current.retain(|&other| other != term);
            self.path.push(PathStep { terms: current.clone(), p_value });
            p_value = f64::NAN;
        }
        is_new.then_some(())
    }

    fn take_step(&mut self, f_tests: Option<&FTests>) -> Option<()> {
        let (size, sizes) = (self.model.size(), &self.problem.sizes);
        let (must_add, must_remove) = (size < *sizes.start(), size > *sizes.end());
        let may_add = self.may_add && size < *sizes.end();
        let may_remove = self.may_remove && size > *sizes.start();
        if let Some(f_tests) = f_tests {
            let removal =
                may_remove.then(|| self.apply_f_test_move(f_tests, false, must_remove)).flatten();
            let p_value = removal
                .or_else(|| may_add.then(|| self.apply_f_test_move(f_tests, true, must_add))?)?;
            return self.record_model(p_value);
        }
        if must_add && may_add {
            self.model.add_best_term(&[])?;
        } else if must_remove && may_remove {
            self.model.remove_worst_term()?;
        } else {
            let mut moves: Vec<Move> =
                if may_remove { self.model.list_removals() } else { Vec::new() };
            moves.extend(may_add.then(|| self.model.find_best_addition(&[])).flatten());
            let (loss, tie_tolerance) =
                (self.model.compute_losses().loss, self.problem.tie_tolerance);
            // As in any tie, the smaller model wins.
            let tied_score = self.model.compute_score_for(
                loss.max(self.problem.loss_floor) * (1.0 + tie_tolerance),
                self.model.shape(),
            );
            let threshold = self.model.compute_improvement_threshold();
            moves.retain(|step| step.leaving.is_some() || step.score < threshold);
            self.model.apply_best_move(moves, tied_score)?;
        }
        self.record_model(f64::NAN)
    }

    /// Floating selection: after each step, it steps back while that improves the best score of a
    /// size.
    fn run_floating_selection(&mut self, is_ascending: bool) {
        let (min_size, max_size) = self.problem.sizes.clone().into_inner();
        let mut best_scores = vec![f64::INFINITY; self.problem.terms.count() + 1];
        best_scores[self.model.size()] = self.model.compute_improvement_threshold();
        while !self.execution.should_stop() {
            let size = self.model.size();
            let has_moved = match is_ascending {
                true => size < max_size && self.model.add_best_term(&[]).is_some(),
                false => size > min_size && self.model.remove_worst_term().is_some(),
            };
            if !has_moved {
                return;
            }
            loop {
                self.record_model(f64::NAN);
                let size = self.model.size();
                best_scores[size] =
                    best_scores[size].min(self.model.compute_improvement_threshold());
                if !(self.may_add && self.may_remove) || self.execution.should_stop() {
                    break;
                }
                let (moves, previous_size) = match is_ascending {
                    true => (self.model.list_removals(), size - 1),
                    false => (self.model.find_best_addition(&[]).into_iter().collect(), size + 1),
                };
                if self.model.apply_best_move(moves, best_scores[previous_size]).is_none() {
                    break;
                }
            }
        }
    }

    /// Applies the best addition or removal that passes the tests or, if `is_required`, the best of
    /// all. Returns its p-value.
    fn apply_f_test_move(
        &mut self,
        f_tests: &FTests,
        is_adding: bool,
        is_required: bool,
    ) -> Option<f64> {
        let (problem, shape, before) =
            (self.problem, self.model.shape(), self.model.compute_losses());
        let candidates = match is_adding {
            true => (0..problem.terms.count()).filter(|&t| self.model.may_add(t)).collect(),
            false => self.model.list_removable_terms(),
        };
        self.execution.add_evaluated(candidates.len() as u64);
        let mut moves = Vec::new();
        for term in candidates {
            let after = self.model.compute_losses_after(term);
            let new_shape = self.model.compute_shape_after(shape, term, after);
            let (reduced, full) = if is_adding { (before, after) } else { (after, before) };
            let full_shape = if is_adding { new_shape } else { shape };
            if after.rss.is_infinite() || full_shape.rank > problem.max_rank {
                continue;
            }
            let ratio = full.rss.max(problem.loss_floor) / reduced.rss.max(problem.loss_floor);
            let df = problem.criterion_context.compute_residual_df(full_shape);
            let p_value = compute_partial_f_p_value(ratio, new_shape.rank.abs_diff(shape.rank), df);
            let passes_test =
                if is_adding { p_value < f_tests.p_enter } else { p_value > f_tests.p_remove };
            let scores = |losses, shape| {
                f_tests
                    .secondary
                    .iter()
                    .map(move |&c| compute_secondary_score(problem, c, losses, shape))
            };
            let is_no_worse =
                scores(after, new_shape).zip(scores(before, shape)).all(|(new, old)| new <= old);
            if is_required || (passes_test && is_no_worse) {
                // Where p-values underflow, RSS still orders the moves.
                let by_test = if is_adding { p_value } else { -p_value };
                moves.push((
                    scores(after, new_shape).next().unwrap_or(by_test),
                    after.rss,
                    term,
                    p_value,
                ));
            }
        }
        moves.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let (.., term, p_value) =
            moves.into_iter().find(|step| !is_adding || self.model.add_replacing(step.2))?;
        if !is_adding {
            self.model.remove(term);
            self.model.remove_redundant_terms();
        }
        Some(p_value)
    }
}

fn compute_secondary_score(
    problem: &Problem,
    criterion: Criterion,
    losses: Losses,
    shape: ModelShape,
) -> f64 {
    let loss = if criterion == Criterion::Press { losses.loss } else { losses.rss };
    criterion.compute_score(
        loss.max(problem.loss_floor) * problem.loss_scale,
        shape,
        &problem.criterion_context,
    )
}

/// Under the null hypothesis, `ratio` (the larger model's RSS over the smaller's) has the
/// distribution Beta(`df`/2, `rank_difference`/2). If `rank_difference` is 0, the p-value is 1.
fn compute_partial_f_p_value(ratio: f64, rank_difference: usize, df: f64) -> f64 {
    checked_beta_reg(df / 2.0, rank_difference as f64 / 2.0, ratio.min(1.0)).unwrap_or(1.0)
}
