//! The quality criteria of a least-squares model, each defined once.
//!
//! A criterion is a function of one *loss* (PRESS, the held-out error, or otherwise RSS) and of the
//! [`ModelShape`]. Its *score* is a monotone transformation for which lower is better. The score
//! must not decrease as the loss or the rank grows, so a score threshold converts to an upper limit
//! on the loss for each shape. The searches work with those limits only, and so serve every
//! criterion.
//!
//! A new criterion needs a variant, an entry in [`Criterion::ALL`], and an arm in `compute_value`
//! and in `invert_score`. If higher values are better, it also needs an arm in `compute_score`.

use std::f64::consts::TAU;
use std::str::FromStr;

use crate::Error;
use crate::design::StandardizedDesign;

/// A row with 1 − leverage below this counts as having leverage 1, and has no leave-one-out
/// prediction.
pub const LEVERAGE_MARGIN: f64 = 1e-10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Criterion {
    Rss,
    Sigma,
    AdjustedR2,
    F,
    Cp,
    Aic,
    Aicc,
    Bic,
    /// Chen and Chen's extended BIC with γ = 1, in the form BIC + 2 k ln m for k of m terms. The
    /// weaker penalty 2 ln C(m, k) often selects many noise terms on 20 to 40 rows.
    Ebic,
    Press,
    /// The sum of squared prediction errors on held-out rows. Python names it `"control"`.
    HeldOut,
}

/// The size of a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ModelShape {
    pub term_count: usize,
    /// The number of estimable columns, without the intercept.
    pub rank: usize,
}

/// The inputs of the criteria that are the same for every model of one data set.
#[derive(Debug, Clone)]
pub struct CriterionContext {
    pub row_count: usize,
    pub has_intercept: bool,
    /// The total sum of squares: about the mean if there is an intercept, else about zero.
    pub tss: f64,
    /// Σ ln wᵢ
    pub log_weight_sum: f64,
    /// The error variance that Cp assumes; NaN if there is none.
    pub cp_variance: f64,
    /// For the extended BIC: the number of forced terms, and the logarithm of the number of others.
    pub forced_count: usize,
    pub log_candidate_count: f64,
}

impl Criterion {
    /// The criteria that need no held-out rows, with their names in Python.
    pub const ALL: [(&'static str, Self); 10] = [
        ("rss", Self::Rss),
        ("sigma", Self::Sigma),
        ("adj_r2", Self::AdjustedR2),
        ("f", Self::F),
        ("cp", Self::Cp),
        ("aic", Self::Aic),
        ("aicc", Self::Aicc),
        ("bic", Self::Bic),
        ("ebic", Self::Ebic),
        ("press", Self::Press),
    ];

    /// The criterion as it is reported. NaN where it is undefined.
    pub fn compute_value(self, loss: f64, shape: ModelShape, context: &CriterionContext) -> f64 {
        let n = context.row_count as f64;
        let residual_df = context.compute_residual_df(shape);
        let variance = if residual_df > 0.0 { loss / residual_df } else { f64::NAN };
        let tss = if context.tss > 0.0 { context.tss } else { f64::NAN };
        match self {
            Self::Rss | Self::Press | Self::HeldOut => loss,
            Self::Sigma => variance.sqrt(),
            Self::AdjustedR2 => 1.0 - variance / (tss / (n - f64::from(context.has_intercept))),
            Self::F if shape.rank == 0 => f64::NAN,
            Self::F => (tss - loss) / shape.rank as f64 / variance,
            Self::Cp => loss / context.cp_variance - n + 2.0 * (n - residual_df),
            Self::Aic | Self::Aicc | Self::Bic | Self::Ebic => {
                n * (TAU * loss / n).ln() + self.compute_offset(shape, context)
            }
        }
    }

    /// The part of an information criterion that does not depend on RSS. As in R, sigma counts as
    /// a parameter.
    fn compute_offset(self, shape: ModelShape, context: &CriterionContext) -> f64 {
        let n = context.row_count as f64;
        let k = n - context.compute_residual_df(shape) + 1.0;
        let penalty = match self {
            Self::Aicc if n <= k + 1.0 => f64::INFINITY,
            Self::Aicc => 2.0 * k + 2.0 * k * (k + 1.0) / (n - k - 1.0),
            Self::Bic => k * n.ln(),
            Self::Ebic => {
                let selected_count = shape.term_count.saturating_sub(context.forced_count) as f64;
                k * n.ln() + 2.0 * selected_count * context.log_candidate_count
            }
            _ => 2.0 * k,
        };
        n - context.log_weight_sum + penalty
    }

    /// Ranks models as the criterion does, smallest first; infinite where it is undefined.
    pub(crate) fn compute_score(
        self,
        loss: f64,
        shape: ModelShape,
        context: &CriterionContext,
    ) -> f64 {
        let score = match self {
            // This gives the order of adjusted R², without the rounding of values near 1.
            Self::AdjustedR2 => Self::Sigma.compute_value(loss, shape, context),
            Self::F => -self.compute_value(loss, shape, context),
            _ => self.compute_value(loss, shape, context),
        };
        if score.is_nan() || context.compute_residual_df(shape) < 1.0 {
            f64::INFINITY
        } else {
            score
        }
    }

    /// The loss at which a model of this shape has `score`: the inverse of [`Self::compute_score`],
    /// for a shape whose scores are finite.
    pub(crate) fn invert_score(
        self,
        score: f64,
        shape: ModelShape,
        context: &CriterionContext,
    ) -> f64 {
        let n = context.row_count as f64;
        let residual_df = context.compute_residual_df(shape);
        match self {
            Self::Rss | Self::Press | Self::HeldOut => score,
            Self::Sigma | Self::AdjustedR2 => score * score * residual_df,
            Self::F if score > 0.0 => f64::INFINITY,
            Self::F => context.tss / (1.0 - score * shape.rank as f64 / residual_df),
            Self::Cp => (score + n - 2.0 * (n - residual_df)) * context.cp_variance,
            Self::Aic | Self::Aicc | Self::Bic | Self::Ebic => {
                n / TAU * ((score - self.compute_offset(shape, context)) / n).exp()
            }
        }
    }
}

impl FromStr for Criterion {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let entry =
            Self::ALL.into_iter().chain([("control", Self::HeldOut)]).find(|entry| entry.0 == name);
        entry
            .map(|entry| entry.1)
            .ok_or_else(|| Error::Invalid(format!("unknown criterion {name:?}")))
    }
}

