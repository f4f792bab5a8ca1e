//! A copy of a design that is centred and scaled by medians, so that outliers cause no
//! cancellation.

use rayon::prelude::*;

use super::loss::compute_median;
use crate::design::{DesignArrays, STORAGE_ROUNDING};
use crate::linalg::{Vectors, add_multiple};

/// The medians only condition the arithmetic, so evenly spaced rows estimate them well enough.
const SUBSAMPLE_SIZE: usize = 128;
const ROWS_PER_TASK: usize = 2048;

pub(super) struct ScaledDesign {
    /// The intercept and the indicators, then the other columns, then the response. Each row is
    /// multiplied by the square root of its weight.
    pub vectors: Vectors,
    pub row_count: usize,
    /// How many leading columns are the intercept or have values among −1, 0 and 1 alone.
    pub indicator_count: usize,
    /// The factor that converts a residual to the original units.
    pub residual_scale: f64,
    /// The scaled magnitude of each variable's centre, which determines its rounding error.
    offsets: Vec<f64>,
}

impl ScaledDesign {
    pub fn new(design: &DesignArrays) -> Self {
        let row_count = design.row_count();
        let ones = vec![1.0; row_count];
        let mut sqrt_weights: Vec<f64> =
            design.weights.unwrap_or(&ones).iter().map(|w| w.sqrt()).collect();
        let median_sqrt_weight = compute_median(&mut subsample(&sqrt_weights));
        sqrt_weights.iter_mut().for_each(|sqrt_weight| *sqrt_weight /= median_sqrt_weight);

        let is_indicator = |column: &&[f64]| column.iter().all(|&x| x == 0.0 || x.abs() == 1.0);
        let intercept = design.has_intercept.then_some(&ones[..]);
        let (mut variables, others): (Vec<_>, Vec<_>) =
            intercept.into_iter().chain(design.columns.iter().copied()).partition(is_indicator);
        let indicator_count = variables.len();
        variables.extend(others.into_iter().chain([design.response]));

        let mut vectors = Vectors::zeros(variables.len(), row_count);
        let (mut offsets, mut deviation) = (Vec::new(), 1.0);
        for (j, values) in variables.into_iter().enumerate() {
            let is_centred = design.has_intercept && j >= indicator_count;
            let centre = if is_centred { compute_median(&mut subsample(values)) } else { 0.0 };
            deviation = compute_median_deviation(values, centre);
            let factor = deviation.recip();
            for ((out, value), sqrt_weight) in vectors[j].iter_mut().zip(values).zip(&sqrt_weights)
            {
                *out = (value - centre) * factor * sqrt_weight;
            }
            offsets.push(centre.abs() * factor);
        }
        Self {
            vectors,
            row_count,
            indicator_count,
            residual_scale: deviation * median_sqrt_weight,
            offsets,
        }
    }

    /// The number of coefficients.
    pub fn coefficient_count(&self) -> usize {
        self.vectors.count() - 1
    }

    pub fn select_rows(&self, rows: &[usize]) -> Self {
        let mut vectors = Vectors::zeros(self.vectors.count(), rows.len());
        for j in 0..vectors.count() {
            vectors[j].iter_mut().zip(rows).for_each(|(out, &row)| *out = self.vectors[j][row]);
        }
        Self { vectors, row_count: rows.len(), offsets: self.offsets.clone(), ..*self }
    }

    /// Writes the residuals, padded like the vectors.
    pub fn compute_residuals(&self, slopes: &[f64], residuals: &mut [f64]) {
        let fill = |(task, out): (usize, &mut [f64])| {
            let rows = task * ROWS_PER_TASK..task * ROWS_PER_TASK + out.len();
            out.copy_from_slice(&self.vectors[self.coefficient_count()][rows.clone()]);
            vectorized!(|simd| for (j, slope) in slopes.iter().enumerate() {
                add_multiple(simd, out, -slope, &self.vectors[j][rows.clone()]);
            });
        };
        match residuals.len() {
            ..=ROWS_PER_TASK => fill((0, residuals)),
            _ => residuals.par_chunks_mut(ROWS_PER_TASK).enumerate().for_each(fill),
        }
    }

    /// The rounding error of the residual of a row whose variables have the given magnitudes.
    pub fn estimate_rounding_error(&self, slopes: &[f64], magnitude: impl Fn(usize) -> f64) -> f64 {
        let terms = slopes.iter().chain([&1.0]).zip(&self.offsets).enumerate();
        STORAGE_ROUNDING
            * terms.map(|(j, (b, offset))| b.abs() * (offset + magnitude(j))).sum::<f64>()
    }

    /// The standardized residuals of an exact fit: zero for rows that fit to rounding, and 1e300
    /// for all others.
    pub fn standardize_exact_residuals(&self, slopes: &[f64], residuals: &[f64]) -> Vec<f64> {
        let standardize = |(row, residual): (usize, &f64)| {
            let rounding_error =
                self.estimate_rounding_error(slopes, |j| 1.0 + self.vectors[j][row].abs());
            if residual.abs() <= 10.0 * rounding_error { 0.0 } else { 1e300 }
        };
        residuals.iter().enumerate().map(standardize).collect()
    }
}

fn subsample(values: &[f64]) -> Vec<f64> {
    values.iter().copied().step_by(values.len().div_ceil(SUBSAMPLE_SIZE)).collect()
}

/// The median distance of the values that differ from the centre; 1 if none does.
fn compute_median_deviation(values: &[f64], centre: f64) -> f64 {
    let distances = |values: &[f64]| -> Vec<f64> {
        values
            .iter()
            .map(|value| (value - centre).abs())
            .filter(|&distance| distance > 0.0)
            .collect()
    };
    let mut deviations = distances(&subsample(values));
    if deviations.is_empty() {
        deviations = distances(values);
    }
    if deviations.is_empty() { 1.0 } else { compute_median(&mut deviations) }
}
