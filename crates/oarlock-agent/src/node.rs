//! The agent's loop: carries out the coordinator's orders and the driver's requests.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use oarlock_os::{Children, Receiver};
use oarlock_store::{Journal, Store, Writer};
use oarlock_types::{Control, Event, Failure, FailureKind, NodeSpec, Notice, Order, Outcome, Report, Signal};
use tokio::sync::mpsc;

use crate::Notices;
use crate::attempt::Attempt;
use crate::meeting::{self, Meeting};
use crate::output::Output;
use crate::rank::{Lifelines, Node, Variables};
use crate::recorder::Recorder;
use crate::warm::Pool;

/// The grace period once the launcher has been killed, since nobody is left to wait for.
const ORPHAN_GRACE: Duration = Duration::from_secs(2);

/// Asks the node to stop, from its driver or by a signal.
struct Requests {
    control: Option<Receiver<Control>>,
    signals: mpsc::UnboundedReceiver<Signal>,
    grace: Duration,
}

impl Requests {
    /// The signal for the ranks, and how long they have.
    async fn next(&mut self) -> (Signal, Duration) {
        let control = async {
            match &mut self.control {
                Some(control) => control.next().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            Some(signal) = self.signals.recv() => (signal, self.grace),
            request = control => match request {
                Some(Control::Stop(signal)) => (signal, self.grace),
                Some(Control::Kill) => (Signal::TERM, Duration::ZERO),
                Some(Control::Abandon) | None => {
                    self.control.take_if(|_| request.is_none());
                    (Signal::TERM, ORPHAN_GRACE.min(self.grace))
                }
            },
        }
    }
}

pub(crate) async fn serve(
    spec: Rc<NodeSpec>,
    children: Rc<Children>,
    control: Receiver<Control>,
    lifelines: Lifelines,
    output: Rc<Output>,
    notices: Notices,
) -> Result<(), meeting::Error> {
    let signals = oarlock_os::signals(&spec.job.stop_signals)?;
    let mut requests = Requests { control: Some(control), signals, grace: spec.job.policy.grace };
    // Imports begin now, while the other nodes are still arriving.
    let pool = Pool::start(spec.clone(), children.clone());
    let meeting = tokio::select! {
        meeting = meeting::attend(&spec, notices.clone()) => meeting?,
        (signal, _) = requests.next() => {
            notices.send(Notice::Event(Event::Ended { outcome: Outcome::Cancelled { signal } }));
            return Ok(());
        }
    };
    let Meeting { run, port, reports, mut orders, route, host } = meeting;

    let recorder = open_records(&spec, &run, &output);
    let recorded = matches!(recorder, Ok(Some(_)));
    let recorder = recorder.unwrap_or_else(|error| {
        notices.warn(format!("this run is not recorded: {error}"));
        None
    });
    let recorder = recorder.flatten();
    notices.send(Notice::Joined { run: run.clone(), port, recorded });
    let record = |event: Event| {
        if let Some(recorder) = &recorder {
            recorder.record(event.clone());
        }
        notices.send(Notice::Event(event));
    };
    let (task, retries) = (spec.job.name.clone(), spec.job.policy.retries);
    record(Event::Submitted { task, retries, writer: oarlock_os::this_process() });

    let variables = Variables::new(spec.clone(), run, route, output.log_dir());
    let node = Rc::new(Node {
        spec,
        children,
        pool,
        output,
        variables,
        lifelines,
        reports,
        notices: notices.clone(),
    });
    let outcome = follow(&node, &mut orders, &mut requests, host.is_some(), &record).await;
    node.pool.close();
    if let Ok(outcome) = &outcome {
        record(Event::Ended { outcome: outcome.clone() });
    }
    if let Some(host) = host {
        host.await.ok();
    }
    if let Some(recorder) = recorder
        && let Err(error) = recorder.close().await
    {
        notices.warn(format!("the run's record is incomplete: {error}"));
    }
    outcome.map(drop)
}

/// `None` without a store. `Some(None)` where another node that shares the store keeps the journal.
fn open_records(
    spec: &NodeSpec,
    run: &oarlock_types::RunId,
    output: &Output,
) -> io::Result<Option<Option<Recorder>>> {
    let Some(root) = &spec.store else { return Ok(None) };
    let dir = Store::open(root).map_err(io::Error::other)?.run(run.clone());
    let journal = Journal::claim(&dir, Writer::Agent)?;
    output.store_in(&dir, &spec.run.id)?;
    Ok(Some(journal.map(Recorder::new)))
}

/// Follows orders until the job has ended for this node and its ranks are gone.
async fn follow(
    node: &Rc<Node>,
    orders: &mut Receiver<Order>,
    requests: &mut Requests,
    is_host: bool,
    record: &impl Fn(Event),
) -> Result<Outcome, meeting::Error> {
    let grace = node.spec.job.policy.grace;
    let mut attempt = Attempt::none();
    let outcome = loop {
        tokio::select! {
            order = orders.next() => match order {
                Some(Order::Start(assignment)) => attempt = Attempt::start(node.clone(), assignment),
                Some(Order::Stop { signal, spare }) => attempt.stop(signal, spare, grace),
                Some(Order::Record(Event::Ended { outcome })) => break Ok(outcome),
                Some(Order::Record(event)) => record(event),
                Some(Order::Refuse(reason)) => break Err(meeting::Error::Refused(reason)),
                None => {
                    let message = "the coordinator's node was lost: its agent died or cannot be reached";
                    break Ok(Outcome::Failed { attempt: None, failure: Failure::new(FailureKind::NodeLost, message) });
                }
            },
            (signal, grace) = requests.next() => {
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
            (signal, grace) = requests.next() => attempt.stop(signal, None, grace),
        }
    }
}
