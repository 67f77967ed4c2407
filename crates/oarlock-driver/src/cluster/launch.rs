//! `oarlock launch` on a cluster.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::rc::Rc;

use oarlock_backends::slurm::{Needs, Work};
use oarlock_os::off_loop;
use oarlock_store::{Journal, Store};
use oarlock_types::{Event, Installation, JobSpec, Location, Outcome, Program, Signal};

use super::{Cargo, Cluster, Errand, SOURCES, Seat, Site, Venue, keep_sources};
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
        Needs {
            name: name.clone(),
            min_nodes: policy.min_nodes,
            max_nodes: policy.max_nodes,
            ranks_per_node: *ranks_per_node,
            is_gang: true,
            gpus: self.venue.profile.gpus,
            grace: policy.grace,
            ..Needs::default()
        }
    }
}

pub fn preview(launch: &Launch) -> Result<String, Error> {
    let site = Site {
        directory: &std::env::current_dir()?,
        store: &launch.location,
        python: &launch.installation.python,
    };
    launch.venue.script(&launch.needs(), Work::Launch(&launch.args), &site)
}

/// A `detached` one prints its run's id and returns `None`, once the job needs this process no more.
pub fn launch(launch: Launch, detached: bool) -> Result<Option<Launched>, Error> {
    preview(&launch)?;
    let run = Store::create(launch.location.clone())?.run(oarlock_os::new_run_id()?);
    let (directory, job, retries) =
        (std::env::current_dir()?, run.id.script_job(), launch.spec.policy.retries);
    let script = if let Program::Script { path, .. } = &launch.spec.program {
        Some(PathBuf::from(path))
    } else {
        None
    };
    keep_sources(script.as_deref(), &directory, &run.batch_directory(0).join(SOURCES))?;
    run.claim_generation(0)?;
    let journal = Journal::begin_script(&run, &launch.spec.name, retries);
    let (needs, cargo) = (launch.needs(), Cargo::Launch(launch.args));
    let errand = Errand {
        run: run.clone(),
        generation: 0,
        job: job.clone(),
        needs,
        directory,
        cargo,
        is_preview: false,
    };
    oarlock_os::block_on(async {
        // A lost connection to the login node leaves the job running.
        let mut signals = oarlock_os::signals(&[Signal::INT, Signal::TERM, Signal::QUIT])?;
        let (interrupt, mut interrupts) = tokio::sync::mpsc::unbounded_channel();
        let live = Rc::new(Live::start(Labels::Alone, false)?);
        let (cluster, told) =
            (Cluster::new(launch.venue, launch.installation.python, live.clone()), live.clone());
        tokio::task::spawn_local(async move {
            while let Some(signal) =
                signals.recv().await.filter(|signal| interrupt.send(Interrupt::Signal(*signal)).is_ok())
            {
                told.say(format!("got {signal}, and cancels the job; Ctrl-C again kills its ranks now"));
            }
        });
        journal.stored().await.ok();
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
                let followed = cluster
                    .follow(handed, (&Watcher::new(run.clone()), &job, 0), &mut interrupts, |_| {})
                    .await?;
                if !followed.take.is_recorded {
                    followed.remark.iter().for_each(|remark| {
                        journal.record(Some(&job), Event::Ousted { remark: remark.clone() })
                    });
                    journal.record(Some(&job), Event::Ended { outcome: followed.outcome.clone() });
                }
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
        let report = report.or(remark.map(|remark| format!("{task} was cancelled: {remark}")));
        Ok(Some(Launched { outcome, report }))
    })?
}
