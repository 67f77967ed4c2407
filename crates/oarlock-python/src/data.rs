//! Sample order and tables, for the SDK.

use std::io;
use std::path::PathBuf;

use oarlock_data::table::{self, Given, Kind};
use oarlock_data::{Batches, Order};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

use crate::blobs::slices;

/// One rank's part of one epoch.
#[pyclass(frozen)]
pub(crate) struct Epoch {
    order: Order,
    batches: Batches,
    rank: u64,
}

#[pymethods]
impl Epoch {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by name")]
    fn new(
        len: u64,
        size: u64,
        ranks: u64,
        rank: u64,
        drop_last: bool,
        shuffle: bool,
        seed: u64,
        epoch: u64,
        start: u64,
    ) -> Self {
        Self {
            order: Order::new(len, shuffle, seed, epoch),
            batches: Batches { start: start.min(len), len, size, ranks, drop_last },
            rank,
        }
    }

    #[getter]
    fn steps(&self) -> u64 {
        self.batches.steps()
    }

    /// How many samples this rank has in the step, and how many all have.
    fn sizes(&self, step: u64) -> (u64, u64) {
        let (own, all) = (self.batches.of_rank(step, self.rank), self.batches.of_step(step));
        (own.end - own.start, all.end - all.start)
    }

    fn samples(&self, step: u64) -> Vec<u64> {
        self.batches.of_rank(step, self.rank).map(|position| self.order.sample(position)).collect()
    }

    /// For the rank's batch.
    fn seed(&self, step: u64) -> u32 {
        self.order.seed(!self.batches.of_rank(step, self.rank).start)
    }

    /// One for each of the rank's samples, and then one for its batch.
    fn seeds(&self, step: u64) -> Vec<u32> {
        let own = self.batches.of_rank(step, self.rank);
        own.map(|position| self.order.seed(position)).chain([self.seed(step)]).collect()
    }
}

pub(crate) fn raised(error: io::Error) -> PyErr {
    if error.kind() == io::ErrorKind::InvalidData {
        PyValueError::new_err(error.to_string())
    } else {
        error.into()
    }
}

#[pyclass(frozen)]
pub(crate) struct Table(table::Table);

#[pymethods]
impl Table {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, columns: Option<Vec<String>>) -> PyResult<Self> {
        py.detach(|| table::Table::open(&path, columns.as_deref())).map(Self).map_err(raised)
    }

    #[getter]
    fn rows(&self) -> usize {
        self.0.rows
    }

    /// Each column's name, dtype, shape and row size.
    #[getter]
    fn columns(&self) -> Vec<(&str, &str, Vec<usize>, Option<usize>)> {
        let columns = self.0.columns.iter();
        columns
            .map(|column| {
                (&*column.name, &*column.kind.dtype, column.kind.shape.clone(), column.kind.row_size())
            })
            .collect()
    }

    fn row(&self, column: usize, index: usize) -> PyResult<&[u8]> {
        let column = self.0.columns.get(column).filter(|_| index < self.0.rows);
        column.map(|column| column.row(index)).ok_or_else(|| PyIndexError::new_err("there is no such row"))
    }

    /// Copies the rank's rows of these steps into `outs`, which has a buffer for each column of one row size.
    fn gather(
        &self,
        py: Python<'_>,
        epoch: &Epoch,
        first: u64,
        end: u64,
        outs: Vec<PyBuffer<u8>>,
        threads: usize,
    ) -> PyResult<()> {
        let positions = (first..end).flat_map(|step| epoch.batches.of_rank(step, epoch.rank));
        let columns: Vec<_> =
            self.0.columns.iter().filter_map(|column| Some((column, column.kind.row_size()?))).collect();
        let count = positions.clone().count();
        let fits = |((_, size), out): (&(_, usize), &PyBuffer<u8>)| {
            out.len_bytes() == count * size && !out.readonly() && out.is_c_contiguous()
        };
        if epoch.batches.len != self.0.rows as u64
            || outs.len() != columns.len()
            || !columns.iter().zip(&outs).all(fits)
        {
            return Err(PyValueError::new_err("the buffers do not fit the rows"));
        }
        py.detach(|| {
            let rows: Vec<_> = positions.map(|position| epoch.order.sample(position)).collect();
            for ((column, _), out) in columns.iter().zip(&outs).filter(|(_, out)| out.len_bytes() > 0) {
                // SAFETY: the export keeps this writable, contiguous memory in place, and the caller leaves it alone meanwhile.
                column.gather(
                    &rows,
                    unsafe { std::slice::from_raw_parts_mut(out.buf_ptr().cast(), out.len_bytes()) },
                    threads,
                );
            }
        });
        Ok(())
    }
}

type GivenColumn = (String, String, Vec<usize>, Vec<PyBuffer<u8>>);

#[pyfunction]
pub(crate) fn write_table(
    py: Python<'_>,
    path: PathBuf,
    rows: usize,
    columns: Vec<GivenColumn>,
) -> PyResult<()> {
    let given = columns.iter().map(|(name, dtype, shape, data)| {
        Ok(Given {
            name: name.clone(),
            kind: Kind { dtype: dtype.clone(), shape: shape.clone() },
            data: slices(data)?,
        })
    });
    let given = given.collect::<PyResult<Vec<_>>>()?;
    py.detach(|| table::write(&path, rows, &given)).map_err(raised)
}

#[pyfunction]
pub(crate) fn tables_directory() -> io::Result<PathBuf> {
    table::directory()
}
