//! Screens every addition of one or of two columns to the fixed terms at once, without a division.
//!
//! Let G be the decrease in RSS that a model needs to enter the pool, with C and c as in
//! `factorization`. Adding the set S lowers RSS by less than G exactly when C − cc'/G is positive
//! definite on S. With w = c/√G, one column j is therefore ruled out if eⱼ = Cⱼⱼ − wⱼ² is positive,
//! and a pair of such columns is ruled out if (Cⱼₖ − wⱼwₖ)² < eⱼeₖ. Every other column or pair is a
//! *candidate*, which a refit decides. That includes those whose entries have lost their precision.

use super::elimination::EliminationState;
use crate::linalg::Vectors;
use crate::simd::{Lanes, Simd, as_lanes, as_lanes_mut, splat};

/// Rows of C that are tested together.
pub(super) const TILE_ROWS: usize = 4;

#[derive(Default)]
pub(super) struct SmallSubsetScan {
    /// Three vectors over the local columns: w; e, clamped at 0 and NaN where a column is not free;
    /// and a row of C.
    scratch: Vectors,
}

impl SmallSubsetScan {
    pub fn reset(&mut self, column_count: usize) {
        self.scratch.reset(3, column_count);
    }

    /// Sets G to `gain`. `free_mask` is 0 in the free columns and NaN in the others. Returns
    /// whether some single column is a candidate.
    #[inline(always)]
    pub fn set_gain_threshold<S: Simd>(
        &mut self,
        simd: S,
        gram: &EliminationState,
        free_mask: &[f64],
        gain: f64,
    ) -> bool {
        // If no gain is needed, every column is a candidate.
        let (scale, diagonal_factor) =
            if gain > 0.0 { (gain.sqrt().recip(), 1.0) } else { (0.0, 0.0) };
        let (_, [weights, excesses]) = self.scratch.split(0);
        let outputs = as_lanes_mut(simd, weights).iter_mut().zip(as_lanes_mut(simd, excesses));
        let inputs = as_lanes(simd, gram.diagonal()).iter().zip(as_lanes(simd, gram.products()));
        let zero = splat(simd, 0.0);
        let mut candidates = 0;
        for (((w, e), (&diagonal, &product)), &free_mask) in
            outputs.zip(inputs).zip(as_lanes(simd, free_mask))
        {
            *w = product * splat(simd, scale);
            *e =
                zero.max((diagonal * splat(simd, diagonal_factor)).sub_product(*w, *w)) + free_mask;
            candidates |= zero.mask_ge(*e);
        }
        candidates != 0
    }

    pub fn is_candidate_single(&self, local_column: usize) -> bool {
        self.scratch[1][local_column] <= 0.0
    }

    /// Requires a preceding `load_row(gram, row)`.
    pub fn is_candidate_pair(&self, row: usize, local_column: usize) -> bool {
        let (w, e, entries) = (&self.scratch[0], &self.scratch[1], &self.scratch[2]);
        (entries[local_column] - w[row] * w[local_column]).powi(2) >= e[row] * e[local_column]
    }

    pub fn load_row(&mut self, gram: &EliminationState, row: usize) {
        vectorized!(|simd| gram.compute_row(simd, row, &mut self.scratch[2]));
    }

    /// The first tile of rows in `from..to` that may form a candidate pair with an earlier column.
    #[inline(never)]
    pub fn find_candidate_tile<S: Simd>(
        &self,
        simd: S,
        gram: &EliminationState,
        from: usize,
        to: usize,
    ) -> Option<usize> {
        vectorized!(@enter simd, self.test_tiles(simd, gram, from, to))
    }

    #[inline(always)]
    fn test_tiles<S: Simd>(
        &self,
        simd: S,
        gram: &EliminationState,
        from: usize,
        to: usize,
    ) -> Option<usize> {
        for first in (from..to).step_by(TILE_ROWS) {
            let register_count = (first + TILE_ROWS).div_ceil(S::F64_LANES);
            let mut max_violation = splat(simd, -1.0);
            let mut offset = 0;
            while offset < register_count {
                offset += match register_count - offset {
                    1 => self.test_tile::<S, 1>(simd, gram, first, offset, &mut max_violation),
                    2 => self.test_tile::<S, 2>(simd, gram, first, offset, &mut max_violation),
                    _ if S::REGISTER_COUNT < 32 => {
                        self.test_tile::<S, 2>(simd, gram, first, offset, &mut max_violation)
                    }
                    3 => self.test_tile::<S, 3>(simd, gram, first, offset, &mut max_violation),
                    _ => self.test_tile::<S, 4>(simd, gram, first, offset, &mut max_violation),
                };
            }
            if max_violation.mask_ge(splat(simd, 0.0)) != 0 {
                return Some(first);
            }
        }
        None
    }

    /// Raises `max_violation` to the largest (Cⱼₖ − wⱼwₖ)² − eⱼeₖ over `TILE_ROWS` rows and `N`
    /// registers. The entries of C are formed in registers and never stored.
    #[inline(always)]
    fn test_tile<S: Simd, const N: usize>(
        &self,
        simd: S,
        gram: &EliminationState,
        first: usize,
        offset: usize,
        max_violation: &mut Lanes<S>,
    ) -> usize {
        let mut entries = [[splat(simd, 0.0); N]; TILE_ROWS];
        let rows = gram.matrix.slice(first..first + TILE_ROWS);
        for (i, entries) in entries.iter_mut().enumerate() {
            entries.copy_from_slice(&as_lanes(simd, rows.get(i))[offset..offset + N]);
        }
        let pivots = gram.pivots();
        for k in 0..pivots.count {
            subtract_outer_product(simd, &mut entries, pivots.get(k), first, offset);
        }
        subtract_outer_product(simd, &mut entries, &self.scratch[0], first, offset);
        let excesses = &self.scratch[1];
        let (row_values, column_values) =
            (&excesses[first..first + TILE_ROWS], &as_lanes(simd, excesses)[offset..offset + N]);
        let mut violations = [*max_violation; TILE_ROWS];
        for i in 0..TILE_ROWS {
            for j in 0..N {
                let square = entries[i][j] * entries[i][j];
                violations[i] = violations[i]
                    .max(square.sub_product(splat(simd, row_values[i]), column_values[j]));
            }
        }
        *max_violation = violations[0].max(violations[1]).max(violations[2].max(violations[3]));
        N
    }
}

#[inline(always)]
fn subtract_outer_product<S: Simd, const N: usize>(
    simd: S,
    entries: &mut [[Lanes<S>; N]; TILE_ROWS],
    vector: &[f64],
    first: usize,
    offset: usize,
) {
    let (row_values, column_values) =
        (&vector[first..first + TILE_ROWS], &as_lanes(simd, vector)[offset..offset + N]);
    for i in 0..TILE_ROWS {
        for j in 0..N {
            entries[i][j] = entries[i][j].sub_product(splat(simd, row_values[i]), column_values[j]);
        }
    }
}
