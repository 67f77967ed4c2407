//! This machine's agents. One that has finished a job waits a while for the next, with its fork servers.

use std::cell::RefCell;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use oarlock_backends::{Agent, Local};
use oarlock_os::Scratch;
use oarlock_types::{Control, Installation, NodeSpec, Notice};
use tokio::time::Instant;

use crate::display::{Feed, Live};

/// Long enough to edit a notebook's cell.
const IDLE_FOR: Duration = Duration::from_secs(300);

pub(crate) struct Worker {
    pub(crate) agent: Agent,
    pub(crate) feed: Feed,
    /// The task that it ran last, and the run whose journal it has open.
    task: String,
    run: Option<String>,
    idle_since: Instant,
}

pub(crate) struct Agents {
    pub(crate) backend: Local,
    pub(crate) live: Rc<Live>,
    pub(crate) installation: Installation,
    pub(crate) scratch: PathBuf,
    /// The one that finished last comes last.
    idle: RefCell<Vec<Worker>>,
    most_idle: usize,
}

impl Agents {
    pub(crate) fn new(installation: Installation, scratch: &Scratch, live: Rc<Live>) -> io::Result<Self> {
        let (scratch, most_idle) =
            (scratch.path.clone(), std::thread::available_parallelism()?.get() * 2 + 4);
        let backend = Local::new(installation.clone(), scratch.clone());
        Ok(Self { backend, live, installation, scratch, idle: RefCell::default(), most_idle })
    }

    fn hire(&self) -> io::Result<Worker> {
        let (agent, output) = self.backend.start()?;
        Ok(Worker {
            agent,
            feed: self.live.show(output),
            task: String::new(),
            run: None,
            idle_since: Instant::now(),
        })
    }

    /// Has an agent start up while the first job is still being prepared.
    pub(crate) fn get_ready(&self) {
        if self.idle.borrow().is_empty() {
            self.idle.borrow_mut().extend(self.hire());
        }
    }

    pub(crate) fn start(&self, spec: NodeSpec) -> io::Result<Worker> {
        let mut idle = self.idle.borrow_mut();
        idle.retain(|worker| worker.agent.is_running());
        let warmest =
            idle.iter().rposition(|worker| worker.task == spec.job.name).or(idle.len().checked_sub(1));
        let mut worker = warmest.map_or_else(|| self.hire(), |index| Ok(idle.remove(index)))?;
        worker.task.clone_from(&spec.job.name);
        if spec.rendezvous.coordinates == Some(true) {
            worker.run = spec.job.call().map(|call| call.run.id.clone());
        }
        worker.agent.tell(&Control::Start(Box::new(spec)));
        Ok(worker)
    }

    pub(crate) fn rest(&self, worker: Worker) {
        self.idle.borrow_mut().push(Worker { idle_since: Instant::now(), ..worker });
        let too_many = self.idle.borrow().len().saturating_sub(self.most_idle);
        self.dismiss(too_many);
    }

    pub(crate) fn dismiss_the_long_idle(&self) {
        let count =
            self.idle.borrow().iter().take_while(|worker| worker.idle_since.elapsed() > IDLE_FOR).count();
        self.dismiss(count);
    }

    fn dismiss(&self, count: usize) {
        self.idle.borrow_mut().drain(..count).for_each(|worker| worker.agent.tell(&Control::Dismiss));
    }

    /// Returns once the agents' journals of the run are complete.
    pub(crate) async fn end_run(&self, run: &str) {
        let open: Vec<_> =
            self.idle.borrow_mut().extract_if(.., |worker| worker.run.as_deref() == Some(run)).collect();
        join_all(open.into_iter().map(async |mut worker| {
            worker.agent.tell(&Control::EndRun);
            while let Ok(notice) = worker.agent.next().await {
                match notice {
                    Notice::Warning(warning) => self.live.say(warning),
                    Notice::Done { .. } => return self.rest(Worker { run: None, ..worker }),
                    _ => {}
                }
            }
        }))
        .await;
    }

    /// No job is running.
    pub(crate) async fn close(&self) {
        let count = self.idle.borrow().len();
        self.dismiss(count);
        self.backend.close().await;
    }

    pub(crate) async fn kill(&self) {
        self.backend.kill_all();
        self.backend.close().await;
    }
}
