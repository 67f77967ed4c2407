//! `oarlock show`.

use std::io::{self, Write};

use oarlock_store::metrics::Metrics;
use oarlock_store::{Account, AttemptView, JobView, RunView, Status};
use oarlock_types::{FailureKind, NodeStart, Queued, Restored, StartMode, counted, duration, short_job_id};

use crate::lookup::{Query, local_time, print_json, took};
use crate::{Error, metrics, models, print_error, printable};

const MOST_JOBS: usize = 40;
const MOST_METRICS: usize = 12;
const LONGEST_VALUE: usize = 400;

pub(crate) fn run(args: &Query) -> Result<(), Error> {
    let found = args.target.find()?;
    let mut run = found.view;
    run.describe(&found.run.store);
    // Damaged metrics must not hide the rest.
    if let Err(error) = run.add_metrics(&mut Metrics::brief(&found.run)) {
        print_error(&error.to_string());
    }
    if args.json {
        return Ok(print_json(&run)?);
    }
    let job = run.jobs.first().filter(|_| found.job.is_some());
    let facts = [
        ("run", Some(run.run.clone())),
        ("name", Some(run.name.clone())),
        ("experiment", run.experiment.clone()),
        ("job", job.map(|job| format!("{} of {}", job.id, job.task))),
        ("status", Some(run.status.name().into())),
        ("started", Some(local_time(run.created))),
        ("took", Some(took(run.created, run.ended))),
        ("resumed", (run.resumed > 0).then(|| counted(run.resumed, "time"))),
        ("waiting", run.waiting.clone().filter(|reason| !reason.is_empty())),
        ("inputs", run.inputs.as_ref().filter(|inputs| *inputs != &serde_json::json!({})).map(abridged)),
        ("result", run.result.as_ref().map(abridged)),
    ];
    let mut lines: Vec<_> =
        facts.into_iter().filter_map(|(name, fact)| Some(format!("{name:8} {}", fact?))).collect();
    lines.extend(run.models.iter().map(|model| format!("model    {}", models::summary(model))));
    match &run.jobs[..] {
        [job] if found.job.is_some() || run.beginning.is_job => lines.extend(notes(job).chain(attempts(job))),
        [] => {}
        _ => lines.extend(table(&run)),
    }
    lines.extend(run.error.map(|error| format!("\nerror: {error}")));
    Ok(writeln!(io::stdout(), "{}", printable(&lines.join("\n")))?)
}

pub(crate) fn abridged(value: &serde_json::Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(LONGEST_VALUE) {
        Some((end, _)) => format!("{} ... (--json has all of it)", &text[..end]),
        None => text,
    }
}

fn notes(job: &JobView) -> impl Iterator<Item = String> {
    let hit = job.cached_from.iter().map(|from| format!("cached   from job {}", short_job_id(from)));
    let stored = job.checkpoints.iter().map(|each| {
        let place = if oarlock_store::Shelf::is_path(&each.series) {
            format!(" in {}", each.series)
        } else {
            String::new()
        };
        match &each.error {
            None => format!("stored   the checkpoint of step {}{place}", each.step),
            Some(error) => {
                format!("warning  the checkpoint of step {} could not be written: {error}", each.step)
            }
        }
    });
    let useful = job.account.iter().map(|account| format!("useful   {}", costs(account)));
    hit.chain(in_queue(job).map(|(cluster, text)| format!("{cluster:8} {text}")))
        .chain(job.miss.iter().map(|reason| format!("miss     {reason}")))
        .chain(latest(job).map(|text| format!("metric   {text}")))
        .chain(stored)
        .chain(useful)
}

fn latest(job: &JobView) -> impl Iterator<Item = String> {
    let more = job.metrics.len().saturating_sub(MOST_METRICS);
    let shown = job.metrics.iter().take(MOST_METRICS);
    shown
        .map(|(name, last)| {
            format!("{} {} at step {}", name.replace('\n', " "), metrics::brief(last.value), last.step)
        })
        .chain((more > 0).then(|| format!("... and {more} more; --json has them all")))
}

