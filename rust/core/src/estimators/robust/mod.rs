//! Huber, bisquare and MM regression, by iteratively reweighted least squares.

mod irls;
mod loss;
mod s_estimate;
mod scaled_design;

use irls::IrlsState;
use loss::{Loss, ScaleEstimator};
use scaled_design::ScaledDesign;

use crate::Result;
use crate::design::DesignArrays;
use crate::error::require;
use crate::estimators::least_squares::{self, LeastSquaresFit, Product};
use crate::execution::ExecutionContext;

/// Each is 95% as efficient as least squares when the errors are normal.
const HUBER: Loss = Loss::Huber(1.345);
const BISQUARE: Loss = Loss::Bisquare(4.685);
const MM_BISQUARE: Loss = Loss::Bisquare(4.685061);
/// The norm of the change in the fitted values, in units of the scale, at which a fit has
/// converged.
const TOLERANCE: f64 = 1e-8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RobustMethod {
    Huber,
    Bisquare,
    Mm { seed: u64 },
}

pub struct RobustFit {
    pub ols_fit: LeastSquaresFit,
    /// Least squares under the final weights, which is the robust fit.
    pub weighted_fit: LeastSquaresFit,
    /// The robustness weights, from 0 to 1. They exclude the design's own weights.
    pub weights: Vec<f64>,
    /// The robust standard deviation of an error of weight 1. Zero if most rows fit exactly.
    pub scale: f64,
    /// The standard errors, relative to those of least squares with this scale for its sigma.
    pub std_error_ratio: f64,
    pub converged: bool,
}

pub fn fit(
    design: &DesignArrays,
    products: &[Product],
    method: RobustMethod,
    execution: &ExecutionContext,
) -> Result<RobustFit> {
    // This also establishes that the design is valid and of full rank.
    let ols_fit = least_squares::fit(design, execution)?;
    let scaled = ScaledDesign::new(design);
    require(
        scaled.row_count > scaled.coefficient_count(),
        "a robust fit needs more rows than coefficients",
    )?;
    let (mut fit, loss, scale_estimator) = match method {
        RobustMethod::Huber => {
            (IrlsState::from_ols(&scaled, execution)?, HUBER, ScaleEstimator::Median)
        }
        RobustMethod::Bisquare => {
            let mut fit = IrlsState::from_ols(&scaled, execution)?;
            fit.converge(HUBER, ScaleEstimator::Median, 1e-4, execution)?;
            (fit, BISQUARE, ScaleEstimator::Median)
        }
        RobustMethod::Mm { seed } => (
            s_estimate::compute_s_estimate(&scaled, seed, execution)?,
            MM_BISQUARE,
            ScaleEstimator::Fixed,
        ),
    };
    let mut converged = fit.converge(loss, scale_estimator, TOLERANCE, execution)?;
    if !converged {
        // The coefficients and the median scale can cycle, and fixing the scale breaks the cycle. A
        // scale that is still converging to zero must not be fixed.
        let previous_scale = fit.scale;
        converged = fit.converge(loss, scale_estimator, TOLERANCE, execution)?
            || (fit.scale > 0.5 * previous_scale
                && fit.converge(loss, ScaleEstimator::Fixed, TOLERANCE, execution)?);
    }

    let is_exact = fit.is_exact();
    let standardized_residuals: Vec<f64> = match is_exact {
        true => scaled.standardize_exact_residuals(&fit.slopes, fit.residuals()),
        false => fit.residuals().iter().map(|residual| residual / fit.scale).collect(),
    };
    let prior_weight = |row: usize| design.weights.map_or(1.0, |weights| weights[row]);
    let combined: Vec<f64> = (standardized_residuals.iter().enumerate())
        .map(|(row, &u)| {
            (prior_weight(row) * loss.compute_working_weight(u)).max(f64::MIN_POSITIVE)
        })
        .collect();
    let (scale, std_error_ratio) = match is_exact {
        true => (0.0, 1.0),
        false => (
            fit.scale * scaled.residual_scale,
            loss.compute_std_error_ratio(&standardized_residuals, scaled.coefficient_count()),
        ),
    };
    drop(scaled);
    let reweighted = DesignArrays { weights: Some(&combined), ..design.clone() };
    Ok(RobustFit {
        ols_fit,
        weighted_fit: least_squares::fit_responses(&reweighted, &[], products, execution)?
            .swap_remove(0),
        weights: standardized_residuals.iter().map(|&u| loss.compute_weight(u)).collect(),
        scale,
        std_error_ratio,
        converged,
    })
}
