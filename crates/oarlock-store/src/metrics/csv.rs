//! Curves for a spreadsheet.

use std::io::{self, Write};

use jiff::Timestamp;

use super::Curve;
use crate::JobView;

/// A spreadsheet would take some texts for formulas.
pub fn spreadsheet_text(text: &str) -> String {
    let is_formula = text.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r', '\n']);
    format!("{}{text}", if is_formula { "'" } else { "" })
}

/// One row for each point.
pub fn write_csv<'a>(
    out: impl Write,
    curves: impl Iterator<Item = (&'a JobView, Curve<'a>)>,
) -> io::Result<()> {
    let mut table = csv::Writer::from_writer(out);
    let write = || {
        table.write_record(["job", "task", "name", "rank", "step", "time", "value"])?;
        for (job, Curve { name, rank, points }) in curves {
            let (task, name) = (spreadsheet_text(&job.task), spreadsheet_text(name));
            for point in points {
                let time = Timestamp::from_microsecond(point.micros).ok();
                table.serialize((&job.id, &task, &name, rank, point.step, time, point.value))?;
            }
        }
        csv::Result::Ok(table.flush()?)
    };
    // So that a closed pipe is still known as one.
    write().map_err(|error| match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => io::Error::other(format!("{other:?}")),
    })
}
