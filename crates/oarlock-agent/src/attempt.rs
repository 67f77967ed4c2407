//! One attempt on this node: starts its ranks, and leaves nothing of them behind.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use oarlock_types::{Assignment, Event, FailureKind, Fault, NodeStart, Report, Signal};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::rank::{Node, Rank, Stop};

/// How long a restart waits for the last attempt's output, or its metrics, to reach a slow store.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

/// The attempt is over once it has dropped its end of `stop`.
pub(crate) struct Attempt {
    stop: watch::Sender<Option<Stop>>,
    /// There once its ranks are gone, if they had a `Checkpointer`.
    training: Rc<Cell<Option<Event>>>,
}

impl Attempt {
    pub(crate) fn none() -> Self {
        Self { stop: watch::channel(None).0, training: Rc::default() }
    }

    pub(crate) fn start(node: Rc<Node>, assignment: Assignment) -> Self {
        let (stop, stopping) = watch::channel(None);
        let (training, attempt) = (Rc::<Cell<_>>::default(), assignment.attempt);
        let seen = training.clone();
        node.keeper.begin_attempt(&assignment);
        node.watch.begin_attempt(attempt);
        tokio::task::spawn_local(async move {
            tokio::select! {
                () = run(&node, &assignment, &stopping) => {}
                () = node.watch.keep(&node) => {}
                () = node.state.keep_sending() => {}
                () = node.meter.keep(&node, &assignment) => {}
            }
            tokio::join!(node.meter.end_attempt(FLUSH_PATIENCE), node.state.after_attempt());
            seen.set(node.keeper.end_attempt().map(|training| Event::Trained { attempt, training }));
            node.reports.send(&Report::Idle);
        });
        Self { stop, training }
    }

    pub(crate) fn take_training(&self) -> Option<Event> {
        self.training.take()
    }

    /// The first request picks the signal. A later one can only bring the kill forward.
    pub(crate) fn stop(&self, signal: Signal, spare: Option<u32>, grace: Duration) {
        let kill_at = Instant::now() + grace;
        self.stop.send_modify(|stop| {
            let stop = stop.get_or_insert(Stop { signal, spare, kill_at });
            stop.kill_at = stop.kill_at.min(kill_at);
        });
    }

    pub(crate) async fn ended(&self) {
        self.stop.closed().await;
    }
}

async fn run(node: &Rc<Node>, assignment: &Assignment, stopping: &watch::Receiver<Option<Stop>>) {
    if let Err(error) = node.state.before_attempt(assignment).await {
        let fault = Fault::new(
            FailureKind::Startup,
            format!("could not get the job's state from the store: {error}"),
        );
        return node.reports.send(&Report::Faulted { rank: assignment.first_rank, fault });
    }
    let local_ranks = 0..node.spec.job.ranks_per_node;
    let next = Assignment {
        attempt: assignment.attempt + 1,
        retries_used: assignment.retries_used + 1,
        ..assignment.clone()
    };
    let may_restart = assignment.retries_used < node.spec.job.policy.retries;
    node.pool.expect(
        may_restart.then(|| local_ranks.clone().map(|local| node.variables.of(&next, local)).collect()),
    );

    let starts: RefCell<Vec<Option<NodeStart>>> = RefCell::new(vec![None; local_ranks.len()]);
    let started = |local_rank: u32, start: NodeStart| {
        let mut starts = starts.borrow_mut();
        starts[local_rank as usize] = Some(start);
        if starts.iter().all(Option::is_some)
            && let Some(coldest) = starts.iter().flatten().max_by_key(|start| start.mode)
        {
            node.reports.send(&Report::Started(coldest.clone()));
        }
    };
    let ranks = local_ranks.map(|local| Rank::new(node, assignment, local).run(stopping.clone(), &started));
    let remains = join_all(ranks).await;

    node.children.sweep(|session| node.pool.owns_session(session)).await;
    // Only now is the output complete: the ranks' children wrote to it too.
    drop(remains);
    node.lifelines.release();
    tokio::time::timeout(FLUSH_PATIENCE, node.output.stored()).await.ok();
}
