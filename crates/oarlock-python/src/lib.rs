//! The `oarlock._native` extension: conversions, and no logic.

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use oarlock_types::Installation;
    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    /// Runs the `oarlock` command. It takes the process over: its signals and its children.
    #[pyfunction]
    fn main(py: Python<'_>, args: Vec<OsString>, python: PathBuf, package: PathBuf) -> i32 {
        py.detach(|| oarlock_cli::main(args, Installation { python, package }))
    }

    #[pyfunction]
    fn parse_duration(text: &str) -> PyResult<f64> {
        oarlock_types::duration::parse(text)
            .map(|duration| duration.as_secs_f64())
            .map_err(PyValueError::new_err)
    }
}
