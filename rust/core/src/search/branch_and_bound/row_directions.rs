//! Converts each elimination step into a unit vector with one coordinate per row, which the PRESS
//! bounds need to update leverages and residuals.
//!
//! Each local column has a *source*: the vector whose inner products the eliminated matrix holds.
//! The unit direction of a step is computed from the sources of all steps so far, not from the
//! earlier directions, so its errors do not compound.

use std::ops::Range;

use super::elimination::{EliminationState, EliminationStep};
use super::factorization::SubproblemFactorization;
use crate::linalg::{Vectors, accumulate, sum_weighted_vectors};
use crate::simd::{Lanes, Precision, Simd, as_lanes, as_lanes_mut, splat};

#[derive(Default)]
pub(super) struct RowDirections {
    /// Packed, and computed on first use, because a traversal eliminates only some of the columns.
    sources: Vectors,
    /// For each local column, the index of its source in `sources` and the source's norm.
    source_indices: Vec<Option<(usize, f64)>>,
    /// For each step: the index and norm of its source, and its direction as weights on the steps'
    /// sources.
    steps: Vec<(usize, f64)>,
    weights: Vectors,
    unpacked: Vectors,
}

impl RowDirections {
    pub fn reset(&mut self, column_count: usize, packed_width: usize) {
        self.sources.reset(0, packed_width);
        self.weights.reset(0, column_count);
        self.source_indices.clear();
        self.source_indices.resize(column_count, None);
    }

    /// Records the last step of `state`. `coordinates` express the sources in the free directions
    /// of the factorization. Returns the direction's *magnitude*, Σ |weight × source|, which scales
    /// its errors.
    #[inline(always)]
    pub fn push_step<S: Simd, P: Precision>(
        &mut self,
        simd: S,
        factorization: &SubproblemFactorization,
        state: &EliminationState,
        coordinates: &Vectors,
        step: EliminationStep,
    ) -> f64 {
        let (depth, pivots) = (state.depth(), state.pivots());
        if self.source_indices[step.local_column].is_none() {
            let norm = state.initial_diagonal()[step.local_column].sqrt();
            self.source_indices[step.local_column] = Some((self.sources.count(), norm));
            self.add_source::<P>(factorization, coordinates, step.local_column);
        }
        self.steps.truncate(depth - 1);
        self.steps.extend(self.source_indices[step.local_column]);
        let (earlier, [weights]) = self.weights.split(depth - 1);
        let step_weights = as_lanes_mut(simd, &mut weights[..depth.next_multiple_of(8)]);
        sum_weighted_vectors(
            simd,
            step_weights.len(),
            depth - 1,
            #[inline(always)]
            |k| (pivots.get(k)[step.local_column], earlier.get(k)),
            #[inline(always)]
            |registers, sums| {
                for (step_weights, &sum) in step_weights[registers].iter_mut().zip(sums) {
                    *step_weights = sum * splat(simd, -step.scale)
                }
            },
        );
        weights[depth - 1] = step.scale;
        self.steps.iter().zip(&*weights).map(|((_, norm), weight)| (weight * norm).abs()).sum()
    }

    /// Passes the registers of the last step's direction to `consume`.
    #[inline(always)]
    pub fn compute_direction<S: Simd, P: Precision>(
        &self,
        simd: S,
        consume: impl FnMut(Range<usize>, &[Lanes<S, P>]),
    ) {
        let (sources, steps) = (self.sources.slice(0..self.sources.count()), &self.steps[..]);
        let weights = &self.weights[steps.len() - 1][..steps.len()];
        sum_weighted_vectors(
            simd,
            sources.width / S::F64_LANES * size_of::<S::f64s>() / size_of::<Lanes<S, P>>(),
            steps.len(),
            #[inline(always)]
            |k| (weights[k], bytemuck::cast_slice(sources.get(steps[k].0))),
            consume,
        );
    }

    #[cold]
    fn add_source<P: Precision>(
        &mut self,
        factorization: &SubproblemFactorization,
        coordinates: &Vectors,
        local_column: usize,
    ) {
        // R and its inverse are triangular.
        let (rank, is_nonzero) = (factorization.response_coordinates.len(), |&k: &usize| {
            coordinates[k][local_column] != 0.0
        });
        let first = (0..rank).find(is_nonzero).unwrap_or(0);
        let end = (first..rank).rfind(is_nonzero).map_or(first, |last| last + 1);
        let directions =
            factorization.basis.directions(factorization.fixed_rank + first).prefix(end - first);
        self.unpacked.reset(1, directions.width);
        let source = &mut self.unpacked[0];
        vectorized!(|simd| accumulate(simd, source, None, directions, |k| coordinates[first + k]
            [local_column]));
        let (_, [target]) = self.sources.split(self.sources.count());
        pack::<P>(source, target);
    }
}

/// Stores numbers in precision `P`: two to an `f64` if that is single.
pub(super) fn pack<P: Precision>(values: &[f64], packed: &mut [f64]) {
    let targets = bytemuck::cast_slice_mut::<f64, P>(packed).iter_mut();
    targets.zip(values).for_each(|(target, &value)| *target = P::from_f64(value));
}

#[inline(always)]
pub(super) fn as_packed<S: Simd, P: Precision>(simd: S, vector: &[f64]) -> &[Lanes<S, P>] {
    as_lanes(simd, bytemuck::cast_slice(vector))
}

#[inline(always)]
pub(super) fn as_packed_mut<S: Simd, P: Precision>(
    simd: S,
    vector: &mut [f64],
) -> &mut [Lanes<S, P>] {
    as_lanes_mut(simd, bytemuck::cast_slice_mut(vector))
}

/// Three sums in turn hide the latency of each multiply-add.
pub(super) struct SumOfSquares<S: Simd, P: Precision>([Lanes<S, P>; 3]);

impl<S: Simd, P: Precision> SumOfSquares<S, P> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self([P::splat(simd, 0.0); 3])
    }

    #[inline(always)]
    pub fn add(&mut self, values: Lanes<S, P>) {
        self.0 = [self.0[1], self.0[2], self.0[0].add_product(values, values)];
    }

    #[inline(always)]
    pub fn total(self) -> f64 {
        (self.0[0] + self.0[1] + self.0[2]).sum()
    }
}
