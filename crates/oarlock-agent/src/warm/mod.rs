//! Gets ranks started with their imports already done.
//!
//! The fork server holds the libraries that the program is predicted to import, or was seen to.
//! While a restart is possible, each rank also has a standby: its successor, already forked, which
//! has imported whatever cannot be shared. `docs/fork-server.md` has the rules.

mod interpreter;
mod spawn;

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
use self::spawn::Spawner;
use crate::rank::{Env, RENDEZVOUS, per_rank_names};

/// Warming up waits until the ranks have begun no import for this long, so as not to slow them.
const QUIET: Duration = Duration::from_secs(1);
/// A standby's import may wait for ever on something that the running rank holds.
const STANDBY_PATIENCE: Duration = Duration::from_secs(120);
/// A program whose imports meet other conditions in each attempt is given up on after this many.
const MOST_STALE_ATTEMPTS: usize = 2;

struct Loaded {
    interpreter: Interpreter,
    steps: Vec<Step>,
}

struct Standby {
    loaded: Loaded,
    /// The server's steps when this was forked from it.
    inherited: Option<Vec<Step>>,
    env: Env,
}

#[derive(Default)]
struct Warm {
    predicted: bool,
    server: Option<Loaded>,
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
    warm: Mutex<Warm>,
    known: RefCell<Knowledge>,
    /// What is warm was found not to fit the program.
    discard: Cell<bool>,
    news: Notify,
    warming: RefCell<Option<AbortHandle>>,
}

