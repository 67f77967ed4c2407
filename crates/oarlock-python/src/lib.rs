//! The `oarlock._native` extension: conversions, and no logic.

mod blobs;
mod checkpoints;
mod data;
mod metrics;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;
    use std::os::fd::{IntoRawFd, RawFd};
    use std::path::PathBuf;

    use oarlock_cli::{Next, config};
    use oarlock_types::Installation;
    use pyo3::IntoPyObjectExt;
    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::blobs::{Blobs, Mapping, Placed, hash_parts};
    #[pymodule_export]
    use crate::checkpoints::{Shelf, copy_spans, pass_warnings_on};
    #[pymodule_export]
    use crate::data::{Epoch, Table, tables_directory, write_table};
    #[pymodule_export]
    use crate::metrics::{log_counts, log_numbers, log_step, move_log_clock, open_log, restore_log_counts};

    /// Runs the `oarlock` command, which takes the process over: its signals and its children. Returns the exit
    /// status, or as JSON a command that is Python's to run.
    #[pyfunction]
    fn main(py: Python<'_>, args: Vec<OsString>, python: PathBuf, package: PathBuf) -> PyResult<Py<PyAny>> {
        match py.detach(|| oarlock_cli::main(args, Installation { python, package })) {
            Next::Exit(status) => status.into_py_any(py),
            Next::Python(command) => command.into_py_any(py),
        }
    }

    #[pyfunction]
    fn parse_duration(text: &str) -> PyResult<f64> {
        oarlock_types::duration::parse(text)
            .map(|duration| duration.as_secs_f64())
            .map_err(PyValueError::new_err)
    }

    #[pyfunction]
    fn parse_amount(text: &str) -> PyResult<f64> {
        oarlock_types::size::parse(text).map_err(PyValueError::new_err)
    }

    /// Like `os.fork`, but the copy is orphaned. Returns whether this is the copy.
    #[pyfunction]
    fn fork_orphan() -> std::io::Result<bool> {
        // SAFETY: these are the calls that `os.fork` makes around a fork, and the GIL is held throughout.
        unsafe {
            pyo3::ffi::PyOS_BeforeFork();
            let is_copy = oarlock_os::fork_orphan();
            if matches!(is_copy, Ok(true)) {
                pyo3::ffi::PyOS_AfterFork_Child()
            } else {
                pyo3::ffi::PyOS_AfterFork_Parent()
            }
            is_copy
        }
    }

    /// Conda's Python is built without `os.memfd_create`.
    #[pyfunction]
    fn memory_file(name: &str) -> std::io::Result<RawFd> {
        oarlock_os::memory_file(name).map(IntoRawFd::into_raw_fd)
    }

    #[pyfunction]
    fn exit_now(status: i32) {
        oarlock_os::exit_now(status)
    }

    #[pyfunction]
    fn fingerprint(path: PathBuf) -> String {
        oarlock_store::uses::fingerprint(&path)
    }

    #[pyfunction]
    fn check_model_labels(name: &str, tags: Vec<String>) -> PyResult<()> {
        oarlock_store::check_labels(name, &tags).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    #[pyfunction]
    fn is_of_machine(variable: &str) -> bool {
        oarlock_types::variables::is_of_machine(variable)
    }

    #[pyfunction]
    fn as_yaml(json: &str) -> PyResult<String> {
        let value = serde_json::from_str(json).map_err(std::io::Error::from)?;
        oarlock_cli::yaml(&[value]).map_err(PyValueError::new_err)
    }

    /// Returns the answer, and what came of writing the files: whether it worked, and a message.
    #[pyfunction]
    fn report_scaling(measured: &str) -> std::io::Result<(String, bool, String)> {
        let (answer, written) = oarlock_cli::scale::report(serde_json::from_str(measured)?);
        Ok((answer, written.is_ok(), written.unwrap_or_else(|error| error.to_string())))
    }

    fn as_json(node: Result<config::Node, String>) -> PyResult<String> {
        Ok(serde_json::to_string(&node.map_err(PyValueError::new_err)?).map_err(std::io::Error::from)?)
    }

    #[pyfunction]
    fn read_config(path: PathBuf) -> PyResult<String> {
        as_json(config::read(&path))
    }

    #[pyfunction]
    fn parse_inline(text: &str) -> PyResult<String> {
        as_json(config::parse_inline(text))
    }
}
