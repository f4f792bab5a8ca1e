//! Exact searches that enumerate subsets: the textbook methods, and the bounded enumeration for
//! held-out errors and several responses, where the bounds of the branch and bound do not apply.

mod enumeration;
mod gram_schmidt;
mod lamotte_hocking;
mod sweep;

pub(super) use enumeration::{EnumerationMode, enumerate_subsets};
pub(super) use lamotte_hocking::search_lamotte_hocking;
