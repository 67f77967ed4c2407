//! `oarlock ls` and `oarlock show`.

use std::io::{self, Write};

use jiff::Timestamp;
use jiff::tz::TimeZone;
use oarlock_store::{JobView, Location, RunDir, RunView, Store};
use oarlock_types::{FailureReport, NodeStart, StartMode, counted, duration};

use crate::{Error, print_error, printable};

#[derive(clap::Args)]
pub(crate) struct LsArgs {
    /// Show at most this many [default: 20, or all with --json]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Show every run
    #[arg(short, long, conflicts_with = "limit")]
    all: bool,
    /// Print one JSON list
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct ShowArgs {
    /// A run's or job's id, the start of one, or `last`
    run: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn store() -> Result<Store, Error> {
    Ok(Store::open(&Location::find()?.root)?)
}

pub(crate) fn find(query: &str) -> Result<RunDir, Error> {
    Ok(store()?.find(query)?)
}

pub(crate) fn read(dir: &RunDir) -> Result<RunView, Error> {
    Ok(RunView::read(dir, oarlock_os::is_dead)?)
}

fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)
}

fn started(run: &RunView) -> String {
    TimeZone::system().to_datetime(run.created).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

fn took(from: Timestamp, to: Option<Timestamp>) -> String {
    duration::brief(to.unwrap_or_else(Timestamp::now).duration_since(from).try_into().unwrap_or_default())
}

pub(crate) fn ls(args: &LsArgs) -> Result<(), Error> {
    let dirs = store()?.runs()?;
    let limit = args.limit.unwrap_or(if args.all || args.json { usize::MAX } else { 20 });
    // One damaged run must not hide the others.
    let readable = |dir| read(dir).inspect_err(|error| print_error(&error.to_string())).ok();
    let runs: Vec<_> = dirs.iter().take(limit).filter_map(readable).collect();
    if args.json {
        return Ok(print_json(&runs)?);
    }
    let mut out = io::BufWriter::new(io::stdout().lock());
    if dirs.is_empty() {
        writeln!(out, "No runs yet. `oarlock launch SCRIPT` starts one, and so does calling a task.")?;
        return Ok(out.flush()?);
    }
    let mut row = |[run, status, started, took, ranks, attempts, name]: [&str; 7]| {
        writeln!(out, "{run:12}  {status:9}  {started:19}  {took:>7}  {ranks:>5}  {attempts:>8}  {name}")
    };
    row(["RUN", "STATUS", "STARTED", "TOOK", "RANKS", "ATTEMPTS", "NAME"])?;
    for run in &runs {
        let attempts = run.jobs.iter().flat_map(|job| &job.attempts);
        let ranks = attempts.clone().last().map_or("-".into(), |last| last.world_size.to_string());
        let (took, name) = (took(run.created, run.ended), printable(&run.name).replace('\n', " "));
        row([
            &run.run,
            run.status.name(),
            &started(run),
            &took,
            &ranks,
            &attempts.count().to_string(),
            &name,
        ])?;
    }
    if dirs.len() > limit {
        writeln!(out, "... and {} older; --all shows them", dirs.len() - limit)?;
    }
    Ok(out.flush()?)
}

pub(crate) fn show(args: &ShowArgs) -> Result<(), Error> {
    let run = read(&find(&args.run)?)?;
    if args.json {
        return Ok(print_json(&run)?);
    }
    let mut lines = vec![
        format!("run      {}", run.run),
        format!("name     {}", run.name),
        format!("status   {}", run.status.name()),
        format!("started  {}", started(&run)),
        format!("took     {}", took(run.created, run.ended)),
    ];
    lines.extend(run.result.as_ref().map(|result| format!("result   {result}")));
    lines.extend(run.jobs.iter().flat_map(|job| describe(&run.run, job)));
    Ok(writeln!(io::stdout(), "{}", printable(&lines.join("\n")))?)
}

fn describe(run: &str, job: &JobView) -> Vec<String> {
    let mut lines = Vec::new();
    for attempt in &job.attempts {
        let size = format!("{} on {}", counted(attempt.world_size, "rank"), counted(attempt.nodes, "node"));
        lines.push(format!(
            "\nattempt {}: {size}, {}",
            attempt.attempt,
            took(attempt.started, attempt.ended)
        ));
        let mut starts: Vec<_> = attempt.starts.iter().map(how_started).collect();
        starts.sort();
        starts.dedup();
        lines.extend(starts);
        lines.extend(attempt.failure.as_ref().map(|failure| format!("  failed: {}", failure.message)));
    }
    if let Some(failure) = &job.failure {
        let report = FailureReport {
            task: &job.task,
            failure,
            attempt: job.failed_attempt,
            retries: job.retries,
            run: Some(run),
        };
        lines.push(format!("\nerror: {report}"));
    }
    lines
}

fn how_started(start: &NodeStart) -> String {
    let mut text = String::from(match start.mode {
        StartMode::Forked => "  start: forked",
        StartMode::Standby => "  start: standby interpreters",
        StartMode::Fresh => "  start: fresh interpreters",
    });
    if !start.preloaded.is_empty() {
        text += &format!(", with {} preloaded", start.preloaded.join(", "));
    }
    match (&start.reason, start.mode) {
        (Some(reason), StartMode::Fresh) => format!("{text}, because {reason}"),
        (Some(reason), _) => format!("{text}\n  not preloaded at first: {reason}"),
        (None, _) => text,
    }
}
