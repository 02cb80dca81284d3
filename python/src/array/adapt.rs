//! Adapts the arrays that a call cannot use directly. It copies an array whose layout does not suit, and
//! makes a NumPy view of an object that is not a NumPy array.

use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyEllipsis, PyMemoryView};

use super::{Array, READ_ONLY, is_writeable};
use crate::callback;

type Object<'py> = Bound<'py, PyAny>;

/// An output array that a call cannot write to directly, and the copy that the call writes to instead.
pub struct CopiedOutput {
    original: Py<PyAny>,
    copy: Py<PyAny>,
}

impl CopiedOutput {
    /// Copies the result to the original array. The call must have ended.
    pub fn write_back(self, py: Python<'_>) -> PyResult<()> {
        let assign = self.original.bind(py).getattr("__setitem__")?;
        callback::call(&assign, (PyEllipsis::get(py), self.copy)).map(drop)
    }
}

impl Array {
    /// As [`new`](Self::new), for any object that [`view`] takes, in any layout. If the result has a
    /// [`copied`](Self::copied) output, the caller must write that back after the call.
    #[inline(always)]
    pub fn adapt(object: &Object<'_>, is_output: bool) -> Result<Self, String> {
        match object.cast_exact::<PyUntypedArray>() {
            Ok(array) if array.is_c_contiguous() && array.is_aligned() => {
                Self::of_plain(array, is_output)
            }
            _ => Self::of_other(object, is_output),
        }
    }

    fn of_other(object: &Object<'_>, is_output: bool) -> Result<Self, String> {
        match object.cast::<PyUntypedArray>() {
            Ok(array) if array.is_c_contiguous() && array.is_aligned() => {
                Self::new(object, is_output)
            }
            Ok(array) => Self::of_copy(array, is_output),
            Err(_) => Self::of_other(view(object, is_output)?.as_any(), is_output),
        }
    }

    fn of_copy(array: &Bound<'_, PyUntypedArray>, is_output: bool) -> Result<Self, String> {
        if is_output && !is_writeable(array) {
            return Err(format!("the array is {READ_ONLY}"));
        }
        let copy = array.getattr("copy").and_then(|copy| callback::call(&copy, ("C",)));
        let copy = copy.map_err(|error| format!("the array cannot be copied: {error}"))?;
        let (adapted, original) = (Self::new(&copy, is_output)?, array.clone().into_any().unbind());
        Ok(Self {
            copied: is_output.then(|| Box::new(CopiedOutput { original, copy: copy.unbind() })),
            ..adapted
        })
    }
}

/// A NumPy array on the memory of an object that has the buffer protocol or DLPack.
pub fn view<'py>(
    object: &Object<'py>,
    is_output: bool,
) -> Result<Bound<'py, PyUntypedArray>, String> {
    let py = object.py();
    let make = || {
        let numpy = py.import("numpy")?;
        let array = match PyMemoryView::from(object) {
            Ok(memory) => numpy.call_method1("asarray", (memory,))?,
            Err(_) if object.hasattr("__dlpack__")? => from_dlpack(&numpy, object, is_output)?,
            Err(error) if error.is_instance_of::<PyTypeError>(py) => return Ok(None),
            Err(error) => return Err(error),
        };
        Ok(Some(array.cast_into::<PyUntypedArray>()?))
    };
    let name = || object.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    make().map_err(|error| format!("this {} cannot be used as an array: {error}", name()))?.ok_or_else(|| {
        format!("a NumPy array is needed, not {}; an object with the buffer protocol or DLPack will do too", name())
    })
}

fn from_dlpack<'py>(
    numpy: &Bound<'py, PyModule>,
    object: &Object<'py>,
    is_output: bool,
) -> PyResult<Object<'py>> {
    let py = object.py();
    // PyTorch would export such a tensor's memory, which holds the opposite of its values.
    if object.hasattr("is_neg")? && object.call_method0("is_neg")?.is_truthy()? {
        return Err(PyTypeError::new_err("it is negated lazily; pass its resolve_neg()"));
    }
    if !is_output {
        return numpy.call_method1("from_dlpack", (object,));
    }
    // The object must not export a copy, because a result that was written to a copy would be lost.
    match numpy.call_method("from_dlpack", (object,), Some(&[("copy", false)].into_py_dict(py)?)) {
        Ok(array) if is_writeable(array.cast()?) => Ok(array),
        Err(error) if !error.is_instance_of::<PyTypeError>(py) => Err(error),
        _ => Err(PyTypeError::new_err(
            "writing through DLPack needs NumPy 2.2.5, and a writeable object with DLPack 1.0",
        )),
    }
}
