//! Runs a short computation inline, on the calling thread, and a longer one under supervision.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use optreg_core::design::DesignArrays;
use optreg_core::execution::ExecutionContext;
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::convert::PyDesignArrays;
use crate::supervised::{run_supervised, to_exception};

/// A job of at most this many multiplications is too short to need a check for Ctrl-C.
const MAX_INLINE_OPERATIONS: usize = 5_000_000;
/// rayon never frees a pool of the calling thread, so at most this many threads get one.
const MAX_POOL_COUNT: usize = 64;
static POOL_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The calling thread as a single-threaded pool. Without it, the core's parallel loops would
    /// start rayon's global pool, which hangs after a fork.
    static CALLER_POOL: Option<ThreadPool> = (POOL_COUNT.fetch_add(1, Relaxed) < MAX_POOL_COUNT)
        .then(|| ThreadPoolBuilder::new().num_threads(1).use_current_thread().build().ok())
        .flatten();
}

/// Starting a thread, as [`run_supervised`] does, takes longer than a small fit.
pub fn should_run_inline(thread_count: usize, operation_count: usize) -> bool {
    thread_count <= 1
        && operation_count <= MAX_INLINE_OPERATIONS
        && CALLER_POOL.with(Option::is_some)
}

/// Runs `job` without the GIL. `operation_count` estimates its multiplications.
pub fn run_job<T: Send>(
    py: Python<'_>,
    thread_count: usize,
    operation_count: usize,
    job: impl FnOnce(&ExecutionContext) -> optreg_core::Result<T> + Send,
) -> PyResult<T> {
    if should_run_inline(thread_count, operation_count) {
        return py.detach(|| job(&ExecutionContext::new(None))).map_err(to_exception);
    }
    run_supervised(py, thread_count, job)
}

impl PyDesignArrays<'_> {
    /// For a job that costs about as much as a factorization of the design.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        thread_count: usize,
        job: impl FnOnce(&DesignArrays, &ExecutionContext) -> optreg_core::Result<T> + Send,
    ) -> PyResult<T> {
        let design = self.borrow()?;
        let operation_count =
            design.row_count().saturating_mul((design.columns.len() + 1).saturating_pow(2));
        run_job(py, thread_count, operation_count, |execution| job(&design, execution))
    }
}
