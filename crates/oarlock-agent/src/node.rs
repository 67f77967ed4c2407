//! One job on this node, from finding the other nodes to recording its outcome.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use oarlock_os::off_loop;
use oarlock_store::{LogWriter, Run, Store};
use oarlock_types::{Event, Failure, FailureKind, NodeSpec, Notice, Outcome, Signal};

use crate::follow::Parting;
use crate::keeper::Keeper;
use crate::meeting::{self, Adrift, Found, Meeting};
use crate::meter::Meter;
use crate::output::Output;
use crate::rank::{Node, Variables};
use crate::requests::Request;
use crate::state::StateDir;
use crate::warm::Pool;
use crate::{Agent, desk};

/// The job, as the store knows it.
#[derive(Default)]
pub(crate) struct Entry {
    pub(crate) id: String,
    pub(crate) run: Option<Run>,
    /// This node's journal has its events.
    pub(crate) is_ours: bool,
    /// The first coordinator has this store too, so the nodes can choose another in it.
    pub(crate) is_shared: bool,
    pub(crate) is_unfinished: bool,
}

impl Agent {
    pub(crate) async fn serve(
        &mut self,
        spec: &Rc<NodeSpec>,
        output: &Rc<Output>,
    ) -> Result<(), meeting::Error> {
        // Imports begin now, while the other nodes are still arriving.
        let pool = Pool::start(spec.clone(), self.children.clone(), self.spares.clone());
        let served = self.take_part(spec, output, &pool).await;
        pool.close();
        served
    }

    async fn take_part(
        &mut self,
        spec: &Rc<NodeSpec>,
        output: &Rc<Output>,
        pool: &Rc<Pool>,
    ) -> Result<(), meeting::Error> {
        let store = self.records.store(spec.store.as_ref())?;
        let Some(mut entry) = self.begin_call(spec, store.as_ref()).await else { return Ok(()) };
        let attending = meeting::attend(spec, store.clone(), self.notices.clone());
        let mut meeting = match self.unless_stopped(spec, &entry, attending).await {
            Ok(meeting) => meeting?,
            Err(outcome) => {
                self.record(&entry, Event::Ended { outcome });
                return Ok(());
            }
        };
        if spec.job.call().is_none() {
            entry = self.begin_script(spec, store.as_ref(), &meeting).await;
        }
        entry.run.iter().for_each(|run| output.store_in(LogWriter::new(run, &entry.id)));
        let state = Rc::new(StateDir::new(spec, entry.run.as_ref(), &entry.id, self.notices.clone()));
        if spec.job.policy.first_attempt > 0 {
            state.inherit(spec.job.policy.stint.is_none_or(|stint| stint.is_resumed)).await?;
        }
        let (run, port) = (meeting.welcome.run.clone(), meeting.seat.port);
        self.notices.send(Notice::Joined { run, port, recorded: entry.run.is_some() });

        let meter = Rc::new(Meter::new(entry.run.as_ref(), &entry.id, self.notices.clone())?);
        let desk = desk::open(spec)?;
        let (outcome, host) = loop {
            let Meeting { welcome, seat, reports, mut orders, route, mut host } = meeting;
            host.iter_mut().for_each(|host| host.open_doors());
            let own_ip = route.own_ip;
            let node = Rc::new(Node {
                spec: spec.clone(),
                children: self.children.clone(),
                pool: pool.clone(),
                output: output.clone(),
                meter: meter.clone(),
                variables: Variables::new(
                    spec.clone(),
                    welcome.run.clone(),
                    route,
                    seat.port,
                    output.log_dir(),
                    state.path.clone(),
                    meter.inbox(),
                ),
                lifelines: self.lifelines.clone(),
                store: store.clone(),
                keeper: Keeper::new(
                    spec.clone(),
                    entry.run.clone(),
                    entry.id.clone(),
                    reports.clone(),
                    self.notices.clone(),
                ),
                watch: Default::default(),
                is_evicted: Default::default(),
                state: state.clone(),
                reports,
                notices: self.notices.clone(),
            });
            let last = match self.follow(&node, &mut orders, &desk, host.is_some(), &mut entry).await? {
                Parting::Ended(outcome) => break (outcome, host.map(|host| (host, node))),
                Parting::Adrift(last) => last,
            };
            drop((node, orders));
            let message = "the coordinator's node was lost: its agent died or cannot be reached";
            let failure = Failure::new(FailureKind::NodeLost, message);
            let may_go_on = last.as_ref().is_none_or(|last| {
                host.is_some()
                    || spec
                        .job
                        .policy
                        .after_loss(last.attempt, meeting::predecessor(last, &failure))
                        .is_some()
            });
            let Some(run) =
                entry.run.clone().filter(|_| entry.is_shared && spec.job.policy.is_contested && may_go_on)
            else {
                break (Outcome::Failed { attempt: None, failure }, None);
            };
            // Whoever coordinates next has the word from here on.
            entry.is_ours = false;
            self.notices.warn("this node has lost touch with the job, and looks for its coordinator");
            let term = last.as_ref().map_or(0, |last| last.term);
            let adrift = Adrift { run, welcome, seat, member: last.zip(own_ip), term, failure };
            let notices = self.notices.clone();
            meeting = match self.unless_stopped(spec, &entry, adrift.seek(spec, &notices)).await {
                Ok(found) => match found? {
                    Found::Meeting(meeting) => *meeting,
                    Found::Ended(outcome) => break (outcome, None),
                },
                Err(outcome) => break (outcome, None),
            };
        };
        tokio::join!(state.close(), meter.close());
        let Some((host, node)) = host else {
            self.record(&entry, Event::Ended { outcome });
            return Ok(());
        };
        node.keeper.tidied().await;
        let outcome = match (outcome, node.keeper.untold_failure()) {
            (Outcome::Succeeded { attempt, .. }, Some(error)) => Outcome::Failed {
                attempt: Some(attempt),
                failure: Failure::new(FailureKind::Exception, error),
            },
            (outcome, _) => outcome,
        };
        if let Some(call) = spec.job.call() {
            let mut products = host.products.take();
            products.is_unlike_its_key |=
                node.keeper.is_foreign() || state.is_inherited.get() || entry.is_unfinished;
            self.record(&entry, products.settle(&spec.job, call, &outcome, store, &self.notices).await);
        }
        self.record(&entry, Event::Ended { outcome });
        host.task.await.ok();
        if let Some(run) = entry.run {
            run.remove_views(&entry.id).ok();
            if spec.job.policy.is_contested && entry.is_ours {
                let name = meeting::meeting_name(&spec.rendezvous);
                off_loop(move || run.store.set_successor(&name, None)).await.ok();
            }
        }
        Ok(())
    }

