//! Keeps a forked child from using or dropping values that depend on its parent's threads.

use std::sync::atomic::{AtomicU32, Ordering};

use allhands::ErrorKind;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::exception;

/// This process's id. It is cached because asking the kernel would take a third of a small call's time.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// Must be called in every forked child.
#[pyfunction]
pub fn note_process() -> u32 {
    let process = std::process::id();
    if PROCESS.swap(process, Ordering::Relaxed) != process {
        crate::claim::forget_all();
    }
    process
}

/// A value that a forked child never uses and never drops. The child has a copy of the value, but none
/// of the value's threads, and it shares the value's sockets and rings with the parent.
pub struct ForkGuard<T: Send> {
    value: Mutex<Option<T>>,
    process: u32,
}

impl<T: Send> ForkGuard<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(Some(value)), process: note_process() }
    }

    pub fn is_inherited(&self) -> bool {
        self.process != PROCESS.load(Ordering::Relaxed)
    }

    /// Raises an error in a forked child.
    #[inline]
    pub fn check_ours(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_inherited() { Err(refusal(py, self.process)) } else { Ok(()) }
    }

    /// A clone of the value, unless it has been taken.
    #[inline(always)]
    pub fn get(&self, py: Python<'_>) -> PyResult<Option<T>>
    where
        T: Clone,
    {
        self.check_ours(py).map(|()| self.value.lock().clone())
    }

    /// As [`get`](Self::get), except that a forked child gets `None` and not an error.
    pub fn get_if_ours(&self) -> Option<T>
    where
        T: Clone,
    {
        if self.is_inherited() { None } else { self.value.lock().clone() }
    }

    pub fn take(&self) -> Option<T> {
        if self.is_inherited() { None } else { self.value.lock().take() }
    }
}

#[cold]
fn refusal(py: Python<'_>, parent: u32) -> PyErr {
    let text = format!(
        "this handle belongs to process {parent}, and cannot be used in a forked child; \
         a child must join a group of its own"
    );
    exception(py, ErrorKind::Unsupported, &text, &[])
}

impl<T: Send> Drop for ForkGuard<T> {
    fn drop(&mut self) {
        match self.value.get_mut().take() {
            // In a forked child, Python drops the other threads' objects before it calls
            // `note_process`. So the cached id may be stale here, and we ask the kernel.
            value if self.process != std::process::id() => std::mem::forget(value),
            // Dropping the value blocks while it says goodbye, so we release the GIL for other threads.
            Some(value) => drop(Python::try_attach(|py| py.detach(|| drop(value)))),
            None => {}
        }
    }
}
