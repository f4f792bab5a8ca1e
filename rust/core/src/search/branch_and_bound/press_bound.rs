//! Lower bounds on PRESS = Σ eᵢ²/(1 − hᵢ)² over a whole subtree, for residuals e and leverages h.
//!
//! Leverages only grow as terms enter, so every model below a node has 1 − hᵢ ≤ sᵢ, where 1 − sᵢ
//! are the leverages of the fixed terms alone. For any μ ≤ 1 that gives
//!
//! ```text
//! PRESS ≥ μ RSS + Σ eᵢ² (1/sᵢ² − μ)
//! ```
//!
//! Let u be the residuals of the node's full model, and RSS_U its RSS. They are orthogonal to every
//! model's columns, so u'e = u'y = RSS_U, and by Cauchy-Schwarz
//!
//! ```text
//! PRESS ≥ μ RSS + RSS_U² / Σ uᵢ² sᵢ²/(1 − μ sᵢ²)
//! ```
//!
//! μ = 0 gives one bound for the whole subtree. With μ near 1, the second term bounds the *excess*
//! PRESS − μ RSS, which turns the bounds on RSS for each size into bounds on PRESS.
//!
//! The same holds with the *dual vector* u + z in place of u, for any z that is orthogonal to the
//! residuals of every model in the subproblem. Each subproblem takes the z that nearly minimizes Σ
//! (uᵢ + zᵢ)² sᵢ² at its root, which recovers what Cauchy-Schwarz loses to unequal leverages.
//!
//! The bounds ignore the leverage that the free terms will add. It may fall on rows whose residuals
//! are small, so a valid correction is too small to justify its cost.
//!
//! # Rounding
//!
//! The passes over the rows are most of the work, so a well-conditioned subproblem makes them in
//! single precision. In either precision every vector carries a bound on its error, which is
//! subtracted from the bounds on PRESS.

use super::elimination::EliminationStep;
use super::factorization::SubproblemFactorization;
use super::row_directions::{RowDirections, SumOfSquares, as_packed, as_packed_mut, pack};
use crate::linalg::{Vectors, accumulate, add_multiple, add_squares, dot};
use crate::simd::{Precision, Simd};

const DUAL_DESCENT_STEPS: usize = 2;
/// Single precision is used while rows × √(mean VIF) × (RSS_F / RSS_U), with RSS_F that of the
/// fixed terms, is below this. Its rounding error then lowers the bounds by a few hundredths of the
/// error variance.
const SINGLE_PRECISION_RANGE: f64 = 2e4;

/// Calls a method in the precision of the subproblem.
macro_rules! in_precision {
    ($bounds:ident.$method:ident($($argument:expr),*)) => {
        match $bounds.is_single_precision {
            true => $bounds.$method::<_, f32>($($argument),*),
            false => $bounds.$method::<_, f64>($($argument),*),
        }
    };
}

/// Error bounds and sums for the fit of the fixed terms, at one depth of `gram`.
#[derive(Clone, Copy)]
struct FixedFitSummary {
    /// A bound on how far the computed s may be too low. It has been added to them.
    leverage_error: f64,
    /// A bound on the norm of the error in the computed residuals e, and Σ eᵢ² sᵢ².
    residual_error: f64,
    weighted_ss: f64,
}

#[derive(Default)]
pub(super) struct PressBounds {
    is_single_precision: bool,
    addition_directions: RowDirections,
    removal_directions: RowDirections,
    /// For each depth of `gram`: s, then the residuals of the fixed terms.
    fixed_vectors: Vectors,
    fixed_summaries: Vec<FixedFitSummary>,
    /// For each depth of `inverse_gram`: the dual vector u + z, and a bound on its error.
    dual_vectors: Vectors,
    dual_errors: Vec<f64>,
    /// Σ (uᵢ + zᵢ)² sᵢ² after the last step.
    weighted_ss: f64,
    /// A factor that covers the rounding error of a sum over the rows.
    summation_factor: f64,
    scratch: Vectors,
}

impl PressBounds {
    pub fn initialize(&mut self, factorization: &SubproblemFactorization) {
        let row_count = factorization.basis.residual().len();
        let range = row_count as f64 * factorization.mean_vif.sqrt() * factorization.root_rss;
        let is_single_precision = factorization.root_rss > 1e-20
            && range < SINGLE_PRECISION_RANGE * factorization.full_rss_bound();
        self.initialize_with_precision(factorization, is_single_precision);
    }

    pub fn initialize_with_precision(
        &mut self,
        factorization: &SubproblemFactorization,
        is_single_precision: bool,
    ) {
        self.is_single_precision = is_single_precision;
        vectorized!(|simd| in_precision!(self.initialize_in(simd, factorization)));
    }

