//! Iteratively reweighted least squares.
//!
//! Each iteration regresses the *residuals* by QR and adds the result to the coefficients, so
//! rounding errors do not accumulate.

use std::ops::Range;

use super::loss::{Loss, ScaleEstimator, compute_mad_scale, compute_s_scale};
use super::scaled_design::ScaledDesign;
use crate::Result;
use crate::execution::ExecutionContext;
use crate::linalg::compute_r_factor;

const MAX_ITERATIONS: usize = 500;

#[derive(Clone)]
pub(super) struct IrlsState<'a> {
    scaled: &'a ScaledDesign,
    pub slopes: Vec<f64>,
    /// Never below the rounding error of a typical residual.
    pub scale: f64,
    /// The number of leading coefficients that are updated.
    pub free_count: usize,
    residuals: Vec<f64>,
    sqrt_weights: Vec<f64>,
}

impl<'a> IrlsState<'a> {
    pub fn new(scaled: &'a ScaledDesign, slopes: Vec<f64>) -> Self {
        let mut residuals = vec![0.0; scaled.vectors.width()];
        scaled.compute_residuals(&slopes, &mut residuals);
        let sqrt_weights = vec![1.0; scaled.row_count];
        let mut fit = Self {
            scaled,
            slopes,
            scale: 0.0,
            free_count: scaled.coefficient_count(),
            residuals,
            sqrt_weights,
        };
        fit.update_scale(ScaleEstimator::Median);
        fit
    }

    pub fn from_ols(scaled: &'a ScaledDesign, execution: &ExecutionContext) -> Result<Self> {
        Self::from_weights(scaled, |_| 1.0, execution)
    }

    pub fn from_weights(
        scaled: &'a ScaledDesign,
        weight: impl Fn(usize) -> f64,
        execution: &ExecutionContext,
    ) -> Result<Self> {
        let mut fit = Self::new(scaled, vec![0.0; scaled.coefficient_count()]);
        fit.sqrt_weights
            .iter_mut()
            .enumerate()
            .for_each(|(row, sqrt_weight)| *sqrt_weight = weight(row).sqrt());
        fit.solve(execution)?;
        fit.update_scale(ScaleEstimator::Median);
        Ok(fit)
    }

    pub fn residuals(&self) -> &[f64] {
        &self.residuals[..self.scaled.row_count]
    }

    fn estimate_rounding_error(&self) -> f64 {
        self.scaled.estimate_rounding_error(&self.slopes, |_| 1.0)
    }

    /// Whether so many rows fit exactly that the scale is only rounding error.
    pub fn is_exact(&self) -> bool {
        self.scale <= 4.0 * self.estimate_rounding_error()
    }

    pub fn update_scale(&mut self, scale_estimator: ScaleEstimator) {
        let (row_count, min_scale) = (self.scaled.row_count, self.estimate_rounding_error());
        self.scale = match scale_estimator {
            ScaleEstimator::Fixed => self.scale,
            ScaleEstimator::Median => {
                compute_mad_scale(&self.residuals[..row_count], &mut self.sqrt_weights)
                    .max(min_scale)
            }
            ScaleEstimator::S => {
                let target = (row_count - self.scaled.coefficient_count()) as f64 / 2.0;
                vectorized!(|simd| compute_s_scale(
                    simd,
                    &self.residuals,
                    target,
                    self.scale,
                    min_scale
                ))
            }
        };
    }

    /// Runs one iteration, and returns the weighted norm of the change in the fitted values.
    pub fn iterate(
        &mut self,
        loss: Loss,
        scale_estimator: ScaleEstimator,
        execution: &ExecutionContext,
    ) -> Result<f64> {
        let factor = self.scale.recip();
        vectorized!(|_simd| for (sqrt_weight, e) in
            self.sqrt_weights.iter_mut().zip(&self.residuals)
        {
            *sqrt_weight = loss.compute_working_weight(e * factor).sqrt();
        });
        let step_norm = self.solve(execution)?;
        self.update_scale(scale_estimator);
        Ok(step_norm)
    }

    /// Returns whether the step norm fell to `tolerance` times the scale, or to rounding error,
    /// within [`MAX_ITERATIONS`].
    pub fn converge(
        &mut self,
        loss: Loss,
        scale_estimator: ScaleEstimator,
        tolerance: f64,
        execution: &ExecutionContext,
    ) -> Result<bool> {
        let mut previous_step_norm = f64::INFINITY;
        for _ in 0..MAX_ITERATIONS {
            let step_norm = self.iterate(loss, scale_estimator, execution)?;
            let rounding_error =
                self.estimate_rounding_error() * (self.scaled.row_count as f64).sqrt();
            let has_stalled = step_norm >= previous_step_norm
                && step_norm <= rounding_error.max(1e-6 * self.scale);
            if has_stalled || step_norm <= tolerance * self.scale {
                return Ok(true);
            }
            previous_step_norm = step_norm;
        }
        Ok(false)
    }

    fn solve(&mut self, execution: &ExecutionContext) -> Result<f64> {
        let (scaled, free_count) = (self.scaled, self.free_count);
        let read = |j: usize, rows: Range<usize>, out: &mut [f64]| {
            let values = if j < free_count { &scaled.vectors[j] } else { &self.residuals[..] };
            let weighted = values[rows.clone()].iter().zip(&self.sqrt_weights[rows]);
            vectorized!(|_simd| for (out, (value, sqrt_weight)) in out.iter_mut().zip(weighted) {
                *out = value * sqrt_weight;
            });
        };
        let mut r_factor = compute_r_factor(0..scaled.row_count, free_count + 1, &read, execution)?;
        let (columns, [changes]) = r_factor.split(free_count);
        let step_norm =
            changes[..free_count].iter().map(|change| change * change).sum::<f64>().sqrt();
        for j in (0..free_count).rev() {
            let column = columns.get(j);
            // A coefficient that the weights leave undetermined is not changed.
            let change = Some(changes[j] / column[j]).filter(|c| c.is_finite()).unwrap_or(0.0);
            changes[..j].iter_mut().zip(column).for_each(|(rest, entry)| *rest -= change * entry);
            self.slopes[j] += change;
        }
        scaled.compute_residuals(&self.slopes, &mut self.residuals);
        Ok(step_norm)
    }
}
