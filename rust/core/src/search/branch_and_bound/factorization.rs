//! The factorization of a subproblem, computed from the data by QR at its root.
//!
//! The free columns are numbered consecutively, and that index is a *local column*. With the fixed
//! terms projected out, let C be the Gram matrix of the free columns, and c their inner products
//! with the response. Two systems follow the path from the root to the current node:
//!
//! - `gram` is (C, c). Eliminating a column in it adds that column to the fixed terms, which gives
//!   their RSS: [`SubproblemFactorization::fixed_rss_bound`].
//! - `inverse_gram` is (A, b), with A = C⁻¹ and the slopes b = A c. Eliminating a column in it
//!   removes that column from the full model, which gives that model's RSS:
//!   [`SubproblemFactorization::full_rss_bound`]. This is the basic lower bound for the subtree.
//!
//! # Rounding
//!
//! A Gram matrix squares the condition number, so neither system gives an accurate RSS. Each is
//! biased instead, so that its result is a lower bound. Elimination in floating point is exact for
//! a matrix M + E with |Eᵢⱼ| ≤ γ √(Mᵢᵢ Mⱼⱼ), and on any s columns −sγ diag(M) ≼ E ≼ sγ diag(M). So
//! shrinking the diagonal of C by the fraction δ = sγ can only overstate the decrease in RSS from
//! an addition, and inflating the diagonal of A can only understate the increase from a removal.
//! Cancellation then makes a bound weak but never invalid, and a new factorization restores it.
//!
//! QR itself, here and in a refit, perturbs the residuals by about ε times the slopes, which are
//! large on a direction with a small pivot. Both bounds subtract a margin for that, so that
//! rounding does not decide which of several models with the same fit are refitted.
//!
//! # Aliased columns
//!
//! A rank-deficient model has the fit of an independent subset of its columns, so every bound that
//! holds for all such subsets holds for it. But a fixed column must not add a direction that is
//! only rounding error, which would overstate the rank and the leverages. So the factorization uses
//! the fixed columns that a refit finds estimable. A free column that those span is set to zero,
//! and is skipped when its term enters. Any other small pivot requires a new factorization.

use std::ops::Range;

use super::elimination::EliminationState;
use crate::execution::ExecutionContext;
use crate::linalg::{NEGLIGIBLE_NORM, OrthonormalBasis, Vectors, accumulate};
use crate::search::problem::Problem;
use crate::search::request::Subproblem;

/// A pivot that has shrunk to this fraction of its initial value has too few correct digits.
const MIN_PIVOT_RATIO: f64 = 1e-8;
/// The largest allowance for errors in R⁻¹. It is reached only with dependent columns, where it
/// covers every subset whose own RSS is well determined.
const MAX_INVERSE_ERROR: f64 = 1e-6;
/// The backward error of QR in a unit-norm column.
const COLUMN_ERROR: f64 = 16.0 * f64::EPSILON;

#[derive(Default)]
pub(super) struct SubproblemFactorization {
    /// The term of each local column, and the first local column of each free term.
    pub term_by_column: Vec<usize>,
    pub column_by_term: Vec<usize>,
    /// Free terms that the fixed ones already span.
    pub spanned_terms: Vec<usize>,
    /// For each local column, whether it was set to zero because the fixed columns span it.
    pub is_aliased: Vec<bool>,
    /// Below this squared norm, only a refit can tell whether a column raises the rank.
    min_estimable_squared_norm: f64,
    pub gram: EliminationState,
    pub inverse_gram: EliminationState,
    /// Whether `inverse_gram` exists. It does not while the free columns can fit any response
    /// exactly.
    pub has_inverse: bool,
    /// The RSS of the fixed terms at the root.
    pub root_rss: f64,
    /// The bias δ of `gram`, and the mean variance inflation factor (VIF) of the free columns.
    pub bias: f64,
    pub mean_vif: f64,
    /// A lower bound on the RSS of the full model at the root, and the margin for the error of QR.
    root_full_rss: f64,
    qr_margin: f64,

