//! One node: it joins the gang, runs its ranks, keeps their output and, on node 0, hosts the coordinator.

mod attempt;
mod meeting;
mod node;
mod output;
mod rank;
mod recorder;
mod warm;

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use oarlock_os::{Children, Receiver, Sender};
use oarlock_types::{Control, NodeSpec, Notice};

/// The agent's connections to the driver that started it.
pub struct DriverFds {
    /// Brings the `NodeSpec` and then `Control` messages, and takes `Notice`s.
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

pub fn run(driver: DriverFds) -> io::Result<()> {
    oarlock_os::block_on(async {
        let children = Children::adopt_all()?;
        let (sender, mut receiver) =
            oarlock_os::link::<Notice, NodeSpec>(oarlock_os::unix_stream(driver.control)?);
        let Some(spec) = receiver.next().await else { return Ok(()) };
        let control: Receiver<Control> = receiver.cast();
        let notices = Notices(Rc::new(sender));
        let spec = Rc::new(spec);

        let output = output::Output::new(spec.clone(), driver.output, notices.clone());
        let lifelines = rank::Lifelines::new(driver.lifelines)?;
        let served =
            node::serve(spec.clone(), children.clone(), control, lifelines, output.clone(), notices.clone());
        if let Err(error) = served.await {
            notices.send(Notice::Unable(error.to_string()));
        }
        children.sweep_all().await;
        output.close_files().await;
        notices.send(Notice::Done);
        if !notices.0.flush().await {
            // The driver would have removed it, had it lived.
            fs_err::remove_dir_all(&spec.scratch).ok();
        }
        output.close_live().await;
        Ok(())
    })?
}
