//! `optreg._core`: converts arrays, releases the GIL and maps errors. It holds no logic.
//!
//! The structs that derive `FromPyObject` read Python attributes by their field names, and those
//! that derive `IntoPyObject` become dicts with those keys. `python/optreg/_core.pyi` declares
//! both.

mod columns;
mod convert;
mod estimators;
mod inline;
mod least_squares;
mod search;
mod series;
mod simulation;
mod supervised;

#[pyo3::pymodule]
mod _core {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::columns::copy_columns;
    #[pymodule_export]
    use crate::estimators::{
        compute_linear_predictor, compute_ridge_press, compute_squared_norms,
        factor_score_covariance, fit_robust, reduce_rows,
    };
    #[pymodule_export]
    use crate::least_squares::{
        compute_criteria, compute_leverages, compute_loo_residuals, compute_subset_press,
        find_dependencies, fit_least_squares,
    };
    #[pymodule_export]
    use crate::search::search_subsets;
    #[pymodule_export]
    use crate::series::{
        compute_partial_autocorrelations, compute_rank_scores, compute_split_moments,
        fit_step_regressions, summarize_likelihood_profiles,
    };
    #[pymodule_export]
    use crate::simulation::{interpolate_linear, sample_subset_sums};
    #[pymodule_export]
    use crate::supervised::{AliasedColumnError, UndefinedVarianceError};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("INSTRUCTION_SET", optreg_core::simd::instruction_set())?;
        module.add("INSTRUCTION_SETS", optreg_core::simd::list_instruction_sets())
    }
}
