//! Ordinary and weighted least squares by QR and iterative refinement.
//!
//! QR gives X'WX = R'R to rounding, so the step (R'R)⁻¹ X'W(y − Xb) multiplies the error of any b
//! by about the condition number times the unit roundoff. With b, the residuals and X'W(y − Xb) in
//! double-double precision, a few steps reach the exact solution for the data as stored.
//!
//! Rounding a power or a product is itself an error that the condition number magnifies. For such
//! columns the steps use the exact product, and so reach the solution for the exact powers.

use nalgebra::{DMatrix, DVector};
use rayon::prelude::*;

use crate::criteria::CriterionContext;
use crate::design::{DesignArrays, Standardization, StandardizedDesign};
use crate::error::require;
use crate::execution::ExecutionContext;
use crate::linalg::{DoubleDouble, dot};
use crate::subset_qr::SubsetQr;
use crate::{Error, Result};

const MAX_REFINEMENT_STEPS: usize = 12;
/// The number of rows whose residuals are computed at a time.
const BLOCK_ROWS: usize = 512;

/// The fit `centered_intercept + Σ slopeⱼ (xⱼ − centreⱼ)`. This form avoids cancellation when the
/// columns have large offsets.
#[derive(Debug, Clone)]
pub struct LeastSquaresFit {
    pub intercept: f64,
    pub slopes: Vec<f64>,
    /// The exact minus the stored value of the intercept, and then of each slope.
    pub rounding_errors: Vec<f64>,
    /// The weighted means of the columns; zeros without an intercept.
    pub centres: Vec<f64>,
    /// The weighted norms of the centred columns.
    pub column_norms: Vec<f64>,
    pub centered_intercept: f64,
    pub total_weight: f64,
    /// An upper triangular W such that the covariance of the slopes is σ² W W'.
    pub covariance_root: DMatrix<f64>,
    /// The response's coordinates on the columns, orthonormalized in order. Each one's square is
    /// the sequential sum of squares of that column.
    pub effects: Vec<f64>,
    /// The unweighted residuals.
    pub residuals: Vec<f64>,
    pub rss: f64,
    pub criterion_context: CriterionContext,
}

/// A column, and the factors whose rounded product it is, with repeats for powers.
pub type Product = (usize, Vec<Factor>);
/// A column, and the centre that is subtracted from it.
pub type Factor = (usize, f64);

pub fn fit(design: &DesignArrays, execution: &ExecutionContext) -> Result<LeastSquaresFit> {
    Ok(fit_responses(design, &[], &[], execution)?.swap_remove(0))
}

/// Fits the design's response and then each of `other_responses`, from one factorization.
pub fn fit_responses(
    design: &DesignArrays,
    other_responses: &[&[f64]],
    products: &[Product],
    execution: &ExecutionContext,
) -> Result<Vec<LeastSquaresFit>> {
    let column_count = design.columns.len();
    let mut factors_by_column: Vec<&[Factor]> = vec![&[]; column_count];
    for (column, factors) in products {
        require(
            *column < column_count && factors.iter().all(|f| f.0 < column_count),
            "products has a column index that is out of range",
        )?;
        factors_by_column[*column] = factors;
    }
    let joint =
        DesignArrays { columns: [&design.columns, other_responses].concat(), ..design.clone() };
    let standardized = joint.standardize()?;
    let space = standardized.build_reduced_space(execution)?;
    let mut qr = SubsetQr::new(&space);
    for column in 0..column_count {
        execution.check_interrupt()?;
        if !qr.push(column) {
            return Err(Error::Aliased { column });
        }
    }
    let scales = &standardized.scales[..column_count];
    let root = DMatrix::from_fn(column_count, column_count, |j, k| {
        scales[j].factor() * qr.inverse_column(k)[j]
    });
    let criterion_context = CriterionContext::new(&standardized);

    let fit_variable = |variable: usize| {
        let (response, scale) = (space.column(variable), standardized.scales[variable]);
        let products = DVector::from_fn(column_count, |j, _| {
            vectorized!(|simd| dot(simd, space.column(j), response)) * (scales[j].norm * scale.norm)
        });
        let effects = root.tr_mul(&products);
        let mut coefficients = Coefficients {
            intercept: DoubleDouble::default(),
            slopes: vec![DoubleDouble::default(); column_count],
        };
        coefficients.apply_step(scales, scale.centre, (&root * &effects).as_slice());
        let design = DesignArrays { response: joint.variable(variable), ..design.clone() };
        let data = RefinementData { design: &design, factors_by_column: &factors_by_column };
        let (residuals, rss) = coefficients.refine(&data, &standardized, &root, execution)?;

        let at_centres = coefficients.slopes.iter().zip(scales).map(|(&b, scale)| b * scale.centre);
        let tss = if scale.factor() > 0.0 { scale.norm.powi(2) } else { 0.0 };
        Ok(LeastSquaresFit {
            intercept: coefficients.intercept.to_f64(),
            slopes: coefficients.slopes.iter().map(|slope| slope.to_f64()).collect(),
            rounding_errors: [&coefficients.intercept]
                .into_iter()
                .chain(&coefficients.slopes)
                .map(|b| b.low)
                .collect(),
            centered_intercept: at_centres
                .fold(coefficients.intercept, |sum, term| sum + term)
                .to_f64(),
            centres: scales.iter().map(|scale| scale.centre).collect(),
            column_norms: scales.iter().map(|scale| scale.norm).collect(),
            total_weight: standardized.total_weight,
            covariance_root: root.clone(),
            effects: effects.data.into(),
            residuals,
            rss,
            criterion_context: CriterionContext { tss, ..criterion_context.clone() },
        })
    };
    let last = column_count + other_responses.len();
    [last].into_iter().chain(column_count..last).map(fit_variable).collect()
}

