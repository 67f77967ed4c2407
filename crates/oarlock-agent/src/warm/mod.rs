//! Gets ranks started with their imports already done.
//!
//! The fork server holds the libraries that the program is predicted to import, or was seen to.
//! While a restart is possible, each rank also has a standby: its successor, already forked, which
//! has imported whatever cannot be shared. `docs/fork-server.md` has the rules.

mod interpreter;
mod server;
mod spares;
mod spawn;
mod standby;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use oarlock_os::{Child, Children};
use oarlock_types::{NodeSpec, NodeStart, Program, StartMode};
use tokio::sync::{Mutex, Notify};
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::timeout;

pub(crate) use self::interpreter::{Interpreter, Message, Raised};
use self::interpreter::{Request, Step};
use self::spares::Lease;
pub(crate) use self::spares::Spares;
use self::spawn::Spawner;
use self::standby::Standby;
use crate::rank::Env;

/// Warming up waits until the ranks have begun no import for this long, so as not to slow them.
const QUIET: Duration = Duration::from_secs(1);
/// A program whose imports meet other conditions in each attempt is given up on after this many.
const MOST_STALE_ATTEMPTS: usize = 2;

struct Loaded {
    interpreter: Interpreter,
    steps: Vec<Step>,
}

#[derive(Default)]
struct Warm {
    predicted: bool,
    server: Option<Loaded>,
    /// Present if later jobs may have the server.
    lease: Option<Lease>,
    standbys: HashMap<u32, Standby>,
}

#[derive(Default)]
struct Knowledge {
    /// For each local rank, the libraries that it imports, preloaded or not.
    imports: HashMap<u32, Vec<Step>>,
    /// Modules that spoiled a fork server, and those that spoiled a standby.
    unshareable: HashSet<String>,
    unloadable: HashSet<String>,
    stale_attempts: HashSet<u32>,
    reason: Option<String>,
    reaches: Option<serde_json::Value>,
    /// The ranks' variables in the next attempt, if there can be one.
    next: Option<Vec<Env>>,
}

pub(crate) struct Pool {
    spawner: Spawner,
    spares: Rc<Spares>,
    warm: Mutex<Warm>,
    known: RefCell<Knowledge>,
    /// What is warm was found not to fit the program.
    discard: Cell<bool>,
    news: Notify,
    warming: RefCell<Option<AbortHandle>>,
}

impl Pool {
    pub(crate) fn start(spec: Rc<NodeSpec>, children: Rc<Children>, spares: Rc<Spares>) -> Rc<Self> {
        let known = Knowledge { reason: reason_not_to_fork(&spec).map(String::from), ..Knowledge::default() };
        let pool = Rc::new(Self {
            spawner: Spawner::new(spec, children, spares.sessions.clone()),
            spares,
            warm: Mutex::default(),
            known: RefCell::new(known),
            discard: Cell::new(false),
            news: Notify::new(),
            warming: RefCell::default(),
        });
        pool.warming.replace(Some(spawn_local(pool.clone().keep_warm()).abort_handle()));
        pool
    }

    pub(crate) fn close(&self) {
        self.warming.take().inspect(|warming| warming.abort());
        // A server that is in the middle of a request is no use to anyone.
        if let Ok(mut warm) = self.warm.try_lock()
            && let Warm { server: Some(server), lease: Some(lease), .. } = std::mem::take(&mut *warm)
            && !self.discard.get()
        {
            self.spares.give_back(server, lease);
        }
    }

    pub(crate) fn owns_session(&self, session: i32) -> bool {
        self.spawner.owns_session(session)
    }

    /// An attempt begins. `next` holds the ranks' variables for the one after it.
    pub(crate) fn expect(&self, next: Option<Vec<Env>>) {
        self.known.borrow_mut().next = next;
        self.news.notify_one();
    }

    pub(crate) fn learn(&self, local_rank: u32, step: Step) {
        self.known.borrow_mut().imports.entry(local_rank).or_default().push(step);
        self.news.notify_one();
    }

    pub(crate) fn distrust(&self, attempt: u32, reason: String) {
        let mut known = self.known.borrow_mut();
        known.stale_attempts.insert(attempt);
        known.reason = Some(reason);
        known.imports.clear();
        self.discard.set(true);
    }

    fn may_warm(&self) -> bool {
        let spec = &self.spawner.spec;
        let in_python = !matches!(spec.job.program, Program::Command { .. });
        spec.job.fork && in_python && self.known.borrow().stale_attempts.len() < MOST_STALE_ATTEMPTS
    }