    #[inline(always)]
    fn initialize_in<S: Simd, P: Precision>(
        &mut self,
        simd: S,
        factorization: &SubproblemFactorization,
    ) {
        let (full_residuals, free) = (
            factorization.basis.residual(),
            factorization.basis.directions(factorization.fixed_rank),
        );
        self.scratch.reset(3, full_residuals.len());
        let (_, [one_minus_leverages, fixed_residuals, dual]) = self.scratch.split(0);
        let leverage_error = factorization.bias + 2.0 * P::UNIT_ROUNDOFF;
        one_minus_leverages.fill(1.0 + leverage_error);
        for k in 0..factorization.fixed_rank {
            add_squares(simd, one_minus_leverages, -1.0, factorization.basis.directions(0).get(k));
        }
        accumulate(simd, fixed_residuals, Some(full_residuals), free, |k| {
            factorization.response_coordinates[k]
        });
        dual.copy_from_slice(full_residuals);
        if factorization.has_inverse && factorization.fixed_rank > 1 {
            optimize_dual_vector(simd, factorization, one_minus_leverages, dual);
        }
        let weighted_ss =
            |v: &[f64]| v.iter().zip(&*one_minus_leverages).map(|(v, s)| (v * s).powi(2)).sum();
        self.weighted_ss = weighted_ss(dual);
        self.fixed_summaries.clear();
        self.fixed_summaries.push(FixedFitSummary {
            leverage_error,
            residual_error: leverage_error * factorization.root_rss.sqrt(),
            weighted_ss: weighted_ss(fixed_residuals),
        });
        self.dual_errors.clear();
        self.dual_errors.push(P::UNIT_ROUNDOFF * dot(simd, dual, dual).sqrt());
        self.summation_factor =
            1.0 + (full_residuals.len() / S::F64_LANES + 16) as f64 * P::UNIT_ROUNDOFF;

        let width = full_residuals.len() * size_of::<P>() / size_of::<f64>();
        self.fixed_vectors.reset(2, width);
        self.dual_vectors.reset(1, width);
        // Padding must not be divided by.
        as_packed_mut::<S, P>(simd, &mut self.fixed_vectors[0]).fill(P::splat(simd, 1.0));
        pack::<P>(one_minus_leverages, &mut self.fixed_vectors[0]);
        pack::<P>(fixed_residuals, &mut self.fixed_vectors[1]);
        pack::<P>(dual, &mut self.dual_vectors[0]);
        self.addition_directions.reset(factorization.term_by_column.len(), width);
        self.removal_directions.reset(factorization.term_by_column.len(), width);
    }

    /// The cost of one update, in operations on eight numbers.
    pub fn step_cost(&self) -> usize {
        self.dual_vectors.width()
    }

    /// Updates the leverages and residuals after `step` added a column. Returns false if the
    /// leverages have become too inexact to use.
    #[inline(never)]
    pub fn update_after_addition<S: Simd>(
        &mut self,
        simd: S,
        factorization: &SubproblemFactorization,
        step: EliminationStep,
    ) -> bool {
        vectorized!(
            @enter simd,
            in_precision!(self.update_after_addition_in(simd, factorization, step))
        )
    }

    /// The bias δ of `gram` makes Q'Q − I positive semidefinite for the directions Q, with a trace
    /// ε of at most 2δ Σ magnitude². Then QQ' is at most 1 + ε times the true projection.
    #[inline(always)]
    fn update_after_addition_in<S: Simd, P: Precision>(
        &mut self,
        simd: S,
        factorization: &SubproblemFactorization,
        step: EliminationStep,
    ) -> bool {
        let depth = factorization.gram.depth();
        let magnitude = self.addition_directions.push_step::<S, P>(
            simd,
            factorization,
            &factorization.gram,
            &factorization.r_factor,
            step,
        );
        let error = (depth + 3) as f64 * P::UNIT_ROUNDOFF * magnitude;
        let leverage_error = 4.0 * factorization.bias * magnitude.powi(2) + 3.0 * error;

        let (earlier, [one_minus_leverages, residuals]) = self.fixed_vectors.split(2 * depth);
        let (old_s, old_residuals) = (
            as_packed::<S, P>(simd, earlier.get(2 * depth - 2)),
            as_packed(simd, earlier.get(2 * depth - 1)),
        );
        let (one_minus_leverages, residuals) =
            (as_packed_mut(simd, one_minus_leverages), as_packed_mut(simd, residuals));
        let dual = as_packed(simd, &self.dual_vectors[factorization.inverse_gram.depth()]);
        let (allowance, coefficient) =
            (P::splat(simd, leverage_error), P::splat(simd, step.coefficient));
        let (mut fixed_sum, mut dual_sum) = (SumOfSquares::new(simd), SumOfSquares::new(simd));
        self.addition_directions.compute_direction::<S, P>(
            simd,
            #[inline(always)]
            |registers, direction| {
                let (old_s, old_residuals) =
                    (&old_s[registers.clone()], &old_residuals[registers.clone()]);
                let (one_minus_leverages, residuals) = (
                    &mut one_minus_leverages[registers.clone()],
                    &mut residuals[registers.clone()],
                );
                for (i, (&q, &u)) in direction.iter().zip(&dual[registers]).enumerate() {
                    let s = (old_s[i] + allowance).sub_product(q, q);
                    let e = old_residuals[i].sub_product(coefficient, q);
                    (one_minus_leverages[i], residuals[i]) = (s, e);
                    fixed_sum.add(e * s);
                    dual_sum.add(u * s);
                }
            },
        );
        self.weighted_ss = dual_sum.total();
        self.fixed_summaries.truncate(depth);
        let previous = self.fixed_summaries[depth - 1];
        let error = previous.residual_error + leverage_error * factorization.root_rss.sqrt();
        self.fixed_summaries.push(FixedFitSummary {
            leverage_error: previous.leverage_error + leverage_error,
            residual_error: error,
            weighted_ss: fixed_sum.total(),
        });
        previous.leverage_error + leverage_error
            < if self.is_single_precision { 1e-3 } else { 1e-4 }
    }

