//! The quantile sketch, as `_sketch.py` uses it. That file gives arrays their types.

use std::sync::OnceLock;

use allhands::sketch::{self, Batch, ColumnKind};
use numpy::ndarray::Array2;
use numpy::{
    IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2, PyUntypedArrayMethods,
};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::arguments;
use crate::errors::OrRaise;
use crate::handle::Handle;

type Floats<'py> = PyReadonlyArray1<'py, f32>;

#[derive(FromPyObject)]
enum Rows<'py> {
    Dense(PyReadonlyArray2<'py, f32>),
    Sparse(PyReadonlyArray1<'py, usize>, PyReadonlyArray1<'py, u32>, Floats<'py>),
}

#[pyclass(frozen, module = "allhands._native")]
pub struct Sketch(Mutex<sketch::Sketch>);

impl Sketch {
    /// The caller must not hold the GIL, as another thread may be at work for long.
    fn with<T>(&self, work: impl FnOnce(&mut sketch::Sketch) -> T) -> T {
        // A forked child inherits rayon's pool without its threads, and would wait for them.
        static POOL_OWNER: OnceLock<u32> = OnceLock::new();
        let sketch = &mut *self.0.lock();
        if *POOL_OWNER.get_or_init(std::process::id) != std::process::id() {
            *sketch = std::mem::replace(sketch, sketch::Sketch::new([], 2)).threads(1);
        }
        work(sketch)
    }
}

#[pymethods]
impl Sketch {
    #[new]
    fn new(is_categorical: Vec<bool>, bins: usize, threads: Option<usize>) -> Self {
        let kind = |is| if is { ColumnKind::Categorical } else { ColumnKind::Numeric };
        let sketch = sketch::Sketch::new(is_categorical.into_iter().map(kind), bins);
        Self(Mutex::new(threads.into_iter().fold(sketch, sketch::Sketch::threads)))
    }

    fn push(
        &self,
        py: Python<'_>,
        rows: Rows<'_>,
        weights: Option<Floats<'_>>,
        hessians: Option<Floats<'_>>,
    ) -> PyResult<()> {
        let mut batch = match &rows {
            Rows::Dense(rows) => Batch::dense(rows.as_slice()?, rows.shape()[1]),
            Rows::Sparse(pointers, columns, values) => {
                Batch::sparse_rows(pointers.as_slice()?, columns.as_slice()?, values.as_slice()?)
            }
        };
        if let Some(weights) = &weights {
            batch = batch.weights(weights.as_slice()?);
        }
        if let Some(hessians) = &hessians {
            batch = batch.hessians(hessians.as_slice()?);
        }

        py.detach(|| self.with(|sketch| sketch.push(batch)));
        Ok(())
    }

    fn fault(&self, py: Python<'_>) -> Option<String> {
        py.detach(|| self.with(|sketch| sketch.fault().map(str::to_owned)))
    }

    fn quantiles(&self, handle: &Handle, split: &Bound<'_, PyAny>) -> PyResult<Quantiles> {
        let call = handle.call(split.py(), "quantiles")?;
        let split = call.accept(arguments::split(split))?;
        let quantiles = call.run(|comm| {
            self.with(|sketch| comm.block_on(async |comm| sketch.quantiles(&comm, split).await))
        });
        quantiles.map(Quantiles)
    }

    /// Alone, every split is the same, but a wrong one is still refused.
    fn local_quantiles(&self, py: Python<'_>, split: &Bound<'_, PyAny>) -> PyResult<Quantiles> {
        arguments::split(split).or_raise(py)?;
        py.detach(|| self.with(|sketch| sketch.local_quantiles())).map(Quantiles).or_raise(py)
    }

    fn to_bytes(&self, py: Python<'_>) -> Vec<u8> {
        py.detach(|| self.0.lock().to_bytes())
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, stored: &[u8]) -> PyResult<Self> {
        sketch::Sketch::from_bytes(stored).map(|sketch| Self(sketch.into())).or_raise(py)
    }
}

#[pyclass(frozen, module = "allhands._native")]
pub struct Quantiles(sketch::Quantiles);

#[pymethods]
impl Quantiles {
    fn quantile(&self, column: usize, fraction: f64) -> Option<f32> {
        self.0.quantile(column, fraction)
    }

    fn weight_below(&self, column: usize, value: f32) -> Option<f64> {
        self.0.weight_below(column, value)
    }

    fn cuts(&self) -> Cuts {
        Cuts(self.0.cuts())
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, stored: &[u8]) -> PyResult<Self> {
        sketch::Quantiles::from_bytes(stored).map(Self).or_raise(py)
    }
}

#[pyclass(frozen, eq, module = "allhands._native")]
#[derive(PartialEq)]
pub struct Cuts(sketch::Cuts);

#[pymethods]
impl Cuts {
    #[staticmethod]
    fn from_json(py: Python<'_>, text: &str) -> PyResult<Self> {
        let cuts = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        cuts.map(Self).map_err(|error| format!("cannot read the cuts: {error}")).or_raise(py)
    }

    fn to_json(&self) -> String {
        serde_json::to_string(&self.0).expect("cuts are finite numbers")
    }

    fn pointers(&self) -> Vec<usize> {
        self.0.pointers().to_vec()
    }

    fn values<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f32>> {
        PyArray1::from_slice(py, self.0.values())
    }

    fn min_values<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f32>> {
        PyArray1::from_slice(py, self.0.min_values())
    }

    fn bin<'py>(&self, rows: PyReadonlyArray2<'py, f32>) -> PyResult<Bound<'py, PyArray2<i32>>> {
        let (py, rows, columns) = (rows.py(), rows.as_array(), self.0.kinds().len());
        if rows.ncols() != columns {
            let text = format!("the rows have {} columns, but the cuts {columns}", rows.ncols());
            return Err(text).or_raise(py);
        }
        let bin =
            |(row, column)| self.0.bin(column, rows[(row, column)]).map_or(-1, |bin| bin as i32);
        Ok(py.detach(|| Array2::from_shape_fn(rows.dim(), bin)).into_pyarray(py))
    }

    fn gather(&self, py: Python<'_>, handle: &Handle) -> PyResult<Self> {
        let call = handle.call(py, "gather")?;
        call.run(|comm| comm.block_on(async |comm| self.0.gather(&comm).await)).map(Self)
    }
}
