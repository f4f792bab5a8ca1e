//! Dense linear algebra on padded, aligned vectors.

mod basis;
mod double_double;
mod kernels;
mod matmul;
mod tsqr;
mod vectors;

pub(crate) use basis::{NEGLIGIBLE_NORM, OrthonormalBasis};
pub(crate) use double_double::DoubleDouble;
pub(crate) use kernels::{accumulate, add_multiple, add_squares, dot, scale, sum_weighted_vectors};
pub(crate) use matmul::{MATMUL_BLOCK_ROWS, PackedMatrix};
pub(crate) use tsqr::compute_r_factor;
pub(crate) use vectors::{VectorSlice, Vectors};
