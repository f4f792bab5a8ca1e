//! The state of a local search: a subset of terms with its fit, and the additions, removals and
//! swaps that lead from it.

use crate::criteria::ModelShape;
use crate::execution::ExecutionContext;
use crate::search::loss_component::Losses;
use crate::search::problem::Problem;
use crate::search::updatable_fit::{Scratch, Storage, UpdatableFit};

/// With more columns than this, and data that outgrows the cache, [`Storage::Products`] is faster
/// than storing the residuals.
const MAX_COLUMNS_FOR_RESIDUALS: usize = 150;

/// The rounding error of the loss after an addition, relative to the loss before it.
const GAIN_ROUNDING: f64 = 1e-14;

const SINGULAR: Losses = Losses { rss: f64::INFINITY, loss: f64::INFINITY, rank: 0 };

#[derive(Clone)]
pub(super) struct CurrentModel<'a> {
    problem: &'a Problem,
    execution: &'a ExecutionContext,
    /// One for each loss component.
    fits: Vec<UpdatableFit<'a>>,
    scratch: Scratch,
    /// In ascending order.
    pub terms: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Move {
    pub score: f64,
    pub shape: ModelShape,
    pub leaving: Option<usize>,
    pub entering: Option<usize>,
}

impl<'a> CurrentModel<'a> {
    /// The forced terms alone, if they can be fitted.
    pub fn from_forced_terms(
        problem: &'a Problem,
        execution: &'a ExecutionContext,
    ) -> Option<Self> {
        // Evaluating a block needs its residuals, which cost a pass for each member under
        // `Storage::Products`.
        let evaluates_blocks =
            problem.aliasing.is_possible && problem.space().column_count() < problem.dimensions();
        let storage = if problem.needs_leverages {
            Storage::Leverages
        } else if problem.folds.is_empty()
            && problem.space().column_count() > MAX_COLUMNS_FOR_RESIDUALS
            && !evaluates_blocks
        {
            Storage::Products
        } else {
            Storage::Residuals
        };
        let mut fits: Vec<UpdatableFit> = problem
            .components()
            .iter()
            .map(|component| UpdatableFit::new(component, storage))
            .collect();
        if problem.may_skip_columns() {
            fits.iter_mut().for_each(UpdatableFit::allow_aliases);
        }
        let mut model =
            Self { problem, execution, fits, scratch: Scratch::default(), terms: Vec::new() };
        let forced = &problem.terms.forced;
        (problem.terms.is_feasible(forced) && model.set_terms(forced)).then_some(model)
    }

    pub fn size(&self) -> usize {
        self.terms.len()
    }

    pub fn contains(&self, term: usize) -> bool {
        self.terms.binary_search(&term).is_ok()
    }

    pub fn shape(&self) -> ModelShape {
        match self.problem.aliasing.is_possible {
            true => ModelShape { term_count: self.size(), rank: self.rank() },
            false => self.problem.terms.compute_shape(&self.terms),
        }
    }

    /// With folds, the highest rank in any of them approximates the rank on all rows.
    fn rank(&self) -> usize {
        self.fits.iter().map(UpdatableFit::rank).max().unwrap_or(0)
    }

    /// The shape after `term` enters, or leaves if it is in the model. `after` holds the losses
    /// after that move.
    pub fn compute_shape_after(&self, shape: ModelShape, term: usize, after: Losses) -> ModelShape {
        let width = self.problem.terms.width(term);
        let (term_count, rank) = match self.contains(term) {
            true => (shape.term_count - 1, shape.rank.saturating_sub(width)),
            false => (shape.term_count + 1, shape.rank + width),
        };
        let has_rank = self.problem.aliasing.is_possible && after.rss.is_finite();
        ModelShape { term_count, rank: if has_rank { after.rank } else { rank } }
    }

    pub fn compute_losses(&self) -> Losses {
        pool_losses(self.problem, self.fits.iter().map(|fit| Some(fit.compute_losses())))
    }

