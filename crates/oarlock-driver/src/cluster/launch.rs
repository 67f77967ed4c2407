//! `oarlock launch` on a cluster.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::rc::Rc;

use oarlock_backends::Needs;
use oarlock_backends::slurm::Work;
use oarlock_os::off_loop;
use oarlock_store::{Journal, Run, Store};
use oarlock_types::{
    Event, Installation, JobSpec, Location, Outcome, Program, Signal, ousted_report, variables,
};

use super::slurm::Site;
use super::{Cargo, Cluster, Errand, SOURCES, Seat, Venue, keep_sources};
use crate::display::{Labels, Live};
use crate::supervisor::Interrupt;
use crate::watcher::Watcher;
use crate::{Error, Launched};

pub struct Launch {
    pub venue: Venue,
    pub spec: JobSpec,
    /// What each node makes that spec from.
    pub args: Vec<OsString>,
    pub location: Location,
    pub installation: Installation,
}

impl Launch {
    fn needs(&self) -> Needs {
        let JobSpec { name, policy, ranks_per_node, .. } = &self.spec;
        let plain = Needs::plain(name, policy.max_nodes, *ranks_per_node, policy.grace);
        Needs {
            min_nodes: policy.min_nodes,
            is_gang: true,
            gpus: self.venue.gpus(),
            retries: policy.retries,
            ..plain
        }
    }

    /// Those of the shell's that the script has in quotes.
    fn named_variables(&self) -> BTreeMap<String, String> {
        let Program::Script { path, .. } = &self.spec.program else { return BTreeMap::new() };
        let source = std::fs::read_to_string(path).unwrap_or_default();
        let words =
            source.split(['"', '\'']).filter(|word| !word.is_empty() && !variables::is_of_machine(word));
        words.filter_map(|name| Some((name.into(), std::env::var(name).ok()?))).collect()
    }

    async fn errand(&self, cluster: &Cluster, run: Run, is_preview: bool) -> Result<Errand, Error> {
        let mut needs = self.needs();
        if let Some(submitter) = cluster.kubernetes() {
            let none = |_| Error::Refused("a script needs `image` in the profile".into());
            needs.image = submitter.image(&run.id.id, None, false, false).await.map_err(none)?;
        }
        Ok(Errand {
            generation: 0,
            job: run.id.script_job(),
            needs,
            directory: std::env::current_dir()?,
            cargo: Cargo::Launch(self.args.clone(), self.spec.clone().into()),
            files: vec![run.batch_directory(0).join(SOURCES)],
            variables: self.named_variables(),
            is_preview,
            export: None,
            run,
        })
    }

    /// The batch script, or the manifests.
    pub fn preview(&self) -> Result<String, Error> {
        if let Venue::Slurm(venue) = &self.venue {
            let (directory, store, python) =
                (&std::env::current_dir()?, &self.location, &self.installation.python);
            return venue.script(&self.needs(), Work::Launch(&self.args), &Site { directory, store, python });
        }
        let run = Store::attach(self.location.clone())?.run(oarlock_os::new_run_id()?);
        oarlock_os::block_on(async {
            let live = Rc::new(Live::start(Labels::Alone, true)?);
            let cluster = Cluster::new(self.venue.clone(), self.installation.clone(), live);
            let errand = self.errand(&cluster, run, true).await?;
            match cluster
                .hand_over(errand, &mut tokio::sync::mpsc::unbounded_channel().1)
                .await?
                .map(|it| it.seat)
            {
                Some(Seat::Preview(manifests)) => Ok(manifests.unwrap_or_default()),
                _ => Ok(String::new()),
            }
        })?
    }
}

/// A `detached` one prints its run's id and returns `None`, once the job needs this process no more.
pub fn launch(launch: Launch, detached: bool) -> Result<Option<Launched>, Error> {
    launch.preview()?;
    let run = Store::create(launch.location.clone())?.run(oarlock_os::new_run_id()?);
    let (directory, job, retries) =
        (std::env::current_dir()?, run.id.script_job(), launch.spec.policy.retries);
    let script = if let Program::Script { path, .. } = &launch.spec.program {
        Some(PathBuf::from(path))
    } else {
        None
    };
    keep_sources(
        script.as_deref(),
        Some(&*directory).filter(|it| launch.venue.sees(it)),
        &run.batch_directory(0).join(SOURCES),
    )?;
    run.claim_generation(0)?;
    let journal = Journal::begin_script(&run, &launch.spec.name, retries);
    oarlock_os::block_on(async {
        // A lost connection to the login node leaves the job running.
        let mut signals = oarlock_os::signals(&[Signal::INT, Signal::TERM, Signal::QUIT])?;
        let (interrupt, mut interrupts) = tokio::sync::mpsc::unbounded_channel();
        let live = Rc::new(Live::start(Labels::Alone, false)?);
        let (cluster, told) =
            (Cluster::new(launch.venue.clone(), launch.installation.clone(), live.clone()), live.clone());
        tokio::task::spawn_local(async move {
            while let Some(signal) =
                signals.recv().await.filter(|signal| interrupt.send(Interrupt::Signal(*signal)).is_ok())
            {
                told.say(format!("got {signal}, and cancels the job; Ctrl-C again kills its ranks now"));
            }
        });
        journal.stored().await.ok();
        let errand = launch.errand(&cluster, run.clone(), false).await?;
        let (outcome, remark) = match cluster.hand_over(errand, &mut interrupts).await {
            Ok(Some(handed)) => {
                if let Seat::Queue(place) = &handed.seat {
                    journal.record(Some(&job), Event::Queued { key: String::new(), place: place.clone() });
                }
                journal.stored().await.ok();
                if detached && handed.interrupt.is_none() {
                    if let Seat::Child(steward) = &handed.seat {
                        journal.record(
                            None,
                            Event::Opened {
                                writer: oarlock_os::identify(steward.id() as i32),
                                generation: 0,
                            },
                        );
                    }
                    journal.close().await.ok();
                    live.finish().await;
                    return Ok(writeln!(std::io::stdout(), "{}", run.id.id).map(|()| None)?);
                }
                let (watcher, record) =
                    (Watcher::new(run.clone()), |event| journal.record(Some(&job), event));
                let followed =
                    cluster.follow(handed, (&watcher, &job, 0), &mut interrupts, |_| {}, record).await?;
                (followed.outcome, followed.remark)
            }
            Ok(None) => {
                journal.record(Some(&job), Event::Ended { outcome: Outcome::CANCELLED });
                (Outcome::Cancelled { signal: Signal::INT }, None)
            }
            Err(error) => {
                journal.record(Some(&job), Event::Ended { outcome: Outcome::unable(&error) });
                journal.close().await.ok();
                return Err(error);
            }
        };
        journal.close().await.ok();
        live.finish().await;
        off_loop(move || run.summarise()).await.ok();
        let task = &launch.spec.name;
        let Launched { outcome, report } = Launched::new(outcome, task, retries, Some(&job));
        let report = report.or(remark.map(|remark| ousted_report(task, &remark)));
        Ok(Some(Launched { outcome, report }))
    })?
}
