//! Calls Python code from Rust, on a thread that may outlive the interpreter.
//!
//! Before 3.14, Python ends a daemon thread that asks for the GIL at exit by unwinding its stack. That
//! aborts the process if it reaches a `catch_unwind`. So we stop the thread where it is, as later
//! versions of Python do.
#![allow(unsafe_code)]

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

// pyo3 declares this function as never unwinding, so we need a declaration of our own.
unsafe extern "C-unwind" {
    fn PyObject_CallObject(callable: *mut PyObject, arguments: *mut PyObject) -> *mut PyObject;
}

struct ParkForEver;

impl Drop for ParkForEver {
    fn drop(&mut self) {
        loop {
            std::thread::park();
        }
    }
}

pub fn call<'py>(
    function: &Bound<'py, PyAny>,
    arguments: impl IntoPyObject<'py, Target = PyTuple, Output = Bound<'py, PyTuple>, Error = PyErr>,
) -> PyResult<Bound<'py, PyAny>> {
    let arguments = arguments.into_pyobject(function.py())?;
    let if_unwound = ParkForEver;
    // SAFETY: this thread is attached to Python and holds both objects, and the arguments are a tuple.
    let result = unsafe { PyObject_CallObject(function.as_ptr(), arguments.as_ptr()) };
    std::mem::forget(if_unwound);
    // SAFETY: `PyObject_CallObject` returns a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(function.py(), result) }
}