    /// Starts a rank on these descriptors: standard output, standard error and its lifeline.
    pub(crate) async fn launch(
        self: &Rc<Self>,
        local_rank: u32,
        env: &Env,
        fds: [BorrowedFd<'_>; 3],
    ) -> io::Result<(Child, Option<Interpreter>, NodeStart)> {
        let start = |mode, steps: &[Step]| {
            let mut seen = HashSet::new();
            let packages = steps.iter().filter_map(|step| step.module.split('.').next());
            let preloaded = packages.filter(|package| seen.insert(*package)).map(String::from).collect();
            NodeStart {
                node: self.spawner.spec.name.clone(),
                mode,
                preloaded,
                reason: self.known.borrow().reason.clone(),
            }
        };
        if let Program::Command { program, .. } = &self.spawner.spec.job.program {
            return Ok((
                self.spawner.command(program, local_rank, env, fds)?,
                None,
                start(StartMode::Fresh, &[]),
            ));
        }
        // On its own task, since a caller that gives up must not leave a request half answered.
        let taking = spawn_local(self.clone().take(local_rank, env.clone()));
        let (Loaded { mut interpreter, steps }, mode) = taking.await??;
        let learn = self.may_warm() && self.known.borrow().next.is_some();
        let reaches = self.known.borrow().reaches.clone().filter(|_| learn);
        let brief = self.spawner.spec.job.call().map(|call| call.brief.as_str());
        interpreter.send(
            &Request::Run { env, args: self.spawner.own_args(local_rank), reaches: reaches.as_ref(), brief },
            &fds,
        )?;
        interpreter.idle = None;
        let start = start(mode, &steps);
        self.known.borrow_mut().imports.insert(local_rank, steps);
        Ok((interpreter.child.clone(), Some(interpreter), start))
    }

    async fn take(self: Rc<Self>, local_rank: u32, env: Env) -> io::Result<(Loaded, StartMode)> {
        let mut warm = self.warm.lock().await;
        self.predict(&mut warm).await;
        if let Some(standby) = warm.standbys.remove(&local_rank).filter(|standby| standby.suits(&env)) {
            let Standby { mut loaded, inherited, .. } = standby;
            loaded.interpreter.wake();
            let mode = if inherited.is_some() { StartMode::Forked } else { StartMode::Standby };
            loaded.steps.splice(..0, inherited.unwrap_or_default());
            return Ok((loaded, mode));
        }
        self.share(&mut warm).await;
        let forking = warm
            .server
            .as_ref()
            .map(|server| (server.interpreter.fork(self.spawner.children.clone()), server.steps.clone()));
        drop(warm);
        if let Some((forking, steps)) = forking
            && let Ok(interpreter) = forking.await
        {
            return Ok((Loaded { interpreter, steps }, StartMode::Forked));
        }
        Ok((Loaded { interpreter: self.spawner.interpreter(&env)?, steps: Vec::new() }, StartMode::Fresh))
    }

    async fn keep_warm(self: Rc<Self>) {
        self.predict(&mut *self.warm.lock().await).await;
        loop {
            self.news.notified().await;
            while timeout(QUIET, self.news.notified()).await.is_ok() {}
            let mut warm = self.warm.lock().await;
            self.predict(&mut warm).await;
            let next = self.known.borrow().next.clone().filter(|_| self.may_warm()).unwrap_or_default();
            if !next.is_empty() {
                self.share(&mut warm).await;
            }
            let mut earlier = std::mem::take(&mut warm.standbys);
            let standbys = (0..)
                .zip(next)
                .map(|(rank, env)| self.stand_by(rank, env, earlier.remove(&rank), warm.server.as_ref()));
            let standbys = join_all(standbys).await;
            warm.standbys =
                (0..).zip(standbys).filter_map(|(rank, standby)| Some((rank, standby?))).collect();
        }
    }
}

fn reason_not_to_fork(spec: &NodeSpec) -> Option<&'static str> {
    if matches!(spec.job.program, Program::Command { .. }) {
        Some("the program is not run by Oarlock's own Python")
    } else if !spec.job.fork {
        Some("forking is turned off")
    } else if spec.job.torch().is_some_and(|torch| torch.virtual_local_rank) {
        Some("--virtual-local-rank gives each rank other devices")
    } else {
        None
    }
}