    /// `None` if the driver has died meanwhile.
    async fn begin_call(&mut self, spec: &NodeSpec, store: Option<&Store>) -> Option<Entry> {
        let Some(call) = spec.job.call() else { return Some(Entry::default()) };
        let (run, is_ours) =
            (store.map(|store| store.run(call.run.clone())), spec.rendezvous.coordinates == Some(true));
        if let Some(run) = run.as_ref().filter(|_| is_ours) {
            self.records.open_for(run, call.generation).await;
            if rustix::process::getppid() != self.driver {
                return None;
            }
            let (key, holds, term) = (call.key.clone(), call.holds.clone(), spec.job.policy.term());
            self.records.record(Some(&call.job), Event::Taken { key, holds, term });
            if spec.job.policy.stint.is_some() {
                self.records.record(None, Event::Orphaned);
            }
        }
        Some(Entry { id: call.job.clone(), run, is_ours, ..Entry::default() })
    }

    async fn begin_script(&mut self, spec: &NodeSpec, store: Option<&Store>, meeting: &Meeting) -> Entry {
        let mut entry = Entry { id: meeting.welcome.run.script_job(), ..Entry::default() };
        let Some(run) = store.map(|store| store.run(meeting.welcome.run.clone())) else { return entry };
        match self.records.begin_script(&run, &spec.job).await {
            Err(error) => self.notices.warn(format!("this run is not recorded: {error}")),
            Ok(recorder) => {
                entry.is_ours = recorder.is_none();
                entry.is_shared =
                    *recorder.as_ref().unwrap_or(oarlock_os::this_process()) == meeting.welcome.founder;
                entry.run = Some(run.clone());
                if meeting.host.is_some() {
                    self.take_script_over(&mut entry, spec.job.policy.term()).await;
                    self.requests.watch_for_cancellation(run, 0, entry.id.clone());
                }
            }
        }
        entry
    }

    /// For the node of a coordinator that has replaced the one that was recording the run.
    pub(crate) async fn take_script_over(&mut self, entry: &mut Entry, term: u32) {
        if let Some(run) = entry.run.as_ref().filter(|_| !entry.is_ours) {
            entry.is_ours = true;
            self.records.open_for(run, 0).await;
            self.records.record(
                Some(&entry.id),
                Event::Taken { key: String::new(), holds: Default::default(), term },
            );
        }
    }

    pub(crate) fn record(&self, entry: &Entry, event: Event) {
        if entry.is_ours {
            self.records.record(Some(&entry.id), event.clone());
        }
        self.notices.send(Notice::Event(event));
    }

    #[expect(clippy::result_large_err, reason = "a job ends once")]
    async fn unless_stopped<T>(
        &mut self,
        spec: &NodeSpec,
        entry: &Entry,
        work: impl Future<Output = T>,
    ) -> Result<T, Outcome> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                done = &mut work => return Ok(done),
                request = self.next_request(spec, entry, false) => match request {
                    Request::Stop(signal, _) => return Err(Outcome::Cancelled { signal }),
                    // Its coordinator may have left already.
                    Request::Evicted | Request::Evicting if spec.node_rank != Some(0) => {
                        return Err(Outcome::CANCELLED);
                    }
                    _ => {}
                }
            }
        }
    }

    /// Safe to cancel.
    pub(crate) async fn next_request(
        &mut self,
        spec: &NodeSpec,
        entry: &Entry,
        has_started: bool,
    ) -> Request {
        let had_driver = self.requests.has_driver();
        let request = self.requests.next(&spec.job).await;
        if had_driver && !self.requests.has_driver() {
            self.records.orphaned();
        }
        match (request, spec.job.call().zip(entry.run.clone())) {
            // Nobody is left to start the other nodes.
            (Request::CarryOn, _) if !has_started && spec.nodes_here > 1 => {
                Request::Stop(Signal::TERM, Duration::ZERO)
            }
            (Request::CarryOn, Some((call, run))) if entry.is_ours => {
                self.requests.watch_for_cancellation(run, call.generation, call.job.clone());
                Request::CarryOn
            }
            (request, _) => request,
        }
    }
}