    /// Updates the dual vector after `step` removed a column from the full model.
    #[inline(never)]
    pub fn update_after_removal<S: Simd>(
        &mut self,
        simd: S,
        factorization: &SubproblemFactorization,
        step: EliminationStep,
    ) {
        vectorized!(
            @enter simd,
            in_precision!(self.update_after_removal_in(simd, factorization, step))
        );
    }

    #[inline(always)]
    fn update_after_removal_in<S: Simd, P: Precision>(
        &mut self,
        simd: S,
        factorization: &SubproblemFactorization,
        step: EliminationStep,
    ) {
        let depth = factorization.inverse_gram.depth();
        let magnitude = self.removal_directions.push_step::<S, P>(
            simd,
            factorization,
            &factorization.inverse_gram,
            &factorization.r_inverse,
            step,
        );
        let error = (depth + 4) as f64 * P::UNIT_ROUNDOFF * (step.coefficient * magnitude).abs();
        self.dual_errors.truncate(depth);
        let storage_error =
            self.dual_errors[0] + 2.0 * P::UNIT_ROUNDOFF * factorization.root_rss.sqrt();
        self.dual_errors.push(self.dual_errors[depth - 1] + error + storage_error);

        let (earlier, [dual]) = self.dual_vectors.split(depth);
        let (old, dual) = (as_packed(simd, earlier.get(depth - 1)), as_packed_mut(simd, dual));
        let one_minus_leverages =
            as_packed::<S, P>(simd, &self.fixed_vectors[2 * factorization.gram.depth()]);
        let (coefficient, mut sum) = (P::splat(simd, step.coefficient), SumOfSquares::new(simd));
        self.removal_directions.compute_direction::<S, P>(
            simd,
            #[inline(always)]
            |registers, direction| {
                let (old, dual) = (&old[registers.clone()], &mut dual[registers.clone()]);
                for (i, (&q, &s)) in
                    direction.iter().zip(&one_minus_leverages[registers]).enumerate()
                {
                    dual[i] = old[i].add_product(coefficient, q);
                    sum.add(dual[i] * s);
                }
            },
        );
        self.weighted_ss = sum.total();
    }

    /// A lower bound on the PRESS of every model below the node that the last step reached.
    #[inline(always)]
    pub fn compute_subtree_bound(&self, factorization: &SubproblemFactorization) -> f64 {
        self.apply_cauchy_schwarz(
            factorization.full_rss_bound(),
            self.weighted_ss,
            self.dual_errors[factorization.inverse_gram.depth()],
        )
    }

    /// (v'e)² / |v∘s|², from Σ vᵢ² sᵢ² as computed and the error of v.
    #[inline(always)]
    fn apply_cauchy_schwarz(&self, product: f64, weighted_ss: f64, error: f64) -> f64 {
        // (a + b)² ≤ (1 + b/r)(a² + b r) for any r. So the square root does not depend on the sum,
        // and the processor overlaps the two.
        let (root, error) = (product.max(0.0).sqrt(), 2.0 * error);
        product * product * root
            / (self.summation_factor * (root + error))
            / (weighted_ss + error * root)
    }

