//! What the commands that look at runs have in common.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use jiff::tz::TimeZone;
use oarlock_store::{Run, RunReader, RunView, Store};
use oarlock_types::duration;

use crate::Error;

#[derive(clap::Args)]
pub(crate) struct Where {
    /// Use this profile's store
    #[arg(long, value_name = "PROFILE")]
    on: Option<String>,
}

impl Where {
    pub(crate) fn store(&self) -> Result<Store, Error> {
        Ok(Store::open(oarlock_store::locate(self.on.as_deref())?)?)
    }
}

#[derive(clap::Args)]
pub(crate) struct Target {
    /// A run's id, the start of one, or `last`; for one job, add a hyphen and the start of its id or its task's name
    run: String,
    #[command(flatten)]
    place: Where,
}

#[derive(clap::Args)]
pub(crate) struct Query {
    #[command(flatten)]
    pub(crate) target: Target,
    /// Print one JSON value
    #[arg(long)]
    pub(crate) json: bool,
}

/// A run, or one of its jobs.
pub(crate) struct Found {
    pub(crate) run: Run,
    pub(crate) job: Option<String>,
    /// Narrowed to the job, if one was named.
    pub(crate) view: RunView,
    reader: RunReader,
}

impl Target {
    pub(crate) fn find(&self) -> Result<Found, Error> {
        Found::new(&self.place.store()?, &self.run)
    }
}

impl Found {
    pub(crate) fn new(store: &Store, query: &str) -> Result<Self, Error> {
        let run = store.find(query)?;
        let mut reader = RunReader::new(run.clone());
        let mut view = reader.read()?;
        let job = view.narrow_by(query)?;
        Ok(Self { run, job, view, reader })
    }

    pub(crate) fn id(&self) -> &str {
        self.job.as_deref().unwrap_or(&self.view.run)
    }

    pub(crate) fn refresh(&mut self) -> Result<(), Error> {
        self.view = self.reader.read()?;
        self.job.iter().for_each(|job| self.view.narrow(job));
        Ok(())
    }

    pub(crate) fn wait(&mut self) -> Result<(), Error> {
        let began = Instant::now();
        while !self.view.status.has_ended() {
            std::thread::sleep(
                (began.elapsed() / 4).clamp(Duration::from_millis(10), self.run.store.poll_interval()),
            );
            self.refresh()?;
        }
        Ok(())
    }
}

pub(crate) fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, value)?;
    writeln!(out).and_then(|()| out.flush())
}

pub(crate) fn local_time(time: Timestamp) -> String {
    TimeZone::system().to_datetime(time).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

pub(crate) fn took(from: Timestamp, to: Option<Timestamp>) -> String {
    duration::brief(to.unwrap_or_else(Timestamp::now).duration_since(from).try_into().unwrap_or_default())
}
