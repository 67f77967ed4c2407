//! The process's one logbook. Its lock is only taken with the GIL held, so no fork can inherit it locked.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use oarlock_data::Logbook;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

fn logbook() -> MutexGuard<'static, Logbook> {
    static LOGBOOK: LazyLock<Mutex<Logbook>> = LazyLock::new(Mutex::default);
    LOGBOOK.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pyfunction]
pub(crate) fn open_log(inbox: PathBuf, attempt: u32, rank: u32) -> io::Result<()> {
    logbook().open(&inbox, attempt, rank)
}

/// Takes the step of a number that is yet to be read.
#[pyfunction]
pub(crate) fn log_step(name: &str, step: Option<u64>) -> PyResult<u64> {
    logbook().step_of(name, step).map_err(|error| PyValueError::new_err(error.to_string()))
}

#[pyfunction]
pub(crate) fn log_numbers(numbers: Vec<(PyBackedStr, u64, f64)>) -> io::Result<()> {
    logbook().write(numbers.iter().map(|(name, step, value)| (&**name, *step, *value)))
}

#[pyfunction]
pub(crate) fn move_log_clock(steps: i64) {
    let mut logbook = logbook();
    logbook.clock = logbook.clock.saturating_add_signed(steps);
}

/// Empty once the clock has taken their place.
#[pyfunction]
pub(crate) fn log_counts() -> HashMap<String, u64> {
    let logbook = logbook();
    if logbook.clock == 0 { logbook.counts.clone() } else { HashMap::new() }
}

#[pyfunction]
pub(crate) fn restore_log_counts(counts: HashMap<String, u64>) {
    let mut logbook = logbook();
    for (name, restored) in counts {
        let count = logbook.counts.entry(name).or_default();
        *count = restored.max(*count);
    }
}