impl Pool {
    pub(crate) fn start(spec: Rc<NodeSpec>, children: Rc<Children>) -> Rc<Self> {
        let known = Knowledge { reason: reason_not_to_fork(&spec).map(String::from), ..Knowledge::default() };
        let pool = Rc::new(Self {
            spawner: Spawner::new(spec, children),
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
        interpreter.send(
            &Request::Run { env, args: self.spawner.own_args(local_rank), reaches: reaches.as_ref() },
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

    fn virtual_devices(&self) -> bool {
        self.spawner.spec.job.torch.as_ref().is_some_and(|torch| torch.virtual_local_rank)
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

    /// Starts the first fork server, on what the program's source says that it will import.
    async fn predict(&self, warm: &mut Warm) {
        if self.discard.take() {
            (warm.server, warm.standbys) = Default::default();
        }
        if std::mem::replace(&mut warm.predicted, true) || !self.may_warm() {
            return;
        }
        let Ok(mut interpreter) = self.spawner.interpreter(&Env::new()) else { return };
        interpreter.send(&Request::Predict, &[]).ok();
        if let Some(Message::Predicted { steps, reason, reaches }) = interpreter.next().await {
            self.known.borrow_mut().reaches = Some(reaches);
            if self.virtual_devices() {
                return;
            }
            self.known.borrow_mut().reason = reason;
            warm.server = self.serve(Some(Loaded { interpreter, steps: Vec::new() }), steps).await;
        }
    }

    /// Adds to the fork server what all ranks were seen to import alike, and replaces it if it died.
    async fn share(&self, warm: &mut Warm) {
        let mut steps = warm.server.as_ref().map(|server| server.steps.clone()).unwrap_or_default();
        warm.server.take_if(|server| !server.interpreter.child.is_running());
        let has = warm.server.as_ref().map_or(0, |server| server.steps.len());
        {
            let known = self.known.borrow();
            let new_to_server = |rank| {
                let imports = known.imports.get(&rank).into_iter().flatten();
                let imports = imports.filter(|step| !known.unshareable.contains(&step.module));
                imports.filter(|step| step.shareable && !steps.contains(step)).cloned().collect::<Vec<_>>()
            };
            let common =
                (0..self.spawner.spec.job.ranks_per_node).map(new_to_server).reduce(|ours, theirs| {
                    ours.into_iter().zip(theirs).take_while(|(a, b)| a == b).map(|(step, _)| step).collect()
                });
            steps.extend(common.unwrap_or_default());
        }
        if steps.len() > has && self.may_warm() && !self.virtual_devices() {
            warm.server = self.serve(warm.server.take(), steps).await;
        }
    }

    /// A fork server with as many of `steps` as can be forked. `server` holds the first of them.
    async fn serve(&self, mut server: Option<Loaded>, mut steps: Vec<Step>) -> Option<Loaded> {
        let (withheld, mut spoiled_before) = (per_rank_names(&self.spawner.spec), false);
        // With nothing to preload, a fork is still quicker, unless there was a reason to preload nothing.
        while !steps.is_empty() || self.known.borrow().reason.is_none() {
            let mut loaded = match server.take() {
                Some(loaded) => loaded,
                None => {
                    Loaded { interpreter: self.spawner.interpreter(&Env::new()).ok()?, steps: Vec::new() }
                }
            };
            let Err((index, reason)) = loaded.preload(&steps, &Env::new(), &withheld, true).await else {
                return Some(loaded);
            };
            let mut known = self.known.borrow_mut();
            // Each try costs all the imports again, so the second spoiler takes the later steps with it.
            let end = if std::mem::replace(&mut spoiled_before, true) {
                steps.len()
            } else {
                steps.len().min(index + 1)
            };
            known.unshareable.extend(steps.drain(index..end).map(|step| step.module));
            known.reason = Some(reason);
        }
        None
    }

    async fn stand_by(
        &self,
        rank: u32,
        env: Env,
        earlier: Option<Standby>,
        server: Option<&Loaded>,
    ) -> Option<Standby> {
        let inherited = server.map(|server| server.steps.clone());
        let mut earlier = earlier.filter(|standby| standby.suits(&env) && standby.inherited == inherited);
        let mut early_env = env.clone();
        early_env.retain(|name, _| !RENDEZVOUS.contains(&name.as_str()));
        loop {
            let steps: Vec<_> = {
                let known = self.known.borrow();
                let imports = known
                    .imports
                    .get(&rank)?
                    .iter()
                    .take_while(|step| !known.unloadable.contains(&step.module));
                imports
                    .filter(|step| !inherited.iter().flatten().any(|shared| shared == *step))
                    .cloned()
                    .collect()
            };
            let mut loaded =
                match (earlier.take().filter(|standby| steps.starts_with(&standby.loaded.steps)), server) {
                    (Some(standby), _) => standby.loaded,
                    (None, Some(server)) => Loaded {
                        interpreter: server.interpreter.fork(self.spawner.children.clone()).await.ok()?,
                        steps: Vec::new(),
                    },
                    (None, None) => {
                        Loaded { interpreter: self.spawner.interpreter(&early_env).ok()?, steps: Vec::new() }
                    }
                };
            let first_new = loaded.steps.len();
            let preloading =
                timeout(STANDBY_PATIENCE, loaded.preload(&steps, &early_env, &RENDEZVOUS, false));
            let Err((index, reason)) =
                preloading.await.unwrap_or_else(|_| Err((first_new, "an import hung".into())))
            else {
                return Some(Standby { loaded, inherited, env });
            };
            let mut known = self.known.borrow_mut();
            known.reason = Some(reason);
            known.unloadable.insert(steps.get(index)?.module.clone());
        }
    }
}

impl Standby {
    fn suits(&self, env: &Env) -> bool {
        let early = |(name, _): &(&String, &String)| !RENDEZVOUS.contains(&name.as_str());
        self.loaded.interpreter.child.is_running()
            && self.env.iter().filter(early).eq(env.iter().filter(early))
    }
}

impl Loaded {
    /// Imports those of `steps` that it lacks. The error is the index of the step that spoiled it, and why.
    async fn preload(
        &mut self,
        steps: &[Step],
        env: &Env,
        withheld: &[&str],
        to_fork: bool,
    ) -> Result<(), (usize, String)> {
        let has = self.steps.len();
        self.interpreter.send(&Request::Preload { steps: &steps[has..], env, withheld, to_fork }, &[]).ok();
        match self.interpreter.next().await {
            Some(Message::Preloaded {}) => {
                self.steps = steps.to_vec();
                Ok(())
            }
            Some(Message::Spoiled { step, reason }) => Err((has + step, reason)),
            _ => Err((
                has,
                format!("the interpreter that was preloading {}", self.interpreter.child.wait().await),
            )),
        }
    }
}

fn reason_not_to_fork(spec: &NodeSpec) -> Option<&'static str> {
    if matches!(spec.job.program, Program::Command { .. }) {
        Some("the program is not run by Oarlock's own Python")
    } else if !spec.job.fork {
        Some("forking is turned off")
    } else if spec.job.torch.as_ref().is_some_and(|torch| torch.virtual_local_rank) {
        Some("--virtual-local-rank gives each rank other devices")
    } else {
        None
    }
}
