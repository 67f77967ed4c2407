//! `oarlock wait`, `cancel`, `get`, `rm` and `gc`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use oarlock_store::{Collection, Owner, Status, Store};
use oarlock_types::{counted, duration, size};

use crate::lookup::{Found, Target, Where, print_json};
use crate::{Ending, Error, print_error, printable, show};

#[derive(clap::Args)]
pub(crate) struct WaitArgs {
    #[command(flatten)]
    target: Target,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct GetArgs {
    #[command(flatten)]
    target: Target,
    /// Where to put it [default: a new directory named after the run]
    dir: Option<PathBuf>,
    /// Print one JSON list of the paths
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct RmArgs {
    /// Runs or jobs, named as for `show`
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<String>,
    #[command(flatten)]
    place: Where,
}

#[derive(clap::Args)]
pub(crate) struct GcArgs {
    /// First remove the runs and cached results that are older than this, such as 30d
    #[arg(long, value_name = "AGE", value_parser = duration::parse)]
    older_than: Option<Duration>,
    /// First empty the cache
    #[arg(long)]
    cache: bool,
    /// Only say what would go
    #[arg(long)]
    dry_run: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    place: Where,
}

pub(crate) fn wait(args: &WaitArgs) -> Result<Ending, Error> {
    let mut found = args.target.find()?;
    found.wait()?;
    found.view.describe(&found.run.store);
    if args.json {
        print_json(&found.view)?;
    } else if let Some(result) = found.view.result.as_ref().filter(|result| !result.is_null()) {
        writeln!(io::stdout(), "{}", show::abridged(result))?;
    }
    if found.view.status == Status::Succeeded {
        return Ok(Ending::Success);
    }
    print_error(&printable(found.view.error.as_ref().unwrap_or(&format!("{} was cancelled", found.id()))));
    Ok(Ending::FailedRun)
}

pub(crate) fn cancel(args: &WaitArgs) -> Result<(), Error> {
    let mut found = args.target.find()?;
    let had_ended = found.view.status.has_ended();
    if !had_ended {
        found.run.cancel(found.view.generation, found.id())?;
        found.wait()?;
    }
    if args.json {
        return Ok(print_json(&found.view)?);
    }
    let status = found.view.status;
    let how = if had_ended || status == Status::Succeeded {
        format!("had ended already, as {}", status.name())
    } else {
        "was cancelled".into()
    };
    Ok(writeln!(io::stdout(), "{} {how}", found.id())?)
}

pub(crate) fn get(args: &GetArgs) -> Result<(), Error> {
    let found = args.target.find()?;
    let (id, store) = (found.id(), &found.run.store);
    let Some(value) = &found.view.value else {
        let hint = match (found.view.status, &found.job) {
            (Status::Pending | Status::Running, _) => "; `oarlock wait` waits for it",
            (Status::Failed | Status::Cancelled, None) => "; a job of it that succeeded can be named instead",
            _ => "",
        };
        return Err(Error::Usage(format!(
            "{id} has no result: its status is {}{hint}",
            found.view.status.name()
        )));
    };
    let retrieved = with_progress(store, || store.retrieve(&Owner(id.into()), value));
    retrieved.map_err(|error| Error::Usage(format!("the result of {id} cannot be had: {error}")))?;
    let paths = store.export(value, args.dir.as_ref().unwrap_or(&oarlock_types::short_job_id(id).into()))?;
    if args.json {
        return Ok(print_json(&paths)?);
    }
    Ok(paths.iter().try_for_each(|path| writeln!(io::stdout(), "{}", printable(&path.to_string_lossy())))?)
}

fn with_progress<T>(store: &Store, work: impl FnOnce() -> T) -> T {
    let (working, finished) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut stderr = io::stderr();
            while finished.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
                if let (done, total @ 1..) = store.progress.get()
                    && stderr.is_terminal()
                {
                    write!(stderr, "\r{}\x1b[K", oarlock_driver::transfer_line(done, total)).ok();
                }
            }
            if stderr.is_terminal() {
                write!(stderr, "\r\x1b[K").ok();
            }
        });
        (work(), drop(working)).0
    })
}

pub(crate) fn rm(args: &RmArgs) -> Result<(), Error> {
    let store = args.place.store()?;
    // All are looked up first, so that `last` means one run, and a mistake removes nothing.
    let targets = args.runs.iter().map(|query| match Found::new(&store, query) {
        Ok(found) if !found.view.status.has_ended() => {
            Err(Error::Usage(format!("{} has not ended; `oarlock cancel` stops it", found.id())))
        }
        Ok(found) => Ok((found.run, Some(found.view.generation), found.job)),
        Err(Error::Store(oarlock_store::Error::Damaged { .. })) if !query.contains('-') => {
            Ok((store.find(query)?, None, None))
        }
        Err(error) => Err(error),
    });
    for (run, generation, job) in targets.collect::<Result<Vec<_>, _>>()? {
        match (generation, &job) {
            (Some(generation), Some(job)) => run.remove_job(generation, job)?,
            (Some(generation), None) if !run.keep_from_resuming(generation)? => {
                return Err(Error::Usage(format!("{} is being resumed", run.id.id)));
            }
            _ => run.remove()?,
        }
        writeln!(io::stdout(), "removed {}", job.unwrap_or(run.id.id))?;
    }
    Ok(())
}

pub(crate) fn gc(args: &GcArgs) -> Result<(), Error> {
    let collection =
        Collection { older_than: args.older_than, whole_cache: args.cache, dry_run: args.dry_run };
    let collected = args.place.store()?.collect(&collection)?;
    if let Some(age) = args.cache.then_some(Duration::ZERO).or(args.older_than).filter(|_| !args.dry_run) {
        oarlock_data::table::tidy(age)?;
    }
    if args.json {
        return Ok(print_json(&collected)?);
    }
    Ok(writeln!(
        io::stdout(),
        "{} {}, {} and {}, which frees {}",
        if args.dry_run { "would remove" } else { "removed" },
        counted(collected.runs as u64, "run"),
        counted(collected.cache_entries as u64, "cached result"),
        counted(collected.blobs as u64, "blob"),
        size::brief(collected.bytes)
    )?)
}
