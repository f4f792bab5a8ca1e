//! The perspective bound: a lower bound on the RSS of the models of each size below a node. It is
//! separable over terms, and strong when the columns are nearly orthogonal.
//!
//! C, c, A and b are as in `factorization`, and RSS_F is the RSS of the fixed terms.
//!
//! Let D be a positive diagonal matrix with C − D positive semidefinite. For slopes β on the free
//! columns, RSS = RSS_F − 2c'β + β'(C − D)β + β'Dβ. The middle term is convex, so it lies above its
//! tangent at tb:
//!
//! ```text
//! β'(C − D)β ≥ 2t β'(c − Db) − t² (b'c − b'Db)
//! ```
//!
//! What remains is separable in the βⱼ, and its minimum over models with r free terms gives
//!
//! ```text
//! RSS ≥ RSS_F − t² (b'c − b'Db) − the sum of the r largest ((1 − t) cⱼ + t Dⱼ bⱼ)² / Dⱼ
//! ```
//!
//! Call the terms of that sum *scores*. No sort is needed: for any τ ≥ 0 the r largest scores sum
//! to at most rτ + Σ max(0, score − τ), with equality when τ is the r-th largest.
//!
//! C − D is semidefinite exactly when D⁻¹ − A is. Adding a column takes a submatrix of A and
//! removing one lowers it in the semidefinite order, so one D is valid for a whole subproblem.

use std::ops::Range;

use super::elimination::EliminationState;
use super::factorization::SubproblemFactorization;
use crate::linalg::{Vectors, accumulate};
use crate::simd::{Simd, as_lanes, as_lanes_mut, splat};

const POWER_ITERATIONS: usize = 8;
/// Above this mean VIF the bound costs more than it saves.
const MAX_MEAN_VIF: f64 = 3.0;
/// The fraction κ of Σ Dⱼbⱼ² that a model near the cutoff typically keeps. If C = ρD, the best t is
/// ρκ / (1 + (ρ − 1)κ).
const RETAINED_FRACTION: f64 = 0.35;

#[derive(Default)]
pub(super) struct PerspectiveBound {
    /// Whether a valid D was found for this subproblem.
    pub is_active: bool,
    /// Five vectors over the local columns: D; 1/D; the scores; the terms of t² (b'c − b'Db); and
    /// the bound with r = 0 and each score as τ.
    vectors: Vectors,
    /// Allows for the biases of `gram` and `inverse_gram`, which the bound combines.
    margin: f64,
    cholesky: EliminationState,
    t: f64,
}

impl PerspectiveBound {
    /// Takes D⁻¹ = λ diag(1/s²), with λ just above the largest eigenvalue of diag(s) A diag(s).
    pub fn prepare(&mut self, factorization: &SubproblemFactorization) {
        let count = factorization.term_by_column.len();
        self.is_active = count >= 8 && factorization.mean_vif < MAX_MEAN_VIF;
        if !self.is_active {
            return;
        }
        let inverse_gram = &factorization.inverse_gram;
        let mean_cost =
            inverse_gram.scores().iter().sum::<f64>() / count as f64 + f64::MIN_POSITIVE;
        self.vectors.reset(5, count);
        let (_, [weights, reciprocals, eigenvector, image]) = self.vectors.split(0);
        for j in 0..count {
            // Columns that matter more get a larger share of the diagonal.
            let importance = 0.3 + (inverse_gram.scores()[j] / mean_cost).min(3.0);
            weights[j] = importance.powf(0.2) / inverse_gram.diagonal()[j];
            eigenvector[j] = weights[j].sqrt() * (7.0 * j as f64 + 1.0).sin();
        }
        self.cholesky.matrix.clone_from(&inverse_gram.matrix);
        (0..count).for_each(|j| self.cholesky.matrix[j][j] = inverse_gram.diagonal()[j]);
        let mut eigenvalue = 0.0;
        for _ in 0..POWER_ITERATIONS {
            image.fill(0.0);
            let rows = self.cholesky.matrix.slice(0..count);
            vectorized!(|simd| accumulate(simd, image, None, rows, |k| eigenvector[k]));
            eigenvalue = (0..count).map(|j| weights[j] * image[j] * image[j]).sum::<f64>().sqrt();
            (0..count).for_each(|j| eigenvector[j] = weights[j] * image[j] / eigenvalue);
        }
        // Power iteration underestimates λ. A Cholesky factorization of D⁻¹ − A verifies each
        // choice.
        for j in 0..count {
            self.cholesky.matrix[j].iter_mut().for_each(|entry| *entry = -*entry);
        }
        self.is_active = [1.06, 1.15, 1.4].into_iter().any(|safety_factor| {
            for j in 0..count {
                reciprocals[j] = safety_factor * eigenvalue / weights[j];
                self.cholesky.matrix[j][j] = reciprocals[j] - inverse_gram.diagonal()[j];
            }
            self.cholesky.initialize(image, -1e-9);
            vectorized!(|simd| is_positive_definite(simd, &mut self.cholesky))
        });
        (0..count).for_each(|j| weights[j] = reciprocals[j].recip());
        let ratios = (0..count).map(|j| reciprocals[j] * factorization.gram.diagonal()[j]);
        let ratio = ratios.sum::<f64>() / count as f64;
        self.t = ratio * RETAINED_FRACTION / (1.0 + (ratio - 1.0) * RETAINED_FRACTION);
        self.margin = 1e3 * count as f64 * factorization.bias * factorization.root_rss;
    }

