//! Synchronization helpers for the threads of a search.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic elsewhere ends the search anyway, so a poisoned lock is ignored.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Objects that are reused from task to task, which avoids reallocating their buffers.
pub(super) struct ObjectPool<T>(Mutex<Vec<T>>);

impl<T> ObjectPool<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// Runs `task` on a pooled object, or on a new one from `create` if none is available.
    pub fn with_object<R>(&self, create: impl FnOnce() -> T, task: impl FnOnce(&mut T) -> R) -> R {
        let pooled = lock(&self.0).pop();
        let mut object = pooled.unwrap_or_else(create);
        let result = task(&mut object);
        lock(&self.0).push(object);
        result
    }
}
