//! Views NumPy arrays and tensors as slices, and turns vectors into NumPy arrays, both without a copy.
//!
//! We check that no call uses an array while another call writes to it. We cannot check other code. As
//! with NumPy's own functions that release the GIL, the caller must ensure that nothing writes to an
//! array, reshapes it in place or frees its memory by force while a call is using it.
#![allow(unsafe_code)]

mod adapt;
mod lent;
mod tensor;

use std::ptr::NonNull;

use allhands::binding::{ElementType, Outcome};
use bytemuck::{Pod, cast_vec};
use numpy::npyffi::{NPY_ARRAY_WRITEABLE, PyArrayObject_fields};
use numpy::{
    IntoPyArray, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

pub use self::adapt::{CopiedOutput, view};
pub use self::lent::Lent;
use crate::claim::Claim;

const READ_ONLY: &str = "read-only, but this call writes to it";
const IN_USE: &str = "the array shares memory with another array of this call or of an unfinished \
                      call, and one of the two would be written to";

/// Evaluates `$body` with `$T` as the type that an [`ElementType`] stands for.
macro_rules! with_type {
    ($number:expr, $T:ident => $body:expr) => {
        with_type!(
            $number, $T => $body;
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64,
            F16 half::f16, Bf16 half::bf16, F32 f32, F64 f64
        )
    };
    ($number:expr, $T:ident => $body:expr; $($variant:ident $type:ty),*) => {
        match $number {$(
            allhands::binding::ElementType::$variant => {
                type $T = $type;
                $body
            }
        )*}
    };
}
pub(crate) use with_type;

/// What an array's numbers stand for.
#[derive(Clone, Copy, PartialEq)]
pub enum Meaning {
    Real,
    Boolean,
    /// Each item is two numbers.
    Complex,
}

/// An array that has passed the checks for a call. This keeps the array's memory alive.
pub struct Array {
    _claim: Option<Claim>,
    owner: Py<PyAny>,
    memory: NonNull<[u8]>,
    is_output: bool,
    pub copied: Option<Box<CopiedOutput>>,
    pub number: ElementType,
    pub meaning: Meaning,
    /// The length of the first axis.
    pub rows: usize,
    /// The count of numbers in one row, which is one step along the first axis.
    pub row_len: usize,
}

// SAFETY: the pointer stands for plain numbers, which belong to no thread.
unsafe impl Send for Array {}
// SAFETY: a shared reference can only read the numbers.
unsafe impl Sync for Array {}

impl Array {
    /// Takes an array that a call only reads.
    pub fn input(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        Self::new(object, false)
    }

    /// Takes an array that a call writes to.
    pub fn output(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        Self::new(object, true)
    }

    /// Fails unless this output has as many numbers as `input`. The two must have the same dtype.
    #[inline]
    pub fn check_as_long_as(&self, input: &Self) -> Result<(), String> {
        let [room, len] = [self, input].map(|it| it.rows * it.row_len);
        if room == len { Ok(()) } else { Err(format!("the output has {room} elements, not {len}")) }
    }

    #[cold]
    pub fn dtype_name(&self, py: Python<'_>) -> String {
        self.owner.bind(py).getattr("dtype").map(|it| it.to_string()).unwrap_or_default()
    }

    pub fn new(object: &Bound<'_, PyAny>, is_output: bool) -> Result<Self, String> {
        if object.cast::<PyUntypedArray>().is_ok_and(|it| !it.is_aligned()) {
            return Err("the array is not aligned in memory; a copy of it would be".to_owned());
        }
        Self::at_any_address(object, is_output)
    }

    /// As [`new`](Self::new), for an array that will only be viewed as bytes.
    pub fn at_any_address(object: &Bound<'_, PyAny>, is_output: bool) -> Result<Self, String> {
        let array = object.cast::<PyUntypedArray>().map_err(|_| {
            let name = object.get_type().name().map(|name| name.to_string()).unwrap_or_default();
            format!("a NumPy array is needed, not {name}")
        })?;
        let fault = if !array.is_c_contiguous() {
            "not C-contiguous; numpy.ascontiguousarray makes a copy that is"
        } else if !array.is_exact_instance_of::<PyUntypedArray>() && is_masked(array) {
            "masked, and its mask would be ignored; pass its filled() copy"
        } else {
            return Self::of_plain(array, is_output);
        };
        Err(format!("the array is {fault}"))
    }

    /// Takes an array that is known to be C-contiguous and not masked. Inlining this saves
    /// copying the result, which is a noticeable part of a small call.
    #[inline(always)]
    fn of_plain(array: &Bound<'_, PyUntypedArray>, is_output: bool) -> Result<Self, String> {
        let dtype = array.dtype();
        let itemsize = dtype.itemsize();
        let (number, meaning) = classify(&dtype, itemsize).ok_or_else(|| unsupported(&dtype))?;
        if is_output && !is_writeable(array) {
            return Err(format!("the array is {READ_ONLY}"));
        }
        let start = NonNull::new(fields(array).data.cast()).unwrap_or(NonNull::dangling());
        let (&rows, row_shape) = array.shape().split_first().unwrap_or((&1, &[]));
        let row_items: usize = row_shape.iter().product();
        let memory = NonNull::slice_from_raw_parts(start, rows * row_items * itemsize);
        let addresses = start.addr().get()..start.addr().get() + memory.len();
        let claim = || Claim::new(addresses, is_output).ok_or(IN_USE);
        Ok(Self {
            _claim: (!memory.is_empty()).then(claim).transpose()?,
            owner: array.clone().into_any().unbind(),
            memory,
            is_output,
            copied: None,
            number,
            meaning,
            rows,
            row_len: row_items * if meaning == Meaning::Complex { 2 } else { 1 },
        })
    }
}

impl<T: Pod> AsRef<[T]> for Array {
    fn as_ref(&self) -> &[T] {
        // SAFETY: these are the bytes of a contiguous array that `owner` keeps alive.
        let bytes = unsafe { self.memory.as_ref() };
        // An empty array may have any address.
        if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
    }
}

impl<T: Pod> AsMut<[T]> for Array {
    fn as_mut(&mut self) -> &mut [T] {
        assert!(self.is_output, "only outputs are written to");
        // SAFETY: as in `as_ref`. The array is writeable, and our claim keeps other calls from using
        // it.
        let bytes = unsafe { self.memory.as_mut() };
        if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
    }
}

fn fields<'a>(array: &'a Bound<'_, PyUntypedArray>) -> &'a PyArrayObject_fields {
    // SAFETY: `array` is a live array object, and this thread is attached to Python.
    unsafe { &(*array.as_array_ptr()).fields }
}

fn is_writeable(array: &Bound<'_, PyUntypedArray>) -> bool {
    fields(array).flags & NPY_ARRAY_WRITEABLE != 0
}

fn is_masked(array: &Bound<'_, PyAny>) -> bool {
    let class = array.py().import("numpy.ma").and_then(|module| module.getattr("MaskedArray"));
    class.and_then(|class| array.is_instance(&class)).unwrap_or(false)
}

#[cold]
fn unsupported(dtype: &Bound<'_, PyArrayDescr>) -> String {
    format!(
        "the dtype {dtype} is not supported; these are, in the machine's byte order: bool, \
         integers, float16 to float64, bfloat16, complex64 and complex128"
    )
}

fn classify(dtype: &Bound<'_, PyArrayDescr>, itemsize: usize) -> Option<(ElementType, Meaning)> {
    let number = match (dtype.kind(), itemsize) {
        _ if dtype.is_native_byteorder() == Some(false) => return None,
        (b'b', 1) => return Some((ElementType::U8, Meaning::Boolean)),
        (b'c', 8) => return Some((ElementType::F32, Meaning::Complex)),
        (b'c', 16) => return Some((ElementType::F64, Meaning::Complex)),
        (b'i', 1) => ElementType::I8,
        (b'i', 2) => ElementType::I16,
        (b'i', 4) => ElementType::I32,
        (b'i', 8) => ElementType::I64,
        (b'u', 1) => ElementType::U8,
        (b'u', 2) => ElementType::U16,
        (b'u', 4) => ElementType::U32,
        (b'u', 8) => ElementType::U64,
        (b'f', 2) => ElementType::F16,
        (b'f', 4) => ElementType::F32,
        (b'f', 8) => ElementType::F64,
        (b'V', 2) if is_bfloat16(dtype) => ElementType::Bf16,
        _ => return None,
    };
    Some((number, Meaning::Real))
}

/// NumPy has no bfloat16 type. The torch backend uses a record with one field named `bfloat16`, and the
/// `ml_dtypes` package uses a scalar type of that name.
fn is_bfloat16(dtype: &Bound<'_, PyArrayDescr>) -> bool {
    match dtype.names() {
        Some(names) => names == ["bfloat16"],
        None => dtype.typeobj().name().is_ok_and(|name| name == "bfloat16"),
    }
}

/// Returns `None` if the result is in the caller's own array, and otherwise the new array's bits and
/// the counts.
pub fn convert<T: Pod>(py: Python<'_>, outcome: Outcome<T>) -> PyResult<Py<PyAny>> {
    outcome.values.map(|values| (into_bits(py, values), outcome.counts)).into_py_any(py)
}

/// An array of unsigned integers with the bits of `values`, for Python to view as its own dtype.
pub fn into_bits<T: Pod>(py: Python<'_>, values: Vec<T>) -> Bound<'_, PyAny> {
    match size_of::<T>() {
        1 => cast_vec::<T, u8>(values).into_pyarray(py).into_any(),
        2 => cast_vec::<T, u16>(values).into_pyarray(py).into_any(),
        4 => cast_vec::<T, u32>(values).into_pyarray(py).into_any(),
        _ => cast_vec::<T, u64>(values).into_pyarray(py).into_any(),
    }
}