/// The data that the refinement reads.
struct RefinementData<'a> {
    design: &'a DesignArrays<'a>,
    /// For each column, its factors if it is a product.
    factors_by_column: &'a [&'a [Factor]],
}

impl RefinementData<'_> {
    /// Writes the exact minus the stored values of a product column, for the rows from `first` on.
    #[inline(always)]
    fn compute_product_errors(&self, column: usize, first: usize, lows: &mut [f64]) {
        let (columns, rows) = (&self.design.columns, first..first + lows.len());
        let mut highs = [1.0; BLOCK_ROWS];
        lows.fill(0.0);
        for &(factor, centre) in self.factors_by_column[column] {
            let values = &columns[factor][rows.clone()];
            for ((high, low), &x) in highs.iter_mut().zip(&mut *lows).zip(values) {
                let centred = DoubleDouble::from(x) + DoubleDouble::from(-centre);
                let product = DoubleDouble { high: *high, low: *low } * centred.high;
                (*high, *low) = (product.high, high.mul_add(centred.low, product.low));
            }
        }
        for ((high, low), &stored) in highs.iter().zip(lows).zip(&columns[column][rows]) {
            let rounding_error = (high - stored) + *low;
            // A difference above rounding error means that the caller has transformed the rows.
            *low = if rounding_error.abs() <= 1e-14 * stored.abs() { rounding_error } else { 0.0 };
        }
    }
}

struct Coefficients {
    intercept: DoubleDouble,
    slopes: Vec<DoubleDouble>,
}

/// Weighted sums over rows: Σ we, Σ we xⱼ and Σ we².
struct ResidualSums {
    residual_sum: DoubleDouble,
    products: Vec<DoubleDouble>,
    rss: f64,
}

impl Coefficients {
    /// Refines the coefficients to the exact solution, and returns its residuals and RSS.
    fn refine(
        &mut self,
        data: &RefinementData,
        standardized: &StandardizedDesign,
        root: &DMatrix<f64>,
        execution: &ExecutionContext,
    ) -> Result<(Vec<f64>, f64)> {
        let mut residuals = vec![0.0; data.design.row_count()];
        let (mut rss, mut previous_decrease) = (0.0, f64::INFINITY);
        for _ in 0..MAX_REFINEMENT_STEPS {
            execution.check_interrupt()?;
            let sums = self.compute_residuals(data, &mut residuals);
            rss = sums.rss;
            let rotated = root.tr_mul(&sums.compute_centred_gradient(standardized));
            let residual_sum =
                if data.design.has_intercept { sums.residual_sum.to_f64() } else { 0.0 };
            let mean_shift = residual_sum / standardized.total_weight;
            let rss_decrease = rotated.norm_squared() + mean_shift * residual_sum;
            let changes = root * rotated;
            self.apply_step(&standardized.scales, mean_shift, changes.as_slice());
            // The last step lowers RSS by `rss_decrease`. If that is negligible, the residuals
            // computed before it are final.
            let is_small =
                |(change, slope): (&f64, &DoubleDouble)| change.abs() <= 1e-13 * slope.high.abs();
            let has_converged =
                rss_decrease <= 1e-26 * rss && changes.iter().zip(&self.slopes).all(is_small);
            if has_converged || rss_decrease >= 0.25 * previous_decrease {
                break;
            }
            previous_decrease = rss_decrease;
        }
        Ok((residuals, rss))
    }

    /// Adds `mean_shift` to the fitted value at the column means, and `changes` to the slopes.
    fn apply_step(&mut self, scales: &[Standardization], mean_shift: f64, changes: &[f64]) {
        let mut intercept = self.intercept + DoubleDouble::from(mean_shift);
        for ((slope, &change), scale) in self.slopes.iter_mut().zip(changes).zip(scales) {
            *slope = (*slope + DoubleDouble::from(change)).normalize();
            intercept =
                intercept + DoubleDouble { high: scale.centre, low: scale.centre_error } * -change;
        }
        self.intercept = intercept.normalize();
    }

    /// Writes the residuals. The order of summation does not depend on the threads.
    fn compute_residuals(&self, data: &RefinementData, residuals: &mut [f64]) -> ResidualSums {
        let partial_sums =
            residuals.par_chunks_mut(64 * BLOCK_ROWS).enumerate().map(|(chunk, residuals)| {
                let mut sums = ResidualSums::zero(self.slopes.len());
                for (block, residuals) in residuals.chunks_mut(BLOCK_ROWS).enumerate() {
                    let first = (64 * chunk + block) * BLOCK_ROWS;
                    vectorized!(
                        |_simd| self.compute_block_residuals(data, first, residuals, &mut sums)
                    );
                }
                sums
            });
        partial_sums
            .collect::<Vec<_>>()
            .into_iter()
            .fold(ResidualSums::zero(self.slopes.len()), ResidualSums::merge)
    }

