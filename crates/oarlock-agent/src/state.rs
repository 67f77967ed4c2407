//! Keeps the job's state directory and the store in step. One node on each machine does.

use std::cell::Cell;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use oarlock_os::off_loop;
use oarlock_store::{Run, State};
use oarlock_types::{Assignment, NodeSpec};
use tokio::sync::Mutex;

use crate::Notices;

const SEND_EVERY: Duration = Duration::from_secs(3);

pub(crate) struct StateDir {
    pub(crate) path: PathBuf,
    /// `None` where another node looks after it.
    state: Option<Arc<Mutex<State>>>,
    is_remote: bool,
    /// Other machines write to it too.
    is_spread: bool,
    is_first: Cell<bool>,
    /// An earlier take of the job, perhaps with other code, has left state.
    pub(crate) is_inherited: Cell<bool>,
    notices: Notices,
}

impl StateDir {
    pub(crate) fn new(spec: &NodeSpec, run: Option<&Run>, job: &str, notices: Notices) -> Self {
        let is_spread = spec.nodes_here < spec.job.policy.max_nodes;
        let state = run.map(|run| run.state(job, if is_spread { &spec.name } else { "" }));
        Self {
            path: state
                .as_ref()
                .map_or_else(|| spec.scratch.join(format!("{job}.state")), |state| state.path.clone()),
            state: state
                .filter(|_| spec.nodes_here == 1 || spec.node_rank == Some(0))
                .map(|state| Arc::new(Mutex::new(state))),
            is_remote: run.is_some_and(|run| run.store.is_remote()),
            is_spread,
            is_first: Cell::new(true),
            is_inherited: Cell::new(false),
            notices,
        }
    }

    async fn with<T: Default + Send + 'static>(
        &self,
        act: impl FnOnce(&mut State) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let Some(state) = self.state.clone() else { return Ok(T::default()) };
        let mut state = state.lock_owned().await;
        off_loop(move || act(&mut state)).await
    }

    /// For a job that is resumed or requeued, before any of its nodes starts a rank.
    pub(crate) async fn inherit(&self, is_resumed: bool) -> io::Result<()> {
        self.with(State::bring).await.map(|has_any| self.is_inherited.set(has_any && is_resumed))
    }

    pub(crate) async fn before_attempt(&self, assignment: &Assignment) -> io::Result<()> {
        if self.is_remote && self.is_spread && assignment.attempt > 0 {
            self.with(State::bring).await?;
        }
        Ok(())
    }

    /// Never ends.
    pub(crate) async fn keep_sending(&self) {
        if !self.is_remote {
            return std::future::pending().await;
        }
        loop {
            tokio::time::sleep(SEND_EVERY).await;
            self.send(true).await;
        }
    }

    async fn send(&self, are_running: bool) -> bool {
        let error = self.with(move |state| state.send(are_running)).await.err();
        if let Some(error) = error.as_ref().filter(|_| self.is_first.replace(false) || !are_running) {
            self.notices.warn(format!("{} is not in the store: {error}", self.path.display()));
        }
        error.is_none()
    }

    /// The other machines need it for the next attempt.
    pub(crate) async fn after_attempt(&self) {
        if self.is_remote && self.is_spread {
            self.send(false).await;
        }
    }

    pub(crate) async fn close(&self) {
        if self.is_remote && self.path.exists() && self.send(false).await {
            self.with(|state| state.forget()).await.ok();
        }
    }
}
