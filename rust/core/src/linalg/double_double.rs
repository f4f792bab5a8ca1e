//! Double-double arithmetic: each number is an unevaluated sum of two `f64`.

use std::ops::{Add, Mul, Neg};

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct DoubleDouble {
    pub high: f64,
    pub low: f64,
}

impl DoubleDouble {
    #[inline(always)]
    pub fn to_f64(self) -> f64 {
        self.high + self.low
    }

    /// The same value with `low` below the rounding error of `high`, which products need.
    #[inline(always)]
    pub fn normalize(self) -> Self {
        Self::from(self.high) + Self::from(self.low)
    }
}

impl From<f64> for DoubleDouble {
    #[inline(always)]
    fn from(high: f64) -> Self {
        Self { high, low: 0.0 }
    }
}

impl Add for DoubleDouble {
    type Output = Self;

    /// Knuth's two-sum recovers the rounding error of the high parts exactly.
    #[inline(always)]
    fn add(self, other: Self) -> Self {
        let high = self.high + other.high;
        let other_rounded = high - self.high;
        let error = (self.high - (high - other_rounded)) + (other.high - other_rounded);
        Self { high, low: self.low + (other.low + error) }
    }
}

impl Mul<f64> for DoubleDouble {
    type Output = Self;

    /// A fused multiply-add recovers the rounding error of the product exactly.
    #[inline(always)]
    fn mul(self, factor: f64) -> Self {
        let high = self.high * factor;
        Self { high, low: self.low.mul_add(factor, self.high.mul_add(factor, -high)) }
    }
}

impl Neg for DoubleDouble {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self { high: -self.high, low: -self.low }
    }
}