    /// The intercept and the fixed columns, then the directions that the free columns add.
    pub basis: OrthonormalBasis,
    pub fixed_rank: usize,
    /// The rows of R and the columns of R⁻¹, indexed by direction and then by local column.
    pub r_factor: Vectors,
    pub r_inverse: Vectors,
    /// The response's coordinates on the free directions.
    pub response_coordinates: Vec<f64>,
    /// For each local column, the number of free directions before it; then their total.
    ranks: Vec<usize>,
    /// The residual norm of the column from which each direction of the basis was formed.
    pivots: Vec<f64>,
    products: Vectors,
}

impl SubproblemFactorization {
    /// `fixed_columns` are the estimable columns of the fixed terms. Returns false if the search
    /// was stopped meanwhile.
    pub fn build(
        &mut self,
        problem: &Problem,
        subproblem: &Subproblem,
        fixed_columns: &[usize],
        execution: &ExecutionContext,
    ) -> bool {
        if !self.factorize(problem, subproblem, fixed_columns, execution) {
            return false;
        }
        let (column_count, rank) = (self.term_by_column.len(), self.response_coordinates.len());
        let max_added = column_count.min(problem.max_rank);
        self.bias = ((rank + max_added + 8) * (max_added + 2)) as f64 * f64::EPSILON / 2.0;
        let free_dimensions =
            problem.row_count().saturating_sub(self.count_fixed_dimensions(problem));
        self.has_inverse = rank < free_dimensions || rank == column_count;
        self.build_gram(execution) && self.build_inverse_gram(execution)
    }

    fn count_fixed_dimensions(&self, problem: &Problem) -> usize {
        let is_centred =
            problem.criterion_context.has_intercept && problem.space().intercept.is_none();
        self.fixed_rank + usize::from(is_centred)
    }

    fn factorize(
        &mut self,
        problem: &Problem,
        subproblem: &Subproblem,
        fixed_columns: &[usize],
        execution: &ExecutionContext,
    ) -> bool {
        let (space, terms) = (problem.space(), &problem.terms);
        space.initialize_basis(&mut self.basis);
        self.pivots.clear();
        self.pivots.resize(self.basis.rank(), 1.0);
        for &column in fixed_columns {
            let norm = self.basis.project(space.column(column));
            if norm > NEGLIGIBLE_NORM {
                self.basis.extend(norm);
                self.pivots.push(norm);
            }
            if execution.should_stop() {
                return false;
            }
        }
        self.fixed_rank = self.basis.rank();
        let may_alias = problem.aliasing.is_possible;
        self.min_estimable_squared_norm = 0.0;
        if may_alias {
            let min_pivot = self.pivots.iter().copied().fold(1.0, f64::min);
            let norm = problem.responses[0].get_min_estimable_norm(min_pivot);
            self.min_estimable_squared_norm = MIN_PIVOT_RATIO.max(norm * norm);
        }

        let column_count = terms.compute_shape(&subproblem.free).rank;
        self.r_factor.reset(column_count.min(space.width()), column_count);
        self.column_by_term.resize(terms.count(), 0);
        self.term_by_column.clear();
        self.spanned_terms.clear();
        self.is_aliased.clear();
        self.ranks.clear();
        for &term in &subproblem.free {
            self.column_by_term[term] = self.term_by_column.len();
            for column in terms.columns(term) {
                let (local_column, rank) =
                    (self.term_by_column.len(), self.basis.rank() - self.fixed_rank);
                let norm = self.basis.project(space.column(column));
                let mut squared_norm = norm * norm;
                for (row, &coordinate) in
                    self.basis.coordinates()[self.fixed_rank..].iter().enumerate()
                {
                    self.r_factor[row][local_column] = coordinate;
                    squared_norm += coordinate * coordinate;
                }
                let is_spanned = squared_norm.sqrt() <= space.relative_error[column];
                self.is_aliased.push(is_spanned && may_alias);
                if is_spanned && !may_alias {
                    self.spanned_terms.push(term);
                }
                if self.is_aliased[local_column] {
                    (0..rank).for_each(|row| self.r_factor[row][local_column] = 0.0);
                } else if norm > NEGLIGIBLE_NORM {
                    self.r_factor[rank][local_column] = norm;
                    self.basis.extend(norm);
                    self.pivots.push(norm);
                }
                self.term_by_column.push(term);
                self.ranks.push(rank);
                if execution.should_stop() {
                    return false;
                }
            }
            let is_redundant = !self.is_aliased[self.column_by_term[term]..].contains(&false);
            if is_redundant && terms.descendants[term].is_empty() {
                self.spanned_terms.push(term);
            }
        }
        self.ranks.push(self.basis.rank() - self.fixed_rank);

        self.root_full_rss = self.basis.project(space.response()).powi(2);
        self.response_coordinates.clear();
        self.response_coordinates.extend(&self.basis.coordinates()[self.fixed_rank..]);
        let explained: f64 = self.response_coordinates.iter().map(|z| z * z).sum();
        self.root_rss = self.root_full_rss + explained;
        let errors = self.basis.coordinates().iter().zip(&self.pivots);
        let errors = errors.map(|(coordinate, pivot)| {
            coordinate.abs() * (COLUMN_ERROR / pivot).min(MAX_INVERSE_ERROR)
        });
        self.qr_margin = 2.0 * errors.sum::<f64>() * self.root_rss.sqrt();
        true
    }

