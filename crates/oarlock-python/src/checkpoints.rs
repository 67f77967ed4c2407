//! Copies into and out of snapshots, and checkpoints in a directory for a process that has no agent.

use std::io;
use std::path::PathBuf;

use oarlock_types::{Manifest, Signal};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::blobs::slices;
use crate::data::raised;

/// Copies between `buffer` and other memory. Each span is an address, an offset in the buffer, and a length.
#[pyfunction]
pub(crate) fn copy_spans(
    py: Python<'_>,
    buffer: PyBuffer<u8>,
    spans: Vec<(usize, usize, usize)>,
    into_buffer: bool,
    threads: usize,
) -> PyResult<()> {
    let fits = |(_, offset, len): &(usize, usize, usize)| offset.saturating_add(*len) <= buffer.len_bytes();
    if !buffer.is_c_contiguous() || (into_buffer && buffer.readonly()) || !spans.iter().all(fits) {
        return Err(PyValueError::new_err("the spans do not fit the buffer"));
    }
    if !into_buffer {
        oarlock_data::expect_writes(spans.iter().map(|&(address, _, len)| (address, len)).collect());
    }
    let base = buffer.buf_ptr() as usize;
    let moves = spans.iter().map(|&(address, offset, len)| match into_buffer {
        true => (address, base + offset, len),
        false => (base + offset, address, len),
    });
    // SAFETY: the export keeps the buffer in place, and the caller holds the tensors whose addresses it gave.
    py.detach(|| unsafe { oarlock_data::copy_all(&moves.collect::<Vec<_>>(), threads) });
    Ok(())
}

#[pyfunction]
pub(crate) fn pass_warnings_on(signal: i32, agent: i32) {
    oarlock_os::pass_warnings_on(Signal(signal), agent)
}

/// Values go in and out as JSON.
#[pyclass(frozen)]
pub(crate) struct Shelf(oarlock_store::Shelf);

#[pymethods]
impl Shelf {
    #[new]
    fn new(directory: &str) -> io::Result<Self> {
        oarlock_store::Shelf::at(directory).map(Self)
    }

    fn listing(&self, py: Python<'_>) -> io::Result<String> {
        py.detach(|| Ok(self.0.listing()?.to_string()))
    }

    fn fetch(&self, py: Python<'_>, manifest: &str, rank: usize) -> PyResult<PathBuf> {
        let fetch = || {
            let Manifest { index, parts, .. } = serde_json::from_str(manifest)?;
            Ok(self.0.fetch(index, parts.get(rank).ok_or(io::ErrorKind::InvalidInput)?, "".as_ref())?.path)
        };
        py.detach(fetch).map_err(raised)
    }

    fn write(&self, py: Python<'_>, index: u64, rank: u32, part: PyBuffer<u8>) -> PyResult<String> {
        let parts = [part];
        let bytes = slices(&parts)?[0];
        Ok(py.detach(|| io::Result::Ok(serde_json::to_string(&self.0.write(index, rank, bytes)?)?))?)
    }

    fn commit(&self, py: Python<'_>, snapshot: &str, parts: &str) -> io::Result<()> {
        py.detach(|| {
            let snapshot = serde_json::from_str(snapshot)?;
            self.0.commit(&snapshot, None, serde_json::from_str(parts)?)?;
            self.0.prune(snapshot.index, snapshot.keep)
        })
    }
}
