//! The estimators' passes over the rows. Python does the remaining work on small matrices.

pub mod least_squares;
pub mod projection;
pub mod ridge;
pub mod robust;
pub mod sandwich;
