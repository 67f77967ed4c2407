//! `oarlock ls`.

use std::io::{self, Write};

use crate::lookup::{Where, local_time, print_json, took};
use crate::{Error, print_error, printable};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Show at most this many [default: 20, or all with --json]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Show every run
    #[arg(short, long, conflicts_with = "limit")]
    all: bool,
    /// Only the runs of this experiment
    #[arg(long, value_name = "NAME")]
    experiment: Option<String>,
    /// Print one JSON list
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    place: Where,
}

pub(crate) fn run(args: &Args) -> Result<(), Error> {
    let store = args.place.store()?;
    let ids = store.runs()?;
    let limit = args.limit.unwrap_or(if args.all || args.json { usize::MAX } else { 20 });
    let read = if args.experiment.is_some() { ids.len() } else { ids.len().min(limit) };
    // One damaged run must not hide the others.
    let runs = store
        .summaries(&ids[..read])
        .into_iter()
        .filter_map(|run| run.inspect_err(|error| print_error(&error.to_string())).ok());
    let mut runs: Vec<_> =
        runs.filter(|run| args.experiment.is_none() || run.experiment == args.experiment).collect();
    let older = ids.len() - read + runs.drain(limit.min(runs.len())..).count();
    if args.json {
        return Ok(print_json(&runs)?);
    }
    let mut out = io::BufWriter::new(io::stdout().lock());
    if ids.is_empty() {
        writeln!(
            out,
            "No runs yet. `oarlock run` and `oarlock launch` start one, and so does calling a task."
        )?;
        return Ok(out.flush()?);
    }
    let mut row = |[run, status, started, took, jobs, cached, name]: [&str; 7]| {
        writeln!(out, "{run:12}  {status:9}  {started:19}  {took:>7}  {jobs:>5}  {cached:>6}  {name}")
    };
    row(["RUN", "STATUS", "STARTED", "TOOK", "JOBS", "CACHED", "NAME"])?;
    for run in &runs {
        let name =
            run.experiment.iter().fold(run.name.clone(), |name, experiment| format!("{name} ({experiment})"));
        row([
            &run.run,
            run.status.name(),
            &local_time(run.created),
            &took(run.created, run.ended),
            &run.job_count.to_string(),
            &run.cached_count.to_string(),
            &printable(&name).replace('\n', " "),
        ])?;
    }
    if older > 0 {
        writeln!(out, "... and {older} older; --all shows them")?;
    }
    Ok(out.flush()?)
}
