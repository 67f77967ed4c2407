//! `oarlock metrics`.

use std::io::{self, Write};
use std::path::PathBuf;

use oarlock_store::metrics::{self, Metrics, Ranks};
use oarlock_types::Number;
use serde_json::json;

use crate::Error;
use crate::lookup::Target;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    target: Target,
    /// Only this rank [default: for each name, the lowest that logged it]
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// Every rank
    #[arg(long, conflicts_with = "rank")]
    all_ranks: bool,
    /// Also what Oarlock has measured: CPUs, memory, GPUs and step times
    #[arg(long)]
    system: bool,
    /// Write TensorBoard's event files into this directory
    #[arg(long, value_name = "DIR")]
    tensorboard: Option<PathBuf>,
    /// Print one JSON list of curves
    #[arg(long, conflicts_with = "tensorboard")]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<(), Error> {
    let found = args.target.find()?;
    let mut all = Metrics::new(&found.run);
    all.read(&found.view.jobs, args.system)?;
    let ranks = args.rank.map_or(if args.all_ranks { Ranks::All } else { Ranks::Lowest }, Ranks::Only);
    let curves = found
        .view
        .jobs
        .iter()
        .flat_map(|job| all.curves(job, |_| true, ranks).map(move |curve| (job, curve)));
    let (mut curves, mut out) = (curves.peekable(), io::BufWriter::new(io::stdout().lock()));
    if curves.peek().is_none() {
        let by = args.rank.map(|rank| format!(" from rank {rank}")).unwrap_or_default();
        writeln!(io::stderr(), "oarlock: {} has no metrics{by}; `oarlock.log` records them", found.id())?;
    }
    if let Some(dir) = &args.tensorboard {
        metrics::write_tensorboard(dir, curves)?
            .iter()
            .try_for_each(|home| writeln!(out, "{}", home.display()))?;
    } else if args.json {
        write!(out, "[")?;
        for (number, (job, curve)) in curves.enumerate() {
            let mut shown = curve.columns();
            (shown["job"], shown["task"]) = (json!(job.id), json!(job.task));
            write!(out, "{}\n{shown}", if number > 0 { "," } else { "" })?;
        }
        writeln!(out, "]")?;
    } else {
        metrics::write_csv(&mut out, curves)?;
    }
    Ok(out.flush()?)
}

/// With six digits at most.
pub(crate) fn brief(Number(value): Number) -> String {
    let rounded: f64 = format!("{value:.5e}").parse().unwrap_or(value);
    if value.fract() == 0.0 && value.abs() < 1e15 { value.to_string() } else { format!("{rounded:?}") }
}