    pub fn scores(&self) -> &[f64] {
        &self.vectors[2]
    }

    /// Recomputes the bound at the current node. The score of a block is in its first local column.
    #[inline(always)]
    pub fn update<S: Simd>(
        &mut self,
        simd: S,
        factorization: &SubproblemFactorization,
        free_mask: &[f64],
        blocks: impl Iterator<Item = Range<usize>>,
    ) {
        let (constants, [scores, tangent_terms, bounds]) = self.vectors.split(2);
        let count = as_lanes(simd, free_mask).len();
        let (d, reciprocal) = (
            &as_lanes(simd, constants.get(0))[..count],
            &as_lanes(simd, constants.get(1))[..count],
        );
        let c = &as_lanes(simd, factorization.gram.products())[..count];
        let b = &as_lanes(simd, factorization.inverse_gram.products())[..count];
        let (t, one_minus_t) = (splat(simd, self.t), splat(simd, 1.0 - self.t));
        for i in 0..count {
            let coefficient = (one_minus_t * c[i]).add_product(t * d[i], b[i]);
            as_lanes_mut(simd, scores)[i] = coefficient * coefficient * reciprocal[i];
            as_lanes_mut(simd, tangent_terms)[i] = t * t * b[i] * c[i].sub_product(d[i], b[i]);
        }
        for block in blocks {
            scores[block.start] = scores[block.clone()].iter().sum();
            tangent_terms[block.start] = tangent_terms[block.clone()].iter().sum();
        }
        let mut tangent_sum = splat(simd, 0.0);
        for (i, &free_mask) in as_lanes(simd, free_mask).iter().enumerate() {
            tangent_sum = tangent_sum + as_lanes(simd, tangent_terms)[i].keep_where_zero(free_mask);
            as_lanes_mut(simd, scores)[i] = as_lanes(simd, scores)[i].keep_where_zero(free_mask);
        }
        let base = splat(simd, factorization.fixed_rss_bound() - self.margin - tangent_sum.sum());
        for (&threshold, bound) in as_lanes(simd, scores).iter().zip(as_lanes_mut(simd, bounds)) {
            let mut sums = [splat(simd, 0.0); 4];
            for scores in scores.as_chunks::<4>().0 {
                for i in 0..4 {
                    sums[i] = sums[i] + threshold.max(splat(simd, scores[i]));
                }
            }
            let clipped_sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
            *bound = base - clipped_sum.sub_product(splat(simd, scores.len() as f64), threshold);
        }
    }

    /// Whether every model that adds `added_count` free terms has an RSS of `limit` or more.
    #[inline(always)]
    pub fn exceeds_limit<S: Simd>(&self, simd: S, added_count: usize, limit: f64) -> bool {
        let (added_count, limit, mut hits) =
            (splat(simd, added_count as f64), splat(simd, limit), 0);
        for (&threshold, &bound) in
            as_lanes(simd, self.scores()).iter().zip(as_lanes(simd, &self.vectors[4]))
        {
            hits |= bound.sub_product(added_count, threshold).mask_ge(limit);
        }
        hits != 0
    }
}

#[inline(always)]
fn is_positive_definite<S: Simd>(simd: S, state: &mut EliminationState) -> bool {
    for local_column in 0..state.matrix.count() {
        if state.diagonal()[local_column] > 0.0 {
            state.eliminate(simd, local_column);
        } else {
            return false;
        }
    }
    true
}
