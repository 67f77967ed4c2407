//! One job on this node: carries out the coordinator's orders and the driver's requests.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use oarlock_os::Receiver;
use oarlock_store::{LogWriter, Run};
use oarlock_types::{Event, Failure, FailureKind, NodeSpec, Notice, Order, Outcome, Report, Signal};

use crate::Agent;
use crate::attempt::Attempt;
use crate::meeting::{self, Meeting};
use crate::output::Output;
use crate::rank::{Node, Variables};
use crate::requests::Request;
use crate::warm::Pool;

/// The job, as the store knows it.
struct Entry {
    id: String,
    run: Option<Run>,
    /// This node's journal has its events.
    is_ours: bool,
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
        let mut entry = Entry { id: String::new(), run: None, is_ours: false };
        if let Some(call) = spec.job.call() {
            let is_ours = spec.rendezvous.coordinates == Some(true);
            entry = Entry {
                id: call.job.clone(),
                run: store.as_ref().map(|store| store.run(call.run.clone())),
                is_ours,
            };
            if let Some(run) = entry.run.as_ref().filter(|_| is_ours) {
                self.records.open_for(run, call).await;
                if rustix::process::getppid() != self.driver {
                    return Ok(());
                }
                self.records.record(
                    Some(&call.job),
                    Event::Taken { key: call.key.clone(), holds: call.holds.clone() },
                );
            }
        }
        let mut attending = pin!(meeting::attend(spec, self.notices.clone()));
        let meeting = tokio::select! {
            meeting = &mut attending => meeting?,
            (signal, _) = self.next_stop(spec, &entry, false) => {
                self.record(&entry, Event::Ended { outcome: Outcome::Cancelled { signal } });
                return Ok(());
            }
        };
        let Meeting { run, port, reports, mut orders, route, host, products } = meeting;
        if spec.job.call().is_none() {
            entry = Entry {
                id: run.script_job(),
                run: store.as_ref().map(|store| store.run(run.clone())),
                is_ours: true,
            };
            self.begin_script(spec, &mut entry, host.is_some()).await;
        }
        entry.run.iter().for_each(|run| output.store_in(LogWriter::new(run, &entry.id)));
        self.notices.send(Notice::Joined { run: run.clone(), port, recorded: entry.run.is_some() });

        let node = Rc::new(Node {
            spec: spec.clone(),
            children: self.children.clone(),
            pool: pool.clone(),
            output: output.clone(),
            variables: Variables::new(spec.clone(), run, route, port, output.log_dir()),
            lifelines: self.lifelines.clone(),
            store: store.clone(),
            reports,
            notices: self.notices.clone(),
        });
        let outcome = self.follow(&node, &mut orders, host.is_some(), &entry).await?;
        if let Some(call) = spec.job.call().filter(|_| entry.is_ours) {
            let produced = products.take().settle(&spec.job, call, &outcome, store, &self.notices).await;
            self.record(&entry, produced);
        }
        self.record(&entry, Event::Ended { outcome });
        if let Some(host) = host {
            host.await.ok();
            entry.run.iter().for_each(|run| _ = run.remove_views(&entry.id));
        }
        Ok(())
    }

    async fn begin_script(&mut self, spec: &NodeSpec, entry: &mut Entry, is_host: bool) {
        let Some(run) = entry.run.clone() else { return };
        if let Err(error) = self.records.begin_script(&run, &spec.job).await {
            self.notices.warn(format!("this run is not recorded: {error}"));
            entry.run = None;
        } else if is_host {
            self.requests.watch_for_cancellation(run, 0, entry.id.clone());
        }
    }

    fn record(&self, entry: &Entry, event: Event) {
        if entry.is_ours {
            self.records.record(Some(&entry.id), event.clone());
        }
        self.notices.send(Notice::Event(event));
    }

    /// The signal for the ranks, and how long they have. Safe to cancel.
    async fn next_stop(&mut self, spec: &NodeSpec, entry: &Entry, has_started: bool) -> (Signal, Duration) {
        loop {
            let had_driver = self.requests.has_driver();
            let request = self.requests.next(&spec.job).await;
            if had_driver && !self.requests.has_driver() {
                self.records.orphaned();
            }
            match (request, spec.job.call().zip(entry.run.clone())) {
                (Request::Stop(signal, grace), _) => return (signal, grace),
                // Nobody is left to start the other nodes.
                (Request::CarryOn, _) if !has_started && spec.nodes_here > 1 => {
                    return (Signal::TERM, Duration::ZERO);
                }
                (Request::CarryOn, Some((call, run))) if entry.is_ours => {
                    self.requests.watch_for_cancellation(run, call.generation, call.job.clone());
                }
                (Request::CarryOn, _) => {}
            }
        }
    }

    /// Follows orders until the job has ended for this node and its ranks are gone.
    async fn follow(
        &mut self,
        node: &Rc<Node>,
        orders: &mut Receiver<Order>,
        is_host: bool,
        entry: &Entry,
    ) -> Result<Outcome, meeting::Error> {
        let grace = node.spec.job.policy.grace;
        let (mut attempt, mut has_started) = (Attempt::none(), false);
        let outcome = loop {
            tokio::select! {
                order = orders.next() => match order {
                    Some(Order::Start(assignment)) => (attempt, has_started) = (Attempt::start(node.clone(), assignment), true),
                    Some(Order::Stop { signal, spare }) => attempt.stop(signal, spare, grace),
                    Some(Order::Record(Event::Ended { outcome })) => break Ok(outcome),
                    Some(Order::Record(event)) => self.record(entry, event),
                    Some(Order::Refuse(reason)) => break Err(meeting::Error::Refused(reason)),
                    None => {
                        let message = "the coordinator's node was lost: its agent died or cannot be reached";
                        break Ok(Outcome::Failed { attempt: None, failure: Failure::new(FailureKind::NodeLost, message) });
                    }
                },
                (signal, grace) = self.next_stop(&node.spec, entry, has_started) => {
                    node.reports.send(&Report::Leaving(signal));
                    attempt.stop(signal, None, grace);
                    if !is_host {
                        break Ok(Outcome::Cancelled { signal });
                    }
                }
            }
        };
        attempt.stop(Signal::TERM, None, grace);
        loop {
            tokio::select! {
                () = attempt.ended() => return outcome,
                (signal, grace) = self.next_stop(&node.spec, entry, true) => attempt.stop(signal, None, grace),
            }
        }
    }
}