    /// The losses after `term` enters, or leaves if it is in the model. Infinite if that is
    /// singular.
    pub fn compute_losses_after(&mut self, term: usize) -> Losses {
        let (columns, is_entering) = (self.problem.terms.columns(term), !self.contains(term));
        let may_skip_columns = self.problem.may_skip_columns();
        let evaluate = |fit: &UpdatableFit| {
            if may_skip_columns && is_entering && columns.len() == 1 && !fit.can_add(columns.start)
            {
                return None;
            }
            if is_entering && columns.len() == 1 && fit.has_rss_loss() {
                let rss = fit.rss() - fit.compute_gain(columns.start);
                return Some(Losses { rss, loss: rss, rank: fit.rank() + 1 });
            }
            fit.compute_losses_after(columns.clone(), is_entering, &mut self.scratch)
        };
        let losses = pool_losses(self.problem, self.fits.iter().map(evaluate));
        let is_redundant =
            is_entering && self.problem.aliasing.is_possible && losses.rank <= self.rank();
        if is_redundant { SINGULAR } else { losses }
    }

    pub fn compute_score_for(&self, loss: f64, shape: ModelShape) -> f64 {
        self.problem.compute_score(loss.max(self.problem.loss_floor), shape)
    }

    pub fn compute_score(&self) -> f64 {
        self.compute_score_for(self.compute_losses().loss, self.shape())
    }

    /// The score that a move must beat. An improvement within the tie tolerance may be rounding
    /// error, and accepting it could cause a cycle.
    pub fn compute_improvement_threshold(&self) -> f64 {
        self.compute_score_for(
            self.compute_losses().loss * (1.0 - self.problem.tie_tolerance),
            self.shape(),
        )
    }

    /// The terms that the constraints allow to be removed.
    pub fn list_removable_terms(&self) -> Vec<usize> {
        self.terms
            .iter()
            .copied()
            .filter(|&t| self.problem.terms.may_remove(&self.terms, t))
            .collect()
    }

    pub fn may_add(&self, term: usize) -> bool {
        self.problem.terms.may_add(&self.terms, term, None)
    }

    /// Adds a term, unless that would make the model singular or one of its terms redundant.
    pub fn add(&mut self, term: usize) -> bool {
        if !self.add_if_estimable(term) {
            return false;
        }
        let is_admissible = self.find_redundant_term().is_none();
        if !is_admissible {
            self.remove(term);
        }
        is_admissible
    }

    /// Adds a term if it raises the rank, and removes the terms that it makes redundant.
    pub fn add_replacing(&mut self, term: usize) -> bool {
        let is_added = self.add_if_estimable(term);
        self.remove_redundant_terms();
        is_added
    }

    pub fn remove_redundant_terms(&mut self) {
        while let Some(term) = self.find_redundant_term() {
            self.remove(term);
        }
    }

    /// A removable term whose removal does not lower the rank.
    fn find_redundant_term(&mut self) -> Option<usize> {
        if !self.problem.aliasing.is_possible || !self.fits.iter().all(UpdatableFit::has_aliases) {
            return None;
        }
        let rank = self.rank();
        self.list_removable_terms()
            .into_iter()
            .rfind(|&term| self.compute_losses_after(term).rank >= rank)
    }

    fn add_if_estimable(&mut self, term: usize) -> bool {
        (!self.problem.may_skip_columns() || self.compute_losses_after(term).rss.is_finite())
            && self.insert_term(term)
    }

    /// Adds a term on its estimable columns. Fails only if the problem needs them all.
    fn insert_term(&mut self, term: usize) -> bool {
        if self.problem.may_skip_columns() {
            for fit in &mut self.fits {
                fit.insert_columns(self.problem.terms.columns(term));
            }
            self.terms.insert(self.terms.partition_point(|&other| other < term), term);
            return true;
        }
        let (columns, fit_indices) = (self.problem.terms.columns(term), 0..self.fits.len());
        let steps = fit_indices
            .flat_map(|fit_index| columns.clone().map(move |column| (fit_index, column)));
        let failed_step =
            steps.clone().position(|(fit_index, column)| !self.fits[fit_index].add_column(column));
        match failed_step {
            Some(failed_step) => steps
                .take(failed_step)
                .for_each(|(fit_index, c)| self.fits[fit_index].remove_column(c)),
            None => self.terms.insert(self.terms.partition_point(|&other| other < term), term),
        }
        failed_step.is_none()
    }

    pub fn remove(&mut self, term: usize) {
        for fit in &mut self.fits {
            fit.remove_columns(self.problem.terms.columns(term));
        }
        self.terms.retain(|&other| other != term);
    }

