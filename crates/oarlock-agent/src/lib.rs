//! One node: it joins the gang, runs its ranks, keeps their output and, on node 0, hosts the coordinator.
//! An agent serves one job at a time, so every process below it is that job's.

mod attempt;
mod desk;
mod follow;
mod keeper;
mod meeting;
mod meter;
mod node;
mod output;
mod products;
mod rank;
mod records;
mod requests;
mod state;
mod warm;
mod watch;

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use oarlock_os::{Children, Scratch, Sender};
use oarlock_types::{Control, NodeSpec, Notice};

use crate::output::{Output, Sink};
use crate::rank::Lifelines;
use crate::records::Records;
use crate::requests::Requests;
use crate::warm::Spares;

/// The agent's connections to the driver that started it.
pub struct DriverFds {
    /// Brings `Control` messages, and takes `Notice`s.
    pub control: OwnedFd,
    /// Takes the chunks to show live.
    pub output: OwnedFd,
    /// Both ends of a socket that the driver only holds open.
    pub lifelines: [OwnedFd; 2],
}

#[derive(Clone)]
struct Notices(Rc<Sender<Notice>>);

impl Notices {
    fn send(&self, notice: Notice) {
        self.0.send(&notice);
    }

    fn warn(&self, warning: impl Into<String>) {
        self.send(Notice::Warning(warning.into()));
    }
}

/// What lasts from one job to the next.
struct Agent {
    driver: Option<rustix::process::Pid>,
    children: Rc<Children>,
    notices: Notices,
    requests: Requests,
    records: Records,
    lifelines: Rc<Lifelines>,
    live: Rc<Sink>,
    spares: Rc<Spares>,
}

pub fn run(driver: DriverFds, scratch: &std::path::Path) -> io::Result<()> {
    let _scratch = Scratch::enter(scratch)?;
    oarlock_os::block_on(async {
        let stream = oarlock_os::unix_stream(driver.control)?;
        let driver_pid = stream.peer_cred()?.pid().and_then(rustix::process::Pid::from_raw);
        let (sender, mut control) = oarlock_os::link::<Notice, Control>(stream);
        let children = Children::adopt_all()?;
        let notices = Notices(Rc::new(sender));
        let Some(Control::Start(first)) = control.next().await else { return Ok(()) };
        let mut agent = Agent {
            driver: driver_pid,
            children,
            requests: Requests::new(control, &first.job.stop_signals)?,
            records: Records::new(notices.clone()),
            notices,
            lifelines: Rc::new(Lifelines::new(driver.lifelines)?),
            live: Rc::new(output::to_driver(driver.output)),
            spares: Rc::default(),
        };
        agent.work(*first).await;
        while let Some(work) = agent.requests.next_work().await {
            match work {
                Control::Start(spec) => agent.work(*spec).await,
                Control::EndRun => {
                    agent.records.close().await;
                    agent.notices.send(Notice::Done { showed: false });
                }
                // It was meant for the job that has just ended.
                _ => {}
            }
        }
        agent.records.close().await;
        agent.children.sweep_all().await;
        agent.notices.0.flush().await;
        agent.live.flush().await;
        Ok(())
    })?
}

impl Agent {
    async fn work(&mut self, spec: NodeSpec) {
        let spec = Rc::new(spec);
        let output = Output::new(spec.clone(), self.live.clone(), self.notices.clone());
        if let Err(error) = self.serve(&spec, &output).await {
            self.notices.send(Notice::Unable(error.to_string()));
        }
        if spec.job.call().is_none() {
            self.children.sweep_all().await;
            self.records.close().await;
        }
        let showed = output.close().await;
        let scratch = rank::own_scratch(&spec);
        if scratch.exists() {
            oarlock_os::off_loop(move || fs_err::remove_dir_all(scratch)).await.ok();
        }
        self.notices.send(Notice::Done { showed });
    }
}
