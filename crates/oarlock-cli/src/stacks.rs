//! `oarlock stacks`.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use oarlock_store::Status;
use oarlock_types::short_job_id;

use crate::lookup::{Query, print_json};
use crate::{Error, printable};

const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) fn run(args: &Query) -> Result<(), Error> {
    let mut found = args.target.find()?;
    let running = found.view.jobs.iter().filter(|job| job.status == Status::Running);
    let mut jobs: Vec<_> = running.map(|job| (job.id.clone(), job.task.clone(), None)).collect();
    if jobs.is_empty() {
        let status = found.view.status.name();
        return Err(Error::Usage(format!(
            "{} has no job that is running; its status is {status}",
            found.id()
        )));
    }
    jobs.iter().try_for_each(|(id, ..)| found.run.ask_for_stacks(id))?;
    let began = Instant::now();
    while jobs.iter().any(|(.., stacks)| stacks.is_none()) {
        std::thread::sleep(found.run.store.poll_interval() / 2);
        found.refresh()?;
        for (id, _, stacks) in jobs.iter_mut().filter(|(.., stacks)| stacks.is_none()) {
            let has_ended = found.view.jobs.iter().any(|job| job.id == *id && job.status.has_ended());
            *stacks = match found.run.stacks(id)? {
                Some(text) if text.is_empty() => Some("no rank is running".into()),
                None if has_ended => Some("it has ended".into()),
                None if began.elapsed() > PATIENCE => Some("its coordinator does not answer".into()),
                text => text,
            };
        }
    }
    if args.json {
        let each = jobs
            .iter()
            .map(|(id, task, stacks)| serde_json::json!({"id": id, "task": task, "stacks": stacks}));
        return Ok(print_json(&each.collect::<Vec<_>>())?);
    }
    let blocks = jobs.into_iter().map(|(id, task, stacks)| {
        format!("{task} (job {})\n\n{}", short_job_id(&id), stacks.unwrap_or_default())
    });
    Ok(writeln!(io::stdout(), "{}", printable(&blocks.collect::<Vec<_>>().join("\n\n")))?)
}
