//! Gaussian elimination in a symmetric matrix whose last variable is the response.

use std::ops::Range;

use crate::linalg::{Vectors, add_multiple};

/// Below this fraction of its initial value, a pivot has too few correct digits.
const MIN_PIVOT_RATIO: f64 = 1e-8;

/// Keeps a copy for each depth, so that rounding errors do not accumulate from subset to subset.
#[derive(Clone)]
pub(super) struct SweepStack {
    layers: Vec<Vectors>,
    /// The depth from which the layers are invalid, because a pivot lost its precision.
    invalid_depth: usize,
}

impl SweepStack {
    pub fn new(matrix: Vectors) -> Self {
        Self { layers: vec![matrix], invalid_depth: usize::MAX }
    }

    /// Computes layer `depth + 1` by eliminating `local_column` from the response and the columns
    /// `kept`.
    pub fn eliminate(&mut self, depth: usize, local_column: usize, kept: Range<usize>) {
        if self.invalid_depth <= depth {
            return;
        }
        if self.layers.len() <= depth + 1 {
            self.layers.push(self.layers[0].clone());
        }
        let (initial_pivot, response) =
            (self.layers[0][local_column][local_column], self.layers[0].count() - 1);
        let (before, after) = self.layers.split_at_mut(depth + 1);
        let (old, new) = (&before[depth], &mut after[0]);
        let pivot = old[local_column][local_column];
        self.invalid_depth =
            if pivot > MIN_PIVOT_RATIO * initial_pivot { usize::MAX } else { depth + 1 };
        if kept.is_empty() {
            new[response][response] =
                old[response][response] - old[local_column][response].powi(2) / pivot;
            return;
        }
        let from = kept.start / 8 * 8;
        vectorized!(|simd| for row in kept.clone().chain([response]) {
            let target = &mut new[row];
            target[from..].copy_from_slice(&old[row][from..]);
            add_multiple(
                simd,
                &mut target[from..],
                -old[local_column][row] / pivot,
                &old[local_column][from..],
            );
        });
    }

    /// The response's diagonal entry, unless the layer is invalid.
    pub fn get_response_entry(&self, depth: usize) -> Option<f64> {
        let response = self.layers[0].count() - 1;
        (depth < self.invalid_depth).then(|| self.layers[depth][response][response])
    }
}
