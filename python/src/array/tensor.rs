//! A PyTorch tensor as an array, read through its Python attributes so that no build of PyTorch is linked.

use std::ptr::NonNull;

use allhands::binding::ElementType;
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::{Array, Meaning, with_type};
use crate::claim::Claim;

impl Array {
    /// Takes a tensor as an output directly, which saves the microseconds that a NumPy view of it
    /// takes. Returns `None` unless the object's class is exactly `torch.Tensor`, and it holds
    /// contiguous real numbers in host memory.
    pub fn of_tensor(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        match Self::read_tensor(tensor) {
            // A tensor of another layout, such as a sparse tensor, raises an exception when we query
            // it.
            Err(error) if error.is_instance_of::<PyException>(tensor.py()) => Ok(None),
            outcome => outcome,
        }
    }

    fn read_tensor(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = tensor.py();
        let (torch, dtype) = (Torch::get(py)?, tensor.getattr(intern!(py, "dtype"))?);
        let number = torch.dtypes.iter().find(|(known, _)| dtype.is(known));
        let Some(&(_, number)) = number.filter(|_| tensor.get_type().is(&torch.tensor)) else {
            return Ok(None);
        };
        let is_plain = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
            && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
        if !is_plain {
            return Ok(None);
        }
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
        let len: usize = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
        let size = with_type!(number, T => size_of::<T>());
        // The storage may be too short for the tensor. For example, FSDP frees the memory of tensors
        // that it still holds.
        let is_sound = len > 0
            && address.is_multiple_of(size)
            && offset * size + len <= storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        let start =
            NonNull::new(std::ptr::with_exposed_provenance_mut(address)).filter(|_| is_sound);
        Ok(start.and_then(|start| {
            Some(Self {
                _claim: Some(Claim::new(address..address + len, true)?),
                owner: storage.unbind(),
                memory: NonNull::slice_from_raw_parts(start, len),
                is_output: true,
                copied: None,
                number,
                meaning: Meaning::Real,
                rows: len / size,
                row_len: 1,
            })
        }))
    }
}

struct Torch {
    tensor: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, ElementType)>,
}

impl Torch {
    fn get(py: Python<'_>) -> PyResult<&'static Self> {
        use ElementType::*;
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let dtypes = [
                ("float32", F32),
                ("bfloat16", Bf16),
                ("float16", F16),
                ("float64", F64),
                ("int64", I64),
                ("int32", I32),
            ];
            let dtypes = dtypes.map(|(name, number)| Ok((torch.getattr(name)?.unbind(), number)));
            let dtypes = dtypes.into_iter().collect::<PyResult<_>>()?;
            Ok(Self { tensor: torch.getattr("Tensor")?.unbind(), dtypes })
        })
    }
}
