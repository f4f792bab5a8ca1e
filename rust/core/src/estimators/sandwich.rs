//! The covariance of a fit's scores: the middle matrix of a sandwich estimator.

use std::ops::Range;

use nalgebra::DMatrix;

use crate::Result;
use crate::design::DesignArrays;
use crate::error::require;
use crate::execution::ExecutionContext;
use crate::linalg::compute_r_factor;

/// An R with R'R = S'S, where S holds the sums of every `window` consecutive scores.
///
/// The design's response holds the residuals e. Row i has the score eᵢ (1, xᵢ − `centres`), with
/// each entry multiplied by the corresponding entry of `scales`. Partial windows at either end are
/// included, which gives the Bartlett kernel.
pub fn factor_score_covariance(
    design: &DesignArrays,
    centres: &[f64],
    scales: &[f64],
    window: usize,
    execution: &ExecutionContext,
) -> Result<DMatrix<f64>> {
    let (row_count, coefficient_count) = (design.row_count(), design.columns.len() + 1);
    require(
        centres.len() + 1 == coefficient_count && scales.len() == coefficient_count,
        "centres must have one entry per column, and scales one more",
    )?;
    require(
        design.columns.iter().all(|column| column.len() == row_count),
        "columns and response must have equal lengths",
    )?;
    require((1..=row_count).contains(&window), "window must be between 1 and the row count")?;
    let read = |j: usize, block_rows: Range<usize>, out: &mut [f64]| {
        let (residuals, scale) = (design.response, scales[j]);
        // The intercept's column is never read: 0 x + 1 replaces it.
        let (column, centre, slope) = match j {
            0 => (residuals, 0.0, 0.0),
            _ => (design.columns[j - 1], centres[j - 1], scale),
        };
        let constant = if j == 0 { scale } else { 0.0 };
        let scores = |from: usize, to: usize| {
            let rows = from.min(row_count)..to.min(row_count);
            let pairs = residuals[rows.clone()].iter().zip(&column[rows]);
            pairs.map(|(e, x)| e * ((x - centre) * slope + constant))
        };
        // Each sum is the previous one, plus the score that enters the window and minus the one
        // that leaves.
        out.fill(0.0);
        out.iter_mut()
            .zip(scores(block_rows.start, block_rows.end))
            .for_each(|(out, score)| *out = score);
        if window > 1 {
            let (first, end) =
                (block_rows.start.saturating_sub(window), block_rows.end.saturating_sub(window));
            let leaving = out.iter_mut().skip(window.saturating_sub(block_rows.start));
            leaving.zip(scores(first, end)).for_each(|(out, score)| *out -= score);
            let mut sum: f64 = scores(first, block_rows.start).sum();
            for out in out {
                sum += *out;
                *out = sum;
            }
        }
    };
    let r_factor =
        compute_r_factor(0..row_count + window - 1, coefficient_count, &read, execution)?;
    Ok(DMatrix::from_fn(coefficient_count, coefficient_count, |i, j| r_factor[j][i]))
}
