//! Speed-up and efficiency, as a table or JSON, and as files.

use std::io;

use itertools::Itertools;
use oarlock_store::metrics::spreadsheet_text;
use serde::{Deserialize, Serialize};

use super::{Case, plot};

#[derive(Deserialize)]
pub struct Measured {
    run: String,
    task: String,
    out: Option<String>,
    json: bool,
    /// Those of a case stand together, with the fewest nodes first.
    rows: Vec<Row>,
}

#[derive(Deserialize, Serialize)]
struct Row {
    inputs: Case,
    nodes: u32,
    seconds: Option<f64>,
    speedup: Option<f64>,
    efficiency: Option<f64>,
    error: Option<String>,
}

impl Row {
    fn values(&self) -> impl Iterator<Item = &str> {
        self.inputs.values().filter_map(|value| value.as_str())
    }

    fn point(&self) -> Option<plot::Point> {
        Some((self.nodes, [self.seconds?, self.speedup?, 100. * self.efficiency?]))
    }
}

/// Writes the CSV file and the plot. Returns what to print, which a failed write must not lose.
pub fn report(mut measured: Measured) -> (String, io::Result<String>) {
    measured.rows.chunk_by_mut(|a, b| a.inputs == b.inputs).for_each(compare);
    let Measured { run, task, out, json, rows } = measured;
    let stem = out.unwrap_or_else(|| format!("scale-{}", task.replace('/', "_")));
    let (csv, svg) = (format!("{stem}.csv"), format!("{stem}.svg"));
    let written = write_csv(&rows, &csv).and_then(|()| fs_err::write(&svg, draw(&rows, &task)));
    let text = if json {
        format!("{:#}", serde_json::json!({"run": run, "rows": rows, "csv": csv, "plot": svg}))
    } else {
        crate::printable(&table(&rows))
    };
    (text, written.map(|()| format!("wrote {csv} and {svg}")))
}

fn compare(case: &mut [Row]) {
    let mut base = None;
    for row in case {
        if let Some(seconds) = row.seconds.filter(|seconds| *seconds > 0.) {
            let (nodes, took) = *base.get_or_insert((row.nodes, seconds));
            row.speedup = Some(took / seconds);
            row.efficiency = Some(took / seconds * f64::from(nodes) / f64::from(row.nodes));
        }
    }
}

fn names(rows: &[Row]) -> impl Iterator<Item = &str> {
    rows.iter().take(1).flat_map(|row| row.inputs.keys().map(String::as_str))
}

fn table(rows: &[Row]) -> String {
    let header = names(rows).chain(["nodes", "seconds", "speed-up", "efficiency"]).map(str::to_uppercase);
    let mut lines = vec![(header.collect_vec(), "")];
    for row in rows {
        let figures = row.point().map_or(["-"; 3].map(String::from), |(_, [seconds, speedup, percent])| {
            [format!("{seconds:.2}"), format!("{speedup:.2}x"), format!("{percent:.0}%")]
        });
        let cells = row.values().map_into().chain([row.nodes.to_string()]).chain(figures);
        lines.push((cells.collect(), row.error.as_deref().unwrap_or_default()));
    }
    let widest =
        |column: usize| lines.iter().map(|(cells, _)| cells[column].chars().count()).fold(0, usize::max);
    let widths = (0..lines[0].0.len()).map(widest).collect_vec();
    let aligned = lines.iter().map(|(cells, error)| {
        let cells = cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:>width$}")).join("  ");
        format!("{cells}  {error}").trim_end().to_owned()
    });
    aligned.format("\n").to_string()
}

fn write_csv(rows: &[Row], path: &str) -> io::Result<()> {
    let mut table = csv::Writer::from_writer(fs_err::File::create(path)?);
    let header = names(rows).chain(["nodes", "seconds", "speedup", "efficiency", "error"]);
    table.write_record(header.map(spreadsheet_text))?;
    for row in rows {
        let cell = |text: &str| {
            if text.parse().is_ok_and(f64::is_finite) { text.into() } else { spreadsheet_text(text) }
        };
        let (values, error) = (row.values().map(cell).collect_vec(), row.error.as_deref().map(cell));
        table.serialize((values, row.nodes, row.seconds, row.speedup, row.efficiency, error))?;
    }
    table.flush()
}

fn draw(rows: &[Row], task: &str) -> String {
    let curves = rows.chunk_by(|a, b| a.inputs == b.inputs).map(|case| {
        let label =
            names(case).zip(case[0].values()).map(|(name, value)| format!("{name}={value}")).join(", ");
        (if label.is_empty() { task.into() } else { label }, case.iter().filter_map(Row::point).collect_vec())
    });
    plot::svg(&format!("How {task} scales"), &curves.filter(|(_, points)| !points.is_empty()).collect_vec())
}