impl CriterionContext {
    /// The context of a single fit, for which Cp and the extended BIC are undefined.
    pub(crate) fn new(standardized: &StandardizedDesign) -> Self {
        let response = standardized.response_scale();
        Self {
            row_count: standardized.design.row_count(),
            has_intercept: standardized.design.has_intercept,
            tss: if response.factor() > 0.0 { response.norm.powi(2) } else { 0.0 },
            log_weight_sum: standardized
                .design
                .weights
                .unwrap_or_default()
                .iter()
                .map(|w| w.ln())
                .sum(),
            cp_variance: f64::NAN,
            forced_count: 0,
            log_candidate_count: f64::NAN,
        }
    }

    pub fn compute_residual_df(&self, shape: ModelShape) -> f64 {
        self.row_count as f64 - shape.rank as f64 - f64::from(self.has_intercept)
    }

    /// NaN for a constant response.
    pub fn compute_r2(&self, rss: f64) -> f64 {
        if self.tss > 0.0 { 1.0 - rss / self.tss } else { f64::NAN }
    }
}

/// The prediction error on a row when that row is left out of the fit; infinite at leverage 1.
///
/// The fit without row i equals the fit to all rows with yᵢ replaced by its prediction ŷ₍ᵢ₎. That
/// replacement moves the fitted value by hᵢ (ŷ₍ᵢ₎ − yᵢ), so yᵢ − ŷ₍ᵢ₎ = eᵢ + hᵢ (yᵢ − ŷ₍ᵢ₎).
#[inline(always)]
pub fn compute_loo_residual(residual: f64, leverage: f64) -> f64 {
    let one_minus_leverage = 1.0 - leverage;
    if one_minus_leverage < LEVERAGE_MARGIN { f64::INFINITY } else { residual / one_minus_leverage }
}

/// The sum of squared leave-one-out errors, from residuals that are already weighted.
#[inline(always)]
pub fn compute_press(residuals: &[f64], leverages: &[f64]) -> f64 {
    let mut sums = [0.0; 8];
    for (residuals, leverages) in residuals.chunks(8).zip(leverages.chunks(8)) {
        for ((sum, &residual), &leverage) in sums.iter_mut().zip(residuals).zip(leverages) {
            *sum += compute_loo_residual(residual, leverage).powi(2);
        }
    }
    sums.iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_context() -> CriterionContext {
        CriterionContext {
            row_count: 20,
            has_intercept: true,
            tss: 90.0,
            log_weight_sum: 1.5,
            cp_variance: 0.7,
            forced_count: 2,
            log_candidate_count: 2.3,
        }
    }

    #[test]
    fn invert_score_recovers_the_loss_and_decreases_with_rank() {
        let context = build_context();
        for (name, criterion) in Criterion::ALL {
            for (loss, rank) in [(80.0, 3), (11.0, 5), (0.25, 9)] {
                let shape = ModelShape { term_count: 3, rank };
                let score = criterion.compute_score(loss, shape, &context);
                let limit = criterion.invert_score(score, shape, &context);
                assert!((limit / loss - 1.0).abs() < 1e-12, "{name}");
                let wider = ModelShape { rank: rank + 1, ..shape };
                assert!(criterion.invert_score(score, wider, &context) <= limit, "{name}");
                assert!(criterion.compute_score(1.1 * loss, shape, &context) > score, "{name}");
            }
        }
    }

    #[test]
    fn compute_score_is_infinite_for_undefined_criteria() {
        let context = build_context();
        let score = |criterion: Criterion, rank| {
            criterion.compute_score(1.0, ModelShape { term_count: 2, rank }, &context)
        };
        assert_eq!(score(Criterion::F, 0), f64::INFINITY);
        assert_eq!(score(Criterion::Aicc, 17), f64::INFINITY);
        assert!(Criterion::ALL.iter().all(|entry| score(entry.1, 19) == f64::INFINITY));
    }
}