    fn build_gram(&mut self, execution: &ExecutionContext) -> bool {
        let (column_count, ranks) = (self.term_by_column.len(), &self.ranks);
        let matrix = &mut self.gram.matrix;
        let support = |j: usize| 0..ranks[j + 1];
        if !compute_cross_products(&self.r_factor, column_count, support, matrix, execution) {
            return false;
        }
        (0..column_count).for_each(|j| matrix[j][j] += NEGLIGIBLE_NORM * NEGLIGIBLE_NORM);
        compute_weighted_sum(&self.r_factor, &self.response_coordinates, &mut self.products);
        self.gram.initialize(&self.products[0], -self.bias);
        true
    }

    /// A column that depends on earlier ones gets a negligible component in a new dimension. R is
    /// then invertible, and removing a column that is in a dependency does not raise RSS.
    fn build_inverse_gram(&mut self, execution: &ExecutionContext) -> bool {
        let (column_count, rank, ranks) =
            (self.term_by_column.len(), self.response_coordinates.len(), &self.ranks);
        self.mean_vif = f64::INFINITY;
        if self.has_inverse {
            self.r_inverse.reset(column_count, column_count);
            for local_column in 0..column_count {
                let (row, r_factor) = (ranks[local_column], &self.r_factor);
                let (direction, pivot) = match ranks[local_column + 1] > row {
                    true => (row, r_factor[row][local_column]),
                    false => (rank + local_column - row, NEGLIGIBLE_NORM),
                };
                let (earlier, [column]) = self.r_inverse.split(direction);
                column[local_column] = pivot.recip();
                let (earlier, padded_count) =
                    (earlier.prefix(row), (local_column + 1).next_multiple_of(8));
                let weight = -pivot.recip();
                vectorized!(|simd| {
                    accumulate(simd, &mut column[..padded_count], None, earlier, |k| {
                        weight * r_factor[k][local_column]
                    });
                });
                if execution.should_stop() {
                    return false;
                }
            }
            let matrix = &mut self.inverse_gram.matrix;
            let support = |j: usize| ranks[j]..column_count;
            if !compute_cross_products(&self.r_inverse, column_count, support, matrix, execution) {
                return false;
            }
            let vifs = (0..column_count).map(|j| matrix[j][j] * self.gram.initial_diagonal()[j]);
            self.mean_vif = vifs.sum::<f64>() / column_count.max(1) as f64;
            self.has_inverse = self.mean_vif < 1e100;
        }
        if !self.has_inverse {
            self.root_full_rss = 0.0;
            self.inverse_gram.matrix.reset(0, column_count);
            self.products.reset(1, column_count);
            self.inverse_gram.initialize(&self.products[0], 0.0);
            return true;
        }
        // R⁻¹R = I only to within ε|R⁻¹||R|, which couples the increase in RSS from a removal to
        // the slopes of the remaining columns. By 2ab ≤ ηa² + b²/η, a bias η of A and of RSS covers
        // that.
        let inverse_error = 4.0 * f64::EPSILON * column_count as f64 * self.mean_vif.sqrt();
        let bias = (column_count * (2 * column_count + 8)) as f64 * f64::EPSILON / 2.0;
        let bias = bias + inverse_error.min(MAX_INVERSE_ERROR);
        self.root_full_rss -= bias * self.root_rss + self.qr_margin;
        compute_weighted_sum(&self.r_inverse, &self.response_coordinates, &mut self.products);
        self.inverse_gram.initialize(&self.products[0], bias);
        true
    }

