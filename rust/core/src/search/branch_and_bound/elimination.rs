//! Symmetric Gaussian elimination with backtracking, which computes only the pivot rows.

use std::ops::Range;

use crate::linalg::{VectorSlice, Vectors, accumulate};
use crate::simd::{Simd, as_lanes, as_lanes_mut, splat};

/// A block's score is that of at most this many of its columns, which bounds it from below.
const MAX_BLOCK_WIDTH: usize = 12;

/// A positive definite system (M, v) over the free columns, with a stack of eliminated columns.
///
/// Eliminating column j adds its *score* vⱼ²/Mⱼⱼ to a total, and leaves M − pp' and v − tp, where p
/// = Mⱼ/√Mⱼⱼ and t = vⱼ/√Mⱼⱼ. With M the Gram matrix and v the inner products with the response,
/// that adds the column to a model, and the score is the decrease in RSS. With M the inverse Gram
/// matrix and v the slopes, it removes the column, and the score is the increase in RSS.
///
/// M itself is never rewritten: a step keeps p, the new diagonal and the new v. So it costs one row
/// rather than a matrix, and undoing it costs nothing.
#[derive(Default)]
pub(super) struct EliminationState {
    /// M before any step. Its diagonal is NaN, which the vectorized comparisons ignore.
    pub matrix: Vectors,
    pivots: Vectors,
    /// Three vectors for each depth: the diagonal, v and the scores.
    states: Vectors,
    /// The sum of the eliminated columns' scores, for each depth.
    total_scores: Vec<f64>,
}

/// The last elimination: the column, 1/√Mⱼⱼ and t.
#[derive(Clone, Copy)]
pub(super) struct EliminationStep {
    pub local_column: usize,
    pub scale: f64,
    pub coefficient: f64,
}

impl EliminationState {
    /// Starts from the M in `matrix`, with its diagonal multiplied by `1 + bias`.
    pub fn initialize(&mut self, products: &[f64], bias: f64) {
        let count = self.matrix.count();
        self.pivots.reset(0, products.len());
        self.states.reset(3, products.len());
        self.total_scores.clear();
        self.total_scores.push(0.0);
        let (_, [diagonal, initial_products, scores]) = self.states.split(0);
        initial_products.copy_from_slice(products);
        diagonal.fill(1.0);
        for j in 0..count {
            diagonal[j] = (1.0 + bias) * std::mem::replace(&mut self.matrix[j][j], f64::NAN);
            scores[j] = products[j] * products[j] / diagonal[j];
        }
    }

    #[inline(always)]
    pub fn depth(&self) -> usize {
        self.total_scores.len() - 1
    }

    #[inline(always)]
    pub fn rewind(&mut self, depth: usize) {
        self.total_scores.truncate(depth + 1);
    }

    #[inline(always)]
    pub fn total_score(&self) -> f64 {
        self.total_scores[self.depth()]
    }

