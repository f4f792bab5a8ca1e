//! Copies strided columns into one contiguous matrix, and computes their ranges in the same pass.

use rayon::prelude::*;

/// Rows copied at a time. A block of a row-major table stays in the cache for all its columns.
const BLOCK_ROWS: usize = 256;
const ROWS_PER_TASK: usize = 64 * BLOCK_ROWS;
const COLUMNS_PER_TASK: usize = 64;

/// The minimum and the maximum. Both are NaN if any value is.
pub type ValueRange = (f64, f64);
const EMPTY_RANGE: ValueRange = (f64::INFINITY, f64::NEG_INFINITY);

/// `copy(column, first_row, out)` supplies the values. `matrix` is filled in column-major order.
pub fn gather_columns(
    matrix: &mut [f64],
    column_count: usize,
    copy: impl Fn(usize, usize, &mut [f64]) + Sync,
) -> Vec<ValueRange> {
    let row_count = matrix.len() / column_count.max(1);
    if row_count > ROWS_PER_TASK || is_small(row_count, column_count) {
        return gather_by_rows(matrix, row_count, column_count, copy);
    }
    let groups =
        matrix.par_chunks_mut(COLUMNS_PER_TASK * row_count).enumerate().map(|(group, chunk)| {
            let (first, count) = (group * COLUMNS_PER_TASK, chunk.len() / row_count);
            gather_by_rows(chunk, row_count, count, |column, row, out| {
                copy(first + column, row, out)
            })
        });
    groups.collect::<Vec<_>>().concat()
}

fn gather_by_rows(
    matrix: &mut [f64],
    row_count: usize,
    column_count: usize,
    copy: impl Fn(usize, usize, &mut [f64]) + Sync,
) -> Vec<ValueRange> {
    let mut tasks: Vec<Vec<&mut [f64]>> = Vec::new();
    tasks.resize_with(row_count.div_ceil(ROWS_PER_TASK), Vec::new);
    for column in matrix.chunks_mut(row_count.max(1)) {
        tasks.iter_mut().zip(column.chunks_mut(ROWS_PER_TASK)).for_each(|(t, chunk)| t.push(chunk));
    }
    let fill = |(task, mut chunks): (usize, Vec<&mut [f64]>)| {
        let (mut ranges, length) = (vec![EMPTY_RANGE; column_count], chunks[0].len());
        for start in (0..length).step_by(BLOCK_ROWS) {
            for (column, (chunk, range)) in chunks.iter_mut().zip(&mut ranges).enumerate() {
                let block = &mut chunk[start..length.min(start + BLOCK_ROWS)];
                copy(column, task * ROWS_PER_TASK + start, block);
                *range = merge_ranges(*range, vectorized!(|_simd| compute_range(block)));
            }
        }
        ranges
    };
    // A single task needs no thread pool.
    let task_ranges: Vec<Vec<ValueRange>> = match tasks.len() {
        0 | 1 => tasks.into_iter().enumerate().map(fill).collect(),
        _ => tasks.into_par_iter().enumerate().map(fill).collect(),
    };
    (0..column_count)
        .map(|column| {
            task_ranges.iter().fold(EMPTY_RANGE, |merged, s| merge_ranges(merged, s[column]))
        })
        .collect()
}

/// Whether [`gather_columns`] runs on the calling thread alone.
pub fn is_small(row_count: usize, column_count: usize) -> bool {
    row_count <= ROWS_PER_TASK && row_count * column_count <= 500_000
}

fn merge_ranges(a: ValueRange, b: ValueRange) -> ValueRange {
    if a.0.is_nan() || b.0.is_nan() { (f64::NAN, f64::NAN) } else { (a.0.min(b.0), a.1.max(b.1)) }
}

#[inline(always)]
fn compute_range(values: &[f64]) -> ValueRange {
    // The bits of a float, with the lower ones flipped if it is negative, sort as integers do, with
    // NaN at the ends. Unlike floats, integers let the compiler vectorize the comparisons.
    let flip = |bits: i64| bits ^ (((bits >> 63) as u64) >> 1) as i64;
    let keys = values.iter().map(|value| flip(value.to_bits() as i64));
    let (low, high) = keys.fold((i64::MAX, i64::MIN), |(l, h), key| (l.min(key), h.max(key)));
    let [low, high] = [low, high].map(|key| f64::from_bits(flip(key) as u64));
    if low.is_nan() || high.is_nan() { (f64::NAN, f64::NAN) } else { (low, high) }
}