/// The kind of cluster, and the job's place there.
fn in_queue(job: &JobView) -> Option<(&'static str, String)> {
    let reason =
        job.waiting.as_ref().filter(|reason| !reason.is_empty()).map(|reason| format!(", waiting: {reason}"));
    Some(match job.queued()? {
        Queued::Slurm(place) => ("slurm", format!("job {}{}", place.id, reason.unwrap_or_default())),
        place => ("cluster", format!("{place}{}", reason.unwrap_or_default())),
    })
}

fn brief(seconds: f64) -> String {
    match std::time::Duration::from_secs_f64(seconds) {
        short if seconds < 1.0 => format!("{}ms", short.as_millis()),
        long => duration::brief(long),
    }
}

fn costs(account: &Account) -> String {
    format!(
        "{:.1}% of its time; {} lost, {} to recover, {} saving",
        account.useful_share * 100.0,
        counted(account.steps_lost, "step"),
        brief(account.recovery_seconds),
        brief(account.saving_seconds)
    )
}

fn training(attempt: &AttemptView) -> Option<String> {
    let training = attempt.training.as_ref()?;
    let from = match training.restored_from {
        Some(Restored::Memory) => ", restored from memory",
        Some(Restored::Store) => ", restored from the store",
        None => "",
    };
    let saving = format!("{} in {}", counted(training.snapshots, "snapshot"), brief(training.saving_seconds));
    Some(format!("  steps: {} to {}{from}; {saving}", training.first_step, training.last_step))
}

/// Where there are too many, those that did not succeed come first.
fn table(run: &RunView) -> Vec<String> {
    let mut jobs: Vec<_> = run.jobs.iter().enumerate().collect();
    jobs.sort_by_key(|(_, job)| {
        [Status::Failed, Status::Running].iter().position(|status| *status == job.status).unwrap_or(2)
    });
    jobs.truncate(MOST_JOBS);
    jobs.sort_by_key(|(index, _)| *index);
    let row = |[job, status, took, attempts, task]: [&str; 5]| {
        format!("{job:21}  {status:9}  {took:>7}  {attempts:>8}  {task}")
    };
    let mut lines = vec![String::new(), row(["JOB", "STATUS", "TOOK", "ATTEMPTS", "TASK"])];
    for (_, job) in jobs {
        let time = job
            .attempts
            .first()
            .zip(job.attempts.last())
            .map(|(first, last)| took(first.started, last.ended));
        let status = if job.cached { "cached" } else { job.status.name() };
        let count = job.attempts.len().to_string();
        lines.push(row([
            short_job_id(&job.id),
            status,
            &time.unwrap_or_default(),
            &count,
            &job.task.replace('\n', " "),
        ]));
        lines.extend(
            in_queue(job)
                .filter(|_| !job.status.has_ended())
                .map(|(cluster, text)| format!("  {cluster}: {text}")),
        );
        lines.extend(job.remark.iter().map(|remark| format!("  cancelled: {remark}")));
        lines.extend(job.miss.iter().map(|reason| format!("  miss: {reason}")));
        lines.extend(latest(job).map(|text| format!("  metric: {text}")));
        lines.extend(job.account.iter().map(|account| format!("  useful: {}", costs(account))));
        lines.extend(job.failure.iter().map(|failure| format!("  failed: {}", failure.message)));
    }
    if run.jobs.len() > MOST_JOBS {
        lines.push(format!("... and {} more; --json lists them", run.jobs.len() - MOST_JOBS));
    }
    lines
}

fn attempts(job: &JobView) -> Vec<String> {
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
        lines.extend(training(attempt));
        lines.extend(attempt.failure.as_ref().map(|failure| {
            format!(
                "  {}: {}",
                if failure.kind == FailureKind::Preempted { "ended" } else { "failed" },
                failure.message
            )
        }));
        lines.extend(attempt.steps_lost.zip(attempt.recovery_seconds).map(|(steps, seconds)| {
            format!("  cost: {} lost, {} to recover", counted(steps, "step"), brief(seconds))
        }));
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
