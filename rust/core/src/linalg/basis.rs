//! Orthogonalization: an orthonormal basis that grows a column at a time.

use super::{VectorSlice, Vectors, accumulate, dot, scale};
use crate::simd::Simd;

/// The residual of a unit-norm column is rounding error below this norm, and defines no direction.
pub(crate) const NEGLIGIBLE_NORM: f64 = 4e-15;

/// Classical Gram-Schmidt, applied twice, which keeps the basis orthonormal to rounding.
#[derive(Default)]
pub(crate) struct OrthonormalBasis {
    /// The directions, then the residual of the last column projected.
    vectors: Vectors,
    rank: usize,
    coordinates: Vec<f64>,
    corrections: Vec<f64>,
}

impl OrthonormalBasis {
    pub fn reset(&mut self, length: usize) {
        if self.vectors.width() != length {
            self.vectors.reset(1, length);
        }
        self.rank = 0;
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn truncate(&mut self, rank: usize) {
        self.rank = self.rank.min(rank);
    }

    pub fn directions(&self, first: usize) -> VectorSlice<'_> {
        self.vectors.slice(first..self.rank)
    }

    /// The last projected column's coordinates on the directions that the basis had then.
    pub fn coordinates(&self) -> &[f64] {
        &self.coordinates
    }

    /// The part of the last projected column that lies outside the basis.
    pub fn residual(&self) -> &[f64] {
        &self.vectors[self.rank]
    }

    /// Decomposes `column` into coordinates and a residual, and returns the residual's norm.
    pub fn project(&mut self, column: &[f64]) -> f64 {
        vectorized!(|simd| self.project_with(simd, column))
    }

    #[inline(always)]
    fn project_with<S: Simd>(&mut self, simd: S, column: &[f64]) -> f64 {
        let (directions, [residual]) = self.vectors.split(self.rank);
        residual.copy_from_slice(column);
        self.coordinates.clear();
        self.coordinates.resize(self.rank, 0.0);
        self.corrections.resize(self.rank, 0.0);
        let mut squared_norm = dot(simd, residual, residual);
        for _ in 0..2 {
            for k in 0..self.rank {
                self.corrections[k] = dot(simd, directions.get(k), residual);
                self.coordinates[k] += self.corrections[k];
            }
            let corrections = &self.corrections;
            accumulate(simd, residual, None, directions, |k| -corrections[k]);
            let previous_squared_norm =
                std::mem::replace(&mut squared_norm, dot(simd, residual, residual));
            // Kahan's test: without cancellation, one pass is enough.
            if squared_norm > 0.5 * previous_squared_norm {
                break;
            }
        }
        squared_norm.sqrt()
    }

    /// Appends the last residual, normalized, to the basis. [`Self::project`] returned its norm.
    pub fn extend(&mut self, residual_norm: f64) {
        let residual = &mut self.vectors[self.rank];
        vectorized!(|simd| scale(simd, residual, residual_norm.recip()));
        self.rank += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn project_orthonormalizes_raw_powers() {
        let mut basis = OrthonormalBasis::default();
        basis.reset(24);
        for power in 0..14 {
            let column: Vec<f64> = (0..24).map(|i| (i as f64 / 23.0).powi(power)).collect();
            let residual_norm = basis.project(&column);
            basis.extend(residual_norm);
        }
        let directions = basis.directions(0);
        for (j, k) in (0..14).flat_map(|j| (0..14).map(move |k| (j, k))) {
            let product = vectorized!(|simd| dot(simd, directions.get(j), directions.get(k)));
            assert!((product - f64::from(j == k)).abs() < 1e-14);
        }
    }
}