    /// The variance inflation factor of a column among the free columns.
    pub fn compute_vif(&self, local_column: usize) -> f64 {
        self.inverse_gram.initial_diagonal()[local_column]
            * self.gram.initial_diagonal()[local_column]
    }

    /// The number of columns whose squared distance from those before them is below `min_ratio`
    /// times their squared norm.
    pub fn count_dependencies(&self, min_ratio: f64) -> usize {
        let is_dependent = |&local_column: &usize| {
            let (row, squared_norm) =
                (self.ranks[local_column], self.gram.initial_diagonal()[local_column]);
            self.ranks[local_column + 1] == row
                || self.r_factor[row][local_column].powi(2) < min_ratio * squared_norm
        };
        (0..self.term_by_column.len()).filter(is_dependent).count()
    }

    /// A lower bound on the RSS of the currently fixed terms.
    #[inline(always)]
    pub fn fixed_rss_bound(&self) -> f64 {
        (1.0 - self.bias) * self.root_rss - self.qr_margin - self.gram.total_score()
    }

    /// A lower bound on the RSS of the current full model, and so of every model below the node.
    #[inline(always)]
    pub fn full_rss_bound(&self) -> f64 {
        self.root_full_rss + self.inverse_gram.total_score()
    }

    /// Whether a column's pivot has too few correct digits to be eliminated.
    #[inline(always)]
    pub fn has_lost_precision(&self, local_column: usize) -> bool {
        let min_pivot =
            MIN_PIVOT_RATIO.max(100.0 * self.bias) * self.gram.initial_diagonal()[local_column];
        self.gram.diagonal()[local_column] < min_pivot.max(self.min_estimable_squared_norm)
    }

    #[inline(always)]
    pub fn response_has_lost_precision(&self) -> bool {
        self.fixed_rss_bound() + self.qr_margin
            < MIN_PIVOT_RATIO.max(100.0 * self.bias) * self.root_rss
    }

    /// The cost of building this factorization, in operations on eight numbers.
    pub fn estimate_cost(&self) -> u64 {
        let (column_count, rank) = (self.term_by_column.len(), self.basis.rank());
        let projections =
            (self.fixed_rank + column_count) * rank * (self.basis.residual().len() / 4 + 8);
        (2000 + projections + column_count * column_count * rank / 6) as u64
    }
}

/// `out` = Σ wₖ vₖ
fn compute_weighted_sum(vectors: &Vectors, weights: &[f64], out: &mut Vectors) {
    out.reset(1, vectors.width());
    let sources = vectors.slice(0..weights.len());
    vectorized!(|simd| accumulate(simd, &mut out[0], None, sources, |k| weights[k]));
}

/// `out` = Σ vₖ vₖ', where only the vectors `support(j)` have an entry at index j.
fn compute_cross_products(
    vectors: &Vectors,
    column_count: usize,
    support: impl Fn(usize) -> Range<usize>,
    out: &mut Vectors,
    execution: &ExecutionContext,
) -> bool {
    out.reset(0, column_count);
    (0..column_count).all(|local_column| {
        let (sources, (_, [row])) = (vectors.slice(support(local_column)), out.split(local_column));
        vectorized!(|simd| accumulate(simd, row, None, sources, |k| sources.get(k)[local_column]));
        !execution.should_stop()
    })
}
