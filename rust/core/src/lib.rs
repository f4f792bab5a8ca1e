//! The numerical core of optreg: estimators, quality criteria and subset searches.
//!
//! The core sees numbers only. A *term* is a block of columns; names stay with the caller. Every
//! fit and search takes [`design::DesignArrays`] and an [`execution::ExecutionContext`]. The module
//! [`search`] explains the path from a request down to the bounds.
//!
//! Throughout, the *variables* are the columns followed by the response, a *norm* is a Euclidean
//! norm, and a *slope* is a coefficient other than the intercept.

#[macro_use]
pub mod simd;

pub mod criteria;
pub mod dependencies;
pub mod design;
mod error;
pub mod estimators;
pub mod execution;
pub mod gather;
mod linalg;
pub mod search;
pub mod series;
pub mod simulation;
pub mod subset_qr;

pub use error::{Error, Result};