    /// A lower bound on PRESS − μ RSS for every model below the node.
    #[inline(always)]
    pub fn compute_excess_bound<S: Simd>(
        &self,
        simd: S,
        factorization: &SubproblemFactorization,
        mu: f64,
    ) -> f64 {
        in_precision!(self.compute_excess_bound_in(simd, factorization, mu))
    }

    #[inline(always)]
    fn compute_excess_bound_in<S: Simd, P: Precision>(
        &self,
        simd: S,
        factorization: &SubproblemFactorization,
        mu: f64,
    ) -> f64 {
        let dual = as_packed::<S, P>(simd, &self.dual_vectors[factorization.inverse_gram.depth()]);
        // A larger μ only weakens the bound, and covers the cancellation in 1 − μs².
        let (one, mu_upper) = (P::splat(simd, 1.0), P::splat(simd, mu + 4.0 * P::UNIT_ROUNDOFF));
        let mut sum = P::splat(simd, 0.0);
        for (&u, &s) in
            dual.iter().zip(as_packed(simd, &self.fixed_vectors[2 * factorization.gram.depth()]))
        {
            sum = sum + (u * s) * (u * s) / one.sub_product(mu_upper * s, s);
        }
        let error = self.dual_errors[factorization.inverse_gram.depth()] / (1.0 - mu).sqrt();
        self.apply_cauchy_schwarz(factorization.full_rss_bound(), sum.sum(), error)
    }

    /// A lower bound on the PRESS of the fixed terms alone.
    ///
    /// Most models are far from `limit`, and for them the Cauchy-Schwarz bound, which needs no pass
    /// over the rows, suffices.
    #[inline(always)]
    pub fn compute_fixed_bound<S: Simd>(
        &self,
        simd: S,
        factorization: &SubproblemFactorization,
        limit: f64,
    ) -> f64 {
        let summary = self.fixed_summaries[factorization.gram.depth()];
        let fast_bound = self.apply_cauchy_schwarz(
            factorization.fixed_rss_bound(),
            summary.weighted_ss,
            summary.residual_error,
        );
        if fast_bound >= limit {
            fast_bound
        } else {
            in_precision!(self.compute_fixed_bound_in(simd, factorization))
        }
    }

    /// With v = e/s², Cauchy-Schwarz gives PRESS ≥ (v'e − |v| error)² / v'e. That tends to 0 where
    /// a leverage may be 1.
    #[inline(always)]
    fn compute_fixed_bound_in<S: Simd, P: Precision>(
        &self,
        simd: S,
        factorization: &SubproblemFactorization,
    ) -> f64 {
        let depth = factorization.gram.depth();
        let residuals = as_packed::<S, P>(simd, &self.fixed_vectors[2 * depth + 1]);
        let [mut product, mut square] = [P::splat(simd, 0.0); 2];
        for (&e, &s) in residuals.iter().zip(as_packed(simd, &self.fixed_vectors[2 * depth])) {
            let v = e / (s * s);
            (product, square) = (product.add_product(v, e), square.add_product(v, v));
        }
        let (product, norm) = (product.sum(), square.sum().sqrt());
        let lower_product = product / self.summation_factor
            - 2.0 * norm * self.fixed_summaries[depth].residual_error;
        (lower_product.max(0.0).powi(2) / (self.summation_factor * product)).max(0.0)
    }
}

/// Adds z to the residuals u, by a few steps of steepest descent. The residuals of every model lie
/// in the span of u and the free directions, so each step is made orthogonal to those.
#[inline(always)]
fn optimize_dual_vector<S: Simd>(
    simd: S,
    factorization: &SubproblemFactorization,
    one_minus_leverages: &[f64],
    dual: &mut [f64],
) {
    let (free, full_residuals) =
        (factorization.basis.directions(factorization.fixed_rank), factorization.basis.residual());
    let (squared_norm, mut step) = (dot(simd, full_residuals, full_residuals), dual.to_vec());
    for _ in 0..if squared_norm > 1e-20 * factorization.root_rss { DUAL_DESCENT_STEPS } else { 0 } {
        step.iter_mut()
            .zip(&*dual)
            .zip(one_minus_leverages)
            .for_each(|((step, v), s)| *step = v * s * s);
        let projection = dot(simd, full_residuals, &step) / squared_norm;
        add_multiple(simd, &mut step, -projection, full_residuals);
        for k in 0..free.count {
            let projection = dot(simd, free.get(k), &step);
            add_multiple(simd, &mut step, -projection, free.get(k));
        }
        let curvature: f64 =
            step.iter().zip(one_minus_leverages).map(|(step, s)| (step * s).powi(2)).sum();
        // A large step size along a short vector would magnify its rounding error.
        let step_size = (dot(simd, &step, &step) / curvature).min(8.0);
        add_multiple(simd, dual, -step_size, &step);
    }
}
