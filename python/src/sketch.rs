//! The quantile sketch, as `_sketch.py` uses it. That file converts arrays to the types that are taken here.

use std::sync::OnceLock;

use allhands::sketch::{self, Array, Batch, ColumnKind};
use numpy::ndarray::Array2;
use numpy::{
    Element, IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2,
    PyUntypedArrayMethods,
};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::arguments;
use crate::errors::OrRaise;
use crate::handle::Handle;

type Floats<'py> = PyReadonlyArray1<'py, f32>;

type Pointers<'py> = PyReadonlyArray1<'py, usize>;

#[derive(FromPyObject)]
enum Rows<'py> {
    Dense(PyReadonlyArray2<'py, f32>),
    DenseF64(PyReadonlyArray2<'py, f64>),
    Sparse(Pointers<'py>, PyReadonlyArray1<'py, u32>, Floats<'py>),
    SparseF64(Pointers<'py>, PyReadonlyArray1<'py, u32>, PyReadonlyArray1<'py, f64>),
    Frame(Frame<'py>),
}

/// Each column's name and values, as `_frames.py` gives them.
#[derive(FromPyObject)]
struct Frame<'py>(Vec<(Option<String>, Column<'py>)>);

#[derive(FromPyObject)]
enum Column<'py> {
    F32(Floats<'py>),
    F64(PyReadonlyArray1<'py, f64>),
    Text(PyReadonlyArray1<'py, i32>, Vec<String>),
    /// The ticks, the ticks in a second, the nulls, and whether these are durations.
    Times(PyReadonlyArray1<'py, i64>, u64, PyReadonlyArray1<'py, bool>, bool),
}

impl Frame<'_> {
    fn with_arrays<T>(&self, work: impl FnOnce(&[Array<'_>]) -> T) -> PyResult<T> {
        let labels = Vec::from_iter(self.0.iter().map(|(_, column)| match column {
            Column::Text(_, labels) => labels.iter().map(String::as_str).collect(),
            _ => Vec::new(),
        }));
        let mut arrays = Vec::new();
        for ((name, column), labels) in self.0.iter().zip(&labels) {
            let array = match column {
                Column::F32(values) => Array::f32(values.as_slice()?),
                Column::F64(values) => Array::f64(values.as_slice()?),
                Column::Text(indices, _) => Array::text(indices.as_slice()?, labels),
                Column::Times(ticks, per_second, nulls, is_duration) => {
                    let new = if *is_duration { Array::durations } else { Array::times };
                    new(ticks.as_slice()?, *per_second).nulls(nulls.as_slice()?)
                }
            };
            arrays.push(name.as_deref().into_iter().fold(array, Array::named));
        }
        Ok(work(&arrays))
    }
}

#[pyclass(frozen, module = "allhands._native")]
pub struct Sketch(Mutex<sketch::Sketch>);

impl Sketch {
    /// The caller must not hold the GIL, since another thread may hold the sketch's lock for a long time.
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
    fn new(
        is_categorical: Vec<bool>,
        names: Option<Vec<String>>,
        bins: usize,
        threads: Option<usize>,
    ) -> Self {
        let kind = |is| if is { ColumnKind::Categorical } else { ColumnKind::Numeric };
        let sketch = sketch::Sketch::new(is_categorical.into_iter().map(kind), bins);
        let sketch = names.into_iter().fold(sketch, sketch::Sketch::names);
        Self(Mutex::new(threads.into_iter().fold(sketch, sketch::Sketch::threads)))
    }

    fn push(
        &self,
        py: Python<'_>,
        rows: Rows<'_>,
        weights: Option<Floats<'_>>,
        hessians: Option<Floats<'_>>,
    ) -> PyResult<()> {
        let weights = weights.as_ref().map(|it| it.as_slice()).transpose()?;
        let hessians = hessians.as_ref().map(|it| it.as_slice()).transpose()?;
        let push = |batch: Batch<'_>| {
            let batch = weights.into_iter().fold(batch, Batch::weights);
            let batch = hessians.into_iter().fold(batch, Batch::hessians);
            py.detach(|| self.with(|sketch| sketch.push(batch)));
        };
        match &rows {
            Rows::Dense(rows) => push(Batch::dense(rows.as_slice()?, rows.shape()[1])),
            Rows::DenseF64(rows) => push(Batch::dense_f64(rows.as_slice()?, rows.shape()[1])),
            Rows::Sparse(pointers, columns, values) => {
                let (pointers, columns) = (pointers.as_slice()?, columns.as_slice()?);
                push(Batch::sparse_rows(pointers, columns, values.as_slice()?));
            }
            Rows::SparseF64(pointers, columns, values) => {
                let (pointers, columns) = (pointers.as_slice()?, columns.as_slice()?);
                push(Batch::sparse_rows_f64(pointers, columns, values.as_slice()?));
            }
            Rows::Frame(frame) => frame.with_arrays(|arrays| push(Batch::columns(arrays)))?,
        }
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

    /// Without a group, every split gives the same result. An invalid split is still refused.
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
    fn names(&self) -> Option<Vec<String>> {
        self.0.names().map(<[_]>::to_vec)
    }

    fn kind(&self, column: usize) -> Option<String> {
        self.0.kind(column).map(|kind| format!("{kind:?}"))
    }

    fn count(&self, column: usize) -> Option<u64> {
        self.0.count(column)
    }

    fn missing(&self, column: usize) -> Option<u64> {
        self.0.missing(column)
    }

    fn mean(&self, column: usize) -> Option<f64> {
        self.0.mean(column)
    }

    fn deviation(&self, column: usize) -> Option<f64> {
        self.0.deviation(column)
    }

    fn quantile(&self, column: usize, fraction: f64) -> Option<f64> {
        self.0.quantile_f64(column, fraction)
    }

    fn weight_below(&self, column: usize, value: f64) -> Option<f64> {
        self.0.weight_below_f64(column, value)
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

#[pyclass(frozen, module = "allhands._native")]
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

    fn values<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f64>> {
        PyArray1::from_slice(py, self.0.values_f64())
    }

    fn min_values<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f64>> {
        PyArray1::from_slice(py, self.0.min_values_f64())
    }

    fn is_wide(&self) -> bool {
        (0..self.0.kinds().len()).any(|column| self.0.is_wide(column))
    }

    fn kinds(&self) -> Vec<String> {
        self.0.kinds().iter().map(|kind| format!("{kind:?}")).collect()
    }

    fn names(&self) -> Option<Vec<&str>> {
        (0..self.0.kinds().len()).map(|column| self.0.name(column)).collect()
    }

    fn categories(&self, column: usize) -> Option<Vec<String>> {
        self.0.categories(column).map(<[_]>::to_vec)
    }

    fn bin<'py>(&self, py: Python<'py>, rows: Rows<'py>) -> PyResult<Bound<'py, PyArray2<i32>>> {
        let bins = match rows {
            Rows::Dense(rows) => self.bin_dense(rows, sketch::Cuts::bin)?,
            Rows::DenseF64(rows) => self.bin_dense(rows, sketch::Cuts::bin_f64)?,
            Rows::Frame(frame) => {
                let columns = frame.with_arrays(|it| py.detach(|| self.0.bin_columns(it)))?;
                let columns = columns.or_raise(py)?;
                let shape = (columns.first().map_or(0, Vec::len), columns.len());
                let bin = |(row, column): (usize, usize)| columns[column][row];
                py.detach(|| Array2::from_shape_fn(shape, |at| bin(at).map_or(-1, |it| it as i32)))
            }
            _ => return Err("only dense rows can be binned".to_owned()).or_raise(py),
        };
        Ok(bins.into_pyarray(py))
    }

    fn gather(&self, py: Python<'_>, handle: &Handle) -> PyResult<Self> {
        let call = handle.call(py, "gather")?;
        call.run(|comm| comm.block_on(async |comm| self.0.gather(&comm).await)).map(Self)
    }
}

impl Cuts {
    fn bin_dense<T: Element + Copy>(
        &self,
        rows: PyReadonlyArray2<'_, T>,
        bin: impl Fn(&sketch::Cuts, usize, T) -> Option<usize> + Sync,
    ) -> PyResult<Array2<i32>> {
        let (py, rows, columns) = (rows.py(), rows.as_array(), self.0.kinds().len());
        if rows.ncols() != columns {
            let text = format!("the rows have {} columns, but the cuts {columns}", rows.ncols());
            return Err(text).or_raise(py);
        }
        let bin =
            |(row, column)| bin(&self.0, column, rows[(row, column)]).map_or(-1, |bin| bin as i32);
        Ok(py.detach(|| Array2::from_shape_fn(rows.dim(), bin)))
    }
}
