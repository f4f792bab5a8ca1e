//! Tall-and-skinny QR (TSQR): the R factor of a tall matrix, in one parallel pass over its rows.

use std::ops::Range;

use rayon::prelude::*;

use super::{VectorSlice, Vectors, add_multiple, dot};
use crate::Result;
use crate::execution::ExecutionContext;
use crate::simd::{Lanes, Simd, as_lanes, as_lanes_mut, splat};

/// Reflections that are applied together, so that the later columns are read once for all of them.
const PANEL_WIDTH: usize = 4;

/// Rows reduced at a time: few enough to stay in the cache. An odd number of cache lines keeps the
/// columns from mapping to the same cache sets.
fn choose_block_rows(column_count: usize) -> usize {
    16 * (1024 / column_count.max(1)).clamp(8, 24) + 8
}

/// The columns of R in X = QR, by Householder reflections. `read(column, rows, out)` supplies X.
///
/// The rows are partitioned in a way that depends on the shape alone, so the result is the same to
/// the last bit for any number of threads.
pub(crate) fn compute_r_factor(
    rows: Range<usize>,
    column_count: usize,
    read: &(impl Fn(usize, Range<usize>, &mut [f64]) + Sync),
    execution: &ExecutionContext,
) -> Result<Vectors> {
    let block_size = choose_block_rows(column_count);
    if rows.len() > (32 * column_count).max(32 * block_size) {
        let middle = rows.start + (rows.len() / 2).next_multiple_of(block_size);
        let mut halves = [rows.start..middle, middle..rows.end]
            .into_par_iter()
            .map(|half| compute_r_factor(half, column_count, read, execution))
            .collect::<Result<Vec<_>>>()?;
        let (upper, lower) = halves.split_at_mut(1);
        vectorized!(|simd| update_r_factor(simd, &mut upper[0], &mut lower[0], execution))?;
        return Ok(halves.swap_remove(0));
    }
    let mut r_factor = Vectors::zeros(column_count, column_count);
    let mut block = Vectors::default();
    for start in rows.clone().step_by(block_size) {
        let block_rows = start..rows.end.min(start + block_size);
        if block.width() != block_rows.len() {
            block.reset(column_count, block_rows.len());
        }
        for column in 0..column_count {
            read(column, block_rows.clone(), &mut block[column][..block_rows.len()]);
        }
        vectorized!(|simd| update_r_factor(simd, &mut r_factor, &mut block, execution))?;
    }
    Ok(r_factor)
}

/// Replaces `r_factor` by the factor of `r_factor` stacked on `block`, using `block` as scratch.
///
/// Column j of the stack is (r, v), with r on the diagonal. With ρ = −sign(r) √(r² + v'v), the
/// reflection along (r − ρ, v) sends it to (ρ, 0), and touches no other row of R.
#[inline(always)]
fn update_r_factor<S: Simd>(
    simd: S,
    r_factor: &mut Vectors,
    block: &mut Vectors,
    execution: &ExecutionContext,
) -> Result<()> {
    let count = r_factor.count();
    for first in (0..count).step_by(PANEL_WIDTH) {
        execution.check_interrupt()?;
        let end = count.min(first + PANEL_WIDTH);
        let mut panel = Panel { first, ..Panel::default() };
        for j in first..end {
            let squared_norm = dot(simd, &block[j], &block[j]);
            // Columns have about unit norm: this is far below rounding, and avoids underflow.
            if squared_norm < 1e-200 {
                continue;
            }
            let diagonal = r_factor[j][j];
            let reflected = -(diagonal * diagonal + squared_norm).sqrt().copysign(diagonal);
            let head = diagonal - reflected;
            let weight = (reflected * head).recip();
            r_factor[j][j] = reflected;
            (panel.heads[j - first], panel.weights[j - first]) = (head, weight);
            for k in j + 1..end {
                let (before, [column]) = block.split(k);
                let factor = weight * (head * r_factor[k][j] + dot(simd, before.get(j), column));
                r_factor[k][j] += factor * head;
                add_multiple(simd, column, factor, before.get(j));
            }
        }
        if end == count {
            break;
        }
        for a in 1..PANEL_WIDTH {
            for b in 0..a {
                panel.inner_products[a][b] = dot(simd, &block[first + a], &block[first + b]);
            }
        }
        let mut k = end;
        while k < count {
            k += match count - k {
                1 => panel.reflect::<S, 1>(simd, r_factor, block, k),
                2 | 4 => panel.reflect::<S, 2>(simd, r_factor, block, k),
                _ => panel.reflect::<S, 3>(simd, r_factor, block, k),
            };
        }
    }
    Ok(())
}

