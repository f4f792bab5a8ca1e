//! The exact evaluation of one subset by QR, called a *refit*.
//!
//! The searches use faster arithmetic to bound or estimate losses, but every subset in the solution
//! pool is refitted here. The result depends on the subset alone, not on the search path or the
//! number of threads, which makes the ranking reproducible.

use super::loss_component::Losses;
use super::problem::Problem;
use crate::linalg::{add_multiple, dot};
use crate::subset_qr::SubsetQr;

/// Predictions from an exact fit carry its rounding error, magnified by their distance from the
/// training rows. This factor allows for that.
const PREDICTION_ROUNDING_FACTOR: f64 = 1e3;

/// Whether a subset has a removable term that is redundant. See [`super::aliasing`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Redundancy {
    None,
    /// Only terms with descendants are redundant, so a superset may still be admissible.
    InThisSubset,
    /// A term without descendants is redundant. It stays redundant and removable in every superset.
    InEverySuperset,
}

pub(crate) struct SubsetEvaluator<'a> {
    problem: &'a Problem,
    responses: Vec<SubsetQr<'a>>,
    folds: Vec<SubsetQr<'a>>,
    /// Factors a subset without one of its terms. Created on first use.
    reduced_qr: Option<SubsetQr<'a>>,
}

impl<'a> SubsetEvaluator<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let [responses, folds] = [&problem.responses, &problem.folds].map(|components| {
            components.iter().map(|component| SubsetQr::new(&component.space)).collect()
        });
        Self { problem, responses, folds, reduced_qr: None }
    }

    /// The losses of a sorted subset, if it can be fitted and has no redundant term.
    pub fn compute_losses(&mut self, subset: &[usize]) -> Option<Losses> {
        let (losses, redundancy) = self.evaluate_subset(subset)?;
        (redundancy == Redundancy::None).then_some(losses)
    }

    /// `None` if the single-column terms of a sorted subset are dependent, on all rows or in a
    /// fold, or if it has no PRESS. The same then holds for every superset.
    pub fn evaluate_subset(&mut self, subset: &[usize]) -> Option<(Losses, Redundancy)> {
        let problem = self.problem;
        let (columns, required_count) = problem.order_columns(subset, problem.aliasing.is_possible);
        let (mut rss, mut press) = (0.0, 0.0);
        for (component, qr) in problem.responses.iter().zip(&mut self.responses) {
            qr.factor_estimable(&columns, required_count).ok()?;
            let component_losses = if problem.is_press() {
                qr.compute_rss_and_press()
            } else {
                (qr.compute_rss(), 0.0)
            };
            (rss, press) = (
                rss + component.weight * component_losses.0,
                press + component.weight * component_losses.1,
            );
        }
        let mut loss = press.is_finite().then_some(press.max(rss))?;
        let mut is_exact = rss <= problem.loss_floor;
        if !self.folds.is_empty() {
            loss = self.compute_test_error(subset)?;
            is_exact = loss
                <= problem.loss_floor * if is_exact { PREDICTION_ROUNDING_FACTOR } else { 1.0 };
        }
        let losses = Losses {
            rss: rss.max(problem.loss_floor),
            loss: if is_exact { problem.loss_floor } else { loss },
            rank: self.responses[0].columns().len(),
        };
        Some((losses, self.find_redundancy(subset)))
    }

    /// `subset` must be the one that was factored last.
    ///
    /// A term is redundant only if each of its estimable columns can be replaced, which needs that
    /// column in the relation of another term's aliased column. Few terms pass that test, and a
    /// factorization without the term decides those.
    fn find_redundancy(&mut self, subset: &[usize]) -> Redundancy {
        let (problem, qr) = (self.problem, &self.responses[0]);
        let (terms, aliases) = (&problem.terms, qr.aliases());
        let mut redundancy = Redundancy::None;
        if aliases.is_empty() {
            return redundancy;
        }
        for &term in subset.iter().filter(|&&term| terms.may_remove(subset, term)) {
            let own_columns = terms.columns(term);
            let is_replaceable = |column: usize| {
                aliases.iter().any(|alias| {
                    alias.column == column
                        || (!own_columns.contains(&alias.column)
                            && alias.determinants.contains(&column))
                })
            };
            if !own_columns.clone().all(is_replaceable) {
                continue;
            }
            if qr.columns().iter().any(|column| own_columns.contains(column)) {
                let (mut other_columns, _) = problem.order_columns(subset, true);
                other_columns.retain(|column| !own_columns.contains(column));
                let reduced = self.reduced_qr.get_or_insert_with(|| SubsetQr::new(problem.space()));
                if reduced.compute_rank(&other_columns) < qr.columns().len() {
                    continue;
                }
            }
            if terms.descendants[term].is_empty() {
                return Redundancy::InEverySuperset;
            }
            redundancy = Redundancy::InThisSubset;
        }
        redundancy
    }

    /// The weighted sum of squared prediction errors over all folds.
    fn compute_test_error(&mut self, subset: &[usize]) -> Option<f64> {
        let problem = self.problem;
        let (columns, required_count) = problem.order_columns(subset, true);
        let mut loss = 0.0;
        for (component, qr) in problem.folds.iter().zip(&mut self.folds) {
            qr.factor_estimable(&columns, required_count).ok()?;
            // The test rows may violate a relation among the training columns. The predictions then
            // depend on which columns are dropped, so the earlier ones are kept, as in a fitted
            // model.
            if qr.aliases().iter().any(|alias| !alias.determinants.is_empty()) {
                qr.compute_rank(&problem.terms.list_columns(subset));
            }
            qr.compute_rss();
            let (test_coordinates, slopes) =
                (component.test_coordinates.as_ref()?, qr.compute_slopes().to_vec());
            let mut errors = test_coordinates[component.space.column_count()].to_vec();
            loss += component.weight
                * vectorized!(|simd| {
                    for (&column, slope) in qr.columns().iter().zip(&slopes) {
                        add_multiple(simd, &mut errors, -slope, &test_coordinates[column]);
                    }
                    dot(simd, &errors, &errors)
                });
        }
        Some(loss)
    }

    /// Whether two subsets of equal rank span the same space, and so give the same fit.
    pub fn have_same_span(&mut self, first: &[usize], second: &[usize]) -> bool {
        let [first, second] = [first, second].map(|terms| self.problem.terms.list_columns(terms));
        let qr = &mut self.responses[0];
        qr.compute_rank(&first);
        second.iter().all(|column| first.contains(column) || !qr.push(*column))
    }
}