    /// Returns false if some of the terms could not enter.
    pub fn set_terms(&mut self, terms: &[usize]) -> bool {
        let extra_terms: Vec<usize> =
            self.terms.iter().copied().filter(|t| !terms.contains(t)).collect();
        extra_terms.into_iter().for_each(|term| self.remove(term));
        terms.iter().all(|&term| self.contains(term) || self.insert_term(term))
    }

    /// Whether one vectorized scan of the only fit evaluates every term.
    fn supports_scan(&self) -> bool {
        let single_columns = self.problem.terms.count() == self.problem.space().column_count();
        single_columns && self.problem.is_single_fit() && self.fits[0].has_rss_loss()
    }

    pub fn find_best_addition(&mut self, excluded: &[usize]) -> Option<Move> {
        let (terms, shape) = (&self.problem.terms, self.shape());
        self.execution.add_evaluated((terms.count() - shape.term_count) as u64);
        if self.supports_scan() {
            let is_allowed = |term| self.may_add(term) && !excluded.contains(&term);
            let (term, rss) = self.fits[0].find_best_addition(None, f64::INFINITY, is_allowed)?;
            let shape = ModelShape { term_count: shape.term_count + 1, rank: shape.rank + 1 };
            let score = self.compute_score_for(rss, shape);
            return score.is_finite().then_some(Move {
                score,
                shape,
                leaving: None,
                entering: Some(term),
            });
        }
        let (mut best, mut best_loss, mut best_rank) = (None::<Move>, f64::INFINITY, 0);
        for term in 0..terms.count() {
            if !self.may_add(term) || excluded.contains(&term) || self.execution.is_interrupted() {
                continue;
            }
            let after = self.compute_losses_after(term);
            let (loss, shape) = (after.loss, self.compute_shape_after(shape, term, after));
            if loss >= best_loss && shape.rank >= best_rank {
                continue;
            }
            let score = self.compute_score_for(loss, shape);
            if score < best.map_or(f64::INFINITY, |best| best.score) {
                best = Some(Move { score, shape, leaving: None, entering: Some(term) });
                (best_loss, best_rank) = (loss, shape.rank);
            }
        }
        best
    }

    /// The first term that ties with the best addition, and the shape after it enters.
    pub fn find_first_best_addition(&mut self, excluded: &[usize]) -> Option<(usize, ModelShape)> {
        let (best, shape) = (self.find_best_addition(excluded)?, self.shape());
        let best_term = best.entering?;
        let tied_loss = self.compute_losses_after(best_term).loss.max(self.problem.loss_floor)
            * (1.0 + self.problem.tie_tolerance)
            + GAIN_ROUNDING * self.compute_losses().loss;
        let tied_score = self.compute_score_for(tied_loss, best.shape).min(f64::MAX);
        let earlier = (0..best_term).find_map(|term| {
            let is_allowed = self.may_add(term) && !excluded.contains(&term);
            let after = is_allowed.then(|| self.compute_losses_after(term))?;
            let shape = self.compute_shape_after(shape, term, after);
            (self.compute_score_for(after.loss, shape) <= tied_score).then_some((term, shape))
        });
        earlier.or(Some((best_term, best.shape)))
    }

    pub fn list_removals(&mut self) -> Vec<Move> {
        let (shape, removable) = (self.shape(), self.list_removable_terms());
        self.execution.add_evaluated(removable.len() as u64);
        let evaluate_removal = |term: usize| {
            let after = self.compute_losses_after(term);
            let shape = self.compute_shape_after(shape, term, after);
            Move {
                score: self.compute_score_for(after.loss, shape),
                shape,
                leaving: Some(term),
                entering: None,
            }
        };
        removable.into_iter().map(evaluate_removal).collect()
    }

