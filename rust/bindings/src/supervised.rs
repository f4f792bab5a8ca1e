//! Runs a computation on worker threads without the GIL, while the calling thread handles signals.

use optreg_core::Error;
use optreg_core::execution::ExecutionContext;
use pyo3::create_exception;
use pyo3::exceptions::{PyKeyboardInterrupt, PyOSError, PyValueError};
use pyo3::prelude::*;

create_exception!(
    optreg._core,
    AliasedColumnError,
    PyValueError,
    "Its argument is the dependent column."
);
create_exception!(optreg._core, UndefinedVarianceError, PyValueError, "Cp has no error variance.");

pub fn to_exception(error: Error) -> PyErr {
    match error {
        Error::Aliased { column } => AliasedColumnError::new_err(column),
        Error::UndefinedVariance => UndefinedVarianceError::new_err(error.to_string()),
        Error::Invalid(message) => PyValueError::new_err(message),
        Error::Interrupted => PyKeyboardInterrupt::new_err(()),
        Error::Threads(_) => PyOSError::new_err(error.to_string()),
    }
}

/// For a job that has a result even when interrupted. Also returns the exception, raised by a
/// signal handler or by `callback`, that interrupted it.
pub fn run_interruptible<T: Send>(
    py: Python<'_>,
    execution: &ExecutionContext,
    thread_count: usize,
    callback: Option<Py<PyAny>>,
    job: impl FnOnce() -> optreg_core::Result<T> + Send,
) -> PyResult<(T, Option<PyErr>)> {
    let mut interruption = None;
    let result = py.detach(|| {
        execution.supervise(thread_count, job, |progress| {
            let poll = |py: Python<'_>| {
                py.check_signals()?;
                let state =
                    (progress.elapsed.as_secs_f64(), progress.evaluated, progress.best_value);
                callback.as_ref().map_or(Ok(()), |callback| callback.call1(py, state).map(drop))
            };
            interruption = Python::attach(poll).err();
            interruption.is_none()
        })
    });
    match result {
        Ok(value) => Ok((value, interruption)),
        Err(error) => Err(interruption.unwrap_or_else(|| to_exception(error))),
    }
}

/// For a job without a partial result: an interruption raises its exception.
pub fn run_supervised<T: Send>(
    py: Python<'_>,
    thread_count: usize,
    job: impl FnOnce(&ExecutionContext) -> optreg_core::Result<T> + Send,
) -> PyResult<T> {
    let execution = ExecutionContext::new(None);
    let (value, interruption) =
        run_interruptible(py, &execution, thread_count, None, || job(&execution))?;
    interruption.map_or(Ok(value), Err)
}
