//! Multiplication of blocks of rows by a fixed matrix.

use super::Vectors;
use crate::simd::{Simd, as_lanes, as_lanes_mut, splat};

/// The shape of the tile of results that is accumulated in registers.
const TILE_VECTORS: usize = 4;
const TILE_REGISTERS: usize = 3;
/// The length of the vectors that a [`PackedMatrix`] takes: whole tiles for every instruction set.
pub(crate) const MATMUL_BLOCK_ROWS: usize = 96;

/// A matrix M, stored in the order in which `apply` reads it.
pub(crate) struct PackedMatrix {
    tiles: Vec<[f64; TILE_VECTORS]>,
    source_count: usize,
    target_count: usize,
}

impl PackedMatrix {
    /// `entry(k, t)` is the coefficient of source k in target t.
    pub fn new(
        source_count: usize,
        target_count: usize,
        entry: impl Fn(usize, usize) -> f64,
    ) -> Self {
        let padded = |k, t| if t < target_count { entry(k, t) } else { 0.0 };
        let indices = (0..target_count)
            .step_by(TILE_VECTORS)
            .flat_map(|t| (0..source_count).map(move |k| (k, t)));
        let tiles = indices.map(|(k, t)| std::array::from_fn(|i| padded(k, t + i))).collect();
        Self { tiles, source_count, target_count }
    }

    /// `targets[t] = Σ M[k, t] sources[k]`, for vectors of length [`MATMUL_BLOCK_ROWS`]. The
    /// targets grow to whole tiles, with zeros.
    #[inline(always)]
    pub fn apply<S: Simd>(&self, simd: S, sources: &Vectors, targets: &mut Vectors) {
        let register_count = MATMUL_BLOCK_ROWS / S::F64_LANES;
        let sources = as_lanes(simd, sources.slice(0..self.source_count).values);
        for group in 0..self.target_count.div_ceil(TILE_VECTORS) {
            let tiles = &self.tiles[group * self.source_count..][..self.source_count];
            let (_, mut results) = targets.split::<TILE_VECTORS>(group * TILE_VECTORS);
            for offset in (0..register_count).step_by(TILE_REGISTERS) {
                let mut sums = [[splat(simd, 0.0); TILE_REGISTERS]; TILE_VECTORS];
                for (factors, source) in tiles.iter().zip(sources.chunks_exact(register_count)) {
                    let source = &source[offset..offset + TILE_REGISTERS];
                    for t in 0..TILE_VECTORS {
                        let factor = splat(simd, factors[t]);
                        for i in 0..TILE_REGISTERS {
                            sums[t][i] = sums[t][i].add_product(factor, source[i]);
                        }
                    }
                }
                for (result, sums) in results.iter_mut().zip(&sums) {
                    as_lanes_mut(simd, result)[offset..offset + TILE_REGISTERS]
                        .copy_from_slice(sums);
                }
            }
        }
    }
}
