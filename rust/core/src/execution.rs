//! Execution of long computations: worker threads, time limits, progress and interruption.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use crate::{Error, Result};

const REPORT_INTERVAL: Duration = Duration::from_millis(50);

/// A snapshot of a running computation.
#[derive(Debug, Clone, Copy)]
pub struct Progress {
    pub elapsed: Duration,
    pub evaluated: u64,
    /// The best value of the criterion so far; NaN before there is one.
    pub best_value: f64,
}

/// The state that a computation shares with the thread that supervises it.
pub struct ExecutionContext {
    start_time: Instant,
    time_limit: Option<Duration>,
    is_interrupted: AtomicBool,
    should_stop: AtomicBool,
    evaluated: AtomicU64,
    best_value: AtomicU64,
}

impl ExecutionContext {
    pub fn new(time_limit: Option<Duration>) -> Self {
        Self {
            start_time: Instant::now(),
            time_limit,
            is_interrupted: AtomicBool::new(false),
            should_stop: AtomicBool::new(time_limit == Some(Duration::ZERO)),
            evaluated: AtomicU64::new(0),
            best_value: AtomicU64::new(f64::NAN.to_bits()),
        }
    }

    /// Runs `job` on `thread_count` workers while this thread calls `should_continue` every
    /// `REPORT_INTERVAL`. A return value of false interrupts the job.
    ///
    /// The pool lives for one call, because rayon's global pool hangs in a forked process.
    pub fn supervise<T: Send>(
        &self,
        thread_count: usize,
        job: impl FnOnce() -> Result<T> + Send,
        mut should_continue: impl FnMut(Progress) -> bool,
    ) -> Result<T> {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(thread_count.max(1))
            .build()
            .map_err(|error| Error::Threads(error.to_string()))?;
        let (sender, receiver) = channel();
        pool.in_place_scope(|scope| {
            scope.spawn(move |_| drop(sender.send(job())));
            loop {
                match receiver.recv_timeout(self.time_to_next_report()) {
                    Ok(result) => return result,
                    // The job panicked, and leaving the scope propagates the panic.
                    Err(RecvTimeoutError::Disconnected) => return Err(Error::Interrupted),
                    Err(RecvTimeoutError::Timeout) => {}
                }
                if self.has_exceeded_time_limit(Duration::ZERO) {
                    self.should_stop.store(true, Relaxed);
                }
                if !self.is_interrupted() && !should_continue(self.progress()) {
                    self.is_interrupted.store(true, Relaxed);
                    self.should_stop.store(true, Relaxed);
                }
            }
        })
    }

    fn time_to_next_report(&self) -> Duration {
        match self.time_limit {
            Some(limit) if !self.should_stop() => {
                REPORT_INTERVAL.min(limit.saturating_sub(self.start_time.elapsed()))
            }
            _ => REPORT_INTERVAL,
        }
    }

    pub fn progress(&self) -> Progress {
        Progress {
            elapsed: self.start_time.elapsed(),
            evaluated: self.evaluated.load(Relaxed),
            best_value: f64::from_bits(self.best_value.load(Relaxed)),
        }
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Relaxed)
    }

    /// Returns [`Error::Interrupted`] after an interrupt. For work that has no partial result.
    pub(crate) fn check_interrupt(&self) -> Result<()> {
        if self.is_interrupted() { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// Whether the computation was interrupted or reached its time limit. Cheap enough for inner
    /// loops.
    pub(crate) fn should_stop(&self) -> bool {
        self.should_stop.load(Relaxed)
    }

    /// Whether the time limit passed more than `grace_period` ago.
    pub(crate) fn has_exceeded_time_limit(&self, grace_period: Duration) -> bool {
        self.time_limit
            .is_some_and(|limit| self.start_time.elapsed() >= limit.saturating_add(grace_period))
    }

    pub(crate) fn add_evaluated(&self, model_count: u64) {
        self.evaluated.fetch_add(model_count, Relaxed);
    }

    pub(crate) fn set_evaluated(&self, model_count: u64) {
        self.evaluated.store(model_count, Relaxed);
    }

    pub(crate) fn report_best(&self, value: f64) {
        self.best_value.store(value.to_bits(), Relaxed);
    }
}
