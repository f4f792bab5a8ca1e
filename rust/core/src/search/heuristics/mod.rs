//! Heuristic searches, which move from one model to a neighbouring one. They are fast, but give no
//! proof of optimality.

mod forward_and_swap;
mod iterated_local_search;
mod local_search;
mod random_search;
mod stepwise;

pub(super) use forward_and_swap::run_forward_and_swap;
pub(super) use iterated_local_search::run_iterated_local_search;
pub(super) use random_search::{search_with_adaptation, search_with_return};
pub(super) use stepwise::{run_forward_order, run_stepwise};