/// The reflections of [`PANEL_WIDTH`] columns from `first` on, whose vectors v are stored in the
/// block.
#[derive(Default)]
struct Panel {
    first: usize,
    heads: [f64; PANEL_WIDTH],
    /// Zero for a column that needed no reflection.
    weights: [f64; PANEL_WIDTH],
    /// The inner product of each v with those before it.
    inner_products: [[f64; PANEL_WIDTH]; PANEL_WIDTH],
}

impl Panel {
    /// Reflects `N` columns from `start` on.
    ///
    /// Reflection a adds fₐ vₐ to a column c, where fₐ depends on vₐ'(c + Σ f_b v_b) over the
    /// earlier b. So the products with the unchanged column, and those among the v, give every f.
    #[inline(always)]
    fn reflect<S: Simd, const N: usize>(
        &self,
        simd: S,
        r_factor: &mut Vectors,
        block: &mut Vectors,
        start: usize,
    ) -> usize {
        let (before, columns) = block.split::<N>(start);
        let register_count = before.width / S::F64_LANES;
        let householder_vectors = self.get_householder_vectors(simd, before, register_count);
        let mut sums = [[splat(simd, 0.0); PANEL_WIDTH]; N];
        let mut targets: [&mut [Lanes<S>]; N] = std::array::from_fn(|_| Default::default());
        for (target, column) in targets.iter_mut().zip(columns) {
            *target = &mut as_lanes_mut(simd, column)[..register_count];
        }
        for i in 0..register_count {
            for k in 0..N {
                for a in 0..PANEL_WIDTH {
                    sums[k][a] = sums[k][a].add_product(householder_vectors[a][i], targets[k][i]);
                }
            }
        }
        let mut multiples = [[splat(simd, 0.0); PANEL_WIDTH]; N];
        for k in 0..N {
            let entries = &mut r_factor[start + k][self.first..self.first + PANEL_WIDTH];
            let mut factors = [0.0; PANEL_WIDTH];
            for a in 0..PANEL_WIDTH {
                let mut product = self.heads[a] * entries[a] + sums[k][a].sum();
                for b in 0..a {
                    product += factors[b] * self.inner_products[a][b];
                }
                factors[a] = self.weights[a] * product;
                entries[a] += factors[a] * self.heads[a];
                multiples[k][a] = splat(simd, factors[a]);
            }
        }
        for i in 0..register_count {
            let householder_vectors = [
                householder_vectors[0][i],
                householder_vectors[1][i],
                householder_vectors[2][i],
                householder_vectors[3][i],
            ];
            for k in 0..N {
                let mut value = targets[k][i];
                for a in 0..PANEL_WIDTH {
                    value = value.add_product(multiples[k][a], householder_vectors[a]);
                }
                targets[k][i] = value;
            }
        }
        N
    }

    #[inline(always)]
    fn get_householder_vectors<'a, S: Simd>(
        &self,
        simd: S,
        block: VectorSlice<'a>,
        register_count: usize,
    ) -> [&'a [Lanes<S>]; PANEL_WIDTH] {
        let mut vectors = [&[][..]; PANEL_WIDTH];
        for (a, vector) in vectors.iter_mut().enumerate() {
            *vector = &as_lanes(simd, block.get(self.first + a))[..register_count];
        }
        vectors
    }
}

#[cfg(test)]
mod tests {
    use nalgebra::DMatrix;

    use super::*;

    #[test]
    fn compute_r_factor_matches_nalgebra_up_to_signs() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (rows, columns) in [(9, 4), (300, 11), (900, 38), (20_001, 3)] {
            let x = DMatrix::from_fn(rows, columns, |_, _| rng.f64() - 0.3);
            let read = |column: usize, block_rows: Range<usize>, out: &mut [f64]| {
                out.copy_from_slice(&x.column(column).as_slice()[block_rows]);
            };
            let actual =
                compute_r_factor(0..rows, columns, &read, &ExecutionContext::new(None)).unwrap();
            let expected = x.clone().qr().r();
            for (i, j) in (0..columns).flat_map(|j| (0..=j).map(move |i| (i, j))) {
                assert!((actual[j][i].abs() - expected[(i, j)].abs()).abs() < 1e-11);
            }
        }
    }
}
