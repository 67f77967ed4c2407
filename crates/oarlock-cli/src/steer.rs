//! `oarlock wait`, `cancel`, `rm` and `gc`.

use std::io::{self, Write};
use std::time::Duration;

use oarlock_store::{Collection, Status};
use oarlock_types::{counted, duration, size};

use crate::lookup::{Found, Query, Where, print_json};
use crate::{Ending, Error, print_error, printable, show};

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

pub(crate) fn wait(args: &Query) -> Result<Ending, Error> {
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

pub(crate) fn cancel(args: &Query) -> Result<(), Error> {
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