    #[inline(always)]
    fn compute_block_residuals(
        &self,
        data: &RefinementData,
        first: usize,
        residuals: &mut [f64],
        sums: &mut ResidualSums,
    ) {
        let (design, rows) = (data.design, first..first + residuals.len());
        // Separate arrays of high and low parts let the compiler vectorize.
        let (mut highs, mut lows) = ([0.0; BLOCK_ROWS], [0.0; BLOCK_ROWS]);
        for ((high, low), &y) in highs.iter_mut().zip(&mut lows).zip(&design.response[rows.clone()])
        {
            DoubleDouble { high: *high, low: *low } = DoubleDouble::from(y) + -self.intercept;
        }
        for (column, &slope) in design.columns.iter().zip(&self.slopes) {
            for ((high, low), &x) in highs.iter_mut().zip(&mut lows).zip(&column[rows.clone()]) {
                DoubleDouble { high: *high, low: *low } =
                    DoubleDouble { high: *high, low: *low } + -slope * x;
            }
        }
        let products = (0..self.slopes.len()).filter(|&j| !data.factors_by_column[j].is_empty());
        let mut product_errors = vec![0.0; products.clone().count() * rows.len()];
        for (j, rounding_error) in products.clone().zip(product_errors.chunks_mut(rows.len())) {
            data.compute_product_errors(j, first, rounding_error);
            lows.iter_mut()
                .zip(rounding_error)
                .for_each(|(low, rounding_error)| *low -= self.slopes[j].high * *rounding_error);
        }
        let mut squares = DoubleDouble::default();
        for (i, residual) in residuals.iter_mut().enumerate() {
            let exact = DoubleDouble { high: highs[i], low: lows[i] }.normalize();
            let weighted = exact * design.weights.map_or(1.0, |weights| weights[first + i]);
            *residual = exact.high;
            squares = squares + weighted * exact.high;
            sums.residual_sum = sums.residual_sum + weighted;
            DoubleDouble { high: highs[i], low: lows[i] } = weighted;
        }
        sums.rss += squares.to_f64();
        for (column, product) in design.columns.iter().zip(&mut sums.products) {
            *product = *product + dot_double_double(&highs, &lows, &column[rows.clone()]);
        }
        for (j, rounding_error) in products.zip(product_errors.chunks(rows.len())) {
            sums.products[j] = sums.products[j] + dot_double_double(&highs, &lows, rounding_error);
        }
    }
}

#[inline(always)]
fn dot_double_double(highs: &[f64], lows: &[f64], values: &[f64]) -> DoubleDouble {
    const ACCUMULATOR_COUNT: usize = 16;
    let (chunks, rest) = values.as_chunks::<ACCUMULATOR_COUNT>();
    let mut last = [0.0; ACCUMULATOR_COUNT];
    last[..rest.len()].copy_from_slice(rest);
    let (mut high, mut low) = ([0.0; ACCUMULATOR_COUNT], [0.0; ACCUMULATOR_COUNT]);
    let operands = highs
        .as_chunks::<ACCUMULATOR_COUNT>()
        .0
        .iter()
        .zip(lows.as_chunks::<ACCUMULATOR_COUNT>().0);
    for (index, (highs, lows)) in
        operands.enumerate().take(values.len().div_ceil(ACCUMULATOR_COUNT))
    {
        let values = chunks.get(index).unwrap_or(&last);
        for i in 0..ACCUMULATOR_COUNT {
            let product = DoubleDouble { high: highs[i], low: lows[i] } * values[i];
            DoubleDouble { high: high[i], low: low[i] } =
                DoubleDouble { high: high[i], low: low[i] } + product;
        }
    }
    (0..ACCUMULATOR_COUNT)
        .fold(DoubleDouble::default(), |sum, i| sum + DoubleDouble { high: high[i], low: low[i] })
}

impl ResidualSums {
    fn zero(columns: usize) -> Self {
        Self {
            residual_sum: DoubleDouble::default(),
            products: vec![DoubleDouble::default(); columns],
            rss: 0.0,
        }
    }

    fn merge(mut self, other: Self) -> Self {
        self.products.iter_mut().zip(other.products).for_each(|(sum, term)| *sum = *sum + term);
        Self {
            residual_sum: self.residual_sum + other.residual_sum,
            rss: self.rss + other.rss,
            ..self
        }
    }

    /// Σ we (xⱼ − meanⱼ)
    fn compute_centred_gradient(&self, standardized: &StandardizedDesign) -> DVector<f64> {
        let residual_sum = self.residual_sum.normalize();
        DVector::from_fn(self.products.len(), |j, _| {
            let scale = standardized.scales[j];
            (self.products[j] + residual_sum * -scale.centre + residual_sum * -scale.centre_error)
                .to_f64()
        })
    }
}
