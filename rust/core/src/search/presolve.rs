//! Presolve: one forward selection over all columns, which estimates the numerical properties of
//! the data before the search starts.
//!
//! It yields the rank and the RSS of the full model, an order of the columns by strength, and two
//! tolerances. The *loss floor* is the RSS that rounding alone leaves in an exact fit; lower losses
//! are raised to it, so that all exact fits tie. The *tie tolerance* is the relative difference
//! below which two losses count as equal.
//!
//! Errors of relative size ν in the variables leave a residual of squared norm ν_y² + Σ bⱼ² νⱼ²
//! even when the relation is exact, and that is the floor. The slopes b are taken from the first
//! exact fit on the path, or else from its best model by BIC, so an irrelevant column with a large
//! offset does not affect them.

use super::loss_component::LossComponent;
use super::updatable_fit::{Storage, UpdatableFit};
use crate::Result;
use crate::execution::ExecutionContext;

/// Losses whose relative difference is below this always tie.
const MIN_TIE_TOLERANCE: f64 = 1e-10;
/// The upper limit of the tie tolerance, which the rounding of data with large offsets can reach.
const MAX_TIE_TOLERANCE: f64 = 1e-6;

pub(crate) struct Presolve {
    /// The rank and the RSS of all columns, unless the pass was truncated.
    pub full_model: Option<(usize, f64)>,
    /// Every subset of more columns is singular.
    pub max_column_count: usize,
    pub loss_floor: f64,
    pub tie_tolerance: f64,
    /// The step at which each column entered, or the number of columns if it did not enter.
    pub entry_order: Vec<usize>,
}

impl Presolve {
    /// With `max_steps`, the pass is truncated: it also ends once its gains are no larger than
    /// those expected from noise.
    pub fn run(
        component: &LossComponent,
        dimensions: usize,
        max_steps: Option<usize>,
        execution: &ExecutionContext,
    ) -> Result<Self> {
        let (n, column_count) = (dimensions as f64, component.space.column_count());
        let storage = if max_steps.is_some() { Storage::Products } else { Storage::Residuals };
        let mut fit = UpdatableFit::new(component, storage);
        let mut is_candidate = vec![true; column_count];
        let mut presolve = Self {
            full_model: None,
            max_column_count: column_count,
            loss_floor: 0.0,
            tie_tolerance: MIN_TIE_TOLERANCE,
            entry_order: vec![column_count; column_count],
        };
        let (mut min_bic, mut last_significant_step, mut previous_rss) =
            (f64::INFINITY, 0, f64::INFINITY);
        for rank in 0.. {
            execution.check_interrupt()?;
            let (rss, loss_floor) = (fit.rss(), fit.estimate_loss_floor());
            let bic =
                if rss <= loss_floor { f64::MIN } else { n * rss.ln() + rank as f64 * n.ln() };
            // On wide data, the second half of a greedy path can interpolate any response.
            let is_informative = column_count < dimensions || 2 * rank <= dimensions;
            if is_informative && bic < min_bic {
                min_bic = bic;
                // A constant response has nothing to explain, so any tiny floor is valid.
                presolve.loss_floor = if loss_floor < 1.0 { loss_floor } else { 1e-100 };
                // Rounding moves RSS by twice its product with the residuals, a sum of n random
                // terms. Typical rounding is some fifty times below the bound ν.
                presolve.tie_tolerance = (0.2 * (loss_floor / rss / n).sqrt())
                    .clamp(MIN_TIE_TOLERANCE, MAX_TIE_TOLERANCE);
            }
            // The best of m columns of noise lowers n ln RSS by about 2 ln m.
            if n * (previous_rss / rss).ln() > 3.0 * (column_count as f64).ln() && rss > loss_floor
            {
                last_significant_step = rank;
            }
            previous_rss = rss;
            if max_steps.is_some_and(|max| rank >= max || rank > last_significant_step + 5) {
                break;
            }
            let entered =
                (rank < dimensions).then(|| fit.add_best_column(&mut is_candidate)).flatten();
            let Some(column) = entered else {
                if max_steps.is_none() {
                    if min_bic == f64::MIN && rank < dimensions {
                        presolve.loss_floor =
                            presolve.loss_floor.max(fit.estimate_substitute_loss_floor());
                    }
                    presolve.max_column_count = column_count - fit.count_certain_dependencies();
                    presolve.full_model = Some((rank, rss));
                }
                break;
            };
            presolve.entry_order[column] = rank;
        }
        Ok(presolve)
    }
}