    #[inline(always)]
    pub fn pivots(&self) -> VectorSlice<'_> {
        self.pivots.slice(0..self.depth())
    }

    #[inline(always)]
    pub fn initial_diagonal(&self) -> &[f64] {
        &self.states[0]
    }

    #[inline(always)]
    pub fn diagonal(&self) -> &[f64] {
        &self.states[3 * self.depth()]
    }

    #[inline(always)]
    pub fn products(&self) -> &[f64] {
        &self.states[3 * self.depth() + 1]
    }

    #[inline(always)]
    pub fn scores(&self) -> &[f64] {
        &self.states[3 * self.depth() + 2]
    }

    /// Writes the current row `local_column` of M.
    #[inline(always)]
    pub fn compute_row<S: Simd>(&self, simd: S, local_column: usize, out: &mut [f64]) {
        compute_current_row(simd, &self.matrix, self.pivots(), local_column, out);
    }

    /// The column's diagonal entry must be positive.
    #[inline(always)]
    pub fn eliminate<S: Simd>(&mut self, simd: S, local_column: usize) -> EliminationStep {
        let depth = self.depth();
        let (earlier, [diagonal, products, scores]) = self.states.split(3 * depth + 3);
        let (old_diagonal, old_products) = (earlier.get(3 * depth), earlier.get(3 * depth + 1));
        // The square root and the division are independent, so the processor overlaps them.
        let scale = old_diagonal[local_column].sqrt() * old_diagonal[local_column].recip();
        let coefficient = old_products[local_column] * scale;
        let (pivots, [pivot]) = self.pivots.split(depth);
        compute_current_row(simd, &self.matrix, pivots, local_column, pivot);

        let pivot = as_lanes_mut(simd, pivot);
        let count = pivot.len();
        let old_diagonal = &as_lanes(simd, old_diagonal)[..count];
        let old_products = &as_lanes(simd, old_products)[..count];
        let diagonal = &mut as_lanes_mut(simd, diagonal)[..count];
        let products = &mut as_lanes_mut(simd, products)[..count];
        let scores = &mut as_lanes_mut(simd, scores)[..count];
        for i in 0..count {
            let p = pivot[i] * splat(simd, scale);
            let d = old_diagonal[i].sub_product(p, p);
            let v = old_products[i].sub_product(p, splat(simd, coefficient));
            (pivot[i], diagonal[i], products[i], scores[i]) = (p, d, v, v * v / d);
        }
        self.total_scores.push(self.total_scores[depth] + coefficient * coefficient);
        EliminationStep { local_column, scale, coefficient }
    }

    /// The highest score among the free columns if `local_column` were eliminated. `row` is
    /// scratch.
    #[inline(always)]
    pub fn compute_max_score_after<S: Simd>(
        &self,
        simd: S,
        local_column: usize,
        free_mask: &[f64],
        row: &mut [f64],
    ) -> f64 {
        self.compute_row(simd, local_column, row);
        let (inverse, product) =
            (self.diagonal()[local_column].recip(), self.products()[local_column]);
        let states = as_lanes(simd, self.diagonal()).iter().zip(as_lanes(simd, self.products()));
        let mut max_score = splat(simd, 0.0);
        for ((&entry, &free_mask), (&d, &v)) in
            as_lanes(simd, row).iter().zip(as_lanes(simd, free_mask)).zip(states)
        {
            let slope = entry * splat(simd, inverse);
            let v = v.sub_product(slope, splat(simd, product));
            max_score = max_score.max(v * v / d.sub_product(slope, entry) + free_mask);
        }
        max_score.reduce_max()
    }

    /// Stores the score of a whole block in its first local column.
    pub fn update_block_score(&mut self, block: Range<usize>) {
        let (first, width) = (block.start, block.len().min(MAX_BLOCK_WIDTH));
        let pivots = self.pivots();
        let mut factor = [[0.0; MAX_BLOCK_WIDTH]; MAX_BLOCK_WIDTH];
        let mut coefficients = [0.0; MAX_BLOCK_WIDTH];
        for i in 0..width {
            let (mut diagonal, mut product) =
                (self.diagonal()[first + i], self.products()[first + i]);
            for j in 0..i {
                let eliminated =
                    (0..pivots.count).map(|k| pivots.get(k)[first + i] * pivots.get(k)[first + j]);
                let within_block = (0..j).map(|k| factor[i][k] * factor[j][k]);
                let entry =
                    self.matrix[first + i][first + j] - eliminated.chain(within_block).sum::<f64>();
                factor[i][j] = entry / factor[j][j];
                diagonal -= factor[i][j] * factor[i][j];
                product -= factor[i][j] * coefficients[j];
            }
            if diagonal <= 0.0 {
                break;
            }
            factor[i][i] = diagonal.sqrt();
            coefficients[i] = product / factor[i][i];
        }
        let depth = self.depth();
        self.states[3 * depth + 2][first] =
            coefficients.iter().map(|coefficient| coefficient * coefficient).sum();
    }
}

#[inline(always)]
fn compute_current_row<S: Simd>(
    simd: S,
    matrix: &Vectors,
    pivots: VectorSlice,
    local_column: usize,
    out: &mut [f64],
) {
    accumulate(simd, out, Some(&matrix[local_column]), pivots, |k| -pivots.get(k)[local_column]);
}
