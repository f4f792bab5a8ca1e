//! Vectorized level-1 and level-2 kernels. All slices are padded to whole registers.

use std::ops::Range;

use super::VectorSlice;
use crate::simd::{Lanes, Precision, Simd, as_lanes, as_lanes_mut, splat};

#[inline(always)]
pub(crate) fn dot<S: Simd>(simd: S, a: &[f64], b: &[f64]) -> f64 {
    let (a, a_rest) = as_lanes(simd, a).as_chunks::<4>();
    let (b, b_rest) = as_lanes(simd, b).as_chunks::<4>();
    // Four sums hide the latency of each multiply-add.
    let mut sums = [splat(simd, 0.0); 4];
    for (a, b) in a.iter().zip(b) {
        for i in 0..4 {
            sums[i] = sums[i].add_product(a[i], b[i]);
        }
    }
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        sums[0] = sums[0].add_product(a, b);
    }
    ((sums[1] + sums[2]) + (sums[3] + sums[0])).sum()
}

/// `target += factor * source`
#[inline(always)]
pub(crate) fn add_multiple<S: Simd>(simd: S, target: &mut [f64], factor: f64, source: &[f64]) {
    let factor = splat(simd, factor);
    for (target, &source) in as_lanes_mut(simd, target).iter_mut().zip(as_lanes(simd, source)) {
        *target = target.add_product(factor, source);
    }
}

/// `target += factor * source²`, element by element.
#[inline(always)]
pub(crate) fn add_squares<S: Simd>(simd: S, target: &mut [f64], factor: f64, source: &[f64]) {
    let factor = splat(simd, factor);
    for (target, &source) in as_lanes_mut(simd, target).iter_mut().zip(as_lanes(simd, source)) {
        *target = target.add_product(factor * source, source);
    }
}

#[inline(always)]
pub(crate) fn scale<S: Simd>(simd: S, target: &mut [f64], factor: f64) {
    let factor = splat(simd, factor);
    for target in as_lanes_mut(simd, target) {
        *target = *target * factor;
    }
}

/// `target = start + Σ factor(k) * sources[k]`, where `start` defaults to the target itself.
#[inline(always)]
pub(crate) fn accumulate<S: Simd>(
    simd: S,
    target: &mut [f64],
    start: Option<&[f64]>,
    sources: VectorSlice,
    factor: impl Fn(usize) -> f64 + Copy,
) {
    let target = as_lanes_mut(simd, target);
    let start = start.map(|start| as_lanes(simd, start));
    sum_weighted_vectors(
        simd,
        target.len(),
        sources.count,
        #[inline(always)]
        |k| (factor(k), sources.get(k)),
        #[inline(always)]
        |indices, sums| {
            let start = start.map(|start| &start[indices.clone()]);
            for (i, target) in target[indices].iter_mut().enumerate() {
                *target = start.map_or(*target, |start| start[i]) + sums[i];
            }
        },
    );
}

/// Computes the first `register_count` registers of Σ weight × vector over `count` terms, and
/// passes them to `consume` with their indices. It accumulates a few registers at a time, so that
/// the partial sums are never stored to memory.
#[inline(always)]
pub(crate) fn sum_weighted_vectors<'v, S: Simd, P: Precision>(
    simd: S,
    register_count: usize,
    count: usize,
    term: impl Fn(usize) -> (f64, &'v [P]),
    mut consume: impl FnMut(Range<usize>, &[Lanes<S, P>]),
) {
    let mut offset = 0;
    macro_rules! block {
        ($size:literal) => {{
            let mut sums = [P::splat(simd, 0.0); $size];
            for k in 0..count {
                let (weight, vector) = term(k);
                let (weight, vector) =
                    (P::splat(simd, weight), &as_lanes(simd, vector)[offset..][..$size]);
                for i in 0..$size {
                    sums[i] = sums[i].add_product(weight, vector[i]);
                }
            }
            consume(offset..offset + $size, &sums);
            $size
        }};
    }
    while offset < register_count {
        offset += match register_count - offset {
            1 => block!(1),
            2 => block!(2),
            3 => block!(3),
            4 => block!(4),
            5 => block!(5),
            6 => block!(6),
            _ => block!(7),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linalg::Vectors;

    #[test]
    fn kernels_match_scalar_loops_on_every_instruction_set() {
        for (name, arch) in crate::simd::detect_instruction_sets() {
            for length in 1..140 {
                // Small integers keep every sum exact.
                let mut vectors = Vectors::zeros(4, length);
                for (k, i) in (0..4).flat_map(|k| (0..length).map(move |i| (k, i))) {
                    vectors[k][i] = ((7 * i + 3 * k) % 11) as f64 - 5.0;
                }
                let mut target = vectors[3].to_vec();
                let product = vectorized!(arch, |simd| {
                    accumulate(simd, &mut target, None, vectors.slice(0..2), |k| k as f64 + 2.0);
                    add_multiple(simd, &mut target, -4.0, &vectors[2]);
                    add_squares(simd, &mut target, 2.0, &vectors[0]);
                    scale(simd, &mut target, 0.5);
                    dot(simd, &target, &vectors[1])
                });
                let expected = (0..length).map(|i| {
                    let [a, b, c, d] = [0, 1, 2, 3].map(|k| vectors[k][i]);
                    (d + 2.0 * a + 3.0 * b - 4.0 * c + 2.0 * a * a) / 2.0 * b
                });
                assert_eq!(product, expected.sum::<f64>(), "{name}, length {length}");
            }
        }
    }
}
