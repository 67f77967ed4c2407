//! This machine's blobs, for the SDK. Nothing here starts an async runtime or leaves a thread behind.

use std::ffi::c_int;
use std::io;
use std::path::PathBuf;

use oarlock_store::{Hash, Owner};
use oarlock_types::Blob;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;

pub(crate) fn slices(parts: &[PyBuffer<u8>]) -> PyResult<Vec<&[u8]>> {
    let slice = |part: &PyBuffer<u8>| match part.len_bytes() {
        _ if !part.is_c_contiguous() => Err(PyValueError::new_err("the buffer is not contiguous")),
        0 => Ok(&[][..]),
        // SAFETY: the export keeps this contiguous memory in place for as long as `parts` lives.
        len => Ok(unsafe { std::slice::from_raw_parts(part.buf_ptr().cast(), len) }),
    };
    parts.iter().map(slice).collect()
}

/// Of the parts, one after the other.
#[pyfunction]
pub(crate) fn hash_parts(py: Python<'_>, parts: Vec<PyBuffer<u8>>) -> PyResult<String> {
    let parts = slices(&parts)?;
    Ok(py.detach(|| Hash::of_parts(&parts))?.hash)
}

/// A blob in memory. Writing to it changes only this copy.
#[pyclass(frozen)]
pub(crate) struct Mapping(memmap2::MmapRaw);

#[pymethods]
impl Mapping {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let map = &this.get().0;
        // SAFETY: Python passes a valid `view`, which then holds a reference that keeps the mapping alive.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), map.as_mut_ptr().cast(), map.len() as isize, 0, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

#[pyclass(frozen)]
pub(crate) struct Placed(oarlock_store::Placed);

#[pymethods]
impl Placed {
    #[getter]
    fn path(&self) -> &std::ffi::OsStr {
        self.0.path.as_os_str()
    }
}

#[pyclass(frozen)]
pub(crate) struct Blobs(oarlock_store::Blobs);

#[pymethods]
impl Blobs {
    #[new]
    fn new(root: PathBuf) -> Self {
        Self(oarlock_store::Blobs::new(&root))
    }

    fn put(&self, py: Python<'_>, owner: String, hash: String, parts: Vec<PyBuffer<u8>>) -> PyResult<()> {
        let parts = slices(&parts)?;
        let blob = Blob { hash, size: parts.iter().map(|part| part.len() as u64).sum() };
        Ok(py.detach(|| self.0.put(&Owner(owner), &blob, &parts))?)
    }

    fn map(&self, hash: String, size: u64) -> io::Result<Mapping> {
        let file = self.0.open(&Blob { hash, size })?;
        // SAFETY: nothing writes to a blob, and the mapping is private.
        Ok(Mapping(unsafe { memmap2::MmapOptions::new().no_reserve_swap().map_copy(file.file()) }?.into()))
    }

    fn put_tree(
        &self,
        py: Python<'_>,
        owner: Option<String>,
        path: PathBuf,
        is_dir: bool,
    ) -> io::Result<String> {
        py.detach(|| {
            Ok(serde_json::to_string(&self.0.put_tree(owner.map(Owner).as_ref(), &path, is_dir)?)?)
        })
    }

    fn stamp(&self, py: Python<'_>, path: PathBuf, is_dir: bool) -> io::Result<String> {
        py.detach(|| self.0.stamp(&path, is_dir))
    }

    fn place(&self, py: Python<'_>, owner: String, tree: &str) -> io::Result<Placed> {
        py.detach(|| self.0.place(&Owner(owner), &serde_json::from_str(tree)?).map(Placed))
    }

    fn spoiled(&self, placed: &Placed) -> io::Result<Option<PathBuf>> {
        self.0.spoiled(&placed.0)
    }
}
