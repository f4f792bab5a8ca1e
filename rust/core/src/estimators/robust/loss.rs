//! Robust losses of a standardized residual u, and robust estimators of the residuals' scale.

use std::cmp::Ordering;

use crate::simd::{Simd, as_lanes, splat};

/// The bisquare cutoff whose S-scale has a 50% breakdown point, and is consistent for sigma under
/// normal errors.
const S_CUTOFF: f64 = 1.54764;
pub(super) const S_LOSS: Loss = Loss::Bisquare(S_CUTOFF);
/// The median absolute value of a standard normal variable.
const NORMAL_MEDIAN: f64 = 0.6745;

/// A loss function with its tuning constant.
#[derive(Clone, Copy)]
pub(super) enum Loss {
    Huber(f64),
    Bisquare(f64),
}

/// How the scale is updated from the residuals.
#[derive(Clone, Copy)]
pub(super) enum ScaleEstimator {
    Median,
    S,
    Fixed,
}

impl Loss {
    /// ψ(u)/u, where ψ is the derivative of the loss.
    #[inline(always)]
    pub fn compute_weight(self, u: f64) -> f64 {
        match self {
            Self::Huber(cutoff) => (cutoff / u.abs()).min(1.0),
            Self::Bisquare(cutoff) => (1.0 - u * u * cutoff.powi(-2)).max(0.0).powi(2),
        }
    }

    /// The weight with a tiny positive minimum. That matters only to a coefficient that no other
    /// row determines: that of a factor level whose rows are all rejected.
    #[inline(always)]
    pub fn compute_working_weight(self, u: f64) -> f64 {
        self.compute_weight(u).max(1e-14 / (1.0 + u * u))
    }

    /// ψ'(u)
    fn compute_psi_derivative(self, u: f64) -> f64 {
        match self {
            Self::Huber(cutoff) => f64::from(u.abs() <= cutoff),
            Self::Bisquare(cutoff) => {
                let square = (u / cutoff).powi(2).min(1.0);
                (1.0 - square) * (1.0 - 5.0 * square)
            }
        }
    }

    /// κ √(Σψ²/(n − p)) / mean ψ', with Huber's correction κ = 1 + (p/n) var ψ' / (mean ψ')².
    pub fn compute_std_error_ratio(self, residuals: &[f64], coefficient_count: usize) -> f64 {
        let (n, p) = (residuals.len() as f64, coefficient_count as f64);
        let sum = |term: &dyn Fn(f64) -> f64| residuals.iter().map(|&u| term(u)).sum::<f64>();
        let mean = sum(&|u| self.compute_psi_derivative(u)) / n;
        let variance = sum(&|u| (self.compute_psi_derivative(u) - mean).powi(2)) / (n - 1.0);
        let kappa = 1.0 + p / n * variance / (mean * mean);
        kappa * (sum(&|u| (u * self.compute_weight(u)).powi(2)) / (n - p)).sqrt() / mean.abs()
    }
}

/// Reorders `values`, which must not be empty.
pub(super) fn compute_median(values: &mut [f64]) -> f64 {
    compute_median_by(values, f64::total_cmp)
}

fn compute_median_by(values: &mut [f64], order: impl Fn(&f64, &f64) -> Ordering + Copy) -> f64 {
    let is_even = values.len().is_multiple_of(2);
    let (below, &mut upper, _) = values.select_nth_unstable_by(values.len() / 2, order);
    let lower = is_even.then(|| below.iter().copied().max_by(order)).flatten();
    lower.map_or(upper, |lower| lower.midpoint(upper))
}

pub(super) fn compute_mad_scale(residuals: &[f64], scratch: &mut [f64]) -> f64 {
    scratch.iter_mut().zip(residuals).for_each(|(magnitude, residual)| *magnitude = residual.abs());
    // Non-negative floats sort as their bits do, and integers compare faster.
    compute_median_by(&mut scratch[..residuals.len()], |a, b| a.to_bits().cmp(&b.to_bits()))
        / NORMAL_MEDIAN
}

/// The s at which Σ ρ(e/s) = `target`, or `min_scale` if that is larger. The residuals are padded.
///
/// With t = min(1, (e/cs)²), ρ = 1 − (1 − t)³, and its derivative by ln s is −6t(1 − t)². The sum
/// falls as s grows, so Newton's steps in ln s are safe inside a bracket.
#[inline(always)]
pub(super) fn compute_s_scale<S: Simd>(
    simd: S,
    residuals: &[f64],
    target: f64,
    initial_scale: f64,
    min_scale: f64,
) -> f64 {
    let (mut scale, mut low, mut high) = (initial_scale.max(min_scale), 0.0, f64::INFINITY);
    for _ in 0..500 {
        let (one, factor) = (splat(simd, 1.0), splat(simd, (S_CUTOFF * scale).recip()));
        let (mut sum, mut derivative) = (splat(simd, 0.0), splat(simd, 0.0));
        for &residual in as_lanes(simd, residuals) {
            let t = one.min((residual * factor) * (residual * factor));
            let square = (one - t) * (one - t);
            sum = sum + one.sub_product(square, one - t);
            derivative = derivative.add_product(t, square);
        }
        let excess = sum.sum() - target;
        if excess == 0.0 || (excess < 0.0 && scale <= min_scale) {
            break;
        }
        *(if excess > 0.0 { &mut low } else { &mut high }) = scale;
        let step = (excess / (6.0 * derivative.sum())).clamp(-2.0, 2.0);
        scale = (scale * step.exp()).max(min_scale);
        // The error after a Newton step is about the square of the step.
        if step.abs() < 1e-6 {
            break;
        }
        if scale <= low || scale >= high {
            scale = low.sqrt() * high.sqrt();
        }
    }
    scale
}