    /// For each term that may leave, its best replacement, if that gives a loss below `limit`.
    pub fn list_swaps(&mut self, limit: f64, should_stop: &dyn Fn() -> bool) -> Vec<Move> {
        let (terms, shape) = (&self.problem.terms, self.shape());
        let mut moves = Vec::new();
        for term in self.list_removable_terms().into_iter().take_while(|_| !should_stop()) {
            let leaving = Some(term);
            if self.supports_scan() {
                let is_allowed = |entering| terms.may_add(&self.terms, entering, leaving);
                moves.extend(self.fits[0].find_best_addition(leaving, limit, is_allowed).map(
                    |(other, rss)| Move {
                        score: self.compute_score_for(rss, shape),
                        shape,
                        leaving,
                        entering: Some(other),
                    },
                ));
                self.execution.add_evaluated((terms.count() - shape.term_count) as u64);
                continue;
            }
            self.remove(term);
            let (best, threshold) =
                (self.find_best_addition(&[term]), self.compute_score_for(limit, shape));
            moves.extend(best.filter(|m| m.score < threshold).map(|m| Move { leaving, ..m }));
            if !self.insert_term(term) {
                return Vec::new();
            }
        }
        moves
    }

    /// Makes the best addition that is not in `excluded`, even one that worsens the model.
    pub fn add_best_term(&mut self, excluded: &[usize]) -> Option<usize> {
        self.add_best_term_with(excluded, Self::add)
    }

    /// Like [`Self::add_best_term`], but the term may replace others. The rank rises; the size may
    /// not.
    pub fn add_best_term_replacing(&mut self) -> Option<usize> {
        self.add_best_term_with(&[], Self::add_replacing)
    }

    fn add_best_term_with(
        &mut self,
        excluded: &[usize],
        add_term: fn(&mut Self, usize) -> bool,
    ) -> Option<usize> {
        let mut excluded = excluded.to_vec();
        loop {
            let term = self.find_best_addition(&excluded)?.entering?;
            if add_term(self, term) {
                return Some(term);
            }
            excluded.push(term);
        }
    }

    /// Makes the best removal, even one that worsens the model.
    pub fn remove_worst_term(&mut self) -> Option<usize> {
        let term =
            self.list_removals().into_iter().min_by(|a, b| a.score.total_cmp(&b.score))?.leaving?;
        self.remove(term);
        Some(term)
    }

    /// Applies the best move whose score is still below `threshold` once it is applied.
    pub fn apply_best_move(&mut self, mut moves: Vec<Move>, threshold: f64) -> Option<Move> {
        moves.retain(|candidate| candidate.score < threshold);
        moves.sort_by(|a, b| a.score.total_cmp(&b.score));
        let previous_terms = self.terms.clone();
        for candidate in moves {
            candidate.leaving.inspect(|&term| self.remove(term));
            // A swap keeps the size, which the searches of one size rely on.
            let is_applied = match (candidate.leaving, candidate.entering) {
                (Some(_), Some(term)) => self.add(term),
                (None, Some(term)) => self.add_replacing(term),
                (_, None) => {
                    self.remove_redundant_terms();
                    true
                }
            };
            if is_applied && self.compute_score() < threshold {
                return Some(candidate);
            }
            if !self.set_terms(&previous_terms) {
                break;
            }
        }
        None
    }

    /// Makes the best swap, or with `may_resize` any move, until none improves the model.
    pub fn run_local_search(&mut self, may_resize: bool, should_stop: &dyn Fn() -> bool) {
        // Rounding errors could otherwise make two nearly singular models alternate.
        let mut best_threshold = f64::INFINITY;
        while !should_stop() {
            best_threshold = best_threshold.min(self.compute_improvement_threshold());
            let mut moves = self.list_swaps(
                self.compute_losses().loss * (1.0 - self.problem.tie_tolerance),
                should_stop,
            );
            if may_resize && self.size() < *self.problem.sizes.end() {
                moves.extend(self.find_best_addition(&[]));
            }
            if may_resize && self.size() > *self.problem.sizes.start() {
                moves.extend(self.list_removals());
            }
            if self.apply_best_move(moves, best_threshold).is_none() {
                return;
            }
        }
    }
}

fn pool_losses(
    problem: &Problem,
    component_losses: impl Iterator<Item = Option<Losses>>,
) -> Losses {
    let mut total = Losses { rss: 0.0, loss: 0.0, rank: 0 };
    for (component, losses) in problem.components().iter().zip(component_losses) {
        let Some(losses) = losses else { return SINGULAR };
        total.rank = total.rank.max(losses.rank);
        total.rss += component.weight * losses.rss;
        total.loss += component.weight * losses.loss;
    }
    total
}
